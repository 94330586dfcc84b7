"""The last step of a batch: make its files what `git add` would store, and refuse those that it would not take.

This comes last because the batch may itself change .gitignore and .gitattributes.
"""

from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Protocol

from patchkiln.patch.errors import PatchError, one_line, quote
from patchkiln.patch.paths import parents
from patchkiln.patch.staging import StagedTree
from patchkiln.tree import LINK, Changes, File, Tree

LFS_POINTER = b"version https://git-lfs."
IN_LFS = "It is kept in Git LFS, and Patchkiln cannot store new LFS content."


class Git(Protocol):
    """The questions that only git can answer. They take a process, so the caller supplies `git/scratch.py`."""

    def having(self, tree: Tree, paths: Iterable[str], attribute: str, value: str | None = None) -> list[str]: ...

    def ignored(self, tree: Tree, paths: Iterable[str]) -> dict[str, str]: ...

    def check_in(
        self, tree: Tree, files: Mapping[str, bytes], previous: Mapping[str, bytes], *, are_utf8: bool = False
    ) -> dict[str, bytes]: ...

    def check_out(self, tree: Tree, blobs: Mapping[str, bytes]) -> dict[str, bytes]: ...

    def apply_binary(self, patch: bytes, data: bytes | None) -> bytes: ...


def store(staged: StagedTree, git: Git) -> tuple[Changes, dict[str, str]]:
    """The batch's net changes as blobs, and for each path that cannot be committed, why."""
    files = {path: file for path, file in staged.changes().items() if file}
    problems = _name_problems(staged, [path for path in files if staged.is_new(path)], git)
    # A link's target is never converted, and neither is a file whose mode alone has changed.
    written = {path: file.data for path, file in files.items() if file.mode != LINK and file.data != staged.was(path)}
    problems |= _lfs_problems(staged, written, git)
    try:
        for path, blob in _as_blobs(staged, written, git).items():
            if blob != written[path]:
                staged.put(path, File(files[path].mode, blob))
    except PatchError as error:
        problems |= dict.fromkeys(error.paths, str(error))
    return staged.changes(), problems


def _name_problems(staged: StagedTree, new: list[str], git: Git) -> dict[str, str]:
    @cache
    def spellings(folder: str) -> Counter[str]:
        return Counter(map(str.lower, staged.list(folder)))

    problems = {}
    for path in new:
        for place in (*parents(path), path):
            folder, slash, name = place.rpartition("/")
            if spellings(folder)[name.lower()] > 1 and staged.is_new(place):
                twin = next(other for other in staged.list(folder) if other != name and other.lower() == name.lower())
                problems[path] = (
                    f"{quote(place)} differs from {quote(folder + slash + twin)} only in case, so the two could not "
                    "be checked out on macOS or Windows."
                )
    for path, rule in git.ignored(staged, new).items():
        problems[path] = (
            f"Git ignores this path ({one_line(rule, 400)}). Leave the file out or, if it should be committed, "
            "change .gitignore as well."
        )
    return problems


def _lfs_problems(staged: StagedTree, written: dict[str, bytes], git: Git) -> dict[str, str]:
    pointers = {path for path, data in written.items() if data.startswith(LFS_POINTER)}
    moved = {path: staged.sources[path] for path in pointers if path in staged.sources}
    in_lfs = set(git.having(staged, {*written, *moved.values()}, "filter", "lfs"))
    problems = {path: IN_LFS for path in in_lfs - pointers if written.get(path)}
    for path, source in moved.items():
        if source in in_lfs and path not in in_lfs:
            problems[path] = "Its content is in Git LFS, and under this name only the pointer would be committed."
    return problems


def _as_blobs(staged: StagedTree, written: dict[str, bytes], git: Git) -> dict[str, bytes]:
    """A file that was only edited is a blob already, so git sees it only if the edit brought its first CRLF."""
    previous = {path: staged.was(staged.sources.get(path, path)) or b"" for path in written}
    encoded = set(git.having(staged, written, "working-tree-encoding"))
    as_bytes, as_text = {}, {}
    for path, data in written.items():
        if staged.forms.get(path) == "bytes":
            as_bytes[path] = data
        elif path in staged.forms:
            as_text[path] = data.removeprefix(BOM_UTF8) if path in encoded else data  # the encoding adds its own
        elif b"\r\n" in data and b"\r\n" not in previous[path]:
            as_text[path] = data
    blobs = written | git.check_in(staged, as_bytes, previous) | git.check_in(staged, as_text, previous, are_utf8=True)
    git.check_out(staged, {path: blobs[path] for path in encoded})  # raises if the encoding lacks a character
    return blobs
