"""The layer cache of both backends: which layers exist, who builds a missing one, and which to evict.

An entry's files are in a volume, which is a Docker volume or, for bubblewrap, a folder on the host. Its record is a
JSON file in the data folder, written once the build is complete. A volume with no record is never used.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from filelock import Timeout

from patchkiln_sandbox.api import SandboxError
from patchkiln_sandbox.storage import load, locked, save

MISSING_LAYER = "A layer that the sandbox needs has been removed, or was never built."
MAIN = ""  # the key of an entry's own volume. Only those that go with a Docker image have others.


class Volume(NamedTuple):
    name: str
    path: str  # on the machine that runs the sandbox, which for Docker need not be ours


@dataclass
class CacheEntry:
    """A layer, or what goes with a Docker image. A layer's files are in the folder `upper` of its volume."""

    name: str
    volumes: dict[str, Volume] = field(default_factory=dict)
    size: int = 0
    below: dict[str, str] = field(default_factory=dict)  # for each entry that it was built on, that one's volume

    @property
    def volume(self) -> Volume:
        return self.volumes[MAIN]


class VolumeDriver(Protocol):
    """What the cache needs from a backend. Each method raises SandboxError if the backend fails."""

    def exists(self, volume: str) -> bool: ...

    def remove(self, volume: str) -> bool:
        """Returns False, and removes nothing, while a sandbox uses the volume."""

    def entries_by_volume(self) -> dict[str, str]:
        """Every volume that was made for the cache, recorded or not, with the name of its entry."""


class LayerCache:
    """Safe across threads and processes. An entry's lock is held while it is built, evicted or swept."""

    def __init__(self, folder: Path, driver: VolumeDriver) -> None:
        self._records = folder / "entries"  # a record's modification time is the entry's last use
        self._locks = folder / "locks"
        self._driver = driver
        self._dropped: set[str] = set()  # volumes to remove once no sandbox uses them

    def find(self, name: str, *, verify: bool = True) -> CacheEntry | None:
        """The entry, if it can be used. Finding it counts as a use.

        It cannot be used once a layer below it has been dropped or rebuilt. `verify` also makes sure that nobody has
        removed its volume, which costs Docker a request.
        """
        entry = self._read(name)
        if entry is None:
            return None
        for lower_name, volume in entry.below.items():
            lower = self._read(lower_name)
            if lower is None or lower.volume.name != volume:
                return None
        if verify and not self._driver.exists(entry.volume.name):
            return None
        with suppress(FileNotFoundError):
            os.utime(self._records / name)
        return entry

    def require(self, names: Sequence[str], *, verify: bool = True) -> list[CacheEntry]:
        """A stack of layers, lowest first. Raises SandboxError if one is missing."""
        layers: list[CacheEntry] = []
        for name in reversed(names):  # top first, so that a layer is never evicted before one that needs it
            layer = self.find(name, verify=verify)
            if layer is None:
                raise SandboxError(MISSING_LAYER)
            layers.insert(0, layer)
        return layers

    def ensure(
        self, name: str, below: Sequence[str], fill: Callable[[CacheEntry, list[CacheEntry]], None]
    ) -> CacheEntry:
        """Find the entry, or build it on the layers `below`. Callers that arrive together share one build.

        `fill` gets the empty entry and those layers. It sets the size, and adds each volume as soon as it has made it,
        so that a failed build can be cleaned up.
        """
        if existing := self.find(name):
            return existing
        with locked(self._locks / name):
            if existing := self.find(name):
                return existing
            self.drop(name)  # an earlier build that can no longer be used
            layers = self.require(below)
            entry = CacheEntry(name, below={layer.name: layer.volume.name for layer in layers})
            try:
                fill(entry, layers)
                save(self._records / name, {"volumes": entry.volumes, "size": entry.size, "below": entry.below})
            except BaseException:
                self._discard(entry)
                raise
            return entry

    def drop(self, name: str) -> None:
        """Forget the entry now. Sandboxes that use it keep its files until they end."""
        if entry := self._read(name):
            (self._records / name).unlink(missing_ok=True)
            self._discard(entry)

    def remove_dropped(self) -> None:
        """Call this after removing a sandbox, which may have been the last user of a dropped layer."""
        for volume in self._dropped.copy():
            with suppress(SandboxError):  # a later call or a sweep removes it
                if self._driver.remove(volume):
                    self._dropped.discard(volume)

    def sweep(self, limit: int) -> None:
        """Remove the volumes that have no record, then the least recently used entries beyond `limit` bytes."""
        for volume, name in self._driver.entries_by_volume().items():
            if not self._is_recorded(name, volume):
                with suppress(Timeout, SandboxError), locked(self._locks / name, wait=False):
                    if not self._is_recorded(name, volume):  # its build may have ended just now
                        self._driver.remove(volume)

        entries = self._oldest_first()
        total = sum(entry.size for entry in entries)
        for entry in entries:
            if total > limit and self._evict(entry):
                total -= entry.size

    def _evict(self, entry: CacheEntry) -> bool:
        """False if the entry is in use, or is being rebuilt."""
        with suppress(Timeout), locked(self._locks / entry.name, wait=False):
            unchanged = self._read(entry.name) == entry
            if unchanged and all(self._driver.remove(volume.name) for volume in entry.volumes.values()):
                (self._records / entry.name).unlink(missing_ok=True)
                return True
        return False

    def _discard(self, entry: CacheEntry) -> None:
        self._dropped.update([volume.name for volume in entry.volumes.values()])
        self.remove_dropped()

    def _is_recorded(self, name: str, volume: str) -> bool:
        entry = self._read(name)
        return entry is not None and any(volume == recorded.name for recorded in entry.volumes.values())

    def _oldest_first(self) -> list[CacheEntry]:
        uses = []
        for record in self._records.glob("[!.]*"):
            with suppress(FileNotFoundError):
                uses.append((record.stat().st_mtime_ns, record.name))
        entries = [self._read(name) for _, name in sorted(uses)]
        return [entry for entry in entries if entry]

    def _read(self, name: str) -> CacheEntry | None:
        record = load(self._records / name)
        if record is None:
            return None
        volumes = {key: Volume(*volume) for key, volume in record["volumes"].items()}
        return CacheEntry(name, volumes, record["size"], record["below"])
