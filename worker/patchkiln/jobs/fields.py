"""The kinds of field that requests are made of."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, StringConstraints, model_validator

# What `git check-ref-format --branch` refuses, and the names that git would read as something else.
_NOT_A_BRANCH = re.compile(
    r"[\x00-\x20\x7f-\x9f~^:?*\[\\]|\.\.|@\{|//|^[-/]|[/.]\Z|(^|/)\.|\.lock(/|\Z)"
    r"|^(@|HEAD|[0-9a-f]{40}|[0-9a-f]{64})\Z|^refs/"
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class Strict(BaseModel):
    # `str_min_length` has pydantic look inside each string, which is when it refuses lone surrogates.
    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid", str_min_length=0)


def _branch(name: str) -> str:
    name = name.removeprefix("refs/heads/")
    if not name or _NOT_A_BRANCH.search(name):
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


Branch = Annotated[str, StringConstraints(max_length=200), AfterValidator(_branch)]
Line = Annotated[str, StringConstraints(min_length=1, max_length=1000), AfterValidator(_one_line)]
Text = Annotated[str, StringConstraints(max_length=100_000), AfterValidator(_no_nul)]
CommitId = Annotated[str, StringConstraints(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})$")]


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
