"""Explain an old side that matches nowhere, by showing the closest place in the file."""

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
    exact, loose = search.exact, search.view(Level.LOOSEST).lines
    if not exact.end:
        return "The file is empty."
    as_sent, wanted = old.split(b"\n"), Level.LOOSEST.fold(old).split(b"\n")[:-1]
    origin = exact.carry(start, loose)
    closest = _closest(loose, wanted, _whole_lines(wanted), origin)
    if closest is None:
        closest = _closest(loose, wanted, _parts_of_lines(wanted), origin)
    if closest is None:
        return f"Nothing in the file resembles it. Its first line is {quote(as_sent[0])}."
    differs = [*map(ne, wanted, _read(loose, closest, len(wanted))), True].index(True)
    culprit, expected = closest + differs, as_sent[differs]
    first = max(culprit - _CONTEXT, 0)
    shown = [
        f"{'>' if index == culprit else ' '} {index + 1} | {printable(line)}"
        for index, line in enumerate(_read(exact, first, culprit - first + _CONTEXT + 1), first)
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


def _closest(loose: Lines, wanted: list[bytes], clues: dict[bytes, int], origin: int) -> int | None:
    """The index of the line, among those that the clues point at, from which most lines agree."""
    closest, best = None, -1
    for clue, depth in clues.items():
        for found in islice(_around(loose.data, clue, origin), _PLACES_PER_CLUE):
            index = max(loose.index(found + 1) - 1 - depth, 0)
            if (score := sum(map(eq, wanted, _read(loose, index, len(wanted))))) > best:
                closest, best = index, score
            if best == len(wanted) - 1:  # a miss can come no closer
                return closest
    return closest


def _around(data: bytes, clue: bytes, origin: int) -> Iterator[int]:
    for position, stop in ((origin, len(data)), (0, origin + len(clue) - 1)):
        while (position := data.find(clue, position, stop)) >= 0:
            yield position
            position += 1


def _read(lines: Lines, index: int, count: int) -> list[bytes]:
    start = lines.position(index)
    return lines.between(start, lines.after(start, count)).split(b"\n")[:-1]
