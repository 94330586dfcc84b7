"""A command's output, kept within a limit."""

from collections.abc import Callable

from patchkiln_sandbox.api import Messages

MAX_MESSAGE = 1 << 16


class Output:
    """Keeps the first and last `limit / 2` bytes, and passes the first `limit` bytes on as they come."""

    def __init__(
        self, limit: int, on_output: Callable[[bytes], None] | None = None, messages: Messages | None = None
    ) -> None:
        self._limit = limit
        self._on_output, self._messages = on_output, messages
        self._kept = bytearray()
        self._held = b""  # what may be the start of a message
        self._total = 0

    def add(self, data: bytes) -> None:
        if self._messages:
            data = self._take_messages(self._held + data, self._messages)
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

    def _take_messages(self, data: bytes, messages: Messages) -> bytes:
        mark, log = messages.mark, []
        while (start := data.find(mark)) >= 0 and (end := data.find(b"\n", start)) >= 0:
            messages.receive(data[start + len(mark) : end])
            log.append(data[:start])
            data = data[end + 1 :]
        if start < 0:
            start = data.rfind(mark[:1], -len(mark))
        is_held = start >= 0 and mark.startswith(data[start : start + len(mark)]) and len(data) - start <= MAX_MESSAGE
        self._held = data[start:] if is_held else b""
        return b"".join(log) + data[: len(data) - len(self._held)]
