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


class Level(IntEnum):
    EXACT = 0
    TRAILING_SPACE = 1
    OUTER_SPACE = 2
    LOOSEST = 3

    @property
    def ignored(self) -> str:
        return ("nothing", "trailing whitespace", "indentation", "whitespace and Unicode variants")[self]

    def fold(self, lines: bytes) -> bytes:
        if self is Level.EXACT:
            return lines
        if self is Level.LOOSEST and not lines.isascii():
            lines = _plain(lines.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        return b"\n".join(map(bytes.rstrip if self is Level.TRAILING_SPACE else bytes.strip, lines.split(b"\n")))


def _plain(text: str) -> str:
    if not unicodedata.is_normalized("NFC", text):
        text = _WORD.sub(lambda word: unicodedata.normalize("NFC", word[0]), text.translate({0x2000: " ", 0x2001: " "}))
    for typographic, plain in _ASCII_FOR.items():
        text = text.replace(typographic, plain)
    return text
