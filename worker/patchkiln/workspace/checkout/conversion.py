"""Between a blob and the file that a checkout holds: line endings, `ident`, encodings and Git LFS."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from patchkiln.errors import Fault
from patchkiln.git.formats import object_format
from patchkiln.git.process import ScratchRepository, scratch_repository
from patchkiln.git.repository import Repository
from patchkiln.git.trees import is_storable
from patchkiln.tree import EXECUTABLE, LINK, REGULAR, Entry, File, Tree
from patchkiln.workspace.checkout.external import lfs_contents

ATTRIBUTES = ".gitattributes"

# On Linux, `text` and `eol=lf` leave a blob as it is on its way out.
_CONVERTS = re.compile(r"\s(eol=crlf|ident\b|working-tree-encoding=|filter=lfs)")


class Attributes:
    """Says which files of a tree a checkout might convert, so that git need not be started for the others.

    It reads .gitattributes files as they are needed. In doubt it says yes, and git then decides.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._patterns: dict[str, list[str]] = {}
        self.files: dict[str, Entry] = {}  # the .gitattributes files that were read so far

    def may_convert(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        return any(fnmatchcase(name, pattern) for pattern in self._in_force(folder))

    def _in_force(self, folder: str) -> list[str]:
        if folder not in self._patterns:
            inherited = self._in_force(posixpath.dirname(folder)) if folder else []
            self._patterns[folder] = inherited + self._read(posixpath.join(folder, ATTRIBUTES))
        return self._patterns[folder]

    def _read(self, path: str) -> list[str]:
        entry = self._tree.entry(path)
        if entry is None or entry.mode not in (REGULAR, EXECUTABLE):
            return []
        self.files[path] = entry
        rules = os.fsdecode(self._tree.read(path)).removeprefix("\ufeff").split("\n")
        return [_name_pattern(rule.split()[0]) for rule in rules if _CONVERTS.search(rule) and rule[0] != "#"]


def _name_pattern(pattern: str) -> str:
    # Quotes, escapes, classes and macros mean something else to fnmatch, and git's `?` is one byte.
    return "*" if re.search(r'["\\\[?]', pattern) else pattern.rpartition("/")[2]


@contextmanager
def converted(repository: Repository, commit: str, entries: Mapping[str, Entry]) -> Iterator[dict[str, Path]]:
    """Files on the host with the checked-out content of those entries that may differ from their blobs."""
    attributes = Attributes(repository.tree(commit))
    convertible = {
        path: entry
        for path, entry in entries.items()
        if entry.mode in (REGULAR, EXECUTABLE) and attributes.may_convert(path)
    }
    if not convertible:
        yield {}
        return
    with scratch_repository(object_format(commit), objects_from=repository.git_dir) as scratch:
        _stage(scratch, attributes.files | convertible)
        listing = scratch.git("checkout-index", "--temp", "-z", "--stdin", input=_nul_terminated(convertible))
        records = (record.partition("\t") for record in os.fsdecode(listing).split("\0")[:-1])
        files = {path: scratch.work_tree / name for name, _, path in records}
        yield files | lfs_contents(repository, commit, {path: files[path] for path in _in_lfs(scratch, files)})


def checked_out(repository: Repository, commit: str, path: str) -> File | None:
    """The bytes and mode that the copy holds for a tracked file or link, or None when there is none at `path`."""
    entry = repository.tree(commit).entry(path)
    if entry is None or entry.mode not in (REGULAR, EXECUTABLE, LINK):
        return None
    with converted(repository, commit, {path: entry}) as files:
        return File(entry.mode, files[path].read_bytes() if files else repository.blob(entry.oid))


def checked_in(repository: Repository, commit: str, path: str, file: File) -> File:
    """What `git add` would store for a file of the copy."""
    check_path(path)
    tree = repository.tree(commit)
    attributes = Attributes(tree)
    may_convert = attributes.may_convert(path) or (attributes.files and b"\r" in file.data)
    if file.mode == LINK or not may_convert:
        return file
    entry = tree.entry(path)
    original = checked_out(repository, commit, path)
    if entry and original and original.data == file.data:
        return File(file.mode, repository.blob(entry.oid))
    with scratch_repository(object_format(commit), objects_from=repository.git_dir) as scratch:
        # Under `text=auto`, git keeps CRLF in a file whose blob already has it, so it must see that blob.
        _stage(scratch, attributes.files | ({path: entry} if entry else {}))
        if _in_lfs(scratch, [path]):
            raise Fault(f"{path} is kept in Git LFS, and new LFS content cannot be committed.", lasting=True)
        target = scratch.work_tree / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(file.data)
        scratch.git("update-index", "--add", "--replace", "--", path)
        return File(file.mode, scratch.git("cat-file", "blob", f":0:{path}"))


def check_path(path: str) -> None:
    """Refuse what git refuses to check out. Anyone who can push can put such a name in a tree."""
    if not is_storable(path):
        raise Fault(f"The commit holds {path!r}, which git does not allow in a checkout.", lasting=True)


def _stage(scratch: ScratchRepository, entries: Mapping[str, Entry]) -> None:
    records = (f"{entry.mode:o} {entry.oid}\t{path}" for path, entry in entries.items())
    scratch.git("update-index", "-z", "--index-info", input=_nul_terminated(records))


def _in_lfs(scratch: ScratchRepository, paths: Iterable[str]) -> list[str]:
    answer = scratch.git("check-attr", "--cached", "-z", "--stdin", "filter", input=_nul_terminated(paths))
    fields = os.fsdecode(answer).split("\0")[:-1]
    return [path for path, value in zip(fields[::3], fields[2::3], strict=True) if value == "lfs"]


def _nul_terminated(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))
