"""Volumes that outlive their maker: layers and kits. One exists once its record in the data folder does."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from docker.errors import NotFound

from patchkiln_sandbox.docker.engine import ENGINE_ERRORS, Engine, Volume
from patchkiln_sandbox.owner import locked
from patchkiln_sandbox.storage import write_atomically

ENTRY = "patchkiln.entry"


@dataclass
class Entry:
    volumes: dict[str, Volume] = field(default_factory=dict)  # by what each is for
    size: int = 0
    below: dict[str, str] = field(default_factory=dict)  # the entries that it was built on, with their volumes' names

    @property
    def volume(self) -> Volume:
        return self.volumes[""]


class Store:
    def __init__(self, engine: Engine, folder: Path) -> None:
        self._engine = engine
        self._records = folder / "entries"
        self._locks = folder / "locks"
        self._dropped: set[str] = set()

    def recorded(self, name: str) -> Entry | None:
        """Also notes the use. An entry is void once one that it was built on has been dropped or built anew."""
        entry = self._read(name)
        if entry is None:
            return None
        for lower_name, volume in entry.below.items():
            if not (lower := self._read(lower_name)) or lower.volume.name != volume:
                return None
        with suppress(FileNotFoundError):
            os.utime(self._records / name)
        return entry

    def get(self, name: str) -> Entry | None:
        """As `recorded`, but makes sure that nobody has removed the volume."""
        entry = self.recorded(name)
        with suppress(NotFound):
            if entry and ENTRY in (self._engine.api.inspect_volume(entry.volume.name)["Labels"] or ()):
                return entry
        return None

    def ensure(self, name: str, kind: str, fill: Callable[[Entry, Callable[[], Volume]], None]) -> Entry:
        """Unless it exists, have `fill` make the entry, given a maker of volumes. Callers share one build."""
        if existing := self.get(name):
            return existing
        with locked(self._locks / name):
            if existing := self.get(name):
                return existing
            entry = Entry()
            try:
                fill(entry, lambda: self._engine.create_volume(kind, {ENTRY: name}))
                write_atomically(self._records / name, json.dumps(asdict(entry)))
            except BaseException:
                with suppress(*ENGINE_ERRORS):
                    self._remove(entry)
                raise
            return entry

    def drop(self, name: str) -> None:
        if entry := self._read(name):
            (self._records / name).unlink(missing_ok=True)
            self._dropped.add(entry.volume.name)
            self.remove_dropped()

    def remove_dropped(self) -> None:
        """The engine refuses while a container has the volume, so try again after each has gone."""
        for volume in self._dropped.copy():
            if self._engine.remove_volume(volume):
                self._dropped.discard(volume)

    def remove_if_unrecorded(self, name: str, volume: str) -> None:
        with suppress(BlockingIOError), locked(self._locks / name, wait=False):
            entry = self._read(name)
            if not entry or all(volume != kept.name for kept in entry.volumes.values()):
                self._engine.remove_volume(volume)

    def trim(self, limit: int) -> None:
        """Remove the least recently used entries that are not in use, until the rest fit."""
        entries = []
        for path in self._records.glob("[!.]*"):
            with suppress(FileNotFoundError):
                if entry := self._read(path.name):
                    entries.append((path.stat().st_mtime_ns, path, entry))
        total = sum(entry.size for _, _, entry in entries)
        for _, path, entry in sorted(entries, key=lambda item: item[:2]):
            if total > limit and self._remove(entry):
                path.unlink(missing_ok=True)
                total -= entry.size

    def _remove(self, entry: Entry) -> bool:
        return all(self._engine.remove_volume(volume.name) for volume in entry.volumes.values())

    def _read(self, name: str) -> Entry | None:
        try:
            record = json.loads((self._records / name).read_bytes())
        except (FileNotFoundError, ValueError):  # a crash may leave it empty
            return None
        volumes = {use: Volume(*volume) for use, volume in record["volumes"].items()}
        return Entry(volumes, record["size"], record["below"])
