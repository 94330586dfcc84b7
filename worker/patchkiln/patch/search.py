"""Find old sides and anchors in a file, at each level.

A scan in C is the quickest way to answer one question, but a scan for each of thousands of hunks would be quadratic.
So past `_FEW` hunks or anchors, an index built in one pass answers whatever would not move the cursor forward.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property

from patchkiln.patch.hunks import Hunk
from patchkiln.patch.levels import Level
from patchkiln.patch.lines import Lines
from patchkiln.patch.occurrences import first_and_last

_FEW = 40
_INSIDE_WORD = re.compile(rb"[\w\x80-\xff]{2}")


class View:
    """A file as one level sees it. Positions, taken and given, are those of the exact text."""

    def __init__(self, exact: Lines, level: Level, hunks: Sequence[Hunk]) -> None:
        self.level, self._exact, self._hunks = level, exact, hunks
        self.lines = exact if level is Level.EXACT else Lines(level.fold(exact.data))
        self._crowded = len(hunks) > _FEW or sum(len(hunk.anchors) for hunk in hunks) > _FEW
        self._starting: dict[bytes, list[int]] = {}

    def find(self, old: bytes, start: int) -> int | None:
        """The first place at or after `start` where an old side matches."""
        if self._crowded and not self.occurs(old, start):
            return None
        found = self.lines.data.find(b"\n" + self.level.fold(old), self._exact.carry(start, self.lines))
        return None if found < 0 else self.lines.carry(found, self._exact)

    def occurs(self, old: bytes, start: int) -> bool:
        if self._crowded:
            return self._spans[self.level.fold(old)][1] >= self._exact.index(start)
        return self.find(old, start) is not None

    def only_at(self, old: bytes, position: int) -> bool:
        """Whether a match at `position` is the only one in the whole file."""
        if self._crowded:
            first, last = self._spans[self.level.fold(old)]
            return first == last
        return self.find(old, 0) == position and not self.occurs(old, self._exact.after(position))

    def matches(self, old: bytes, start: int) -> Iterator[int]:
        while (found := self.find(old, start)) is not None:
            yield found
            start = self._exact.after(found)

    def starting_with(self, prefix: bytes) -> list[int]:
        """Every line that starts with `prefix`, where that does not end inside a word."""
        if prefix not in self._starting:
            found = self._look_up(prefix) if self._crowded else self._scan(prefix)
            data, size = self.lines.data, len(prefix)
            self._starting[prefix] = sorted(
                self.lines.carry(position, self._exact)
                for position in found
                if not _INSIDE_WORD.match(data, position + size)
            )
        return self._starting[prefix]

    def _scan(self, prefix: bytes) -> Iterator[int]:
        position, needle = -1, b"\n" + prefix
        while (position := self.lines.data.find(needle, position + 1)) >= 0:
            yield position

    def _look_up(self, prefix: bytes) -> Iterator[int]:
        texts, order = self._sorted
        for rank in range(bisect_left(order, prefix, key=texts.__getitem__), len(order)):
            if not texts[order[rank]].startswith(prefix):
                return
            yield self.lines.position(order[rank])

    @cached_property
    def _sorted(self) -> tuple[list[bytes], list[int]]:
        texts = [line + b"\n" for line in self.lines.data.split(b"\n")[1:-1]]
        return texts, sorted(range(len(texts)), key=texts.__getitem__)

    @cached_property
    def _spans(self) -> dict[bytes, tuple[int, int]]:
        olds = {hunk.old for hunk in self._hunks}
        olds |= {old[:-1] for old in olds if old.endswith(b"\n\n")}
        return first_and_last(map(self.level.fold, olds), self.lines.data[1:])


class Search:
    """A file's views, each built when it is first needed."""

    def __init__(self, exact: Lines, hunks: Sequence[Hunk]) -> None:
        self.exact, self._hunks = exact, hunks
        self._views: dict[Level, View] = {}

    def view(self, level: Level) -> View:
        if level not in self._views:
            self._views[level] = View(self.exact, level, self._hunks)
        return self._views[level]

    def find(self, old: bytes, start: int) -> tuple[int, Level] | None:
        """The first match from `start`, at the strictest level that has one."""
        if (found := self.view(Level.EXACT).find(old, start)) is not None:
            return found, Level.EXACT
        if (loosest := self.view(Level.LOOSEST).find(old, start)) is None:
            return None
        level = self.level_at(old, loosest) or Level.LOOSEST
        for stricter in (Level.TRAILING_SPACE, Level.OUTER_SPACE):
            if stricter < level and self.recurs(old, loosest, stricter):
                return next(self.view(stricter).matches(old, loosest)), stricter
        return loosest, level

    def recurs(self, old: bytes, position: int, level: Level) -> bool:
        """Whether an old side matches again, past the line at `position`."""
        start = self.exact.after(position)
        # What the loosest level does not find, no level does, so the levels between seldom need a view.
        if Level.EXACT < level < Level.LOOSEST and not self.view(Level.LOOSEST).occurs(old, start):
            return False
        return self.view(level).occurs(old, start)

    def level_at(self, old: bytes, position: int) -> Level | None:
        """The strictest level at which an old side matches just here."""
        here = self.exact.between(position, self.exact.after(position, old.count(b"\n")))
        return next((level for level in Level if level.fold(here) == level.fold(old)), None)

    def loose_match_between(self, old: bytes, start: int, match: int) -> int | None:
        """The first match at any level that begins from `start` and before `match`."""
        stop = self.exact.after(match, old.count(b"\n") - 1)
        stretch = Level.LOOSEST.fold(self.exact.data[start : stop + 1])
        found = stretch.find(b"\n" + Level.LOOSEST.fold(old))
        return None if found < 0 else self.exact.after(start, stretch.count(b"\n", 0, found))

    def anchor(self, anchor: bytes, start: int) -> tuple[int | None, int | None]:
        """An anchor's nearest lines behind `start` and ahead. A looser one behind yields to a stricter one ahead."""
        behind = None
        for positions in self._anchor_lines(anchor):
            split = bisect_left(positions, start)
            if split and behind is None:
                behind = positions[split - 1]
            if split < len(positions):
                return behind, positions[split]
        return behind, None

    def _anchor_lines(self, anchor: bytes) -> Iterator[list[int]]:
        yield self.view(Level.EXACT).starting_with(anchor + b"\n")
        if folded := Level.LOOSEST.fold(anchor):
            yield self.view(Level.LOOSEST).starting_with(folded + b"\n")
            yield self.view(Level.LOOSEST).starting_with(folded)
