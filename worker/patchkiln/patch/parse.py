"""Parse V4A text: an envelope into a section for each file, and a section's body into hunks or a new file.

    envelope = "*** Begin Patch" section+ "*** End Patch"
    section  = "*** Add File: " PATH ("+" line)*
             | "*** Delete File: " PATH
             | "*** Update File: " PATH ["*** Move to: " PATH] hunk*
    hunk     = ("@@" [" " ANCHOR])+ (" " keep | "-" remove | "+" add | empty line)+ ["*** End of File"]

A hunk's keep and remove lines are its *old side*: what the file must hold for the hunk to apply.
"""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from patchkiln.patch.errors import PatchError, quote
from patchkiln.patch.paths import clean_path

_BEGIN = b"*** Begin Patch"
_END = b"*** End Patch"
_END_OF_FILE = b"*** End of File"

_HEADER = re.compile(rb"\n([ \t]*)\*\*\* (Add|Delete|Update) File:(.*)")
_MOVE = re.compile(rb"\*\*\* Move to:(.*)\n")
_HEREDOC = re.compile(rb"""(?:apply_?patch[ \t]*)?<<-?[ \t]*(['"]?)(\w+)\1[ \t]*\n""")
# A run of lines of one kind, else any one line. Runs are capped because `re` keeps a frame for each repeat.
_RUN = re.compile(rb"(?: .*\n|\n){1,999}|(?:-.*\n){1,999}|(?:\+.*\n){1,999}|.*\n")
_LINE_RANGES = re.compile(rb"@@ -\d+(?:,\d+)? \+\d+(?:,\d+)? @@")
_NOT_ADDED = re.compile(rb"\n([^+\n].*)")


class FileSection(NamedTuple):
    action: str  # "Add", "Delete" or "Update"
    path: str
    body: bytes = b""  # whole lines, each ending in LF
    move_to: str | None = None


@dataclass(slots=True)
class HunkEdit:
    """Keep some lines, then remove some, and put whole lines in their place."""

    kept: int
    removed: int
    added: bytearray  # each line ends in LF


@dataclass(slots=True)
class Hunk:
    number: int
    anchors: list[bytes]
    old: list[bytes]  # the keep and remove lines, without line ends
    edits: list[HunkEdit]  # they cover the whole old side
    at_end: bool  # it closes with `*** End of File`

    def without_padding(self) -> "Hunk | None":
        """This hunk without the empty keep line that closes its old side, if there is one."""
        last = self.edits[-1]
        if last.removed or not last.kept or self.old[-1] != b"":
            return None
        added = bytearray(b"\n" + last.added if last.added else b"")
        return replace(self, old=self.old[:-1], edits=[*self.edits[:-1], HunkEdit(last.kept - 1, 0, added)])


def parse_envelope(patch: str) -> list[FileSection]:
    text = _without_heredoc(_with_lf_line_ends(patch).strip())
    first, last = text.partition(b"\n")[0], text.rpartition(b"\n")[2]
    if first.strip() != _BEGIN:
        raise _envelope_error(f"The patch must start with the line `*** Begin Patch`, not {quote(first)}.", text)
    if last.strip() != _END:
        raise _envelope_error(
            f"The patch must end with the line `*** End Patch`, not {quote(last)}. It may have been cut short.", text
        )
    inside = text[len(first) : -len(last)]
    headers: list[re.Match[bytes]] = []
    for header in _HEADER.finditer(inside):
        is_keep_line = headers and headers[-1][2] == b"Update" and header[1].startswith(b" ")
        if not is_keep_line:
            headers.append(header)
    starts = [*(header.start() + 1 for header in headers), len(inside)]
    stray = inside[: starts[0]].strip()
    if stray or not headers:
        found = quote(stray.partition(b"\n")[0] or _END)
        raise _envelope_error(
            f"Expected `*** Add File: PATH`, `*** Update File: PATH` or `*** Delete File: PATH`, not {found}.", text
        )
    return [_section(header, inside[header.end() + 1 : end]) for header, end in zip(headers, starts[1:], strict=True)]


def parse_operation(action: str, path: str, diff: str, move_to: str | None = None) -> FileSection:
    """A single operation as a section. Its diff may close with the end marker, or be a whole envelope for its path."""
    body = _with_lf_line_ends(diff)
    # A hunk may open with a keep line whose text is the begin marker.
    opens_with_keep_line = body.startswith(b" ") and not body.rstrip().endswith(b"\n" + _END)
    if opens_with_keep_line or not body.lstrip().startswith(_BEGIN):
        before, newline, last = body.rstrip().rpartition(b"\n")
        return FileSection(action, path, before + newline if last == _END else body, move_to)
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


