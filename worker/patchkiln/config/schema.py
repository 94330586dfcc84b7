"""What both files are made of: strict tables, kinds of value, and errors that name the file and the key."""

import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from patchkiln.config.paths import check_pattern
from patchkiln.errors import ConfigError, explain

MAX_FILE_BYTES = 4 << 20


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: object) -> object:
        if not isinstance(data, dict | cls):
            raise ValueError("should be a table")
        if isinstance(data, dict) and (unknown := [key for key in data if key not in cls.model_fields]):
            raise ValueError("; ".join(map(cls._describe_unknown, unknown[:10])))
        return data

    @classmethod
    def _describe_unknown(cls, key: str) -> str:
        near = difflib.get_close_matches(key[:100].lower(), cls.model_fields, n=1)
        return f"unknown key {key[:100]!r}" + (f" (did you mean {near[0]!r}?)" if near else "")

    def given(self) -> dict[str, Any]:
        """The keys that the file set."""
        return {key: value for key, value in self if key in self.model_fields_set and value is not None}


T = TypeVar("T", bound=Table)


def read_toml(data: bytes, source: str) -> dict[str, Any]:
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{source} is larger than {MAX_FILE_BYTES >> 20} MiB")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{source} is not UTF-8 (at line {line}): save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{source} is not valid TOML: {error}") from None


def validate(table: type[T], keys: dict[str, Any], source: str, *, context: object = None) -> T:
    try:
        return table.model_validate(keys, context=context)
    except ValidationError as error:
        # Not chained: the cause holds the input, which may be a secret.
        raise ConfigError(f"{source}: {explain(error)}") from None


def beside_the_file(path: str | Path, info: ValidationInfo) -> Path:
    folder: Path = info.context or Path.cwd()
    try:
        return folder / Path(path).expanduser()
    except RuntimeError:
        raise ValueError("names a home folder that does not exist") from None


def _base_url(url: str) -> str:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w.~%/-]*)?", url):
        raise ValueError("should be an http:// or https:// address, with no user name or query")
    return url.rstrip("/")


def _text(value: str) -> str:
    if not value.strip() or "\0" in value:
        raise ValueError("should be text that is not blank and holds no NUL")
    return value


def _from_environment(value: object) -> object:
    match value:
        case {"env": str(name), **rest} if not rest:
            if not os.environ.get(name):
                raise ValueError(f"the environment variable {name} is not set")
            return os.environ[name]
        case dict():
            raise ValueError('should be text or { env = "NAME" }')
    return value


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError('should be a size, such as "2GiB"')
    return value


Text = Annotated[str, AfterValidator(_text)]
BaseUrl = Annotated[str, AfterValidator(_base_url)]
Flag = Annotated[bool, Field(strict=True)]
Count = Annotated[int, Field(strict=True, ge=0)]
Positive = Annotated[int, Field(strict=True, gt=0)]
Amount = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]
Size = Annotated[ByteSize, Field(gt=0), BeforeValidator(_not_a_flag)]
Patterns = list[Annotated[str, AfterValidator(check_pattern)]]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Secret = Annotated[SecretStr, BeforeValidator(_from_environment)]
# Text that may hold a password, such as a URL.
Sensitive = Annotated[Text, BeforeValidator(_from_environment)]
