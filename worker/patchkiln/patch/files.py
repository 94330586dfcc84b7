"""What each kind of operation does to the staged tree. Each returns its line of the call's output."""

from collections.abc import Callable

from patchkiln.calls import WriteFile
from patchkiln.patch.envelope import Section
from patchkiln.patch.errors import PatchError, printable, quote
from patchkiln.patch.hunks import parse_hunks, parse_new_file
from patchkiln.patch.paths import clean_path
from patchkiln.patch.placing import Ambiguous
from patchkiln.patch.staging import Staging
from patchkiln.patch.update import apply_hunks
from patchkiln.tree import EXECUTABLE, LINK, REGULAR, Changes, File, Tree

# Each update searches its whole file, so thousands of them on one large file would hold a worker for minutes.
MAX_SEARCHED_BYTES = 4 << 30

ApplyUnified = Callable[[bytes, Tree], Changes]


class Editor:
    def __init__(self, tree: Tree, *, ambiguous: Ambiguous, may_overwrite: bool) -> None:
        self.staging = Staging(tree)
        self._ambiguous, self._may_overwrite = ambiguous, may_overwrite
        self._searched = 0

    def section(self, section: Section, *, in_envelope: bool) -> str:
        path = clean_path(section.path)
        if section.action == "Update":
            return self._update(path, section, append=in_envelope)
        if section.action == "Add":
            data = parse_new_file(section.body)
            if self.staging.mode(path) is not None:
                raise PatchError("It already exists. Update it, or delete it first.")
            self.staging.put(path, File(REGULAR, data))
            return f"Created {printable(path)}."
        if stray := section.body.strip().partition(b"\n")[0]:
            raise PatchError(f"A delete takes no lines, but {quote(stray)} follows it.")
        self.staging.existing(path)
        self.staging.remove(path)
        return f"Deleted {printable(path)}."

    def write(self, operation: WriteFile) -> str:
        path = clean_path(operation.path)
        mode = self.staging.mode(path)
        self._refuse_link(path, mode)
        wanted = operation.mode and (EXECUTABLE if operation.mode.endswith("755") else REGULAR)
        file = File(wanted or mode or REGULAR, operation.data)
        if mode is not None and file == File(mode, self.staging.read(path)):
            return f"{printable(path)} already has this content."
        if mode is not None and not self._may_overwrite:
            raise PatchError(
                "It already exists. To overwrite it, give `base`: the commit that the content was made from."
            )
        self.staging.put(path, file)
        return f"Wrote {printable(path)}."

    def take(self, changes: Changes) -> list[str]:
        """Stage what a unified diff did. Deletions go first, since they may free a name."""
        done = []
        for path, file in sorted(changes.items(), key=lambda change: change[1] is not None):
            try:
                existed = self.staging.mode(clean_path(path)) is not None
            except PatchError as error:
                raise PatchError(f"{printable(path)}: {error}", list(changes)) from None
            if file is None:
                self.staging.remove(path)
            else:
                self.staging.put(path, file)
            done.append(f"{'Deleted' if file is None else 'Updated' if existed else 'Created'} {printable(path)}.")
        return done or ["The diff changes nothing."]

    def _update(self, path: str, section: Section, *, append: bool) -> str:
        target = path if section.move_to is None else clean_path(section.move_to)
        hunks = parse_hunks(section.body)
        if not hunks and section.move_to is None:
            raise PatchError("The update has no hunks. Send `@@`, then lines that start with a space, `-` or `+`.")
        mode = self.staging.existing(path)
        self._refuse_link(path, mode)
        before = self.staging.read(path)
        after, notes = before, list[str]()
        if hunks:
            self._searched += len(before)
            if self._searched > MAX_SEARCHED_BYTES:
                raise PatchError(
                    f"This batch's updates search more than {MAX_SEARCHED_BYTES >> 30} GiB of text. "
                    "Send all the hunks for one file in one update."
                )
            after, notes = apply_hunks(before, hunks, ambiguous=self._ambiguous, append=append)
        if target != path:
            self._vacate(path, target, File(mode, before))
            summary = f"{'Moved' if after == before else 'Updated and moved'} {printable(path)} to {printable(target)}."
        else:
            summary = (
                f"The update changes nothing in {printable(path)}."
                if after == before
                else f"Updated {printable(path)}."
            )
        self.staging.put(target, File(mode, after))
        return "\n".join([summary, *notes])

    def _vacate(self, path: str, target: str, file: File) -> None:
        # The file goes first, so that `mod` can move to `mod/core`.
        self.staging.remove(path)
        try:
            if self.staging.mode(target) is not None:
                raise PatchError(f"It cannot move to {quote(target)}, which already exists. Delete that first.")
        except PatchError:
            self.staging.put(path, file)
            raise

    def _refuse_link(self, path: str, mode: int | None) -> None:
        if mode == LINK:
            raise PatchError(f"It is a link to {quote(self.staging.read(path))}. Change that file instead.")
