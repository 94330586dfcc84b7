"""Replaying a change on a branch that has moved, with no work tree.

`git merge-tree` cannot do this before git 2.38, and `git merge` needs an index of the whole tree. So the paths that
either side changed are matched up here, by the rules of `git merge`. Git finds the renames and merges the lines.
"""

import os
import posixpath
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from patchkiln.errors import PatchkilnError
from patchkiln.git.formats import is_folder, new_object
from patchkiln.git.objects import Objects
from patchkiln.git.process import GitFailed, os_errors_as_faults
from patchkiln.git.scratch import having, split_at_nul
from patchkiln.git.trees import CommitTree, Differences, as_changes, compare
from patchkiln.tree import EXECUTABLE, REGULAR, Changes, Entry

T = TypeVar("T")

SHOWN_FILES = 10
SHOWN_LINES = 60  # of each file
SHOWN_COLUMNS = 300
RENAME_LIMIT = 1000  # past this many files, a rename is found only if it keeps the file's content or its own name
BINARY_PREFIX = 8000  # git takes a file for binary if these first bytes hold a NUL


class MergeConflict(PatchkilnError):
    def __init__(self, paths: list[str], text: str) -> None:
        super().__init__(text)
        self.paths, self.text = paths, text


def merge(objects: Objects, base: str, commit: str, onto: str) -> Changes:
    """The change from `base` to `commit`, as changes to `onto`."""
    return as_changes(objects, merged_files(objects, base, commit, onto))


def merged_files(objects: Objects, base: str, commit: str, onto: str) -> Differences:
    """Like `merge`, but gives each file as it is in `onto` and after the merge, without its content."""
    before = CommitTree(objects, base)
    batch, branch = _Side(objects, before, commit, "the batch"), _Side(objects, before, onto, "the branch")
    if _disjoint(batch.files, before, batch.tree, branch.tree):
        return batch.files
    return _Merge(objects, batch, branch).run()


def _disjoint(paths: Iterable[str], before: CommitTree, ours: CommitTree, theirs: CommitTree) -> bool:
    """Whether the branch left the batch's files alone, and neither side removed a folder that the other changed."""
    folders: set[str] = set()
    for path in paths:
        if before.entry(path) != theirs.entry(path):
            return False
        folders.update(_folders_above(path))
    return all(
        before.entry(folder) == theirs.entry(folder)
        or (is_folder(ours.entry(folder)) and is_folder(theirs.entry(folder)))
        for folder in folders
    )


class _Side:
    """What the batch or the branch did to the base."""

    def __init__(self, objects: Objects, base: CommitTree, commit: str, name: str) -> None:
        self.tree, self.name = CommitTree(objects, commit), name
        self._objects, self._base = objects, base
        self._trees = base.root.oid, self.tree.root.oid

    @cached_property
    def files(self) -> Differences:
        return compare(self._objects, *self._trees)

    @cached_property
    def renames(self) -> dict[str, str]:
        """Each new path, by the old one."""
        options = ("-r", "-z", "-M", f"-l{RENAME_LIMIT}", "--no-rename-empty", "--diff-filter=R", "--name-status")
        fields = split_at_nul(self._objects.cache.git("diff-tree", *options, *self._trees))
        return dict(zip(fields[1::3], fields[2::3], strict=True))

    def file(self, path: str) -> Entry | None:
        entry = self.tree.entry(path)
        return None if is_folder(entry) else entry

    def new_path(self, path: str) -> str:
        """Where a file of the base is now. Renames are looked for only when one is missing."""
        return path if self.file(path) else self.renames.get(path, path)

    def new_folder(self, folder: str) -> str | None:
        """Where most of a folder went, if this side renamed it."""
        if is_folder(self.tree.entry(folder)) or not is_folder(self._base.entry(folder)):
            return None
        places: Counter[str] = Counter()
        for old, new in self.renames.items():
            if old.startswith(f"{folder}/"):
                inner, place = posixpath.dirname(old).removeprefix(folder), f"/{posixpath.dirname(new)}"
                if place.endswith(inner):
                    places[place.removesuffix(inner)[1:] or "."] += 1
        return max(places, key=places.__getitem__, default=None)


class _Conflict(NamedTuple):
    reason: str
    paths: list[str]  # as the batch knows them
    shown: str | None = None  # the branch's file whose lines are shown
    marked: bytes | None = None  # that file with git's conflict markers


