"""Make what a tool printed fit to be read, by a model, at a terminal or on the page."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from patchkiln.errors import BadRequest

if TYPE_CHECKING:
    from patchkiln.results import Event

# How much of a file or a log a model gets at once: unasked, and at most.
WINDOW_LINES, WINDOW_CHARS = 300, 16_000
MAX_WINDOW_LINES, MAX_WINDOW_CHARS = 2000, 64_000
MAX_LINE_CHARS = 2000

# Colours and cursor moves, then titles and links, then any other control character but tab and line ends.
_CONTROL = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b\(B|[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
# Controls, and the characters that hide text or make it read in another order than a compiler reads it.
_UNSEEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\U000e0000-\U000e007f]"
)
# As gcc, rustc and tsc write one. An installer may indent it.
_COMPILER_ERROR = re.compile(r"^ *(\S+:\d+: (fatal )?error: |error(\[\w+\])?: .*\n *--> |\S+\): error TS)", re.M)
_RULED = re.compile(r"\s*[-=*_]{20,}")
_STAGES = {
    "fetch": "Fetching",
    "resolve": "Applying the calls",
    "check": "Starting the checks",
    "land": "Landing",
    "deliver": "Telling the forge",
}


def plain(text: str) -> str:
    return _CONTROL.sub("", text)


def printable(text: str) -> str:
    """Text from a patch or a check, without the codes that could move a terminal's cursor or overwrite a line."""
    return plain(text).replace("\r\n", "\n").replace("\r", "\n")


def spell_out(text: str) -> str:
    """Show each invisible character by its code point."""
    return _UNSEEN.sub(lambda unseen: f"\u27e8U+{ord(unseen[0]):04X}\u27e9", text)


def first_line(message: str) -> str:
    """A commit message's subject."""
    return clip(encodable(message).strip().partition("\n")[0].strip(), 200)


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def lines_of(text: str) -> list[str]:
    """The lines that a terminal would end up showing, without the blank ones."""
    shown = (line.rstrip().rpartition("\r")[2] for line in plain(text).split("\n"))
    return [line for line in shown if line]


def tail(log: str, limit: int = 2000) -> str:
    """The last lines of a log, within `limit` characters."""
    return "\n".join(reversed(_fitting(reversed(lines_of(log)[-30:]), limit)))


def excerpt(log: str, limit: int = 2000) -> str:
    """A log's end. If a compiler found errors, the first of them leads: warnings before it and after it are noise."""
    text = "\n".join(line for line in lines_of(log) if not _RULED.fullmatch(line))
    if not (error := _COMPILER_ERROR.search(text)):
        return tail(text, limit)
    lines = text[error.start() :].split("\n")
    start = _fitting(lines[:20], limit * 2 // 3)
    if not (rest := lines[len(start) :]):
        return "\n".join(start)
    end = tail("\n".join(rest[-5:]), limit // 3 - 5).split("\n")
    return "\n".join([*start, *(["..."] if len(end) < len(rest) else []), *end])


def _fitting(lines: Iterable[str], limit: int) -> list[str]:
    kept: list[str] = []
    for line in lines:
        kept.append(clip(line, min(limit, 400)))
        limit -= len(kept[-1]) + 1
        if limit < 40:
            break
    return kept


def numbered_window(lines: Iterable[str], name: str, *, total: int, start: int | None, end: int | None) -> str:
    """A part of a text that has `total` lines, and how to get the next part. `lines` begin at `start`."""
    first = start or 1
    if not total:
        return f"[{name} is empty]\n"
    if first > min(end or total, total):
        raise BadRequest(f"{name} has lines 1 to {total}, so there are none from {first} to {end or 'the end'}.")
    most, room = (MAX_WINDOW_LINES, MAX_WINDOW_CHARS) if end else (WINDOW_LINES, WINDOW_CHARS)
    shown = []
    for number, line in zip(range(first, min(end or total, total, first + most - 1) + 1), lines, strict=False):
        cut = " [line cut]" * (len(line) > MAX_LINE_CHARS)
        row = f"{number}\t{line[:MAX_LINE_CHARS].removesuffix(chr(13))}{cut}\n"
        if (room := room - len(row)) < 0:
            break
        shown.append(row)
    last = first + len(shown) - 1
    if first > 1 or last < total:
        more = f"; the next part starts at {last + 1}" * (last < total)
        shown.append(f"[lines {first} to {last} of {total}{more}]\n")
    return "".join(shown)


def describe_event(event: "Event") -> str:
    """One line that says what a job is doing."""
    data = event.data
    if "stage" in data:
        text = f"{_STAGES.get(data['stage'], data['stage'].capitalize())}..."
    elif "text" in data:
        text = f"{data['check']}: " + data["text"].strip().rpartition("\n")[2]
    elif "id" in data:
        text = f"{data['check']}: {data['id']} failed"
    else:
        text = f"{data.get('name', 'Job')}: {data['status'].replace('_', ' ')}"
    return clip(" ".join(plain(text).split()), 200)


def some(names: list[str], most: int = 5) -> str:
    listed = ", ".join(clip(plain(name), 200) for name in names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed


def encodable(text: str) -> str:
    """A name that is not UTF-8 holds surrogates, which neither JSON nor Redis can carry."""
    return text.encode(errors="backslashreplace").decode()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
