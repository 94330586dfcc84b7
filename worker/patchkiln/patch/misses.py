"""Explain an old side that matches nowhere, by showing the closest place in the file."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice
from operator import eq, ne

from patchkiln.patch.errors import printable, quote
from patchkiln.patch.levels import Level
from patchkiln.patch.lines import Lines
from patchkiln.patch.search import Search

# A fixed number of scans and comparisons keeps a miss linear, however repetitive the file.
_CLUES = 6
_PLACES_PER_CLUE = 8
_CONTEXT = 4


def describe_miss(search: Search, old: bytes, start: int) -> str:
    exact = search.exact
    if not exact.end:
        return "The file is empty."
    as_sent, wanted = old.split(b"\n"), Level.LOOSEST.fold(old).split(b"\n")[:-1]
    closest = _closest(search, wanted, _whole_lines(wanted), start)
    if closest is None:
        closest = _closest(search, wanted, _parts_of_lines(wanted), start)
    if closest is None:
        return f"Nothing in the file resembles it. Its first line is {quote(as_sent[0])}."
    differs = [*map(ne, wanted, _read(exact, closest, len(wanted), Level.LOOSEST)), True].index(True)
    culprit, expected = closest + differs, as_sent[differs]
    first = max(culprit - _CONTEXT, 0)
    shown = [
        f"{'>' if index == culprit else ' '} {index + 1} | {printable(line)}"
        for index, line in enumerate(_read(exact, first, culprit - first + _CONTEXT + 1, Level.EXACT), first)
    ]
    if culprit >= exact.count:
        verdict = f"The file ends there, but the hunk goes on with {quote(expected)}."
    else:
        verdict = f"Line {culprit + 1} is the first that differs: the hunk has {quote(expected)} there."
    return "\n".join([f"The closest place starts at line {closest + 1}:", *shown, verdict])


def _whole_lines(wanted: list[bytes]) -> dict[bytes, int]:
    """What to look for, and how far into the old side it is. Long lines tend to be rare."""
    distinct = sorted(dict.fromkeys(wanted), key=len, reverse=True)
    clues = dict.fromkeys([*distinct[: _CLUES - 2], wanted[0], wanted[-1]])
    return {b"\n" + line + b"\n": wanted.index(line) for line in clues if line}


def _parts_of_lines(wanted: list[bytes]) -> dict[bytes, int]:
    line = max(wanted, key=len)
    sizes = [size for size in (len(line) - 1, len(line) * 3 // 4, len(line) // 2) if size > 2]
    return {part: wanted.index(line) for size in sizes for part in (b"\n" + line[:size], line[-size:] + b"\n")}


def _closest(search: Search, wanted: list[bytes], clues: dict[bytes, int], start: int) -> int | None:
    """The index of the line, among those that the clues point at, from which most lines agree."""
    closest, best = None, -1
    for clue, depth in clues.items():
        for found in islice(_around(search, clue, start), _PLACES_PER_CLUE):
            index = max(found - depth, 0)
            if (score := sum(map(eq, wanted, _read(search.exact, index, len(wanted), Level.LOOSEST)))) > best:
                closest, best = index, score
            if best == len(wanted) - 1:  # a miss can come no closer
                return closest
    return closest


def _around(search: Search, clue: bytes, start: int) -> Iterator[int]:
    """The indexes of the lines that hold a clue, from `start` to the end and then from the top."""
    if (indexes := search.sieve.indexes(clue)) is not None:
        split = bisect_left(indexes, search.exact.index(start))
        yield from indexes[split:] + indexes[:split]
        return
    loose = search.views[Level.LOOSEST].lines
    origin = search.exact.carry(start, loose)
    for position, stop in ((origin, len(loose.data)), (0, origin + len(clue) - 1)):
        while (position := loose.data.find(clue, position, stop)) >= 0:
            yield loose.index(position + 1) - 1
            position += 1


def _read(lines: Lines, index: int, count: int, level: Level) -> list[bytes]:
    return level.fold(lines.read(index, count)).split(b"\n")[:-1]
