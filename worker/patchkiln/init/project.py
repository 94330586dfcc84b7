"""A project's files, read but never run."""

import os
import subprocess
from pathlib import Path
from typing import Any

from patchkiln.config.paths import matcher
from patchkiln.config.schema import read_toml


class Project:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = _list_files(folder)

    def has(self, path: str) -> bool:
        return (self.folder / path).is_file()

    def find(self, *patterns: str) -> list[str]:
        return sorted(filter(matcher(patterns), self.files))

    def text(self, path: str) -> str:
        """Empty if there is no such file."""
        return (self.folder / path).read_text("utf-8-sig", errors="replace") if self.has(path) else ""

    def toml(self, path: str) -> dict[str, Any]:
        return read_toml((self.folder / path).read_bytes(), path) if self.has(path) else {}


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
