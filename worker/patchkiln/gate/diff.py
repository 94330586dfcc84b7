"""The batch's diff, which the gate needs to tell code that has moved from code that is new."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from patchkiln.tree import EXECUTABLE, REGULAR, ChangedLines, Tree

_DEFINITION = re.compile(
    r"""\b(?P<keyword>def|class|fn|func|function|fun|void|mod|struct|type)\s+(?:\([^()]*\)\s*)?(?P<name>\w+)
    | ^\s*(?:await\s+)?(?:\w+\.)?(?:it|test|specify|describe|context|suite|@test)\b(?:\.\w+)*(?:\(.*\)(?=\())?[\s(]*
      (?P<quote>['"`])(?P<title>.+?)(?P=quote)
    | ^\s*(?:TEST\w*\(\s*\w+\s*,|add_test\(\s*NAME)\s*(?P<macro>\w+)""",
    re.VERBOSE,
)
CONTINUATIONS = (")", "]", "{")  # a line that starts so belongs to the one above, however it is indented


class ChangedFile:
    """One changed file. Lines count from 1, and a side that lacks the file has none."""

    def __init__(self, old: list[str], new: list[str], find_hunks: Callable[[], list[ChangedLines]]) -> None:
        self.old, self.new, self._find_hunks = old, new, find_hunks

    @cached_property
    def hunks(self) -> list[ChangedLines]:
        if self.old and self.new:
            return self._find_hunks()
        return [ChangedLines(range(1, len(self.old) + 1), range(1, len(self.new) + 1))]

    def follow(self, old_line: int) -> int | ChangedLines:
        """Where an old line is now, or the hunk that removed it."""
        index = bisect_right(self.hunks, old_line, key=lambda hunk: hunk.old.start)
        if not index:
            return old_line
        hunk = self.hunks[index - 1]
        return hunk if old_line in hunk.old else old_line - hunk.old.stop + hunk.new.stop

    def added_by(self, new_line: int) -> ChangedLines | None:
        index = bisect_right(self.hunks, new_line, key=lambda hunk: hunk.new.start)
        return self.hunks[index - 1] if index and new_line in self.hunks[index - 1].new else None


class BatchDiff:
    """Files are read on demand. `hunks` compares two blobs, given their ids."""

    def __init__(
        self, parent: Tree, candidate: Tree, paths: Collection[str], hunks: Callable[[str, str], list[ChangedLines]]
    ) -> None:
        self.parent, self.candidate, self.paths = parent, candidate, paths
        self._hunks = hunks
        self._files: dict[str, ChangedFile] = {}

    def file(self, path: str) -> ChangedFile:
        def find_hunks() -> list[ChangedLines]:
            old, new = self.parent.entry(path), self.candidate.entry(path)
            assert old and new
            return self._hunks(old.oid, new.oid)

        if path not in self._files:
            self._files[path] = ChangedFile(_lines(self.parent, path), _lines(self.candidate, path), find_hunks)
        return self._files[path]

    @cached_property
    def word_changes(self) -> Counter[str]:
        """For each word, how many more times it stands in the changed files and their names than before."""
        return self.count_word_changes(self.paths)

    def count_word_changes(self, paths: Iterable[str]) -> Counter[str]:
        """The same, for some of the changed files."""
        changes: Counter[str] = Counter()
        for path in paths:
            old, new = self.file(path).old, self.file(path).new
            changes.update(re.findall(r"\w+", "\n".join([path, *new]) if new else ""))
            changes.subtract(re.findall(r"\w+", "\n".join([path, *old]) if old else ""))
        return changes


def find_definition(line: str) -> re.Match[str] | None:
    """Where the line starts a function, a class or a test, in any of the usual languages."""
    return _DEFINITION.search(line[:1000])


def indentation(line: str) -> int:
    return len(line) - len(line.lstrip())


def _lines(tree: Tree, path: str) -> list[str]:
    entry = tree.entry(path)
    if entry is None or entry.mode not in (REGULAR, EXECUTABLE):
        return []
    return tree.read(path).decode("utf-8-sig", errors="replace").split("\n")
