"""Why a call cannot apply, in words for the model that sent it."""

from collections.abc import Sequence

MAX_QUOTE = 200
MAX_LISTED = 10


class PatchError(Exception):
    """An operation cannot apply. `paths` names the files involved, where the operation itself does not."""

    def __init__(self, message: str, paths: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.paths = paths


def one_line(text: str | bytes, limit: int = MAX_QUOTE) -> str:
    """Someone else's text as part of one line of a message: short, valid Unicode, and with nothing invisible."""
    shown = text[:limit]
    if isinstance(shown, bytes):
        shown = shown.decode(errors="backslashreplace")
    if not shown.isprintable():
        shown = "".join(char if char.isprintable() or char == "\t" else ascii(char)[1:-1] for char in shown)
    return shown + "..." * (len(text) > limit)


def quote(text: str | bytes) -> str:
    return f"`{one_line(text)}`"


def abridged(lines: Sequence[str], what: str) -> list[str]:
    """The first few of `lines`, and a count of the rest."""
    rest = len(lines) - MAX_LISTED
    return [*lines[:MAX_LISTED], f"... and {rest} more {what}."] if rest > 0 else list(lines)
