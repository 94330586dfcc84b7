"""Decide where in a file each hunk goes. A refusal beats a guess."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Literal, NamedTuple

from patchkiln.patch.errors import MAX_LISTED, PatchError, quote
from patchkiln.patch.hunks import Hunk
from patchkiln.patch.levels import Level
from patchkiln.patch.lines import Lines
from patchkiln.patch.misses import describe_miss
from patchkiln.patch.search import Search

Ambiguous = Literal["refuse", "first"]

_SAY_WHICH = "Add an `@@ ANCHOR` line that names the enclosing function or class, or more keep lines."
_IN_ORDER = "Hunks must be in file order and must not overlap: reorder or merge them."


@dataclass(slots=True)
class Place:
    position: int
    hunk: Hunk  # without its closing empty line, if it matched only so
    level: Level = Level.EXACT


class _Reading(NamedTuple):
    """One way to take a hunk's anchors."""

    start: int  # where the search for the old side begins
    anchor: int | None = None  # the last anchor's line


class _NoPlace(PatchError):
    """The hunk fits nowhere past the cursor, as opposed to fitting in more than one way."""


class Placer:
    """Moves a cursor through the original text, hunk by hunk, and keeps notes for the call's output."""

    def __init__(self, search: Search, *, ambiguous: Ambiguous, append: bool, cursor: int = 0) -> None:
        self._search, self._ambiguous, self._append, self._cursor = search, ambiguous, append, cursor
        self._lines: Lines = search.exact
        self._notes: list[tuple[int, str]] = []  # by hunk

    def place_all(self, hunks: Sequence[Hunk]) -> list[Place]:
        places, unanchored = [], []
        first = None
        for hunk in hunks:
            place, by_cursor = self._place(hunk)
            places.append(place)
            if by_cursor:
                unanchored.append(place)
                if not self._cursor and self._ambiguous == "refuse":
                    first = place
            if place.hunk.old or hunk.anchors or hunk.at_end:
                self._cursor = self._end_of(place)
        # Looking for further matches takes a scan for each hunk, so it waits until every hunk has a place.
        repeated = [place for place in unanchored if self._search.recurs(place.hunk.old, place.position, place.level)]
        if first and first in repeated[:1]:
            if self._rest_fits_after_next_match(first, hunks[first.hunk.number :]):
                raise self._several(first, 0)
            del repeated[0]
        for rank, place in enumerate(repeated):
            # Listing the other lines is a scan too, so it is left out of notes that will only be counted.
            others = self._matches(place, self._lines.after(place.position)) if rank < MAX_LISTED else ""
            self._note(place, f"It also matches at {others}.")
        return places

    @property
    def notes(self) -> list[str]:
        return [text for _, text in sorted(self._notes, key=itemgetter(0))]

    def _place(self, hunk: Hunk) -> tuple[Place, bool]:
        """Where a hunk goes, and whether only the cursor would choose between that and a later match."""
        readings = self._readings(hunk)
        found = {}
        for reading in readings:
            if place := self._seek(hunk, reading):
                found[place.position] = place
        if not found:
            raise self._miss(hunk, readings[0])
        if len(found) > 1:
            raise PatchError(
                f"Hunk {hunk.number} could go at {self._numbers(sorted(found))}, because its anchor is both before and "
                f"after the previous hunk. Stack a second `@@` line, or add keep lines that tell them apart."
            )
        (place,) = found.values()
        anchor = readings[0].anchor
        if not place.hunk.old:
            self._check_addition(place, readings)
            return place, False
        old = place.hunk.old
        if place.level:
            self._note(place, f"It matched only when ignoring {place.level.ignored}.")
        if anchor is not None and self._cursor <= anchor < place.position and self._lines.holds(old, anchor):
            self._note(place, f"It also matches from its anchor, at {self._numbers([anchor])}.")
        lost_anchor = bool(hunk.anchors) and anchor is None
        if hunk.at_end and self._end_of(place) == self._lines.end:
            return place, False
        if lost_anchor or hunk.at_end:
            doubt = f"anchor {quote(hunk.anchors[0])} was not found" if lost_anchor else "lines do not end the file"
            if not self._search.views[place.level].only_at(old, place.position):
                raise self._several(place, 0, f", and its {doubt}")
            self._note(place, f"Its {doubt}, but it matches only there.")
            return place, False
        if anchor is None and place.level and self._search.recurs(old, place.position, place.level):
            raise self._several(place, self._cursor, f" when ignoring {place.level.ignored}, and nowhere exactly")
        return place, anchor is None and not place.level

    def _readings(self, hunk: Hunk) -> list[_Reading]:
        if not hunk.anchors:
            return [_Reading(self._cursor)]
        first, *rest = hunk.anchors
        behind, ahead = self._search.anchor(first, self._cursor)
        origins = [] if ahead is None else [(ahead, self._lines.after(ahead))]
        if behind is not None:
            # The rest of a stack may be ahead, or behind as well when two hunks edit one method.
            origins += [(behind, self._cursor), (behind, self._lines.after(behind))]
        readings, lost = [], first
        for line, start in origins:
            for anchor in rest:
                if (inner := self._search.anchor(anchor, start)[1]) is None:
                    lost = anchor
                    break
                line, start = inner, self._lines.after(inner)
            else:
                readings.append(_Reading(max(start, self._cursor), line))
        if not readings and rest:
            raise _NoPlace(
                f"Hunk {hunk.number}: the anchor {quote(lost)} was not found. Each anchor of a stack must be a line "
                "of the file, below the one before it."
            )
        return list(dict.fromkeys(readings)) or [_Reading(self._cursor)]

    def _seek(self, hunk: Hunk, reading: _Reading) -> Place | None:
        start, anchor = reading
        on_anchor = anchor if anchor is not None and anchor >= self._cursor else None
        forms = [hunk, unpadded] if (unpadded := hunk.without_padding()) else [hunk]
        for form in forms if hunk.at_end else ():
            index = self._lines.count - form.old.count(b"\n")
            tail = self._lines.position(max(index, 0))
            if (tail >= start or tail == on_anchor) and (level := self._search.level_at(form.old, tail)) is not None:
                return Place(tail, form, level)
        for form in forms:
            if not form.old:
                return Place(self._lines.end if self._append and not hunk.anchors else start, form)
            if match := self._search.find(form.old, start):
                place = Place(match[0], form, match[1])
                if anchor is not None:
                    self._refuse_nearer_inexact(place, start)
                return place
            if on_anchor is not None and (level := self._search.level_at(form.old, on_anchor)) is not None:
                return Place(on_anchor, form, level)
        return None

    def _refuse_nearer_inexact(self, place: Place, start: int) -> None:
        if (nearer := self._search.loose_match_between(place.hunk.old, start, place.position)) is not None:
            raise PatchError(
                f"Hunk {place.hunk.number} matches loosely at {self._numbers([nearer])}, by its anchor, but better at "
                f"{self._numbers([place.position])}. Copy the lines that you mean exactly, whitespace included."
            )

    def _check_addition(self, place: Place, readings: list[_Reading]) -> None:
        hunk, anchor = place.hunk, readings[0].anchor
        if hunk.at_end:
            return
        if not hunk.anchors:
            if any(edit.added for edit in hunk.edits):
                self._note(place, "It has no keep lines or anchor to say where it belongs.")
        elif anchor is None:
            raise _NoPlace(
                f"Hunk {hunk.number} only adds lines, and its anchor {quote(hunk.anchors[0])} was not found. "
                "Use a line of the file as the anchor, or add keep lines."
            )
        elif self._lines.after(anchor) != place.position:
            raise _NoPlace(
                f"Hunk {hunk.number} adds lines after {self._numbers([anchor])}, which is out of order. {_IN_ORDER}"
            )

    def _rest_fits_after_next_match(self, place: Place, rest: Sequence[Hunk]) -> bool:
        old = place.hunk.old
        following = next(self._search.views[place.level].matches(old, self._lines.after(place.position)))
        cursor = self._lines.after(following, old.count(b"\n"))
        try:
            Placer(self._search, ambiguous=self._ambiguous, append=self._append, cursor=cursor).place_all(rest)
        except PatchError as error:
            return not isinstance(error, _NoPlace)
        return True

    def _miss(self, hunk: Hunk, reading: _Reading) -> PatchError:
        old = (hunk.without_padding() or hunk).old
        if not (reading.start and (earlier := self._search.find(old, 0))):
            return _NoPlace(
                f"Hunk {hunk.number} does not match the file. {describe_miss(self._search, old, reading.start)}\n"
                "Copy keep and remove lines exactly from the file as it is now."
            )
        if self._search.find(old, self._cursor):
            cause = f"above its anchor at {self._numbers([reading.anchor or 0])}. Name a line above the hunk instead."
        else:
            cause = f"before the end of the previous hunk, so it is out of order. {_IN_ORDER}"
        return _NoPlace(f"Hunk {hunk.number} matches at {self._numbers([earlier[0]])}, {cause}")

    def _end_of(self, place: Place) -> int:
        old = place.hunk.old
        return self._lines.after(place.position, old.count(b"\n")) if place.level else place.position + len(old)

    def _several(self, place: Place, start: int, detail: str = "") -> PatchError:
        return PatchError(f"Hunk {place.hunk.number} matches at {self._matches(place, start)}{detail}. {_SAY_WHICH}")

    def _matches(self, place: Place, start: int) -> str:
        return self._numbers(self._search.views[place.level].matches(place.hunk.old, start))

    def _numbers(self, positions: Iterable[int]) -> str:
        numbers = [str(self._lines.index(position) + 1) for position in islice(positions, MAX_LISTED + 1)]
        more = " and more" * (len(numbers) > MAX_LISTED)
        return f"line{'s' * (len(numbers) > 1)} {', '.join(numbers[:MAX_LISTED])}{more}"

    def _note(self, place: Place, text: str) -> None:
        where = "the end of the file" if place.position == self._lines.end else self._numbers([place.position])
        self._notes.append((place.hunk.number, f"Hunk {place.hunk.number} went to {where}. {text}"))
