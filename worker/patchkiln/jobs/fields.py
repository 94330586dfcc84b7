"""The kinds of field that requests are made of."""

import getpass
import os
import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    ValidationError,
    model_validator,
)

from patchkiln.errors import BadRequest, explain
from patchkiln.patch.paths import clean_root
from patchkiln.tree import OBJECT_ID, is_branch_name

# Git could make these branches, but it or a terminal would read their names as something else.
_MISREAD = re.compile(rf"^-|^refs/|^(@|{OBJECT_ID.pattern})$|[\x80-\x9f]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class Strict(BaseModel):
    # `str_min_length` has pydantic look inside each string, which is when it refuses lone surrogates.
    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid", str_min_length=0)

    @classmethod
    def of(cls, **fields: Any) -> Self:
        """Raises BadRequest. None stands for a field's default."""
        try:
            return cls.model_validate({name: value for name, value in fields.items() if value is not None})
        except ValidationError as error:
            raise BadRequest(explain(error)) from None


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container often runs as a bare number
        return f"uid {os.getuid()}"


def _branch(name: str) -> str:
    name = name.removeprefix("refs/heads/")
    if not is_branch_name(name) or _MISREAD.search(name):
        raise ValueError(f"{name!r} is not a valid branch name")
    return name


def _one_line(text: str) -> str:
    if _CONTROL.search(text):
        raise ValueError("should be one line, with no control characters")
    return text


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("should not hold a NUL")
    return text


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Branch = Annotated[str, StringConstraints(max_length=200), AfterValidator(_branch)]
Line = Annotated[str, StringConstraints(min_length=1, max_length=1000), AfterValidator(_one_line)]
Text = Annotated[str, StringConstraints(max_length=100_000), AfterValidator(_no_nul)]
Root = Annotated[Line, BeforeValidator(_path_as_text), AfterValidator(clean_root)]
CommitId = Annotated[str, StringConstraints(pattern=f"^({OBJECT_ID.pattern})$")]


class Author(Strict):
    """Given as "Name <email>", as a pair, or by field."""

    name: Annotated[Line, StringConstraints(pattern=r"^[^<>]*[^<>\s][^<>]*$")]
    email: Annotated[Line, StringConstraints(pattern=r"^[^<>]+$")]

    @model_validator(mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        if isinstance(value, str):
            name, bracket, email = value.strip().removesuffix(">").partition("<")
            if not bracket:
                raise ValueError('should look like "Name <email>"')
            return {"name": name.strip(), "email": email.strip()}
        return dict(zip(("name", "email"), value, strict=True)) if isinstance(value, tuple | list) else value
