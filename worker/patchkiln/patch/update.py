"""Apply an update's hunks to a file's bytes. Bytes outside the edits never change."""

from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from operator import add, itemgetter
from typing import NamedTuple

from patchkiln.patch.errors import PatchError, abridged
from patchkiln.patch.hunks import Hunk
from patchkiln.patch.lines import Lines
from patchkiln.patch.placing import Ambiguous, Place, Placer
from patchkiln.patch.search import Search


class Updated(NamedTuple):
    data: bytes
    notes: list[str]  # what the model should know about where its hunks went


def apply_hunks(
    data: bytes, hunks: Sequence[Hunk], *, ambiguous: Ambiguous = "refuse", append: bool = False
) -> Updated:
    """With `append`, additions that nothing places go to the end of the file rather than to the cursor."""
    _check_editable(data, hunks)
    text = data.removeprefix(BOM_UTF8)
    lent_end = _missing_line_end(text)
    raw = Lines(b"".join((b"\n", text, lent_end)))
    exact = Lines(raw.data.replace(b"\r\n", b"\n")) if b"\r" in raw.data else raw
    placer = Placer(Search(exact, hunks), ambiguous=ambiguous, append=append)
    places = placer.place_all(hunks)

    whole, position = memoryview(raw.data), 0
    pieces: list[memoryview | bytes | bytearray] = []
    for start, stop, added in sorted(_splices(places, exact, raw), key=itemgetter(0, 1)):
        pieces += whole[position + 1 : start + 1], added if exact is raw else _with_line_ends(added, raw, start, stop)
        position = stop
    result = b"".join([*pieces, whole[position + 1 :]])
    if lent_end:
        result = result[: -2 if exact is not raw and result.endswith(b"\r\n") else -1]
    # A model that was shown the BOM sends it back with a new first line.
    if result and len(text) < len(data) and (text.startswith(BOM_UTF8) or not result.startswith(BOM_UTF8)):
        result = BOM_UTF8 + result
    return Updated(result, abridged(placer.notes, "notes of this kind"))


def _check_editable(data: bytes, hunks: Sequence[Hunk]) -> None:
    if b"\0" in data:
        raise PatchError("It holds NUL bytes (it is binary, or UTF-16), so hunks cannot edit it.")
    for hunk in hunks:
        for edit in hunk.edits:
            if not edit.added.isascii():
                try:
                    data.decode()
                except UnicodeDecodeError:
                    raise PatchError(f"It is not UTF-8, so hunk {hunk.number} may add only ASCII text.") from None
                return


def _missing_line_end(text: bytes) -> bytes:
    """The end that a last line without one is lent during the edit: that of the line before it."""
    if not text or text.endswith(b"\n"):
        return b""
    # A lone CR is content, and must not be taken for half of the lent end.
    return b"\r\n" if text.endswith(b"\r") or text.endswith(b"\r\n", 0, text.rfind(b"\n") + 1) else b"\n"


def _splices(places: Sequence[Place], exact: Lines, raw: Lines) -> Iterator[tuple[int, int, bytearray]]:
    for place in places:
        stop = exact.carry(place.position, raw)
        for edit in place.hunk.edits:
            if edit.removed or edit.added:
                start = raw.after(stop, edit.kept)
                stop = raw.after(start, edit.removed)
                yield start, stop, edit.added


def _with_line_ends(added: bytearray, raw: Lines, start: int, stop: int) -> bytes:
    """Added lines end like those they replace, else the one before, else the one after."""
    if start < stop:
        models = raw.between(start, stop).split(b"\n")[:-1]
    else:
        line_end = start or raw.after(start)
        models = [raw.data[line_end - 1 : line_end]]
    ends = [b"\r\n" if line.endswith(b"\r") else b"\n" for line in models]
    return b"".join(map(add, added.split(b"\n")[:-1], chain(ends, repeat(ends[-1]))))
