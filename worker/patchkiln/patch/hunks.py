"""Parse the body of a section: the hunks of an update, or the lines of a new file.

hunk = ("@@" [" " ANCHOR])+ (" " keep | "-" remove | "+" add | empty line)+ ["*** End of File"]
"""

import re
from dataclasses import dataclass, replace

from patchkiln.patch.errors import PatchError, quote

# A run of lines of one kind, else any one line. Runs are capped because `re` keeps a frame for each repeat.
_RUN = re.compile(rb"(?: .*\n|\n){1,999}|(?:-.*\n){1,999}|(?:\+.*\n){1,999}|.*\n")
_LINE_RANGES = re.compile(rb"@@ -\d+(?:,\d+)? \+\d+(?:,\d+)? @@")
_NOT_ADDED = re.compile(rb"\n([^+\n].*)")
_END_OF_FILE = b"*** End of File"


@dataclass(slots=True)
class Edit:
    """Keep some lines, then remove some, and put whole lines in their place."""

    kept: int
    removed: int
    added: bytearray


@dataclass(slots=True)
class Hunk:
    number: int
    anchors: list[bytes]
    old: bytes  # the keep and remove lines, each ending in LF
    edits: list[Edit]  # they cover the whole old side
    at_end: bool

    def without_padding(self) -> "Hunk | None":
        """This hunk without the empty keep line that closes its old side, if there is one."""
        last = self.edits[-1]
        if last.removed or not last.kept or self.old[-2:] not in (b"\n", b"\n\n"):
            return None
        added = bytearray(b"\n" + last.added if last.added else b"")
        return replace(self, old=self.old[:-1], edits=[*self.edits[:-1], Edit(last.kept - 1, 0, added)])


def parse_hunks(body: bytes) -> list[Hunk]:
    hunks: list[Hunk] = []
    anchors: list[bytes] = []
    runs: list[bytes] = []
    closed = False  # by the end marker, after which only a new hunk may follow
    if (unpadded := body.lstrip(b"\n")).startswith(b"@@") or not unpadded:
        body = unpadded
    for run in _RUN.findall(body):
        if run[0] in b" \n-+" and not closed:
            runs.append(run)
        elif run.startswith((b"@@ ", b"@@\n", b"@@\t")):
            if runs:
                hunks.append(_hunk(len(hunks) + 1, anchors, runs, at_end=False))
                anchors, runs = [], []
            ranges = _LINE_RANGES.match(run)
            if (anchor := run[(ranges.end() if ranges else 2) + 1 : -1]).strip():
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
    old, edits = [], [edit := Edit(0, 0, bytearray())]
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
                edits.append(edit := Edit(0, 0, bytearray()))
            edit.kept += run.count(b"\n")
    return Hunk(number, anchors, b"".join(old), edits, at_end)


def _advice(line: bytes) -> str:
    if line.startswith(b"\\"):
        return "Leave it out: whether a file ends in a newline never changes."
    if line.rstrip() == _END_OF_FILE:
        return "That marker goes after a hunk's lines."
    if line.startswith(b"***"):
        return "No such marker belongs here. Send one operation or section for each file, and nothing after the end."
    return "Start each line with a space (keep), `-` (remove) or `+` (add), and each hunk with `@@` or `@@ ANCHOR`."
