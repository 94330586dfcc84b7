"""The snapshots that exist, as notes under the data folder that every process can read."""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from patchkiln.checks.inputs import Inputs
from patchkiln.checks.storage import load, save
from patchkiln.results import Model
from patchkiln_sandbox.api import Backend


class Snapshot(Model):
    family: str  # snapshots of one family have the same environment, `prepare` and `warm`
    commit: str
    layers: tuple[str, ...]  # the source; then perhaps what `prepare` made, warm caches, and what has changed since
    finished: float  # nothing in it is newer than this time
    trusted: bool = True  # it ran no code, or only the default branch's, so it may serve any branch
    prepared: Inputs | None = None  # what `prepare` read, if it has run
    prepare_seconds: float = 0
    warmed: Inputs | None = None  # what warming read, if it has run
    bytecode: frozenset[str] = frozenset()  # tags of the .pyc files beside the source
    caught_up: bool = False  # its top layer only brings the snapshot below it up to `commit`


class Index:
    def __init__(self, backend: Backend, data_dir: Path) -> None:
        self._backend, self._folder = backend, data_dir / "snapshots" / backend.name

    def add(self, snapshot: Snapshot) -> None:
        """Note a snapshot before its layer is kept, so that whoever sees the layer finds the note."""
        save(self._folder / snapshot.family / snapshot.layers[-1], snapshot.model_dump())

    def list(self, family: str, *, prepared: bool) -> Iterator[Snapshot]:
        """The family's whole snapshots, with or without the work of `prepare`, newest first."""
        noted = []
        with suppress(FileNotFoundError), os.scandir(self._folder / family) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    noted.append(_read(entry.path, entry.stat().st_mtime_ns))
        for snapshot in sorted(filter(None, noted), key=lambda snapshot: snapshot.finished, reverse=True):
            if bool(snapshot.prepared) == prepared and all(map(self._backend.has_layer, snapshot.layers)):
                yield snapshot

    def get(self, family: str, top_layer: str) -> Snapshot | None:
        path = self._folder / family / top_layer
        with suppress(FileNotFoundError):
            return _read(str(path), path.stat().st_mtime_ns)
        return None

    def drop(self, snapshot: Snapshot) -> None:
        (self._folder / snapshot.family / snapshot.layers[-1]).unlink(missing_ok=True)
        self._backend.drop_layer(snapshot.layers[-1])

    def forget_evicted(self, older_than: float) -> None:
        for note in self._folder.glob("*/*"):
            with suppress(OSError):
                if note.stat().st_mtime < older_than and not self._backend.has_layer(note.name):
                    note.unlink()
                    note.parent.rmdir()


@functools.lru_cache(maxsize=256)
def _read(path: str, _version: int) -> Snapshot | None:
    note = load(Path(path))
    return Snapshot.model_validate(note) if note else None