class _Merge:
    def __init__(self, objects: Objects, batch: _Side, branch: _Side) -> None:
        self._objects, self._batch, self._branch = objects, batch, branch
        self._merged: dict[str, Entry | None] = {}
        self._conflicts: list[_Conflict] = []

    def run(self) -> Differences:
        """The files that change on the branch."""
        batch, branch = self._batch, self._branch
        # A rename matters only if the other side touched the file too. Otherwise it is a removal and an addition.
        renamed_to = {batch.new_path(path) for path, (old, _) in batch.files.items() if old and path in branch.files}
        for path, (old, _) in batch.files.items():
            if old or path not in renamed_to:
                self._merge_path(path, old)
        self._find_files_in_the_way()
        self._find_files_left_behind(batch, branch)
        self._find_files_left_behind(branch, batch)
        if self._conflicts:
            raise self._report()
        merged = {path: self._merged[path] for path in sorted(self._merged, key=lambda path: path.split("/"))}
        return {path: (branch.file(path), entry) for path, entry in merged.items() if entry != branch.file(path)}

    def _merge_path(self, path: str, old: Entry | None) -> None:
        """Merge a file that the batch changed, wherever either side has moved it."""
        batch, branch = self._batch, self._branch
        in_batch = in_branch = path
        if old and path in branch.files:
            in_batch, in_branch = batch.new_path(path), branch.new_path(path)
        ours, theirs = batch.file(in_batch), branch.file(in_branch)
        target, paths = in_branch if in_batch == path else in_batch, [path, in_batch]

        if in_branch not in (path, target):
            reason = f"(rename/rename): {path} renamed to {in_branch} in the branch and to {in_batch} in the batch."
            self._conflicts.append(_Conflict(reason, paths))
        elif old and (ours is None) != (theirs is None) and (target != path or theirs != old):
            deleted, kept = (branch, batch) if ours else (batch, branch)
            kind, change = ("modify", "modified") if target == path else ("rename", f"renamed to {target}")
            reason = f"({kind}/delete): {path} deleted in {deleted.name} and {change} in {kept.name}."
            self._conflicts.append(_Conflict(reason, paths, shown=path))
        elif ours and theirs and target != path and _is_regular(ours) != _is_regular(theirs):
            reason = f"(distinct types): {path} renamed to {target} on one side, and of another type on the other."
            self._conflicts.append(_Conflict(reason, paths))
        elif len({old, ours, theirs}) < 3:
            self._place(_changed(old, ours, theirs), target, in_branch, paths)
        else:
            assert ours and theirs
            merged = self._merge_file(target, old, ours, theirs)
            if isinstance(merged, Entry):
                self._place(merged, target, in_branch, paths)
            else:
                reason = f"({'content' if old else 'add/add'}): Merge conflict in {target}"
                self._conflicts.append(_Conflict(reason, paths, shown=in_branch, marked=merged))

    def _place(self, entry: Entry | None, target: str, in_branch: str, paths: list[str]) -> None:
        """A rename may bring a file to a path where the other side has put a different one."""
        rivals = {self._merged.get(target), None if target == in_branch else self._branch.file(target)}
        if rivals - {None, entry}:
            self._conflicts.append(_Conflict(f"(add/add): Merge conflict in {target}", paths, shown=target))
        self._merged |= {in_branch: None, target: entry}

    def _merge_file(self, path: str, old: Entry | None, ours: Entry, theirs: Entry) -> Entry | bytes | None:
        """Merge a file that both sides changed. A conflict gives the text with markers, or None if it is no text."""
        modes = old and old.mode, ours.mode, theirs.mode
        if not (_is_regular(ours) and _is_regular(theirs)) or len(set(modes)) == 3:
            return None
        mode = _changed(*modes)
        assert mode
        blobs = old.oid if old and _is_regular(old) else "", ours.oid, theirs.oid
        if len(set(blobs)) < 3:
            return Entry(mode, _changed(*blobs))

        texts = [self._objects.read("blob", oid) if oid else b"" for oid in blobs]
        if any(b"\0" in text[:BINARY_PREFIX] for text in texts):
            return None
        text, is_clean = self._merge_lines(*texts)
        # `union` is built into git and runs no code. The branch's attributes choose it, and not the batch's.
        if not is_clean and having(self._branch.tree, [path], "merge", "union"):
            text, is_clean = self._merge_lines(*texts, union=True)
        return Entry(mode, self._store(text)) if is_clean else text

    def _merge_lines(self, old: bytes, ours: bytes, theirs: bytes, *, union: bool = False) -> tuple[bytes, bool]:
        with os_errors_as_faults(), tempfile.TemporaryDirectory(prefix="patchkiln-merge-") as folder:
            files = {Path(folder, "branch"): theirs, Path(folder, "base"): old, Path(folder, "batch"): ours}
            for file, text in files.items():
                file.write_bytes(text)
            options = ["--stdout", "-L", self._label, *["--union"] * union]
            done = self._objects.cache.ready().run("merge-file", *options, *map(str, files))
        if done.returncode not in range(128):  # the number of conflicts
            raise GitFailed("merge-file", done.stderr)
        return done.stdout, done.returncode == 0

    def _find_files_in_the_way(self) -> None:
        """One side has a file where the other has a folder."""
        present = {path: new for path, (_, new) in self._branch.files.items()} | self._merged
        for path in filter(present.get, present):
            for folder in filter(present.get, _folders_above(path)):
                reason = f"(file/directory): {folder} is a file on one side and a folder on the other."
                self._conflicts.append(_Conflict(reason, [folder, path]))

    def _find_files_left_behind(self, adding: _Side, renaming: _Side) -> None:
        """One side has put a file in a folder that the other renamed. Like git, we do not guess where it belongs."""
        places: dict[str, str | None] = {}
        for path in (path for path, (old, _) in adding.files.items() if not old):
            for folder in _folders_above(path):
                if folder not in places:
                    places[folder] = renaming.new_folder(folder)
                if place := places[folder]:
                    reason = (
                        f"(file location): {path} added in {adding.name}, "
                        f"inside a folder that was renamed in {renaming.name}: {folder} is now {place}."
                    )
                    self._conflicts.append(_Conflict(reason, [path]))
                    break

    def _report(self) -> MergeConflict:
        conflicts = list({conflict.reason: conflict for conflict in self._conflicts}.values())
        parts = [f"CONFLICT {conflict.reason}" for conflict in conflicts[:SHOWN_FILES]]
        if len(conflicts) > SHOWN_FILES:
            parts.append(f"... and {len(conflicts) - SHOWN_FILES} more conflicts")
        for conflict in conflicts[:SHOWN_FILES]:
            if conflict.shown and (lines := self._current_lines(conflict.shown, conflict.marked)):
                parts.append(f"\n{conflict.shown} now reads:\n{lines}")
        paths = sorted({path for conflict in self._conflicts for path in conflict.paths})
        return MergeConflict(paths, os.fsencode("\n".join(parts)).decode(errors="replace"))

    def _current_lines(self, path: str, marked: bytes | None) -> str:
        """The branch's numbered lines around each conflict; if git marked none, around each of the branch's changes."""
        old, new = self._branch.files.get(path, (None, None))
        if not (new and _is_regular(new)) or b"\0" in (data := self._objects.read("blob", new.oid)):
            return ""
        lines = data.decode(errors="replace").removesuffix("\n").split("\n")
        spans: list[range] = []
        if marked:
            spans = _hunks(self._objects, self._store(marked), new.oid, holding=f"< {self._label}".encode())
        elif old and _is_regular(old):
            spans = _hunks(self._objects, old.oid, new.oid)
        numbers = [number for span in spans or [range(1, len(lines) + 1)] for number in span]
        shown = [
            f"{number:>5}| {lines[number - 1][:SHOWN_COLUMNS].removesuffix(chr(13))}"
            for number in numbers[:SHOWN_LINES]
        ]
        if len(numbers) > SHOWN_LINES:
            shown.append(f"... and {len(numbers) - SHOWN_LINES} more lines")
        return "\n".join(shown)

    @property
    def _label(self) -> str:
        """Names the branch in conflict markers. No file of a tree can hold that tree's id."""
        return self._branch.tree.root.oid

    def _store(self, text: bytes) -> str:
        blob = new_object("blob", text, like=self._branch.tree.root.oid)
        self._objects.write([blob])
        return blob.oid


def _changed(old: T, ours: T, theirs: T) -> T:
    """The outcome when only one side changed a value, or both did alike."""
    return theirs if ours == old else ours


def _is_regular(entry: Entry) -> bool:
    return entry.mode in (REGULAR, EXECUTABLE)


def _folders_above(path: str) -> Iterator[str]:
    """The nearest first."""
    while path := posixpath.dirname(path):
        yield path


def _hunks(objects: Objects, old: str, new: str, holding: bytes = b"") -> list[range]:
    """The lines of the blob `new` that each hunk of the difference covers."""
    hunks = objects.cache.ready().run("diff", old, new, "--").stdout.split(b"\n@@ ")[1:]
    spans = (re.match(rb"\S+ \+(\d+)(?:,(\d+))?", hunk) for hunk in hunks if holding in hunk)
    return [range(int(span[1]), int(span[1]) + int(span[2] or 1)) for span in spans if span]
