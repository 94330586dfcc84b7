"""A file's text as lines, and how to change some of them so that no other byte changes."""

from codecs import BOM_UTF8
from collections.abc import Iterable
from itertools import chain, repeat
from typing import NamedTuple

from patchkiln.patch.errors import PatchError


class Splice(NamedTuple):
    """The lines from `start` up to `stop` give way to `added`, which have no line ends."""

    start: int
    stop: int
    added: list[bytes]


class Lines:
    def __init__(self, data: bytes, *, bom_is_text: bool = False) -> None:
        self.text = data if bom_is_text else data.removeprefix(BOM_UTF8)
        self._original = b"" if bom_is_text else data  # whose BOM is put back
        self._temporary_end = _missing_line_end(self.text)
        self.has_cr = b"\r" in self.text
        self._with_cr = (self.text + self._temporary_end).split(b"\n")[:-1]  # each keeps the CR of its CRLF
        self.bare = [line.removesuffix(b"\r") for line in self._with_cr] if self.has_cr else self._with_cr

    def spliced(
        self, splices: Iterable[Splice], *, ends_as_sent: bool = False, final_newline: bool | None = None
    ) -> bytes:
        """The BOM stays. By default, added lines get the file's line ends, and a lack of a final newline stays too."""
        lines, edited, position = self._with_cr, list[bytes](), 0
        if ends_as_sent and self._temporary_end == b"\r\n":
            lines = [*lines[:-1], lines[-1][:-1]]
        for start, stop, added in sorted(splices, key=lambda splice: splice[:2]):
            edited += lines[position:start]
            edited += added if ends_as_sent else self._with_line_ends(added, start, stop)
            position = stop
        result = b"\n".join([*edited, *lines[position:], b""])
        if final_newline is False or (final_newline is None and self._temporary_end):
            result = result[: -2 if self.has_cr and not ends_as_sent and result.endswith(b"\r\n") else -1]
        return with_bom_of(self._original, result)

    def _with_line_ends(self, added: list[bytes], start: int, stop: int) -> list[bytes]:
        """Give an added line a CR if the line that it replaces has one. With none to replace, follow a neighbour."""
        lines = self._with_cr
        neighbour = lines[max(start - 1, 0)] if lines else b""
        ends = [b"\r" if line.endswith(b"\r") else b"" for line in lines[start:stop] or [neighbour]]
        return [line + end for line, end in zip(added, chain(ends, repeat(ends[-1])), strict=False)]


def with_bom_of(original: bytes, edited: bytes) -> bytes:
    """Put the BOM back, unless the model has: one that was shown the BOM sends it with a new first line."""
    if edited and original.startswith(BOM_UTF8) and (original.startswith(BOM_UTF8 * 2) or edited[:3] != BOM_UTF8):
        return BOM_UTF8 + edited
    return edited


def check_editable(data: bytes, added: Iterable[bytes | bytearray]) -> None:
    if b"\0" in data:
        raise PatchError("It holds NUL bytes (it is binary, or UTF-16), so it cannot be edited as text.")
    if not all(text.isascii() for text in added) and not is_utf8(data):
        raise PatchError("It is not UTF-8, so an edit may add only ASCII text.")


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _missing_line_end(text: bytes) -> bytes:
    """If the last line has no line end, the one to give it during the edit: that of the line before it."""
    if not text or text.endswith(b"\n"):
        return b""
    # A lone CR is content, and must not be taken for the first half of a CRLF.
    return b"\r\n" if text.endswith(b"\r") or text.endswith(b"\r\n", 0, text.rfind(b"\n") + 1) else b"\n"
