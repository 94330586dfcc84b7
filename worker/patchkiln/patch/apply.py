"""Apply one operation to the staged tree, and an update's hunks to a file's bytes."""

from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from patchkiln.calls import Insert, MultiReplace, Replace, WriteFile
from patchkiln.patch import strings
from patchkiln.patch.errors import PatchError, abridged, one_line, quote
from patchkiln.patch.lines import Lines, Splice, check_editable
from patchkiln.patch.match import Matcher, SearchBudget
from patchkiln.patch.parse import FileSection, Hunk, parse_hunks, parse_new_file, without_unified_headers
from patchkiln.patch.paths import PathCleaner
from patchkiln.patch.place import Ambiguous, Placement, Placer
from patchkiln.patch.staging import StagedTree
from patchkiln.patch.storing import IN_LFS, LFS_POINTER
from patchkiln.tree import EXECUTABLE, LINK, REGULAR, File


class TreeEditor:
    """Each method stages one kind of operation, and returns what the call's output says about it."""

    def __init__(
        self, staged: StagedTree, paths: PathCleaner, budget: SearchBudget, *, ambiguous: Ambiguous, may_overwrite: bool
    ) -> None:
        self._staged, self._paths, self._budget = staged, paths, budget
        self._ambiguous, self._may_overwrite = ambiguous, may_overwrite

    def apply_section(self, section: FileSection, *, in_envelope: bool) -> str:
        path = self._paths.file(section.path)
        target = path if section.move_to is None else self._paths.file(section.move_to)

        def is_own(name: str) -> bool:
            with suppress(PatchError):
                return self._paths.file(name) in (path, target)
            return False

        body = without_unified_headers(section.body, is_own)
        if section.action == "Update":
            hunks = parse_hunks(body)
            if not hunks and section.move_to is None:
                raise PatchError("The update has no hunks. Send `@@`, then lines that start with a space, `-` or `+`.")
            return self._update(path, target, hunks, append=in_envelope)
        if section.action == "Add":
            data = parse_new_file(body)
            if self._staged.mode(path) is not None:
                raise PatchError("It already exists. Update it, or delete it first.")
            return self._create(path, data)
        if stray := body.strip().partition(b"\n")[0]:
            raise PatchError(f"A delete takes no lines, but {quote(stray)} follows it.")
        self._staged.existing(path)
        self._staged.remove(path)
        return f"Deleted {one_line(path)}."

    def write_file(self, operation: WriteFile) -> str:
        staged, path = self._staged, self._paths.file(operation.path)
        mode = staged.mode(path)
        self._refuse_link(path, mode)
        staged.check_spelling(path)
        wanted = operation.mode and (EXECUTABLE if operation.mode.endswith("755") else REGULAR)
        file = File(wanted or mode or staged.mode_for_new(path), operation.data)
        if mode is not None and file == File(mode, staged.read(path)):
            return f"{one_line(path)} already has this content."
        if mode is not None and not self._may_overwrite and path not in staged.forms:
            raise PatchError(
                "It already exists, and writing it whole could undo a commit made since it was read. Edit it instead, "
                "or have the same request sent with `base` (`--base` in a command): the commit that was read, or a "
                "branch's name to overwrite whatever that holds now."
            )
        note = "" if mode is None or operation.content is None else _lost_in_writing(staged.read(path), file.data)
        staged.put(path, file, "bytes" if operation.content is None else "text")
        return f"Wrote {one_line(path)}.{note}"

    def replace(self, operation: Replace | MultiReplace) -> str:
        path = self._paths.file(operation.path)
        edits = operation.edits if isinstance(operation, MultiReplace) else [operation]
        creates = not edits[0].old and self._staged.mode(path) is None
        with self._editing(path, File(REGULAR, b"") if creates else None) as before:
            data, places, note = before.data, 0, ""
            for number, edit in enumerate(edits, 1):
                if requoted := strings.with_the_files_quotes(data, edit):
                    note = "\nThe file has typographic quotes where the text to replace has plain ones."
                try:
                    data, replaced = strings.replace(data, requoted or edit, self._budget)
                except PatchError as error:
                    raise PatchError(f"Edit {number} of {len(edits)}: {error}" if edits[1:] else str(error)) from None
                places += replaced
        if creates:
            return self._create(path, data)
        return self._put_edited(path, before, data, f" in {places} places" * (places > 1)) + note

    def insert(self, operation: Insert) -> str:
        path = self._paths.file(operation.path)
        with self._editing(path) as before:
            data = strings.insert(before.data, operation.after_line, operation.text, self._budget)
        return self._put_edited(path, before, data)

    def _create(self, path: str, data: bytes) -> str:
        self._staged.check_spelling(path)
        self._staged.put(path, File(self._staged.mode_for_new(path), data), "text")
        return f"Created {one_line(path)}."

    def _update(self, path: str, target: str, hunks: list[Hunk], *, append: bool) -> str:
        with self._editing(path) as before:
            after, notes = before.data, list[str]()
            if hunks:
                after, notes = apply_hunks(after, hunks, ambiguous=self._ambiguous, append=append, budget=self._budget)
        if target == path:
            summary = self._put_edited(path, before, after)
        else:
            self._move(path, target, before, after)
            verb = "Moved" if after == before.data else "Updated and moved"
            summary = f"{verb} {one_line(path)} to {one_line(target)}."
        return "\n".join([summary, *notes])

    @contextmanager
    def _editing(self, path: str, file: File | None = None) -> Iterator[File]:
        """The regular file at `path`, unless one is given."""
        if file is None:
            file = File(self._staged.existing(path), self._staged.read(path))
            self._refuse_link(path, file.mode)
        try:
            yield file
        except PatchError:
            # The model saw the content, so a miss in the pointer tells it nothing.
            if file.data.startswith(LFS_POINTER):
                raise PatchError(IN_LFS) from None
            raise

    def _put_edited(self, path: str, before: File, data: bytes, detail: str = "") -> str:
        if data == before.data:
            return f"The update changes nothing in {one_line(path)}."
        self._staged.put(path, File(before.mode, data))
        return f"Updated {one_line(path)}{detail}."

    def _move(self, path: str, target: str, before: File, data: bytes) -> None:
        staged = self._staged
        staged.check_spelling(target)
        source, form = staged.sources.get(path, path), staged.forms.get(path)
        # The file is removed before its new name is checked, so that `mod` can move to `mod/core`.
        staged.remove(path)
        try:
            if staged.mode(target) is not None:
                raise PatchError(f"It cannot move to {quote(target)}, which already exists. Delete that first.")
        except PatchError:
            staged.put(path, before, form)
            raise
        staged.put(target, File(before.mode, data), form)
        staged.sources[target] = source

    def _refuse_link(self, path: str, mode: int | None) -> None:
        if mode == LINK:
            raise PatchError(f"It is a link to {quote(self._staged.read(path))}. Change that file instead.")


