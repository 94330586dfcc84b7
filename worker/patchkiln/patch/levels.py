"""The four levels at which lines match. Each rewrites whole lines and keeps their number."""

import re
import unicodedata
from enum import IntEnum

_ASCII_FOR = {
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-"),
    **dict.fromkeys("\u2018\u2019\u201a\u201b", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f", '"'),
    **dict.fromkeys("\u00a0\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u205f\u3000", " "),
    "\ufeff": "",  # a model that was shown a file's BOM sends it back in line 1
}
# Normalising sorts combining marks in quadratic time, so it is given a word at a time.
_WORD = re.compile(r"\S{1,256}")
_BLOCK = 8192


class Level(IntEnum):
    EXACT = 0  # the only one that is false
    TRAILING_SPACE = 1
    OUTER_SPACE = 2
    LOOSEST = 3

    @property
    def ignored(self) -> str:
        return ("nothing", "trailing whitespace", "indentation", "whitespace and Unicode variants")[self]

    def fold(self, lines: bytes) -> bytes:
        if not self:
            return lines
        if self is Level.LOOSEST:
            lines = plain(lines)
        return b"\n".join(map(bytes.rstrip if self is Level.TRAILING_SPACE else bytes.strip, lines.split(b"\n")))


def plain(lines: bytes) -> bytes:
    """Fold Unicode variants. It goes a block at a time, because most of a file that has some is still ASCII."""
    if lines.isascii():
        return lines
    blocks, start = [], 0
    while start < len(lines):
        block = lines[start : lines.find(b"\n", start + _BLOCK) + 1 or None]
        blocks.append(block if block.isascii() else _plain_block(block))
        start += len(block)
    return b"".join(blocks)


def _plain_block(block: bytes) -> bytes:
    text = block.decode(errors="surrogateescape")
    if not unicodedata.is_normalized("NFC", text):
        text = _WORD.sub(lambda word: unicodedata.normalize("NFC", word[0]), text.translate({0x2000: " ", 0x2001: " "}))
    for typographic, simple in _ASCII_FOR.items():
        text = text.replace(typographic, simple)
    return text.encode(errors="surrogateescape")
