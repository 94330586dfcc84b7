"""Apply one operation to the staged tree, and an update's hunks to a file's bytes."""

from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from operator import itemgetter
from typing import NamedTuple

from patchkiln.calls import WriteFile
from patchkiln.patch.errors import PatchError, abridged, one_line, quote
from patchkiln.patch.match import Matcher, SearchBudget
from patchkiln.patch.parse import FileSection, Hunk, parse_hunks, parse_new_file
from patchkiln.patch.paths import clean_path
from patchkiln.patch.place import Ambiguous, Placement, Placer
from patchkiln.patch.staging import StagedTree
from patchkiln.tree import EXECUTABLE, LINK, REGULAR, Changes, File, Tree

# Work goes by lines as well as by bytes, so a file of very short lines is charged as if they had this length.
_BYTES_PER_LINE = 16


class TreeEditor:
    """Each method stages one kind of operation, and returns what the call's output says about it."""

    def __init__(self, tree: Tree, *, ambiguous: Ambiguous, may_overwrite: bool) -> None:
        self.staged = StagedTree(tree)
        self._ambiguous, self._may_overwrite = ambiguous, may_overwrite
        self._budget = SearchBudget()

    def apply_section(self, section: FileSection, *, in_envelope: bool) -> str:
        path = clean_path(section.path)
        if section.action == "Update":
            return self._update(path, section, append=in_envelope)
        if section.action == "Add":
            data = parse_new_file(section.body)
            if self.staged.mode(path) is not None:
                raise PatchError("It already exists. Update it, or delete it first.")
            self.staged.put(path, File(REGULAR, data))
            return f"Created {one_line(path)}."
        if stray := section.body.strip().partition(b"\n")[0]:
            raise PatchError(f"A delete takes no lines, but {quote(stray)} follows it.")
        self.staged.existing(path)
        self.staged.remove(path)
        return f"Deleted {one_line(path)}."

    def write_file(self, operation: WriteFile) -> str:
        path = clean_path(operation.path)
        mode = self.staged.mode(path)
        self._refuse_link(path, mode)
        wanted = operation.mode and (EXECUTABLE if operation.mode.endswith("755") else REGULAR)
        file = File(wanted or mode or REGULAR, operation.data)
        if mode is not None and file == File(mode, self.staged.read(path)):
            return f"{one_line(path)} already has this content."
        if mode is not None and not self._may_overwrite:
            raise PatchError(
                "It already exists. To overwrite it, give `base`: the commit that the content was made from."
            )
        self.staged.put(path, file)
        return f"Wrote {one_line(path)}."

    def apply_changes(self, changes: Changes) -> list[str]:
        """Stage what a unified diff did. Deletions go first, since they may free a name."""
        done = []
        for path, file in sorted(changes.items(), key=lambda change: change[1] is not None):
            try:
                existed = self.staged.mode(clean_path(path)) is not None
            except PatchError as error:
                raise PatchError(f"{one_line(path)}: {error}", list(changes)) from None
            if file is None:
                self.staged.remove(path)
            else:
                self.staged.put(path, file)
            done.append(f"{'Deleted' if file is None else 'Updated' if existed else 'Created'} {one_line(path)}.")
        return done or ["The diff changes nothing."]

    def _update(self, path: str, section: FileSection, *, append: bool) -> str:
        target = path if section.move_to is None else clean_path(section.move_to)
        hunks = parse_hunks(section.body)
        if not hunks and section.move_to is None:
            raise PatchError("The update has no hunks. Send `@@`, then lines that start with a space, `-` or `+`.")
        mode = self.staged.existing(path)
        self._refuse_link(path, mode)
        before = self.staged.read(path)
        after, notes = before, list[str]()
        if hunks:
            after, notes = apply_hunks(before, hunks, ambiguous=self._ambiguous, append=append, budget=self._budget)
        if target != path:
            self._remove_for_move(path, target, File(mode, before))
            summary = f"{'Moved' if after == before else 'Updated and moved'} {one_line(path)} to {one_line(target)}."
        elif after == before:
            summary = f"The update changes nothing in {one_line(path)}."
        else:
            summary = f"Updated {one_line(path)}."
        self.staged.put(target, File(mode, after))
        return "\n".join([summary, *notes])

    def _remove_for_move(self, path: str, target: str, file: File) -> None:
        # The file is removed before its new name is checked, so that `mod` can move to `mod/core`.
        self.staged.remove(path)
        try:
            if self.staged.mode(target) is not None:
                raise PatchError(f"It cannot move to {quote(target)}, which already exists. Delete that first.")
        except PatchError:
            self.staged.put(path, file)
            raise

    def _refuse_link(self, path: str, mode: int | None) -> None:
        if mode == LINK:
            raise PatchError(f"It is a link to {quote(self.staged.read(path))}. Change that file instead.")


