"""Answer a loose search from the few lines that hold its longest line, since folding a whole file is slow."""

from functools import cached_property

from patchkiln.patch.levels import Level, plain
from patchkiln.patch.lines import Lines

# Past either of these, it is cheaper to fold the file.
_MAX_CLUES = 20
_MAX_LINES_PER_CLUE = 32


class Sieve:
    def __init__(self, exact: Lines) -> None:
        self._exact = exact
        self._holding: dict[bytes, list[int] | None] = {}
        self._answers: dict[bytes, list[int] | None] = {}

    def indexes(self, needle: bytes) -> list[int] | None:
        """Each line where `needle` begins in the file folded to the loosest level, or None if that is not quickly told.

        An LF at either end of the needle ties it to the edge of a line.
        """
        if needle not in self._answers:
            self._answers[needle] = self._sift(needle)
        return self._answers[needle]

    def _sift(self, needle: bytes) -> list[int] | None:
        parts = needle.removeprefix(b"\n").removesuffix(b"\n").split(b"\n")
        clue = max(parts, key=len)
        if clue not in self._holding and len(self._holding) < _MAX_CLUES:
            self._holding[clue] = self._lines_holding(clue)
        if (holding := self._holding.get(clue)) is None:
            return None
        depth = parts.index(clue)
        return [
            index - depth
            for index in holding
            if index >= depth and needle in b"\n" + Level.OUTER_SPACE.fold(self._plain.read(index - depth, len(parts)))
        ]

    def _lines_holding(self, clue: bytes) -> list[int] | None:
        lines, position = self._plain, 0
        found: list[int] = []
        while position < lines.end and (hit := lines.data.find(clue, position + 1)) >= 0:
            if len(found) == _MAX_LINES_PER_CLUE:
                return None
            found.append(hit)
            position = lines.data.find(b"\n", hit)
        return [lines.index(hit) - 1 for hit in found]

    @cached_property
    def _plain(self) -> Lines:
        data = plain(self._exact.data)
        return self._exact if data == self._exact.data else Lines(data)
