"""Reading a project's files as people save them."""

import codecs
import configparser
import tomllib
from pathlib import Path
from typing import Any


class ProjectError(Exception):
    """The project's files do not say what is needed. The message is for the user."""


def read_text(path: Path) -> str:
    """Empty if there is no such file. PowerShell saves the output of `pip freeze` as UTF-16."""
    data = path.read_bytes() if path.is_file() else b""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return data.decode(encoding, errors="replace").replace("\r\n", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ProjectError(f"{path.name} is not valid TOML: {error}") from None


def parse_ini(text: str, name: str) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, strict=False, allow_no_value=True)
    try:
        parser.read_string(text, name)
    except configparser.Error as error:
        raise ProjectError(f"{name} cannot be read: {error}") from None
    return {section: {key: value or "" for key, value in parser[section].items()} for section in parser.sections()}


def parse_yaml(text: str, name: str) -> Any:
    """Every scalar stays a string, or Python 3.10 would be the number 3.1."""
    import yaml  # slow to import, and `install` does without

    try:
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ProjectError(f"{name} is not valid YAML: {error}") from None


def table(value: Any, *keys: str) -> dict[str, Any]:
    """The table under those keys. Empty if there is none."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def strings(value: Any) -> list[str]:
    """The strings of a list, or the lines of a text."""
    items = value.splitlines() if isinstance(value, str) else as_list(value)
    return [item.strip() for item in items if isinstance(item, str) and item.strip()]


def upwards(folder: Path) -> list[Path]:
    """The folder and those above it, as far as the repository's root."""
    folders = [folder, *folder.parents]
    root = next((index for index, one in enumerate(folders) if (one / ".git").exists()), len(folders))
    return folders[: root + 1]
