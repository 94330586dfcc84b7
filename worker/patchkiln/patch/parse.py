"""Parse V4A text: an envelope into a section for each file, and a section's body into hunks or a new file.

    envelope = "*** Begin Patch" section+ "*** End Patch"
    section  = "*** Add File: " PATH ("+" line)*
             | "*** Delete File: " PATH
             | "*** Update File: " PATH ["*** Move to: " PATH] hunk*
    hunk     = ("@@" [" " ANCHOR])+ (" " keep | "-" remove | "+" add | empty line)+ ["*** End of File"]

A hunk's keep and remove lines are its *old side*: what the file must hold for the hunk to apply.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from patchkiln.patch.errors import PatchError, quote

_BEGIN = b"*** Begin Patch"
_END = b"*** End Patch"
_END_OF_FILE = b"*** End of File"

_HEADER = re.compile(rb"\n([ \t]*)\*\*\* (Add|Delete|Update) File:(.*)")
_MOVE = re.compile(rb"\*\*\* Move to:(.*)\n")
_HEREDOC = re.compile(rb"""(?:apply_?patch[ \t]*)?<<-?[ \t]*\\?(['"]?)([^\s'"]+|(?<=['"])[^\n'"]+)\1[ \t]*\n""")
_FENCE = re.compile(rb"(`{3,}|~{3,})[^`\n]*\n")
_UNIFIED_HEADERS = re.compile(rb"\n*(?:diff --git .*\n(?:(?:index|new file mode) .*\n)*)?--- (.*)\n\+\+\+ (.*)\n")
# One added line, in which each line break is a backslash and an n.
_ESCAPED_TWICE = re.compile(rb"\+(?=.*\\n\+)(?!.*\\n[^+\n]).*\n\Z")
# A run of lines of one kind, else any one line. Runs are capped because `re` keeps a frame for each repeat.
_RUN = re.compile(rb"(?: .*\n|\n){1,999}|(?:-.*\n){1,999}|(?:\+.*\n){1,999}|.*\n")
_LINE_RANGES = re.compile(rb"@@ -\d+(?:,\d+)? \+\d+(?:,\d+)? @@")
_NEW_FILE_RANGES = re.compile(rb"\A@@ -0,0 \+1(?:,\d+)? @@\n")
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
    text = _unwrapped(_with_lf_line_ends(patch))
    first, last = text.partition(b"\n")[0], text.rpartition(b"\n")[2]
    if _unstarred(first) != _BEGIN:
        raise _envelope_error(f"The patch must start with the line `*** Begin Patch`, not {quote(first)}.", text)
    if _unstarred(last) != _END:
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


def parse_operation(action: str, path: str, diff: str, move_to: str | None, clean: Callable[[str], str]) -> FileSection:
    """A single operation as a section. Its diff may close with the end marker, or be a whole envelope for its path."""
    body = _with_lf_line_ends(diff)
    before, newline, last = body.rstrip().rpartition(b"\n")
    has_end = last.startswith(_END) and _unstarred(last) == _END
    # A hunk may open with a keep line whose text is the begin marker.
    if (body.startswith(b" ") and not has_end) or not _unwrapped(body).startswith(_BEGIN):
        return FileSection(action, path, before + newline if has_end else body, move_to)
    inner, *others = parse_envelope(diff)
    moves = {clean(target) for target in (move_to, inner.move_to) if target is not None}
    if others or inner.action != action or clean(inner.path) != clean(path) or len(moves) > 1:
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


def _unwrapped(text: bytes) -> bytes:
    """Without the whitespace, the Markdown fence and the shell heredoc around it."""
    text = text.strip()
    for wrapper in (_FENCE, _HEREDOC):
        if opening := wrapper.match(text):
            inside, _, last = text.rpartition(b"\n")
            if last.strip() == opening[wrapper.groups]:
                text = inside[opening.end() :].strip()
    return text


def _unstarred(line: bytes) -> bytes:
    """A marker or a header's path, without its padding and the stars that may close it."""
    line = line.strip()
    return line.removesuffix(b"***").rstrip() if line.endswith((b" ***", b"Patch***")) else line


def _section(header: re.Match[bytes], body: bytes) -> FileSection:
    action, path = header[2].decode(), _unstarred(header[3]).decode()
    move = _MOVE.match(body)
    if action == "Update" and move:
        return FileSection(action, path, body[move.end() :], _unstarred(move[1]).decode())
    return FileSection(action, path, body)


def without_unified_headers(body: bytes, is_own: Callable[[str], bool]) -> bytes:
    """Pass over leading `---` and `+++` lines, if they name the section's own file."""
    headers = _UNIFIED_HEADERS.match(body)
    if not headers:
        return body
    names = [name.partition(b"\t")[0].strip().decode() for name in headers.groups()]
    rest = body[headers.end() :]
    if all(name == "/dev/null" or is_own(name) or is_own(re.sub("^[ab]/", "", name)) for name in names):
        return rest
    if _LINE_RANGES.match(rest):
        raise PatchError(f"Its `---` and `+++` lines name another file: {' and '.join(map(quote, names))}.")
    return body  # these lines remove `-- x` and add `++ y`


def _envelope_error(message: str, text: bytes) -> PatchError:
    """It names every file in the envelope, so that later calls on those files are skipped."""
    return PatchError(message, [_unstarred(header[3]).decode() for header in _HEADER.finditer(b"\n" + text)])


def parse_hunks(body: bytes) -> list[Hunk]:
    _refuse_escaped_twice(body)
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
        elif runs and _unstarred(run) == _END_OF_FILE:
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
    body = _NEW_FILE_RANGES.sub(b"", body)
    _refuse_escaped_twice(body)
    if stray := _NOT_ADDED.search(b"\n" + body):
        raise PatchError(f"Every line of a new file must start with `+`, and {quote(stray[1])} does not.")
    text = body.removeprefix(b"+").replace(b"\n+", b"\n")[:-1]
    return text + b"\n" if text and not text.endswith(b"\n") else text


def _refuse_escaped_twice(body: bytes) -> None:
    if _ESCAPED_TWICE.match(body):
        raise PatchError("Its line breaks came as a backslash and an `n`. The text was escaped twice: escape it once.")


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
    if _unstarred(line) == _END_OF_FILE:
        return "That marker goes after a hunk's lines."
    if line.startswith(b"***"):
        return "No such marker belongs here. Send one operation or section for each file, and nothing after the end."
    return "Start each line with a space (keep), `-` (remove) or `+` (add), and each hunk with `@@` or `@@ ANCHOR`."
