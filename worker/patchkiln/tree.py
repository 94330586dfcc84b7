"""A repository's files as values, shared by the patch engine, git and the checks.

Paths are relative and use `/`. Bytes that are not UTF-8 appear as surrogate escapes, as `os.fsdecode` gives them.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple, Protocol

REGULAR = 0o100644
EXECUTABLE = 0o100755
LINK = 0o120000
FOLDER = 0o040000
SUBMODULE = 0o160000


class Entry(NamedTuple):
    mode: int
    oid: str


class File(NamedTuple):
    """A blob and its mode. A link's data is its target; a submodule's is its commit id in hex."""

    mode: int
    data: bytes


class ChangedLines(NamedTuple):
    """Lines of a file's old version, and the lines that replaced them. They count from 1, and either may be empty."""

    old: range
    new: range


# New contents by path; None deletes.
Changes = dict[str, File | None]


class Tree(Protocol):
    """The files of one commit, read on demand."""

    def entry(self, path: str) -> Entry | None:
        """What is at `path`, or None. Links are never followed."""

    def read(self, path: str) -> bytes:
        """The blob of the file or link at `path`."""

    def list(self, folder: str) -> Mapping[str, Entry]:
        """A folder's children by name. The root is ""; what is not a folder has none."""


class Subtree(NamedTuple):
    """The files in one folder of a tree, named from there."""

    tree: Tree
    folder: str

    def entry(self, path: str) -> Entry | None:
        return self.tree.entry(self._from_root(path))

    def read(self, path: str) -> bytes:
        return self.tree.read(self._from_root(path))

    def list(self, folder: str) -> Mapping[str, Entry]:
        return self.tree.list(self._from_root(folder))

    def _from_root(self, path: str) -> str:
        return path if self.folder == "." else f"{self.folder}/{path}".rstrip("/")


FAILED_BRANCHES = "patchkiln/failed/"  # only `publish` writes below it
OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# The rules of git-check-ref-format.
_BAD_BRANCH = re.compile(r"(^|/)(\.|/|$)|\.lock(/|$)|\.\.|\.$|@\{|[\x00-\x20\x7f~^:?*[\\\ud800-\udc7f]|^HEAD$")


def is_branch_name(name: str) -> bool:
    return not _BAD_BRANCH.search(name)
