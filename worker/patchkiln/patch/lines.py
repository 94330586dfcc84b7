"""Lines kept in one buffer, so that searching and copying run in C."""

from bisect import bisect_left
from functools import cached_property
from itertools import accumulate

_CHUNK = 1024


class Lines:
    """A *position* is the offset of the LF before a line. `data` opens with an extra LF, so line 0 has one too."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.end = len(data) - 1  # the position after the last line

    def between(self, start: int, stop: int) -> bytes:
        return self.data[start + 1 : stop + 1]

    def read(self, index: int, count: int) -> bytes:
        start = self.position(index)
        return self.between(start, self.after(start, count))

    def holds(self, lines: bytes, position: int) -> bool:
        return self.data.startswith(lines, position + 1)

    def after(self, position: int, lines: int = 1) -> int:
        """The position so many lines on, or the end."""
        if lines > 16:
            return self.position(self.index(position) + lines)
        for _ in range(lines):
            position = self.data.find(b"\n", position + 1)
            if position < 0:
                return self.end
        return position

    def index(self, position: int) -> int:
        """The number of lines before a position."""
        chunk = position // _CHUNK
        return self._before_chunk[chunk] + self.data.count(b"\n", chunk * _CHUNK, position)

    def position(self, index: int) -> int:
        if index >= self.count:
            return self.end
        chunk = bisect_left(self._before_chunk, index + 1) - 1
        text = self.data[chunk * _CHUNK : (chunk + 1) * _CHUNK]
        rest = text.split(b"\n", index + 1 - self._before_chunk[chunk])[-1]
        return chunk * _CHUNK + len(text) - len(rest) - 1

    def carry(self, position: int, other: "Lines") -> int:
        """The position of the same line in another spelling of these lines."""
        return position if other is self else other.position(self.index(position))

    @property
    def count(self) -> int:
        return self._before_chunk[-1] - 1

    @cached_property
    def _before_chunk(self) -> list[int]:
        counts = (self.data.count(b"\n", start, start + _CHUNK) for start in range(0, len(self.data), _CHUNK))
        return list(accumulate(counts, initial=0))
