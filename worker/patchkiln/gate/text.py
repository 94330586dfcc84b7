"""Make what a tool printed fit to be read by a model."""

import re

# Colours and cursor moves, then titles and links, then any other control character but tab and line ends.
_CONTROL = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b\(B|[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)


def plain(text: str) -> str:
    return _CONTROL.sub("", text)


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def lines_of(text: str) -> list[str]:
    """The lines that a terminal would end up showing, without the blank ones."""
    shown = (line.rstrip().rpartition("\r")[2] for line in plain(text).split("\n"))
    return [line for line in shown if line]


def tail(log: str, limit: int = 2000) -> str:
    """The last lines of a log, within `limit` characters."""
    kept: list[str] = []
    for line in reversed(lines_of(log)[-30:]):
        kept.append(clip(line, min(limit, 400)))
        limit -= len(kept[-1]) + 1
        if limit < 40:
            break
    return "\n".join(reversed(kept))


def some(names: list[str], most: int = 5) -> str:
    listed = ", ".join(clip(plain(name), 200) for name in names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
