"""The snapshots that exist, as notes under the data folder that every process can read."""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from patchkiln.checks.storage import load, save
from patchkiln_sandbox.api import Backend


@dataclass(frozen=True)
class Snapshot:
    family: str  # snapshots of one family differ in their commit alone
    commit: str
    layers: tuple[str, ...]  # the source; then perhaps warm caches; then perhaps what has changed since
    finished: float  # nothing in it is newer than this time
    trusted: bool  # it ran no code, or only the default branch's, so it may serve any branch
    prepared: frozenset[str]  # the origins of what `prepare` made
    warmed: frozenset[str] = frozenset()  # and of what warming made
    bytecode: frozenset[str] = frozenset()  # tags of the .pyc files beside the source
    is_warm: bool = False
    caught_up: bool = False  # its top layer brings the snapshot below it up to `commit`


class Index:
    def __init__(self, backend: Backend, data_dir: Path) -> None:
        self._backend, self._folder = backend, data_dir / "snapshots" / backend.name

    def add(self, snapshot: Snapshot) -> None:
        """Note a snapshot before its layer is kept, so that whoever sees the layer finds the note."""
        save(self._folder / snapshot.family / snapshot.layers[-1], vars(snapshot))

    def list(self, family: str) -> Iterator[Snapshot]:
        """The family's whole snapshots, newest first."""
        noted = []
        with suppress(FileNotFoundError), os.scandir(self._folder / family) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    noted.append(_read(entry.path, entry.stat().st_mtime_ns))
        for snapshot in sorted(filter(None, noted), key=lambda snapshot: snapshot.finished, reverse=True):
            if all(map(self._backend.has_layer, snapshot.layers)):
                yield snapshot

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
    if not (note := load(Path(path))):
        return None
    sets = {name: frozenset(note[name]) for name in ("prepared", "warmed", "bytecode")}
    return Snapshot(**note | sets | {"layers": tuple(note["layers"])})
