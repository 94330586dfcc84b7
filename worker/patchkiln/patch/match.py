"""Find a hunk's old side and its anchors in a file, and explain an old side that is not there.

A line is bytes without its line end, and a position is a line's index, from 0.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from operator import eq, ne
from typing import NamedTuple

from patchkiln.patch.errors import PatchError, one_line, quote
from patchkiln.patch.parse import Hunk

MAX_SEARCHED_BYTES = 4 << 30

_ASCII_FOR: dict[str, str] = {
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-"),
    **dict.fromkeys("\u2018\u2019\u201a\u201b", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f", '"'),
    **dict.fromkeys("\u00a0\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000", " "),
    "\ufeff": "",  # a model that was shown a file's BOM sends it back in line 1
}
# Normalising sorts combining marks in quadratic time, so it is given a word at a time.
_WORD = re.compile(r"\S{1,256}")
_TWO_WORD_BYTES = re.compile(rb"[\w\x80-\xff]{2}")

# Explaining a miss takes a fixed number of scans and comparisons, so it is linear however repetitive the file is.
_CLUES = 6
_POSITIONS_PER_CLUE = 8
_CONTEXT_LINES = 4


class MatchLevel(IntEnum):
    """How strictly lines are compared. Lines that match at one level match at every later one."""

    EXACT = 0
    TRAILING_SPACE = 1
    OUTER_SPACE = 2
    LOOSEST = 3

    @property
    def ignored(self) -> str:
        return ("nothing", "trailing whitespace", "indentation", "whitespace and Unicode variants")[self]

    def normalise(self, lines: list[bytes]) -> list[bytes]:
        """The lines without what this level ignores."""
        if self is MatchLevel.EXACT:
            return lines
        if self is MatchLevel.TRAILING_SPACE:
            return [line.rstrip() for line in lines]
        if self is MatchLevel.OUTER_SPACE:
            return [line.strip() for line in lines]
        return [(line if line.isascii() else _normalise_unicode(line)).strip() for line in lines]


def _normalise_unicode(line: bytes) -> bytes:
    text = line.decode(errors="surrogateescape")
    if not unicodedata.is_normalized("NFC", text):
        text = _WORD.sub(lambda word: unicodedata.normalize("NFC", word[0]), text.translate({0x2000: " ", 0x2001: " "}))
    for typographic, simple in _ASCII_FOR.items():
        text = text.replace(typographic, simple)
    return text.encode(errors="surrogateescape")


class SearchBudget:
    """Caps the text that one batch searches, so that no batch holds a worker for long."""

    def __init__(self) -> None:
        self._spent = 0

    def spend(self, size: int, advice: str) -> None:
        self._spent += size
        if self._spent > MAX_SEARCHED_BYTES:
            raise PatchError(f"This batch's updates search more than {MAX_SEARCHED_BYTES >> 30} GiB of text. {advice}")


class LineIndex:
    """A file's lines as one level compares them, with the positions of those lines that the hunks mention."""

    def __init__(self, lines: list[bytes], mentioned: list[bytes], level: MatchLevel, budget: SearchBudget) -> None:
        self._level, self._budget = level, budget
        self.lines = level.normalise(lines)
        self.positions: dict[bytes, list[int]] = {line: [] for line in level.normalise(mentioned)}
        for position, line in enumerate(self.lines):
            if line in self.positions:
                self.positions[line].append(position)
        self._by_prefix: dict[bytes, list[int]] = {}

    def find(self, old: list[bytes], start: int) -> int | None:
        """The first position from `start` at which an old side matches.

        A match must hold the old side's rarest line, so only the text from that line's next occurrence to its last is
        scanned. Usually that is a few lines. In a repetitive file it can be most of the file, hence the budget.
        """
        wanted = self._level.normalise(old)
        rarest = min(wanted, key=lambda line: len(self.positions[line]))
        positions, depth = self.positions[rarest], wanted.index(rarest)
        upcoming = bisect_left(positions, start + depth)
        if upcoming == len(positions):
            return None
        first, last = positions[upcoming] - depth, positions[-1] - depth
        if first == last:
            return first if self.lines[first : first + len(wanted)] == wanted else None

        begin, end = self._offsets[first], self._offsets[min(last + len(wanted), len(self.lines))] + 1
        found = self._text.find(_between_newlines(wanted), begin, end)
        self._budget.spend(
            (end if found < 0 else found) - begin,
            "The file is very repetitive: send fewer hunks at a time, or write the whole file.",
        )
        return None if found < 0 else bisect_left(self._offsets, found)

    def find_all(self, old: list[bytes], start: int) -> Iterator[int]:
        while (found := self.find(old, start)) is not None:
            yield found
            start = found + 1

    def starting_with(self, prefix: bytes) -> list[int]:
        """The position of each line that starts with `prefix`, unless the prefix ends inside a word there."""
        if prefix not in self._by_prefix:
            found = []
            first = bisect_left(self._sorted_positions, prefix, key=self.lines.__getitem__)
            for rank in range(first, len(self.lines)):
                position = self._sorted_positions[rank]
                if not self.lines[position].startswith(prefix):
                    break
                if not _TWO_WORD_BYTES.match(self.lines[position], len(prefix) - 1):
                    found.append(position)
            self._by_prefix[prefix] = sorted(found)
        return self._by_prefix[prefix]

    @cached_property
    def _text(self) -> bytes:
        return _between_newlines(self.lines)

    @cached_property
    def _offsets(self) -> list[int]:
        """For each position, the offset in `_text` of the LF before that line."""
        return list(accumulate((len(line) + 1 for line in self.lines), initial=0))

    @cached_property
    def _sorted_positions(self) -> list[int]:
        """Every position, in the order of the lines' text."""
        return sorted(range(len(self.lines)), key=self.lines.__getitem__)


