"""Parse a unified diff, as git, `diff -u` and models write it, into a section for each file.

A model often miscounts a hunk's lines. So the counts in an `@@` line are trusted only if they fit the lines below it.
"""

import os
import re
from codecs import BOM_UTF8, escape_decode
from dataclasses import dataclass, field

from patchkiln.patch.errors import PatchError, quote

_NO_FILE = b"/dev/null"
_SIGNATURE = b"-- "  # of a mail

_COMMIT = re.compile(rb"^(?:From [0-9a-f]{40,64} Mon Sep 17 00:00:00 2001|commit [0-9a-f]{40,64}\b.*)\n", re.MULTILINE)
_FIRST_HEADER = re.compile(rb"^(?:diff --git |--- .*\n\+\+\+ ).*\n", re.MULTILINE)
_GIT_HEADER = re.compile(rb"^diff --git ", re.MULTILINE)
_NO_CONTENT = re.compile(rb"^(?:Only in .*|Binary files .* differ|Submodule \S+ [0-9a-f]+\.\..*)$", re.MULTILINE)
_DETAIL = re.compile(
    rb"((?:old|new|new file|deleted file) mode|(?:rename|copy) (?:from|to)|(?:dis)?similarity index|index) (.+)"
)
_RANGES = re.compile(rb"@@ +-(\d{1,10})(?:,(\d{1,10}))? +\+(\d{1,10})(?:,(\d{1,10}))? *(?:@@|$)")
_QUOTED = re.compile(rb'"((?:[^"\\]|\\[0-3][0-7]{2}|\\[abfnrtv"\\])*)"')
_TIME = re.compile(rb"\t.*| \d{4}-\d\d-\d\d \d\d:\d\d:\d\d.*")
# `diff -N` gives a file that is not there this time, in the local time zone.
_EPOCH = re.compile(rb"\s(?:1970-01-01|1969-12-31) \d\d:\d\d:00(?:\.0+)? [-+]")
_BINARY_LINE = re.compile(rb"(?:literal|delta) \d+|[A-Za-z][!-~]{5,65}|")
_AFTER_HUNK = re.compile(rb"@@|diff |Index: |```|~~~|\*\*\* End |</(?:diff|patch)>")
_MAX_HEADER_BYTES = 10_000


@dataclass(slots=True)
class DiffHunk:
    header: bytes
    lines: list[bytes]  # each starts with a space, `-` or `+`
    # How many lines are above it, before and after the change. None if the header has no numbers.
    old_start: int | None = None
    new_start: int | None = None
    old_count: int = 0  # as the header has it
    recounted: bool = False
    unterminated: bytes = b""  # the prefixes of the lines that `\ No newline at end of file` follows

    def side(self, other_prefix: bytes) -> list[bytes]:
        return [line[1:] for line in self.lines if not line.startswith(other_prefix)]


@dataclass(slots=True)
class DiffSection:
    """Its names are as they were written, perhaps with prefixes such as `a/`. None is a name that was not given."""

    old_name: str | None = None
    new_name: str | None = None
    creates: bool = False
    deletes: bool = False
    creates_if_only_added: bool = False
    deletes_if_emptied: bool = False
    is_git: bool = False
    details: dict[str, str] = field(default_factory=dict)  # git's further headers, such as "new mode"
    hunks: list[DiffHunk] = field(default_factory=list)
    binary: bytes = b""  # from `GIT binary patch` on


def parse_diff(diff: bytes) -> list[list[DiffSection]]:
    """The sections of each commit in a series. A plain diff is a series of one."""
    diff = diff.removeprefix(BOM_UTF8)
    # Git and diff end their own headers in LF even for CRLF files, so a CR there was added when the diff was saved.
    header = _FIRST_HEADER.search(diff)
    if header and header[0].endswith(b"\r\n"):
        diff = diff.replace(b"\r\n", b"\n")
    series = []
    for number, part in enumerate(_COMMIT.split(diff.removesuffix(b"\n") + b"\n")):
        # A commit's message may quote a plain diff above the real one.
        header = (_GIT_HEADER.search(part) if number else None) or _FIRST_HEADER.search(part)
        patch = part[header.start() :] if header else b""
        if gap := _NO_CONTENT.search(patch if number else part):
            raise PatchError(
                f"The diff names a change without its content: {quote(gap[0])}. Use `git diff --binary` or `diff -ruN`."
            )
        if patch:
            series.append(_Parser(patch).sections())
    if not series:
        raise PatchError("The diff has no file headers: expected `diff --git`, or `--- OLD` and `+++ NEW`.")
    return series


