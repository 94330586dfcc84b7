"""Telling which tracked files a sandbox has changed, at a cost that follows what it wrote."""

import difflib
import os
import posixpath
import shlex
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import accumulate
from pathlib import PurePosixPath
from typing import NamedTuple

from patchkiln.errors import Fault
from patchkiln.git.formats import new_object
from patchkiln.git.repository import Repository
from patchkiln.text import encodable
from patchkiln.tree import EXECUTABLE, FOLDER, LINK, REGULAR, SUBMODULE, Entry, File
from patchkiln.workspace.checkout import checked_out, open_submodule
from patchkiln.workspace.request import CheckRequest
from patchkiln_sandbox.api import REPO, Command, Sandbox

_FILES_AT_ONCE = 256
_SHOWN_BYTES, _SHOWN_FILES, _SHOWN_LINES = 128 << 10, 10, 40


class Alteration(NamedTuple):
    expected: File | None
    found: File | None  # perhaps cut short


class TrackedFiles:
    """The files that a copy of the candidate should hold, and those that the batch has removed.

    `sent` are the paths that were written into this sandbox ("" for all), as a layer may keep no trace of their
    removal. With `partial`, the sandbox was given no others.
    """

    def __init__(self, request: CheckRequest, sent: Collection[str] = (), *, partial: bool = False) -> None:
        self._checkout = _Checkout(request.repository, request.candidate)
        self._removed = {path for path, (_, new) in request.differences.items() if new is None}
        self.sent, self._partial = sent, partial

    def altered(self, sandbox: Sandbox) -> dict[str, Alteration]:
        if self._partial:
            return self._checkout.compare(sandbox, set(self.sent))
        written = list({*written_in_copy(sandbox), *self.sent})
        suspects = self._checkout.suspects(written) | self._removed
        return self._checkout.compare(sandbox, suspects) | self._checkout.in_submodules(sandbox, written)

    def untracked(self, sandbox: Sandbox) -> list[str]:
        """The files that the sandbox's commands have made, in the copy or beside it, named from the sandbox's root."""
        files = files_below(sandbox, sandbox.changed())
        return [
            path for path in files if not (path.startswith(f"{REPO}/") and self._checkout.entry(path[len(REPO) + 1 :]))
        ]


class _Checkout:
    """A commit's files, which lie in the copy's folder `prefix`."""

    def __init__(self, repository: Repository, commit: str, prefix: str = "") -> None:
        self._repository, self._commit, self._prefix = repository, commit, prefix
        self._tree = repository.tree(commit)
        self._listings: dict[str, Mapping[str, Entry]] = {}
        self._entries: dict[str, Entry | None] = {}

    def suspects(self, written: Iterable[str]) -> set[str]:
        return {path for top in written for path in self._at_or_below(top)}

    def compare(self, sandbox: Sandbox, suspects: set[str]) -> dict[str, Alteration]:
        paths, altered = sorted(suspects), {}
        for start in range(0, len(paths), _FILES_AT_ONCE):
            chunk = {self._prefix + path: path for path in paths[start : start + _FILES_AT_ONCE]}
            files = read_copy(sandbox, chunk, _SHOWN_BYTES)
            for name, path in chunk.items():
                found, entry = files.get(name), self.entry(path)
                is_whole = found and len(found.data) <= _SHOWN_BYTES
                if found and is_whole and entry == (found.mode, new_object("blob", found.data, like=self._commit).oid):
                    continue
                # Both sides are None for a folder, unless a file or a link has taken its place.
                expected = checked_out(self._repository, self._commit, path)
                if expected and len(expected.data) > _SHOWN_BYTES:
                    found = read_copy(sandbox, [name], len(expected.data)).get(name)
                if expected != found:
                    altered[name] = Alteration(expected, found)
        return altered

    def in_submodules(self, sandbox: Sandbox, written: list[str]) -> dict[str, Alteration]:
        altered: dict[str, Alteration] = {}
        for folder, oid in self._submodules(written).items():
            inside = [path[len(folder) + 1 :] for path in written if path.startswith(f"{folder}/")]
            if not {"", folder, *map(str, PurePosixPath(folder).parents)}.isdisjoint(written):
                inside = [""]
            with open_submodule(self._repository, self._commit, folder, oid) as module:
                if module:
                    checkout = _Checkout(module, oid, f"{self._prefix}{folder}/")
                    altered |= checkout.compare(sandbox, checkout.suspects(inside))
                    altered |= checkout.in_submodules(sandbox, inside)
        return altered

    def _submodules(self, written: list[str]) -> dict[str, str]:
        """The commits, by folder, of the submodules that these paths bear on."""
        if not self.entry(".gitmodules"):
            return {}
        near = self.suspects(written)
        for folder in {posixpath.dirname(path) for path in written if not path.endswith(".pyc")}:
            near.update(accumulate(folder.split("/"), posixpath.join))
        return {path: entry.oid for path in near if (entry := self.entry(path)) and entry.mode == SUBMODULE}

    def _at_or_below(self, path: str) -> Iterator[str]:
        if entry := self.entry(path) if path else Entry(FOLDER, ""):
            if path:
                yield path
            for name in self._list(path) if entry.mode == FOLDER else ():
                yield from self._at_or_below(f"{path}/{name}" if path else name)

    def entry(self, path: str) -> Entry | None:
        if path not in self._entries:
            folder, _, name = path.rpartition("/")
            self._entries[path] = self._list(folder).get(name)
        return self._entries[path]

    def _list(self, folder: str) -> Mapping[str, Entry]:
        if folder not in self._listings:
            self._listings[folder] = self._tree.list(folder) if not folder or self.entry(folder) else {}
        return self._listings[folder]


