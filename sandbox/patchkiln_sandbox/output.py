"""A command's output, kept within a limit."""

from collections.abc import Callable


class Output:
    """Keeps the first and last `limit / 2` bytes, and passes the first `limit` bytes on as they come."""

    def __init__(self, limit: int, on_output: Callable[[bytes], None] | None = None) -> None:
        self._limit = limit
        self._on_output = on_output
        self._kept = bytearray()
        self._total = 0

    def add(self, data: bytes) -> None:
        if self._on_output and data and self._total < self._limit:
            self._on_output(data[: self._limit - self._total])
        self._total += len(data)
        self._kept += data
        if (excess := len(self._kept) - self._limit) > 0:
            del self._kept[self._limit // 2 : self._limit // 2 + excess]

    def text(self) -> str:
        kept, middle = bytes(self._kept), self._limit // 2
        if self._total > self._limit:
            kept = kept[:middle] + f"\n[... {self._total - self._limit:,} bytes cut ...]\n".encode() + kept[middle:]
        return kept.decode(errors="replace")