def _lost_in_writing(before: bytes, after: bytes) -> str:
    """A model sees neither CRs nor a BOM, so it cannot know that it left them out."""
    lost = ["CRLF line ends"] * (b"\r\n" in before and b"\n" in after and b"\r\n" not in after)
    lost += ["a BOM"] * (before.startswith(BOM_UTF8) and not after.startswith(BOM_UTF8))
    return f"\nIt had {' and '.join(lost)}, which the new content has not. An edit would keep that." * bool(lost)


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
    budget.spend_on_file(data, "Send all the hunks for one file in one update.")
    check_editable(data, (edit.added for hunk in hunks for edit in hunk.edits))
    lines = Lines(data)
    matcher = Matcher(lines.bare, (line for hunk in hunks for line in (*hunk.anchors, *hunk.old)), budget)
    placer = Placer(matcher, ambiguous=ambiguous, append=append)
    result = lines.spliced(_splices(placer.place_all(hunks)))
    return UpdatedFile(result, abridged(placer.notes, "notes of this kind"))


def _splices(places: Sequence[Placement]) -> Iterator[Splice]:
    for place in places:
        stop = place.position
        for edit in place.hunk.edits:
            if edit.removed or edit.added:
                start = stop + edit.kept
                stop = start + edit.removed
                yield Splice(start, stop, bytes(edit.added).split(b"\n")[:-1])
