"""Read a batch that comes as text: JSON, JSON Lines, an envelope or a unified diff."""

import json
import re
from base64 import b64encode
from collections.abc import Iterator

from patchkiln.errors import BadRequest
from patchkiln.intake.limits import check_bytes, utf8_size
from patchkiln.patch.errors import quote

_VISIBLE = re.compile(r"[^\s\ufeff]")
# Whichever comes first decides, since either kind of patch may quote the other.
_PATCH_START = re.compile(
    r"^(?:(?P<unified>diff --git |--- .*\n\+\+\+ |From [0-9a-f]{40,64} )|[ \t]*\*\*\* (?:Begin Patch|\w+ File:))",
    re.MULTILINE,
)


def read_text(source: str | bytes) -> Iterator[object]:
    check_bytes(len(source) if isinstance(source, bytes) else utf8_size(source))
    try:
        text = source if isinstance(source, str) else source.decode(json.detect_encoding(source), "surrogateescape")
        text = text.removeprefix("\ufeff")
        data = text.encode(errors="surrogateescape")
    except UnicodeError as error:
        raise BadRequest(f"The batch is not valid Unicode text: {error}.") from None
    if not (first := _VISIBLE.search(text)):
        return
    is_json = first[0] in '{["'
    start = None if is_json else _PATCH_START.search(text)
    if start and "\r" in text and "\n" not in text:
        raise BadRequest("The lines of the batch end in a lone CR. Save it with LF or CRLF.")
    if start and start["unified"]:
        # A diff holds its files' own bytes, whatever their encoding.
        yield {"type": "unified_diff", "base64": b64encode(data).decode()}
        return
    try:
        data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadRequest(f"Line {line} of the batch is not UTF-8. Save it as UTF-8.") from None
    if is_json:
        yield from _json_values(text)
    elif start:
        yield {"type": "envelope", "patch": text}
    else:
        found = quote(text[first.start() : first.start() + 60].partition("\n")[0])
        raise BadRequest(f"The batch is not JSON, a `*** Begin Patch` envelope or a unified diff. It starts {found}.")


def _json_values(text: str) -> Iterator[object]:
    decoder, position = json.JSONDecoder(), 0
    while start := _VISIBLE.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"The batch is not valid JSON: {error}.") from None
        yield value
