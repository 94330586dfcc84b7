"""Find a hunk's old side and its anchors in a file, and explain an old side that is not there.

A line is bytes without its line end, and a position is a line's index, from 0.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher
from enum import IntEnum
from functools import cached_property
from itertools import accumulate, islice
from operator import contains, eq, ne
from typing import NamedTuple

from patchkiln.patch.errors import MAX_QUOTE, PatchError, one_line, quote
from patchkiln.text import count

MAX_SEARCHED_BYTES = 4 << 30
MAX_GROWTH_BYTES = 256 << 20
# Work goes by lines as well as by bytes, so a file of very short lines is charged as if they had this length.
_BYTES_PER_LINE = 16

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


def indentation(line: bytes) -> bytes | None:
    """None for a blank line."""
    line = line if line.isascii() else _normalise_unicode(line)
    return line[: -len(text)] if (text := line.lstrip()) else None


def _normalise_unicode(line: bytes) -> bytes:
    text = line.decode(errors="surrogateescape")
    if not unicodedata.is_normalized("NFC", text):
        text = _WORD.sub(lambda word: unicodedata.normalize("NFC", word[0]), text.translate({0x2000: " ", 0x2001: " "}))
    for typographic, simple in _ASCII_FOR.items():
        text = text.replace(typographic, simple)
    return text.encode(errors="surrogateescape")


class SearchBudget:
    """Caps the text that one batch searches, and how far its files grow, so that none holds a worker for long."""

    def __init__(self) -> None:
        self._spent = self._grown = 0

    def spend_on_file(self, data: bytes, advice: str) -> None:
        self.spend(max(len(data), data.count(b"\n") * _BYTES_PER_LINE), advice)

    def grow(self, size: int) -> None:
        if self._grown + size > MAX_GROWTH_BYTES:
            raise PatchError(f"This batch makes its files grow by more than {MAX_GROWTH_BYTES >> 20} MiB.")
        self._grown += size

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

    def __init__(self, lines: list[bytes], mentioned: Iterable[bytes], budget: SearchBudget) -> None:
        """`mentioned` holds every line that will be looked for."""
        self.lines, self._budget = lines, budget
        self._mentioned = list(mentioned)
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
    lines, wanted = matcher.index(MatchLevel.LOOSEST).lines, MatchLevel.LOOSEST.normalise(old)
    closest = _closest(lines, wanted, _whole_line_clues(wanted), start)
    if closest is None:
        closest = _closest(lines, wanted, _partial_line_clues(wanted), start)
    agreeing = [*map(ne, wanted, lines[closest or 0 :][: len(wanted)]), True].index(True)
    return show_difference(matcher.lines, old, closest, agreeing, "the hunk")


def describe_missing_text(lines: list[bytes], old: list[bytes], budget: SearchBudget) -> str:
    """The same for a text that had to match exactly, and whose first and last lines may be parts of lines."""
    matcher = Matcher(lines, old, budget)
    loose_lines, wanted = matcher.index(MatchLevel.LOOSEST).lines, MatchLevel.LOOSEST.normalise(old)
    loose = matcher.find(old, 0)
    closest = loose[0] if loose else None
    if closest is None and len(old) == 1:
        closest = _most_like(loose_lines, wanted[0])
    for clues in (_whole_line_clues(wanted), _partial_line_clues(wanted)):
        if closest is None:
            closest = _closest(loose_lines, wanted, [clue._replace(test=contains) for clue in clues], 0)
    tests: list[Callable[[bytes, bytes], bool]]
    tests = [bytes.endswith, *[eq] * (len(old) - 2), bytes.startswith] if old[1:] else [contains]
    agree = [test(line, ours) for test, line, ours in zip(tests, lines[closest or 0 :], old, strict=False)]
    if len(agree) == len(old) and all(agree) and closest is not None:
        return f"It is at line {closest + 1} but for its last newline, which the file does not have there."
    ignoring = f"It matches only when ignoring {loose[1].ignored}. " if loose else ""
    return ignoring + show_difference(lines, old, closest, [*agree, False].index(False), "your text")


def show_difference(lines: list[bytes], old: list[bytes], closest: int | None, agreeing: int, sent: str) -> str:
    """The file's numbered lines around the first that differs from `old`, of which `agreeing` lines come before."""
    if not lines:
        return "The file is empty."
    if closest is None:
        return f"Nothing in the file resembles it. Its first line is {quote(old[0])}."
    differing, expected = closest + agreeing, old[agreeing]
    shown = [
        f"{'>' if position == differing else ' '} {position + 1} | {one_line(lines[position])}"
        for position in range(max(differing - _CONTEXT_LINES, 0), min(differing + _CONTEXT_LINES + 1, len(lines)))
    ]
    if differing >= len(lines):
        cause = f"The file ends there, but {sent} goes on with {quote(expected)}."
    else:
        cause = f"Line {differing + 1} is the first that differs: {sent} has {quote(expected)} there."
        cause += _unseen_difference(lines[differing], expected)
    return "\n".join([f"The closest place starts at line {closest + 1}:", *shown, cause])


def _indented_by(line: bytes) -> str:
    indent = indentation(line) or b""
    counts = [count(indent.count(char), name) for char, name in ((b"\t", "tab"), (b" ", "space")) if char in indent]
    return " and ".join(counts) or "nothing"


def _unseen_difference(line: bytes, expected: bytes) -> str:
    """Spell out a difference in indentation, or one past the point where long lines are cut."""
    if line.strip() == expected.strip() and _indented_by(line) != _indented_by(expected):
        return f" The file's line is indented by {_indented_by(line)}, not by {_indented_by(expected)}."
    start = line.find(expected[:20])
    same = [*map(ne, line[max(start, 0) :], expected), True].index(True)
    if start < 0 or start + same < MAX_QUOTE - 20:
        return ""
    before, theirs, ours = expected[max(same - 30, 0) : same], line[start + same :][:40], expected[same : same + 40]
    return f" After {quote(before)}, the file goes on with {quote(theirs)}, not {quote(ours)}."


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
    for size in (len(line) - 1, len(line) * 3 // 4, len(line) // 2, min(len(line) // 3, 40)):
        if size > 2:
            clues += _Clue(line[:size], bytes.startswith, depth), _Clue(line[-size:], bytes.endswith, depth)
    return clues


def _most_like(lines: list[bytes], text: bytes) -> int | None:
    """Of the first few lines that hold the text or one of its ends, the one that is most like it."""
    parts = [text, *(clue.text for clue in _partial_line_clues([text]))]
    holding = ((at for at, line in enumerate(lines) if part in line) for part in parts)
    hits = [at for found in holding for at in islice(found, _POSITIONS_PER_CLUE)]

    def likeness(at: int) -> tuple[bool, float]:
        return text in lines[at], SequenceMatcher(None, text[:MAX_QUOTE], lines[at][:MAX_QUOTE]).ratio()

    return max(hits, key=likeness, default=None)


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
