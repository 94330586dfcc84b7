"""Cut a V4A envelope into one section for each file.

envelope = "*** Begin Patch" section+ "*** End Patch"
section  = "*** Add File: " PATH body | "*** Delete File: " PATH
         | "*** Update File: " PATH ["*** Move to: " PATH] body
"""

import re
from typing import NamedTuple

from patchkiln.patch.errors import PatchError, quote
from patchkiln.patch.paths import clean_path

BEGIN = b"*** Begin Patch"
END = b"*** End Patch"

_HEADER = re.compile(rb"\n([ \t]*)\*\*\* (Add|Delete|Update) File:(.*)")
_MOVE = re.compile(rb"\*\*\* Move to:(.*)\n")
_HEREDOC = re.compile(rb"""(?:apply_?patch[ \t]*)?<<-?[ \t]*(['"]?)(\w+)\1[ \t]*\n""")


class Section(NamedTuple):
    action: str  # "Add", "Delete" or "Update"
    path: str
    body: bytes = b""  # whole lines, each ending in LF
    move_to: str | None = None


def parse_envelope(patch: str) -> list[Section]:
    text = _without_heredoc(_lines(patch).strip())
    first, last = text.partition(b"\n")[0], text.rpartition(b"\n")[2]
    if first.strip() != BEGIN:
        raise _broken(f"The patch must start with the line `*** Begin Patch`, not {quote(first)}.", text)
    if last.strip() != END:
        raise _broken(
            f"The patch must end with the line `*** End Patch`, not {quote(last)}. It may have been cut short.", text
        )
    inside = text[len(first) : -len(last)]
    headers: list[re.Match[bytes]] = []
    for header in _HEADER.finditer(inside):
        is_keep_line = headers and headers[-1][2] == b"Update" and header[1].startswith(b" ")
        if not is_keep_line:
            headers.append(header)
    starts = [*(header.start() + 1 for header in headers), len(inside)]
    if (stray := inside[: starts[0]].strip()) or not headers:
        found = quote(stray.partition(b"\n")[0] or END)
        raise _broken(
            f"Expected `*** Add File: PATH`, `*** Update File: PATH` or `*** Delete File: PATH`, not {found}.", text
        )
    return [_section(header, inside[header.end() + 1 : end]) for header, end in zip(headers, starts[1:], strict=True)]


def parse_operation(action: str, path: str, diff: str, move_to: str | None = None) -> Section:
    """A single operation as a section. Its diff may close with the end marker, or be a whole envelope for its path."""
    body = _lines(diff)
    if not body.lstrip().startswith(BEGIN) or (body.startswith(b" ") and not body.rstrip().endswith(b"\n" + END)):
        before, newline, last = body.rstrip().rpartition(b"\n")
        return Section(action, path, before + newline if last == END else body, move_to)
    inner, *others = parse_envelope(diff)
    moves = {clean_path(target) for target in (move_to, inner.move_to) if target is not None}
    if others or inner.action != action or clean_path(inner.path) != clean_path(path) or len(moves) > 1:
        raise PatchError(
            f"The diff for {quote(path)} is an envelope that does more than this operation says, or something else. "
            "Send one operation for each file, with no `***` headers in its diff."
        )
    return inner._replace(move_to=moves.pop() if moves else None)


def count_sections(patch: str) -> int:
    """How many operations an envelope holds, without parsing it."""
    return sum(patch.count(f"*** {action} File:") for action in ("Add", "Delete", "Update"))


def _lines(text: str) -> bytes:
    data = text.removeprefix("\ufeff").encode()
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    return data + b"\n" if data and not data.endswith(b"\n") else data


def _without_heredoc(text: bytes) -> bytes:
    opening = _HEREDOC.match(text)
    inside, _, last = text.rpartition(b"\n")
    return inside[opening.end() :].strip() if opening and last.strip() == opening[2] else text


def _section(header: re.Match[bytes], body: bytes) -> Section:
    action, path = header[2].decode(), header[3].strip().decode()
    if action == "Update" and (move := _MOVE.match(body)):
        return Section(action, path, body[move.end() :], move[1].strip().decode())
    return Section(action, path, body)


def _broken(message: str, text: bytes) -> PatchError:
    return PatchError(message, [header[3].strip().decode() for header in _HEADER.finditer(b"\n" + text)])