def _between_newlines(lines: list[bytes]) -> bytes:
    """An LF on both sides of every line makes a substring search match only whole lines."""
    return b"\n".join([b"", *lines, b""])


class Matcher:
    """Searches one file for the old sides and anchors of one update's hunks."""

    def __init__(self, lines: list[bytes], hunks: Sequence[Hunk], budget: SearchBudget) -> None:
        self.lines, self._budget = lines, budget
        self._mentioned = [line for hunk in hunks for line in (*hunk.anchors, *hunk.old)]
        self._indexes: dict[MatchLevel, LineIndex] = {}

    def index(self, level: MatchLevel) -> LineIndex:
        if level not in self._indexes:
            self._indexes[level] = LineIndex(self.lines, self._mentioned, level, self._budget)
        return self._indexes[level]

    def find(self, old: list[bytes], start: int) -> tuple[int, MatchLevel] | None:
        """The first match from `start`, at the strictest level that has one."""
        for level in MatchLevel:
            position = self.index(level).find(old, start)
            if position is not None:
                return position, level
        return None

    def level_at(self, old: list[bytes], position: int) -> MatchLevel | None:
        """The strictest level at which an old side matches at this very position."""
        here = self.lines[position : position + len(old)]
        return next((level for level in MatchLevel if level.normalise(here) == level.normalise(old)), None)

    def find_anchor(self, anchor: bytes, start: int) -> tuple[int | None, int | None]:
        """The anchor's nearest line before `start`, and its nearest from `start` on.

        Looser ways to match are tried only until one finds a line from `start` on.
        """
        behind = None
        for positions in self._anchor_matches(anchor):
            split = bisect_left(positions, start)
            if split and behind is None:
                behind = positions[split - 1]
            if split < len(positions):
                return behind, positions[split]
        return behind, None

    def _anchor_matches(self, anchor: bytes) -> Iterator[list[int]]:
        """The lines that equal the anchor, then those that equal it loosely, then those that start with it."""
        yield self.index(MatchLevel.EXACT).positions[anchor]
        (loose,) = MatchLevel.LOOSEST.normalise([anchor])
        if loose:
            yield self.index(MatchLevel.LOOSEST).positions[loose]
            yield self.index(MatchLevel.LOOSEST).starting_with(loose)


def describe_miss(matcher: Matcher, old: list[bytes], start: int) -> str:
    """Show the place in the file that is closest to an old side that matches nowhere."""
    if not matcher.lines:
        return "The file is empty."
    lines, wanted = matcher.index(MatchLevel.LOOSEST).lines, MatchLevel.LOOSEST.normalise(old)
    closest = _closest(lines, wanted, _whole_line_clues(wanted), start)
    if closest is None:
        closest = _closest(lines, wanted, _partial_line_clues(wanted), start)
    if closest is None:
        return f"Nothing in the file resembles it. Its first line is {quote(old[0])}."

    agreeing = [*map(ne, wanted, lines[closest : closest + len(wanted)]), True].index(True)
    differing, expected = closest + agreeing, old[agreeing]
    shown = [
        f"{'>' if position == differing else ' '} {position + 1} | {one_line(matcher.lines[position])}"
        for position in range(max(differing - _CONTEXT_LINES, 0), min(differing + _CONTEXT_LINES + 1, len(lines)))
    ]
    if differing >= len(lines):
        cause = f"The file ends there, but the hunk goes on with {quote(expected)}."
    else:
        cause = f"Line {differing + 1} is the first that differs: the hunk has {quote(expected)} there."
    return "\n".join([f"The closest place starts at line {closest + 1}:", *shown, cause])


class _Clue(NamedTuple):
    """A line of the old side, or part of one, to look for in the file."""

    text: bytes
    test: Callable[[bytes, bytes], bool]  # given a line of the file and `text`
    depth: int  # the line's index in the old side


def _whole_line_clues(wanted: list[bytes]) -> list[_Clue]:
    """The longest lines, which tend to be rare, and the first and the last."""
    longest = sorted(dict.fromkeys(wanted), key=len, reverse=True)[: _CLUES - 2]
    return [_Clue(line, eq, wanted.index(line)) for line in dict.fromkeys([*longest, wanted[0], wanted[-1]]) if line]


def _partial_line_clues(wanted: list[bytes]) -> list[_Clue]:
    """Ever shorter beginnings and endings of the longest line."""
    line = max(wanted, key=len)
    depth = wanted.index(line)
    clues: list[_Clue] = []
    for size in (len(line) - 1, len(line) * 3 // 4, len(line) // 2):
        if size > 2:
            clues += _Clue(line[:size], bytes.startswith, depth), _Clue(line[-size:], bytes.endswith, depth)
    return clues


def _closest(lines: list[bytes], wanted: list[bytes], clues: list[_Clue], start: int) -> int | None:
    """Of the positions that the clues point at, the one from which most lines agree. Those from `start` on go first."""
    closest, best = None, -1
    for text, test, depth in clues:
        hits = [position for position, line in enumerate(lines) if test(line, text)]
        split = bisect_left(hits, start)
        for hit in (hits[split:] + hits[:split])[:_POSITIONS_PER_CLUE]:
            position = max(hit - depth, 0)
            score = sum(map(eq, wanted, lines[position : position + len(wanted)]))
            if score > best:
                closest, best = position, score
            if best == len(wanted) - 1:  # a miss can come no closer
                return closest
    return closest
