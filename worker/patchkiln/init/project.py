"""A project's files, read but never run."""

import json
import os
import posixpath
import re
import subprocess
from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from patchkiln.config.paths import matcher
from patchkiln.config.schema import read_toml
from patchkiln.errors import ConfigError

_AUTOMATION = (
    *("/.github/workflows/", "/.circleci/", "/.gitlab-ci.yml", "/.travis.yml", "/.pre-commit-config.yaml"),
    *("/Makefile", "/[Jj]ustfile", "/Taskfile.y*ml", "/.golangci.*", "/lefthook.yml"),
)


class Project:
    """One folder of a repository. Paths are relative to it, and those that are read may start with `../`."""

    def __init__(self, folder: Path) -> None:
        """The repository's root."""
        self.root, self.folder, self.path = self, folder, "."  # `path` leads from the root to the folder
        self.files = sorted(_list_files(folder))
        self.nested: list[str] = []  # the folders of the projects inside it, whose files are not among its own

    def at(self, folder: str, without: Iterable[str] = ()) -> Self:
        """Another folder of the repository. `without` names the projects inside it."""
        other = object.__new__(type(self))
        other.root, other.path, other.nested = self.root, self.from_root(folder), sorted(without)
        other.folder = self.root.folder / other.path
        others = tuple(f"{name}/" for name in other.nested)
        other.files = [path for path in other._all_files() if not path.startswith(others)]
        return other

    def from_root(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.path, path))

    def upwards(self, *names: str) -> str | None:
        """The nearest file of such a name, in this folder or in one above it in the repository."""
        depth = 0 if self.path == "." else self.path.count("/") + 1
        return next(filter(self.has, ("../" * up + name for up in range(depth + 1) for name in names)), None)

    def folders_with(self, manifest: str, globs: Iterable[str]) -> list[str]:
        """The folders that a workspace's globs name and that have the manifest. A glob with `!` takes some away."""
        patterns = [
            f"{'!' * glob.startswith('!')}/{posixpath.normpath(glob.removeprefix('!') + '/' + manifest)}"
            for glob in globs
        ]
        is_named = matcher([*patterns, "!node_modules/"])
        paths = (path for path in self._all_files() if path.endswith(manifest))
        return sorted(posixpath.dirname(path) or "." for path in paths if is_named(path))

    def automation(self) -> str:
        """The text of the files that say what the project's people run before they merge."""
        return self.root._automation + self._automation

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

    @cached_property
    def _automation(self) -> str:
        return "".join(f"{self.text(path)}\n" for path in self.find(*_AUTOMATION))

    def _all_files(self) -> list[str]:
        """With those of the projects inside it."""
        if self.path == ".":
            return self.root.files
        start, end = (bisect_left(self.root.files, self.path + after) for after in "/0")  # "0" follows "/"
        return [path[len(self.path) + 1 :] for path in self.root.files[start:end]]


def escaped(path: str) -> str:
    """A path as a part of a pattern."""
    return re.sub(r"([][*?])", r"\\\1", path)


def git(folder: Path, *arguments: str) -> str:
    """What git prints. It is empty if the folder is in no repository."""
    return os.fsdecode(
        subprocess.run(["git", "-c", "core.fsmonitor=", *arguments], cwd=folder, capture_output=True).stdout
    )


def dig(table: Any, *keys: str) -> Any:
    """The value under those keys, or None."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def _list_files(folder: Path) -> list[str]:
    """What a commit of the folder would hold."""
    if listed := git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard"):
        return listed.split("\0")[:-1]
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