class UpdatedFile(NamedTuple):
    data: bytes
    notes: list[str]  # what the model should know about where its hunks went


def apply_hunks(
    data: bytes,
    hunks: Sequence[Hunk],
    *,
    ambiguous: Ambiguous = "refuse",
    append: bool = False,
    budget: SearchBudget | None = None,
) -> UpdatedFile:
    """Bytes outside the edits never change.

    With `append`, a hunk that only adds lines and has no anchor goes to the end of the file, not to the cursor.
    """
    budget = budget or SearchBudget()
    budget.spend(max(len(data), data.count(b"\n") * _BYTES_PER_LINE), "Send all the hunks for one file in one update.")
    _check_editable(data, hunks)
    text = data.removeprefix(BOM_UTF8)
    temporary_end = _missing_line_end(text)
    # Hunks are matched against the lines without the CR of a CRLF. The result is made from the lines with it.
    lines = (text + temporary_end).split(b"\n")[:-1]
    has_cr = b"\r" in text
    matcher = Matcher([line.removesuffix(b"\r") for line in lines] if has_cr else lines, hunks, budget)
    placer = Placer(matcher, ambiguous=ambiguous, append=append)

    edited, position = [], 0
    for start, stop, added in sorted(_splices(placer.place_all(hunks)), key=itemgetter(0, 1)):
        edited += lines[position:start]
        edited += _with_line_ends(added, lines, start, stop)
        position = stop
    result = b"\n".join([*edited, *lines[position:], b""])
    if temporary_end:
        result = result[: -2 if has_cr and result.endswith(b"\r\n") else -1]
    # Put the BOM back, unless the model has: one that was shown the BOM sends it with a new first line.
    if result and len(text) < len(data) and (text.startswith(BOM_UTF8) or not result.startswith(BOM_UTF8)):
        result = BOM_UTF8 + result
    return UpdatedFile(result, abridged(placer.notes, "notes of this kind"))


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
    """If the last line has no line end, the one to give it during the edit: that of the line before it."""
    if not text or text.endswith(b"\n"):
        return b""
    # A lone CR is content, and must not be taken for the first half of a CRLF.
    return b"\r\n" if text.endswith(b"\r") or text.endswith(b"\r\n", 0, text.rfind(b"\n") + 1) else b"\n"


def _splices(places: Sequence[Placement]) -> Iterator[tuple[int, int, list[bytes]]]:
    """For each edit, the range of lines that it replaces and the lines that it puts there."""
    for place in places:
        stop = place.position
        for edit in place.hunk.edits:
            if edit.removed or edit.added:
                start = stop + edit.kept
                stop = start + edit.removed
                yield start, stop, bytes(edit.added).split(b"\n")[:-1]


def _with_line_ends(added: list[bytes], lines: list[bytes], start: int, stop: int) -> list[bytes]:
    """Give an added line a CR if the line that it replaces has one. With none to replace, follow a neighbour."""
    neighbour = lines[max(start - 1, 0)] if lines else b""
    ends = [b"\r" if line.endswith(b"\r") else b"" for line in lines[start:stop] or [neighbour]]
    return [line + end for line, end in zip(added, chain(ends, repeat(ends[-1])), strict=False)]