def _with_lf_line_ends(text: str) -> bytes:
    data = text.removeprefix("\ufeff").encode()
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    return data + b"\n" if data and not data.endswith(b"\n") else data


def _without_heredoc(text: bytes) -> bytes:
    opening = _HEREDOC.match(text)
    inside, _, last = text.rpartition(b"\n")
    return inside[opening.end() :].strip() if opening and last.strip() == opening[2] else text


def _section(header: re.Match[bytes], body: bytes) -> FileSection:
    action, path = header[2].decode(), header[3].strip().decode()
    move = _MOVE.match(body)
    if action == "Update" and move:
        return FileSection(action, path, body[move.end() :], move[1].strip().decode())
    return FileSection(action, path, body)


def _envelope_error(message: str, text: bytes) -> PatchError:
    """It names every file in the envelope, so that later calls on those files are skipped."""
    return PatchError(message, [header[3].strip().decode() for header in _HEADER.finditer(b"\n" + text)])


def parse_hunks(body: bytes) -> list[Hunk]:
    hunks: list[Hunk] = []
    anchors: list[bytes] = []
    runs: list[bytes] = []
    closed = False  # after `*** End of File`, only a new hunk may follow
    unpadded = body.lstrip(b"\n")
    if unpadded.startswith(b"@@") or not unpadded:
        body = unpadded
    for run in _RUN.findall(body):
        if run[0] in b" \n-+" and not closed:
            runs.append(run)
        elif run.startswith((b"@@ ", b"@@\n", b"@@\t")):
            if runs:
                hunks.append(_hunk(len(hunks) + 1, anchors, runs, at_end=False))
                anchors, runs = [], []
            ranges = _LINE_RANGES.match(run)
            anchor = run[(ranges.end() if ranges else 2) + 1 : -1]
            if anchor.strip():
                anchors.append(anchor)
            closed = False
        elif runs and run.rstrip() == _END_OF_FILE:
            hunks.append(_hunk(len(hunks) + 1, anchors, runs, at_end=True))
            anchors, runs, closed = [], [], True
        elif not (closed and run.isspace()):
            line = run.lstrip(b"\n").partition(b"\n")[0]
            advice = "It follows `*** End of File`; start a new hunk with `@@`." if closed else _advice(line)
            raise PatchError(f"Hunk {len(hunks) + 1} cannot hold the line {quote(line)}. {advice}")
    if runs:
        hunks.append(_hunk(len(hunks) + 1, anchors, runs, at_end=False))
    elif anchors:
        raise PatchError(f"Hunk {len(hunks) + 1} has the anchor {quote(anchors[-1])} but no lines.")
    return hunks


def parse_new_file(body: bytes) -> bytes:
    if stray := _NOT_ADDED.search(b"\n" + body):
        raise PatchError(f"Every line of a new file must start with `+`, and {quote(stray[1])} does not.")
    text = body.removeprefix(b"+").replace(b"\n+", b"\n")[:-1]
    return text + b"\n" if text and not text.endswith(b"\n") else text


def _hunk(number: int, anchors: list[bytes], runs: list[bytes], *, at_end: bool) -> Hunk:
    edit = HunkEdit(0, 0, bytearray())
    old, edits = [], [edit]
    for run in runs:
        prefix = run[:1]
        if prefix == b"+":
            edit.added += run[1:].replace(b"\n+", b"\n")
        elif prefix == b"-":
            old.append(run[1:].replace(b"\n-", b"\n"))
            edit.removed += run.count(b"\n")
        else:
            old.append(run.removeprefix(b" ").replace(b"\n ", b"\n"))
            if edit.removed or edit.added:
                edit = HunkEdit(0, 0, bytearray())
                edits.append(edit)
            edit.kept += run.count(b"\n")
    return Hunk(number, anchors, b"".join(old).split(b"\n")[:-1], edits, at_end)


def _advice(line: bytes) -> str:
    if line.startswith(b"\\"):
        return "Leave it out: whether a file ends in a newline never changes."
    if line.rstrip() == _END_OF_FILE:
        return "That marker goes after a hunk's lines."
    if line.startswith(b"***"):
        return "No such marker belongs here. Send one operation or section for each file, and nothing after the end."
    return "Start each line with a space (keep), `-` (remove) or `+` (add), and each hunk with `@@` or `@@ ANCHOR`."
