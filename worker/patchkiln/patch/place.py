"""Decide where in a file each hunk goes. A hunk that could go in two places is refused, not guessed at.

docs/patches.md has the rules as a table.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Literal, NamedTuple

from patchkiln.patch.errors import MAX_LISTED, PatchError, quote
from patchkiln.patch.match import Matcher, MatchLevel, describe_miss, indentation, show_difference
from patchkiln.patch.parse import Hunk

Ambiguous = Literal["refuse", "first"]

_SAY_WHICH = "Add an `@@ ANCHOR` line that names the enclosing function or class, or more keep lines."
_IN_ORDER = "Hunks must be in file order and must not overlap: reorder or merge them."


@dataclass(slots=True)
class Placement:
    position: int  # the index of the old side's first line
    hunk: Hunk  # without its closing empty line, if it matched only without it
    level: MatchLevel = MatchLevel.EXACT

    @property
    def end(self) -> int:
        return self.position + len(self.hunk.old)


class _Origin(NamedTuple):
    """Where a hunk's anchors lead. An anchor that is both before and after the cursor leads to several places."""

    start: int  # where the search for the old side begins
    anchor: int | None = None  # the last anchor's line


class _DoesNotFit(PatchError):
    """The hunk fits nowhere past the cursor, as opposed to fitting in more than one way."""