class _Parser:
    def __init__(self, patch: bytes) -> None:
        self._lines, self._at = patch.split(b"\n")[:-1], 0

    def sections(self) -> list[DiffSection]:
        sections: list[DiffSection] = []
        in_prose = False  # after a Markdown fence or a mail's signature, where a line may start with anything
        while self._at < len(self._lines):
            line = self._lines[self._at]
            if line.startswith(b"diff --git ") or self._has_names(self._at):
                sections.append(self._section())
                in_prose = False
            elif line.startswith(b"@@") and not in_prose:
                sections[-1].hunks.append(self._hunk(sections[-1]))
            elif line.startswith((b"diff --cc ", b"diff --combined ")):
                raise PatchError("The diff is that of a merge. Send a diff against one parent.")
            else:
                in_prose |= line.startswith((b"```", b"~~~")) or line == _SIGNATURE
                if line.startswith(b"@@") or (line.startswith((b"+", b"-")) and not in_prose):
                    above = self._lines[self._at - 1]
                    raise PatchError(
                        f"The diff has a line outside its hunks: {quote(line)}, after {quote(above)}. "
                        "A hunk starts with an `@@` line, and each of its lines with a space, `-` or `+`."
                    )
                self._at += 1
        return sections

    def _line(self, at: int) -> bytes:
        return self._lines[at] if at < len(self._lines) else b"end"

    def _has_names(self, at: int) -> bool:
        return self._line(at).startswith(b"--- ") and self._line(at + 1).startswith(b"+++ ")

    def _section(self) -> DiffSection:
        first = self._lines[self._at]
        section = DiffSection(is_git=first.startswith(b"diff --git "))
        if section.is_git:
            section.old_name, section.new_name = _git_names(first.removeprefix(b"diff --git "))
            self._at += 1
            while detail := _DETAIL.fullmatch(self._line(self._at)):
                section.details[detail[1].decode()] = _unquoted(detail[2])
                self._at += 1
            section.creates = "new file mode" in section.details
            section.deletes = "deleted file mode" in section.details
        if self._has_names(self._at):
            self._read_names(section)
        elif self._line(self._at) == b"GIT binary patch":
            start, self._at = self._at, self._at + 1
            while self._at < len(self._lines) and _BINARY_LINE.fullmatch(self._lines[self._at]):
                self._at += 1
            section.binary = b"\n".join([*self._lines[start : self._at], b"\n"])
        return section

    def _read_names(self, section: DiffSection) -> None:
        old, new = (line[4:] for line in self._lines[self._at : self._at + 2])
        old_name, new_name = (_TIME.sub(b"", line).strip() for line in (old, new))
        self._at += 2
        section.creates |= old_name == _NO_FILE
        section.deletes |= new_name == _NO_FILE
        section.creates_if_only_added = bool(_EPOCH.search(old))
        section.deletes_if_emptied = bool(_EPOCH.search(new))
        if _NO_FILE not in (old_name, new_name):
            section.old_name, section.new_name = _unquoted(old_name), _unquoted(new_name)
        elif section.old_name is None:  # else the `diff --git` line has both names, which shows their prefixes
            section.old_name, section.new_name = (
                None if name == _NO_FILE else _unquoted(name) for name in (old_name, new_name)
            )

    def _hunk(self, section: DiffSection) -> DiffHunk:
        header, start = self._lines[self._at], self._at + 1
        ranges = _RANGES.match(header)
        old_start, old_count, new_start, new_count = (int(n or 1) for n in ranges.groups()) if ranges else (0, 0, 0, 0)
        counted_end = self._counted_end(start, old_count, new_count, section) if ranges else None
        end = counted_end or start
        while self._line(end)[:1] in b" -+\\" and not self._ends_hunk(end):
            end += 1
        while end > (counted_end or start) and not self._lines[end - 1]:
            end -= 1
        self._at = end

        hunk = DiffHunk(header, [], old_count=old_count, recounted=bool(ranges) and end != counted_end)
        for line in self._lines[start:end]:
            if not line.startswith(b"\\"):
                hunk.lines.append(line or (b"+" if section.creates else b" "))  # models leave an empty line bare
            elif hunk.lines:
                hunk.unterminated += hunk.lines[-1][:1]
        if not hunk.lines:
            raise PatchError(f"The hunk {quote(header)} has no lines. Start each with a space, `-` or `+`.")
        if ranges:
            # An empty side is numbered by the line above it, and any other by its own first line.
            hunk.old_start, hunk.new_start = max(old_start - bool(old_count), 0), max(new_start - bool(new_count), 0)
        following = next((at for at in range(end, len(self._lines)) if self._lines[at]), None)
        is_closed = following and (_AFTER_HUNK.match(self._line(following)) or self._ends_hunk(following))
        if end == counted_end or is_closed:
            return hunk
        # Neither its counts nor the next line show that the hunk ends here.
        is_short = bool(ranges) and _lacks_lines(hunk, new_count, is_from_git="index" in section.details)
        if following and (is_short or (following == end and not hunk.lines[-1].startswith(b" "))):
            raise PatchError(
                f"The line {quote(self._line(following))} may lack a space, `-` or `+`. If the hunk {quote(header)} "
                "ends above it, leave it out."
            )
        if is_short:
            raise PatchError(
                f"The diff may have been cut short: its last hunk, {quote(header)}, has only {len(hunk.side(b'+'))} "
                f"old and {len(hunk.side(b'-'))} new lines. If it is whole, put those counts in its `@@` line."
            )
        return hunk

    def _counted_end(self, at: int, old: int, new: int, section: DiffSection) -> int | None:
        """Where a hunk ends if its counts are right."""
        while old > 0 or new > 0:
            prefix = self._line(at)[:1]
            # A count that is too high would take the next file's `---` and `+++` for lines of this hunk.
            if prefix not in b" -+\\" or (not section.is_git and self._starts_file(at)):
                return None
            old, new, at = old - (prefix in b" -"), new - (prefix in b" +"), at + 1
        return at + self._line(at).startswith(b"\\") if old == new == 0 else None

    def _starts_file(self, at: int) -> bool:
        return self._has_names(at) and self._line(at + 2).startswith(b"@@")

    def _ends_hunk(self, at: int) -> bool:
        # A signature's text follows it directly. After a line that removes `- `, the hunk would go on or end.
        is_signature = self._line(at) == _SIGNATURE and at + 1 < len(self._lines)
        return (is_signature and self._line(at + 1)[:1] not in b" -+\\@") or self._starts_file(at)


def _lacks_lines(hunk: DiffHunk, new_count: int, *, is_from_git: bool) -> bool:
    """A hunk with too few lines is taken for miscounted only if all that it could lack is context."""
    old, new = len(hunk.side(b"+")), len(hunk.side(b"-"))
    is_short = old <= hunk.old_count and new <= new_count and (old, new) != (hunk.old_count, new_count)
    lacks_only_context = hunk.old_count - old == new_count - new and hunk.lines[-1].startswith(b" ")
    return is_short and (is_from_git or not lacks_only_context)


def _git_names(names: bytes) -> tuple[str | None, str | None]:
    """The two names of a `diff --git` line. They may hold spaces, so this finds them only if they are one file's."""
    for space in re.finditer(b" ", names) if len(names) <= _MAX_HEADER_BYTES else ():
        old, new = _unquoted(names[: space.start()]), _unquoted(names[space.end() :])
        if old == new or old.partition("/")[2] == new.partition("/")[2] != "":
            return old, new
    return None, None


def _unquoted(name: bytes) -> str:
    quoted = _QUOTED.fullmatch(name) if len(name) <= _MAX_HEADER_BYTES else None
    return os.fsdecode(escape_decode(quoted[1])[0] if quoted else name)
