"""A project's files, read but never run."""

import json
import os
import posixpath
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from patchkiln.config.paths import matcher
from patchkiln.config.schema import read_toml
from patchkiln.errors import ConfigError


class Project:
    """One folder of a repository. Paths are relative to it, and those that are read may start with `../`."""

    def __init__(self, folder: Path) -> None:
        """The repository's root."""
        self.root, self.folder, self.path = self, folder, "."  # `path` leads from the root to the folder
        self.files = _list_files(folder)
        self.nested: list[str] = []  # the folders of the projects inside it, whose files are not among its own

    def at(self, folder: str, without: Iterable[str] = ()) -> Self:
        """Another folder of the repository. `without` names the projects inside it."""
        other = object.__new__(type(self))
        other.root, other.path, other.nested = self.root, self.from_root(folder), sorted(without)
        other.folder = self.root.folder / other.path
        prefix, others = f"{other.path}/".removeprefix("./"), tuple(f"{name}/" for name in other.nested)
        below = (path.removeprefix(prefix) for path in self.root.files if path.startswith(prefix))
        other.files = [path for path in below if not path.startswith(others)]
        return other

    def from_root(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.path, path))

    def upwards(self, *names: str) -> str | None:
        """The nearest file of such a name, in this folder or in one above it in the repository."""
        depth = 0 if self.path == "." else self.path.count("/") + 1
        return next(filter(self.has, ("../" * up + name for up in range(depth + 1) for name in names)), None)

    def has(self, path: str) -> bool:
        return (self.folder / path).is_file()

    def find(self, *patterns: str) -> list[str]:
        return sorted(filter(matcher(patterns), self.files))

    def text(self, path: str) -> str:
        """Empty if there is no such file."""
        return (self.folder / path).read_text("utf-8-sig", errors="replace") if self.has(path) else ""

    def toml(self, path: str) -> dict[str, Any]:
        return read_toml((self.folder / path).read_bytes(), self.from_root(path)) if self.has(path) else {}

    def json(self, path: str) -> Any:
        try:
            return json.loads(self.text(path)) if self.has(path) else {}
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{self.from_root(path)} is not valid JSON: {error}") from None


def dig(table: Any, *keys: str) -> Any:
    """The value under those keys, or None."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def _list_files(folder: Path) -> list[str]:
    """What a commit of the folder would hold."""
    command = ["git", "-c", "core.fsmonitor=", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.run(command, cwd=folder, capture_output=True).stdout
    if listed:
        return os.fsdecode(listed).split("\0")[:-1]
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
