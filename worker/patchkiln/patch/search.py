"""Find old sides and anchors in a file, at each level.

A scan in C is the quickest way to answer one question, but a scan for each of thousands of hunks would be quadratic.
So after `_FEW` scans that did not move the cursor forward, or with more anchors than that, an index answers instead.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

from patchkiln.patch.hunks import Hunk
from patchkiln.patch.levels import Level
from patchkiln.patch.lines import Lines
from patchkiln.patch.occurrences import first_and_last
from patchkiln.patch.sieve import Sieve

_FEW = 40
_INSIDE_WORD = re.compile(rb"[\w\x80-\xff]{2}")


class View:
    """A file as one level sees it. Positions, taken and given, are those of the exact text."""

    def __init__(self, exact: Lines, level: Level, hunks: Sequence[Hunk], sieve: Sieve) -> None:
        self.level, self._exact, self._hunks, self._sieve = level, exact, hunks, sieve
        self._idle_scans = 0
        self._starting: dict[bytes, list[int]] = {}

    @cached_property
    def lines(self) -> Lines:
        return Lines(self.level.fold(self._exact.data)) if self.level else self._exact

    def find(self, old: bytes, start: int) -> int | None:
        """The first place at or after `start` where an old side matches."""
        if self._idle_scans >= _FEW and not self.occurs(old, start):
            return None
        found = self._first(old, start)
        self._idle_scans += found is None
        return found

    def occurs(self, old: bytes, start: int) -> bool:
        if self._idle_scans >= _FEW:
            return self._spans[self.level.fold(old)][1] >= self._exact.index(start)
        self._idle_scans += 1
        return self._first(old, start) is not None

    def recurs(self, old: bytes, position: int) -> bool:
        """Whether an old side that matches at `position` matches further on too."""
        return not self._has_unique_line(old) and self.occurs(old, self._exact.after(position))

    def only_at(self, old: bytes, position: int) -> bool:
        """Whether a match at `position` is the only one in the whole file."""
        if self._idle_scans >= _FEW:
            first, last = self._spans[self.level.fold(old)]
            return first == last
        return self._first(old, 0) == position and not self.occurs(old, self._exact.after(position))

    def matches(self, old: bytes, start: int) -> Iterator[int]:
        while (found := self.find(old, start)) is not None:
            yield found
            start = self._exact.after(found)

    def starting_with(self, prefix: bytes) -> list[int]:
        """Every line that starts with `prefix`, where that does not end inside a word."""
        if prefix not in self._starting:
            found = self._look_up(prefix) if self._has_many_anchors else self._scan(prefix)
            data, size = self.lines.data, len(prefix)
            self._starting[prefix] = sorted(
                self.lines.carry(position, self._exact)
                for position in found
                if not _INSIDE_WORD.match(data, position + size)
            )
        return self._starting[prefix]

    def _first(self, old: bytes, start: int) -> int | None:
        exact = self._exact
        if not self.level:
            return None if (found := exact.data.find(b"\n" + old, start)) < 0 else found
        wanted = self.level.fold(old)
        if (indexes := self._sieve.indexes(b"\n" + Level.LOOSEST.fold(old))) is not None:
            for index in indexes[bisect_left(indexes, start, key=exact.position) :]:
                if self.level.fold(exact.read(index, old.count(b"\n"))) == wanted:
                    return exact.position(index)
            return None
        found = self.lines.data.find(b"\n" + wanted, exact.carry(start, self.lines))
        return None if found < 0 else self.lines.carry(found, exact)

    def _has_unique_line(self, old: bytes) -> bool:
        return len(self._hunks) > _FEW and not self._unique_lines.isdisjoint(self.level.fold(old).split(b"\n")[:-1])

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
    def _has_many_anchors(self) -> bool:
        return sum(len(hunk.anchors) for hunk in self._hunks) > _FEW

    @cached_property
    def _unique_lines(self) -> set[bytes]:
        """The lines of old sides that the file has just once."""
        wanted = set(self.level.fold(b"".join(hunk.old for hunk in self._hunks)).split(b"\n"))
        counts = Counter(filter(wanted.__contains__, self.lines.data.split(b"\n")))
        return {line for line, count in counts.items() if count == 1}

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
    """A file's views, one for each level."""

    def __init__(self, exact: Lines, hunks: Sequence[Hunk]) -> None:
        self.exact, self.sieve = exact, Sieve(exact)
        self.views = {level: View(exact, level, hunks, self.sieve) for level in Level}

    def find(self, old: bytes, start: int) -> tuple[int, Level] | None:
        """The first match from `start`, at the strictest level that has one."""
        if (found := self.views[Level.EXACT].find(old, start)) is not None:
            return found, Level.EXACT
        if (loosest := self.views[Level.LOOSEST].find(old, start)) is None:
            return None
        level = self.level_at(old, loosest) or Level.LOOSEST
        for stricter in (Level.TRAILING_SPACE, Level.OUTER_SPACE):
            if stricter < level and self.recurs(old, loosest, stricter):
                return next(self.views[stricter].matches(old, loosest)), stricter
        return loosest, level

    def recurs(self, old: bytes, position: int, level: Level) -> bool:
        """Whether an old side that was found at `position` matches further on at `level`."""
        if level is Level.EXACT:
            return self.views[level].recurs(old, position)
        # What the loosest level does not find, no level does, so the levels between seldom need a view.
        if not self.views[Level.LOOSEST].recurs(old, position):
            return False
        return level is Level.LOOSEST or self.views[level].occurs(old, self.exact.after(position))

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
        yield self.views[Level.EXACT].starting_with(anchor + b"\n")
        if folded := Level.LOOSEST.fold(anchor):
            yield self.views[Level.LOOSEST].starting_with(folded + b"\n")
            yield self.views[Level.LOOSEST].starting_with(folded)