class Placer:
    """Moves a cursor through the original text, hunk by hunk, and keeps notes for the call's output."""

    def __init__(self, matcher: Matcher, *, ambiguous: Ambiguous, append: bool, cursor: int = 0) -> None:
        self._matcher, self._ambiguous, self._append, self._cursor = matcher, ambiguous, append, cursor
        self._end = len(matcher.lines)
        self._notes: list[tuple[int, str]] = []  # with the number of the hunk

    def place_all(self, hunks: Sequence[Hunk]) -> list[Placement]:
        places, unanchored = [], []
        first = None  # an unanchored hunk that has no earlier hunk to go by either
        for hunk in hunks:
            place, by_cursor = self._place(hunk)
            places.append(place)
            if by_cursor:
                unanchored.append(place)
                if self._cursor == 0 and self._ambiguous == "refuse":
                    first = place
            if place.hunk.old or hunk.anchors or hunk.at_end:
                self._cursor = place.end

        # Further matches are looked for last, so that a hunk that fits nowhere is reported before an ambiguous one.
        repeated = [place for place in unanchored if self._next_match(place) is not None]
        if first and first in repeated[:1]:
            if self._rest_fits_after_next_match(first, hunks[first.hunk.number :]):
                raise self._several(first, 0)
            del repeated[0]
        for rank, place in enumerate(repeated):
            # The output shows only the first few notes and counts the rest, so only those need their line numbers.
            others = self._matches(place, place.position + 1) if rank < MAX_LISTED else ""
            self._note(place, f"It also matches at {others}.")
        for place in places:
            if place.level >= MatchLevel.OUTER_SPACE:
                self._refuse_other_indentation(place)
        return places

    @property
    def notes(self) -> list[str]:
        return [text for _, text in sorted(self._notes, key=itemgetter(0))]

    def _place(self, hunk: Hunk) -> tuple[Placement, bool]:
        """Where a hunk goes, and whether it is merely the first exact match after the cursor."""
        origins = self._origins(hunk)
        found = {}
        for origin in origins:
            if place := self._seek(hunk, origin):
                found[place.position] = place
        if not found:
            raise self._miss(hunk, origins[0])
        if len(found) > 1:
            raise PatchError(
                f"Hunk {hunk.number} could go at {line_numbers(sorted(found))}, because its anchor is both before and "
                f"after the previous hunk. Stack a second `@@` line, or add keep lines that tell them apart."
            )
        (place,) = found.values()
        old, anchor = place.hunk.old, origins[0].anchor
        if not old:
            self._check_addition(place, anchor)
            return place, False

        is_exact = place.level is MatchLevel.EXACT
        if not is_exact:
            self._note(place, f"It matched only when ignoring {place.level.ignored}.")
        if (
            anchor is not None
            and self._cursor <= anchor < place.position
            and self._matcher.level_at(old, anchor) is MatchLevel.EXACT
        ):
            self._note(place, f"It also matches from its anchor, at {line_numbers([anchor])}.")
        if hunk.at_end and place.end == self._end:
            return place, False
        lost_anchor = bool(hunk.anchors) and anchor is None
        if lost_anchor or hunk.at_end:
            doubt = f"anchor {quote(hunk.anchors[0])} was not found" if lost_anchor else "lines do not end the file"
            if self._matcher.index(place.level).find(old, 0) != place.position or self._next_match(place) is not None:
                raise self._several(place, 0, f", and its {doubt}")
            self._note(place, f"Its {doubt}, but it matches only there.")
            return place, False
        if anchor is None and not is_exact and self._next_match(place) is not None:
            raise self._several(place, self._cursor, f" when ignoring {place.level.ignored}, and nowhere exactly")
        return place, anchor is None and is_exact

    def _origins(self, hunk: Hunk) -> list[_Origin]:
        if not hunk.anchors:
            return [_Origin(self._cursor)]
        first, *rest = hunk.anchors
        behind, ahead = self._matcher.find_anchor(first, self._cursor)
        candidates = [] if ahead is None else [(ahead, ahead + 1)]
        if behind is not None:
            # The rest of a stack may be ahead, or behind as well when two hunks edit one method.
            candidates += [(behind, self._cursor), (behind, behind + 1)]
        origins, lost = [], first
        for line, start in candidates:
            for anchor in rest:
                _, inner = self._matcher.find_anchor(anchor, start)
                if inner is None:
                    lost = anchor
                    break
                line, start = inner, inner + 1
            else:
                origins.append(_Origin(max(start, self._cursor), line))
        if not origins and rest:
            raise _DoesNotFit(
                f"Hunk {hunk.number}: the anchor {quote(lost)} was not found. Each anchor of a stack must be a line "
                "of the file, below the one before it."
            )
        return list(dict.fromkeys(origins)) or [_Origin(self._cursor)]

    def _seek(self, hunk: Hunk, origin: _Origin) -> Placement | None:
        start, anchor = origin
        # The old side may begin on the anchor's own line, if the cursor has not passed that.
        on_anchor = anchor if anchor is not None and anchor >= self._cursor else None
        unpadded = hunk.without_padding()
        forms = [hunk, unpadded] if unpadded else [hunk]
        for form in forms if hunk.at_end else ():
            tail = max(self._end - len(form.old), 0)
            place = self._at(form, tail)
            if place and (tail >= start or tail == on_anchor):
                return place
        for form in forms:
            if not form.old:
                return Placement(self._end if self._append and not hunk.anchors else start, form)
            if match := self._matcher.find(form.old, start):
                place = Placement(match[0], form, match[1])
                if anchor is not None:
                    self._refuse_nearer_inexact(place, start)
                return place
            place = None if on_anchor is None else self._at(form, on_anchor)
            if place:
                return place
        return None

    def _at(self, hunk: Hunk, position: int) -> Placement | None:
        level = self._matcher.level_at(hunk.old, position)
        return None if level is None else Placement(position, hunk, level)

    def _next_match(self, place: Placement) -> int | None:
        return self._matcher.index(place.level).find(place.hunk.old, place.position + 1)

    def _refuse_nearer_inexact(self, place: Placement, start: int) -> None:
        nearer = self._matcher.index(MatchLevel.LOOSEST).find(place.hunk.old, start)
        if nearer is not None and nearer < place.position:
            raise PatchError(
                f"Hunk {place.hunk.number} matches loosely at {line_numbers([nearer])}, by its anchor, but better at "
                f"{line_numbers([place.position])}. Copy the lines that you mean exactly, whitespace included."
            )

    def _refuse_other_indentation(self, place: Placement) -> None:
        """Added lines are written as sent, so beside lines with another indentation they would be in another block."""
        old, lines = place.hunk.old, self._matcher.lines
        stop, last_text = 0, list[int]()  # the last line so far that is not blank
        for edit in place.hunk.edits:
            kept, removed = range(stop, stop + edit.kept), range(stop + edit.kept, stop + edit.kept + edit.removed)
            last_text = [depth for depth in kept if old[depth].strip()][-1:] or last_text
            replaced = [depth for depth in removed if old[depth].strip()]
            for depth in (replaced or last_text) if edit.added else ():
                if indentation(old[depth]) != indentation(lines[place.position + depth]):
                    difference = show_difference(lines, old, place.position, depth, "the hunk")
                    raise PatchError(
                        f"Hunk {place.hunk.number} matches only at another indentation, so the lines that it adds "
                        f"could land in the wrong block. {difference}"
                        "\nSend the hunk again with the file's own indentation, in the added lines too."
                    )
            stop, last_text = removed.stop, replaced[-1:] or last_text

    def _check_addition(self, place: Placement, anchor: int | None) -> None:
        """For a hunk with no old side, which only its anchor or `End of File` can place."""
        hunk = place.hunk
        if hunk.at_end:
            return
        if not hunk.anchors:
            if any(edit.added for edit in hunk.edits):
                self._note(place, "It has no keep lines or anchor to say where it belongs.")
        elif anchor is None:
            raise _DoesNotFit(
                f"Hunk {hunk.number} only adds lines, and its anchor {quote(hunk.anchors[0])} was not found. "
                "Use a line of the file as the anchor, or add keep lines."
            )
        elif anchor + 1 != place.position:
            raise _DoesNotFit(
                f"Hunk {hunk.number} adds lines after {line_numbers([anchor])}, which is out of order. {_IN_ORDER}"
            )

    def _rest_fits_after_next_match(self, place: Placement, rest: Sequence[Hunk]) -> bool:
        """Whether the later hunks would still fit if this one went to its next match. If not, they rule that out."""
        following = self._next_match(place)
        assert following is not None
        cursor = following + len(place.hunk.old)
        try:
            Placer(self._matcher, ambiguous=self._ambiguous, append=self._append, cursor=cursor).place_all(rest)
        except PatchError as error:
            return not isinstance(error, _DoesNotFit)
        return True

    def _miss(self, hunk: Hunk, origin: _Origin) -> PatchError:
        old = (hunk.without_padding() or hunk).old
        earlier = self._matcher.find(old, 0) if origin.start else None
        if not earlier:
            return _DoesNotFit(
                f"Hunk {hunk.number} does not match the file. {describe_miss(self._matcher, old, origin.start)}\n"
                "Copy keep and remove lines exactly from the file as it is now."
            )
        if self._matcher.find(old, self._cursor):
            cause = f"above its anchor at {line_numbers([origin.anchor or 0])}. Name a line above the hunk instead."
        else:
            cause = f"before the end of the previous hunk, so it is out of order. {_IN_ORDER}"
        return _DoesNotFit(f"Hunk {hunk.number} matches at {line_numbers([earlier[0]])}, {cause}")

    def _several(self, place: Placement, start: int, detail: str = "") -> PatchError:
        return PatchError(f"Hunk {place.hunk.number} matches at {self._matches(place, start)}{detail}. {_SAY_WHICH}")

    def _matches(self, place: Placement, start: int) -> str:
        return line_numbers(self._matcher.index(place.level).find_all(place.hunk.old, start))

    def _note(self, place: Placement, text: str) -> None:
        where = "the end of the file" if place.position == self._end else line_numbers([place.position])
        self._notes.append((place.hunk.number, f"Hunk {place.hunk.number} went to {where}. {text}"))


def line_numbers(positions: Iterable[int]) -> str:
    """Positions as line numbers in a message, such as `lines 3, 7`."""
    numbers = [str(position + 1) for position in islice(positions, MAX_LISTED + 1)]
    more = " and more" * (len(numbers) > MAX_LISTED)
    return f"line{'s' * (len(numbers) > 1)} {', '.join(numbers[:MAX_LISTED])}{more}"
