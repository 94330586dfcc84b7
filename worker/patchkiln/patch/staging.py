"""A tree with a batch's changes so far laid over it, and the rules for what may be put where."""

import difflib
from collections.abc import Mapping
from itertools import islice
from typing import Literal

from patchkiln.patch.errors import PatchError, quote
from patchkiln.patch.paths import parents
from patchkiln.tree import EXECUTABLE, FOLDER, LINK, REGULAR, SUBMODULE, Changes, Entry, File, Tree

# Suggesting names for a missing file is slow, so it is capped for each file and for the whole batch.
_NAMES_COMPARED = 500
_SUGGESTIONS = 20

# How a whole file was given: as text, or as the bytes that a work tree would hold.
Form = Literal["text", "bytes"]


class StagedTree:
    """A `Tree` with the batch's changes so far laid over it. What was staged has no object id."""

    def __init__(self, base: Tree, published: Tree | None = None) -> None:
        """If `base` holds a draft's earlier edits, `published` is the tree below them."""
        self._base, self._published = base, published or base
        self.forms: dict[str, Form] = {}  # of the files that were written whole
        self.sources: dict[str, str] = {}  # where in the base each moved or copied file came from
        self._files: Changes = {}
        self._folders: dict[str, dict[str, Entry]] = {}
        self._originals: dict[str, bytes] = {}
        self._suggestions = 0

    def entry(self, path: str) -> Entry | None:
        folder, _, name = path.rpartition("/")
        return self._children(folder).get(name)

    def read(self, path: str) -> bytes:
        staged = self._files.get(path)
        return staged.data if staged else self._original(path)

    def list(self, folder: str) -> Mapping[str, Entry]:
        return self._children(folder)

    def changes(self) -> Changes:
        """The net effect: a file that ends as it began is left out."""
        return {path: file for path, file in self._files.items() if self._differs(path, file)}

    def was(self, path: str) -> bytes | None:
        """The bytes that the base has at `path`."""
        entry = self._base.entry(path)
        return self._original(path) if entry and entry.mode not in (FOLDER, SUBMODULE) else None

    def is_new(self, path: str) -> bool:
        return self._base.entry(path) is None and self._published.entry(path) is None

    def mode_for_new(self, path: str) -> int:
        """A model rewrites a file by deleting and creating it, and cannot say that it is still executable."""
        entry = self._base.entry(path) or self._published.entry(path)
        return EXECUTABLE if entry and entry.mode == EXECUTABLE else REGULAR

    def mode(self, path: str) -> int | None:
        """The mode of the file or link at `path`, or None if the name is free. Anything else is refused."""
        for parent in parents(path):
            above = self.entry(parent)
            if above is None:
                return None
            if above.mode == LINK:
                raise PatchError(f"The path goes through {quote(parent)}, a link to {quote(self.read(parent))}.")
            if above.mode != FOLDER:
                kind = "a submodule, which is another repository" if above.mode == SUBMODULE else "a file, not a folder"
                raise PatchError(f"The path goes through {quote(parent)}, {kind}.")
        entry = self.entry(path)
        if entry and entry.mode == FOLDER:
            raise PatchError(f"{quote(path)} is a folder. Operations act on one file at a time.")
        if entry and entry.mode == SUBMODULE:
            raise PatchError(f"{quote(path)} is a submodule, which a patch cannot change.")
        return entry.mode if entry else None

    def check_spelling(self, path: str) -> None:
        """Refuse a new name that git could store, but that no model means."""
        if "\\" in path and self.is_new(path):
            raise PatchError(f"The path {quote(path)} holds a backslash. Separate folders with `/`.")
        if path.startswith("~/") and self.is_new("~"):
            raise PatchError(f"The path {quote(path)} is in a home folder. Give it relative to the repository.")

    def existing(self, path: str) -> int:
        """The mode of a file or link that must be there."""
        mode = self.mode(path)
        if mode is not None:
            return mode
        if path in self._files:
            raise PatchError("An earlier operation of this batch deleted or moved it.")
        raise PatchError(f"There is no such file.{self.near_names(path)}")

    def put(self, path: str, file: File, form: Form | None = None) -> None:
        self._files[path] = file
        if form:
            self.forms[path] = form
        for place in (*parents(path), path):
            folder, _, name = place.rpartition("/")
            self._children(folder)[name] = Entry(file.mode if place == path else FOLDER, "")

    def remove(self, path: str) -> None:
        """Remove a file, and with it each folder that it leaves empty."""
        self._files[path] = None
        self.forms.pop(path, None)
        self.sources.pop(path, None)
        while path:
            path, _, name = path.rpartition("/")
            del self._children(path)[name]
            if self._children(path):
                return

    def _children(self, folder: str) -> dict[str, Entry]:
        if folder not in self._folders:
            self._folders[folder] = dict(self._base.list(folder))
        return self._folders[folder]

    def _original(self, path: str) -> bytes:
        if path not in self._originals:
            self._originals[path] = self._base.read(path)
        return self._originals[path]

    def _differs(self, path: str, file: File | None) -> bool:
        before = self._base.entry(path)
        if before is None or before.mode == FOLDER:
            return file is not None
        return file is None or file.mode != before.mode or file.data != self._original(path)

    def near_names(self, path: str) -> str:
        """Suggest other spellings of the first missing name in the path, and the path with a wrong prefix fixed."""
        self._suggestions += 1
        if self._suggestions > _SUGGESTIONS:
            return ""
        missing = next(place for place in (*parents(path), path) if self.entry(place) is None)
        folder, slash, name = missing.rpartition("/")
        siblings = (sibling for sibling in self._children(folder) if sibling[:1].lower() == name[:1].lower())
        names = {sibling.lower(): sibling for sibling in islice(siblings, _NAMES_COMPARED)}
        near = [folder + slash + names[match] for match in difflib.get_close_matches(name.lower(), names)]
        guesses = [guess + path[len(missing) :] for guess in near]
        guesses += path.partition("/")[2], path.replace("\\", "/"), f"src/{path}"
        found = [quote(guess) for guess in dict.fromkeys(guesses) if self.entry(guess)]
        return f" Did you mean {' or '.join(found)}?" if found else ""