def written_in_copy(sandbox: Sandbox) -> list[str]:
    """What may have changed in the repository's copy, named from its root, which is ""."""
    changed = sandbox.changed(ignoring=f"{REPO}/.git")
    return [path[len(REPO) + 1 :] for path in changed if path == REPO or path.startswith(f"{REPO}/")]


def read_copy(sandbox: Sandbox, paths: Iterable[str], limit: int) -> dict[str, File]:
    found = sandbox.read([f"{REPO}/{path}" for path in paths], limit)
    return {path.removeprefix(f"{REPO}/"): File(_git_mode(mode), data) for path, (mode, data) in found.items()}


def describe(altered: Mapping[str, Alteration]) -> str:
    """A diff of the alterations, short enough for a model to read."""
    lines = []
    for path in sorted(altered)[:_SHOWN_FILES]:
        expected, found = altered[path]
        if found is None:
            lines.append(f"{path}: deleted")
        elif expected is None:
            lines.append(f"{path}: created, but the commit has no such file")
        elif expected.mode != found.mode:
            lines.append(f"{path}: mode changed from {expected.mode:o} to {found.mode:o}")
        elif b"\0" in expected.data + found.data or max(len(expected.data), len(found.data)) > _SHOWN_BYTES:
            lines.append(f"{path}: changed (binary, or too large to show)")
        else:
            old, new = (file.data.decode(errors="replace").split("\n") for file in (expected, found))
            diff = [line[:200] for line in difflib.unified_diff(old, new, f"a/{path}", f"b/{path}", lineterm="")]
            lines += diff[:_SHOWN_LINES] + ["[the rest of this diff is cut]"] * (len(diff) > _SHOWN_LINES)
    if len(altered) > _SHOWN_FILES:
        lines.append(f"and {len(altered) - _SHOWN_FILES} more files")
    return encodable("\n".join(lines))


def _git_mode(mode: int) -> int:
    return LINK if stat.S_ISLNK(mode) else EXECUTABLE if mode & stat.S_IXUSR else REGULAR


_LISTING = "/tmp/patchkiln-listing"
_SCRIPT_BYTES = 60_000
_LISTING_BYTES = 1 << 30
# An image need not have `find`.
_WALK = """walk() { for path; do
  if [ -d "$path" ] && [ ! -L "$path" ]; then walk "$path"/* "$path"/.[!.]* "$path"/..?*
  elif [ -e "$path" ] || [ -L "$path" ]; then printf '%s\\0' "$path"; fi
done; }
"""


def files_below(sandbox: Sandbox, paths: Iterable[str]) -> list[str]:
    """The files and links at or below these paths, all named from the sandbox's root."""
    files: list[str] = []
    batches = [""]
    for path in paths:
        if len(batches[-1]) > _SCRIPT_BYTES // 4:  # a character takes up to four bytes
            batches.append("")
        batches[-1] += f" {shlex.quote(path)}"
    for batch in filter(None, batches):
        [outcome] = sandbox.run([Command(f"{_WALK}walk{batch} > {_LISTING}", cwd=".")])
        listing = sandbox.read([_LISTING], _LISTING_BYTES).get(_LISTING)
        if not outcome.ok or listing is None:
            raise Fault(f"the files that a step wrote could not be listed: {outcome.log}")
        files += os.fsdecode(listing[1]).split("\0")[:-1]
    return files
