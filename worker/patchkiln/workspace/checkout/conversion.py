"""Between a blob and the file that a checkout holds: line endings, `ident`, encodings and Git LFS."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from patchkiln.errors import Fault
from patchkiln.git.repository import Repository
from patchkiln.tree import EXECUTABLE, LINK, REGULAR, Entry, File
from patchkiln.workspace.checkout import lfs
from patchkiln.workspace.checkout.archive import check_path
from patchkiln.workspace.checkout.attributes import Attributes
from patchkiln.workspace.checkout.scratch import Scratch, open_scratch


@contextmanager
def converted(repository: Repository, commit: str, entries: Mapping[str, Entry]) -> Iterator[dict[str, Path]]:
    """Files on the host with the checked-out content of those entries that may differ from their blobs."""
    attributes = Attributes(repository.tree(commit))
    doubtful = {
        path: entry
        for path, entry in entries.items()
        if entry.mode in (REGULAR, EXECUTABLE) and attributes.may_convert(path)
    }
    if not doubtful:
        yield {}
        return
    with open_scratch(repository, commit) as scratch:
        scratch.stage(attributes.files | doubtful)
        listing = scratch.git("checkout-index", "--temp", "-z", "--stdin", input=_terminated(doubtful))
        records = (record.partition("\t") for record in os.fsdecode(listing).split("\0")[:-1])
        files = {path: scratch.work_tree / name for name, _, path in records}
        yield files | lfs.contents(repository, commit, {path: files[path] for path in _in_lfs(scratch, files)})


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
    if entry and (held := checked_out(repository, commit, path)) and held.data == file.data:
        return File(file.mode, repository.blob(entry.oid))
    with open_scratch(repository, commit) as scratch:
        # Under `text=auto`, git keeps CRLF in a file whose blob already has it, so it must see that blob.
        scratch.stage(attributes.files | ({path: entry} if entry else {}))
        if _in_lfs(scratch, [path]):
            raise Fault(f"{path} is kept in Git LFS, and new LFS content cannot be committed.", lasting=True)
        target = scratch.work_tree / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(file.data)
        scratch.git("update-index", "--add", "--replace", "--", path)
        return File(file.mode, scratch.git("cat-file", "blob", f":0:{path}"))


def _in_lfs(scratch: Scratch, paths: Iterable[str]) -> list[str]:
    answer = scratch.git("check-attr", "--cached", "-z", "--stdin", "filter", input=_terminated(paths))
    fields = os.fsdecode(answer).split("\0")[:-1]
    return [path for path, value in zip(fields[::3], fields[2::3], strict=True) if value == "lfs"]


def _terminated(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))
