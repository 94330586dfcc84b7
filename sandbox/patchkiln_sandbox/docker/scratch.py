"""Sized file systems for the upper layers of copy-on-write mounts."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from weakref import WeakSet

from patchkiln_sandbox.api import SandboxError, Spec
from patchkiln_sandbox.docker.container import Container
from patchkiln_sandbox.docker.engine import ENGINE_ERRORS, Engine, Volume
from patchkiln_sandbox.docker.kit import kit_mounts
from patchkiln_sandbox.docker.store import Entry
from patchkiln_sandbox.supervised.layout import KIT, SCRATCH

# redirect_dir lets folders be renamed, and xino lets a survey see that.
OVERLAY_FEATURES = "redirect_dir=on,xino=on,index=off,metacopy=off"
BLANK = f"{KIT}/bin/tar -xf {KIT}/blank.tar"
WIPE = f"remove upper work && [ ! -e upper ] && [ ! -e work ] && {BLANK}"


def create_overlay(engine: Engine, lower: Sequence[Volume], top: Volume) -> Volume:
    """`lower` is highest first."""
    folders = ":".join(f"{volume.path}/upper" for volume in lower)
    options = f"lowerdir={folders},upperdir={top.path}/upper,workdir={top.path}/work"
    return engine.create_volume("copy", type="overlay", device="overlay", o=f"{options},{OVERLAY_FEATURES}")


class Scratch:
    """A tmpfs that serves one sandbox at a time.

    An overlay needs its folders before it is mounted, and a tmpfs lasts only while it is mounted. So a keeper
    container holds it, and empties it between sandboxes. The keeper never runs a repository's code.
    """

    def __init__(self, engine: Engine, spec: Spec, kit: Entry) -> None:
        self.fits = _fit(spec, kit)
        self.lower: Sequence[Volume] = ()
        self.idle_since = 0.0
        self._engine = engine
        self._overlay: Volume | None = None
        self._keeper: Container | None = None
        self._removal = threading.Lock()
        self.volume = engine.create_volume("scratch", type="tmpfs", device="tmpfs", o=f"size={spec.limits.disk_bytes}")
        thread = ThreadPoolExecutor(1)
        self._started = thread.submit(self._start_keeper, spec, kit)
        thread.shutdown(wait=False)

    def _start_keeper(self, spec: Spec, kit: Entry) -> None:
        host = {
            "Mounts": [self._engine.mount(self.volume, SCRATCH, writable=True), *kit_mounts(self._engine, kit, set())],
            "CapAdd": ["CHOWN", "DAC_OVERRIDE", "FOWNER"],
        }
        self._keeper = Container(self._engine, "keeper", spec.image, host, User="0:0")
        self._keeper.start(f"cd {SCRATCH} && {BLANK}")

    def overlay(self, lower: Sequence[Volume]) -> Volume:
        if self._overlay is None or lower != self.lower:
            if self._overlay:
                self._engine.remove_volume(self._overlay.name)
            self._overlay, self.lower = create_overlay(self._engine, lower, self.volume), lower
        return self._overlay

    def wait_until_ready(self) -> None:
        self._started.result()

    def is_alive(self) -> bool:
        return (keeper := self._keeper) is not None and keeper.shell.answers()

    def wipe(self) -> bool:
        with suppress(SandboxError):
            return (keeper := self._keeper) is not None and keeper.shell.call(WIPE)[0] == 0
        return False

    def remove_keeper(self) -> None:
        """A started sandbox does not miss it, since that holds the tmpfs too."""
        self._started.exception()
        with self._removal, suppress(*ENGINE_ERRORS):
            keeper, self._keeper = self._keeper, None
            if keeper:
                keeper.remove()

    def remove(self) -> None:
        self.remove_keeper()
        with suppress(*ENGINE_ERRORS):
            for volume in filter(None, (self._overlay, self.volume)):
                self._engine.remove_volume(volume.name)


class Scratches:
    """Keeps emptied ones for the next sandbox, which then costs no volume and no keeper."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._idle: list[Scratch] = []
        self._all: WeakSet[Scratch] = WeakSet()
        self._reuse = True

    def take(self, spec: Spec, kit: Entry, lower: Sequence[Volume]) -> Scratch:
        while True:
            with self._lock:
                fitting = [scratch for scratch in reversed(self._idle) if scratch.fits == _fit(spec, kit)]
                if not fitting:
                    break
                self._idle.remove(scratch := max(fitting, key=lambda scratch: scratch.lower == lower))
            if scratch.is_alive():
                return scratch
            scratch.remove()
        scratch = Scratch(self._engine, spec, kit)
        with self._lock:
            self._all.add(scratch)
        return scratch

    def give_back(self, scratch: Scratch) -> None:
        """Only once the container that used it has gone."""
        if self._reuse and scratch.wipe():
            scratch.idle_since = time.monotonic()
            with self._lock:
                self._idle.append(scratch)
        else:
            scratch.remove()

    def expire(self, seconds: float, keep: int = 0) -> None:
        """Remove those that have been idle so long, and all but the `keep` latest."""
        with self._lock:
            fresh = [scratch for scratch in self._idle if time.monotonic() - scratch.idle_since < seconds]
            idle, self._idle = self._idle, fresh[max(len(fresh) - keep, 0) :]
            expired = [scratch for scratch in idle if scratch not in self._idle]
        with ThreadPoolExecutor(4) as threads:
            threads.map(Scratch.remove, expired)

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Remove the keepers while the block removes the sandboxes, and then the rest."""
        with self._lock:
            self._reuse = False
            scratches = list(self._all)
        with ThreadPoolExecutor(4) as threads:
            threads.map(Scratch.remove_keeper, scratches)
            yield
        self.expire(0)


def _fit(spec: Spec, kit: Entry) -> tuple[object, ...]:
    return kit.volume, spec.limits.disk_bytes
