"""Making a sandbox's container: its limits, its copy of the layers, and the scratch volume that takes its writes."""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from docker.errors import APIError
from docker.types import Mount

from patchkiln_sandbox.api import HOME, ROOT, UID, SandboxError, SandboxUnavailable, Spec
from patchkiln_sandbox.cache import CacheEntry, LayerCache, Volume
from patchkiln_sandbox.docker.egress import open_egress
from patchkiln_sandbox.docker.engine import ENGINE_ERRORS, DockerContainer, Engine, engine_errors
from patchkiln_sandbox.docker.volumes import ensure_tools_volume, image_copy_mounts, tools_mounts
from patchkiln_sandbox.supervised.container import CommandRunner
from patchkiln_sandbox.supervised.sandbox import SupervisedSandbox, room_for_copy
from patchkiln_sandbox.supervised.shell import HOSTNAME, LAYERS, SCRATCH, TOOLS

# redirect_dir lets folders be renamed, and xino lets the supervisor's scan see that.
OVERLAY_FEATURES = "redirect_dir=on,xino=on,index=off,metacopy=off"
# Each in Docker's words, and in Podman's.
OVERLAY_FAILED = re.compile("lowerdir=|mounting volume patchkiln-copy-")
FOLDER_MISSING = re.compile("no such file|does not exist")
BLANK = f"{TOOLS}/bin/tar -xf {TOOLS}/blank.tar"
WIPE = f"remove upper work && [ ! -e upper ] && [ ! -e work ] && {BLANK}"


def create_overlay(engine: Engine, lower: Sequence[Volume], top: Volume) -> Volume:
    """`lower` is highest first."""
    folders = ":".join(f"{volume.path}/upper" for volume in lower)
    options = f"lowerdir={folders},upperdir={top.path}/upper,workdir={top.path}/work"
    return engine.create_volume("copy", type="overlay", device="overlay", o=f"{options},{OVERLAY_FEATURES}")


class ScratchVolume:
    """A tmpfs of limited size for an overlay's upper layer. It serves one sandbox at a time.

    An overlay's folders must exist before it is mounted, and a tmpfs keeps its files only while it is mounted. So a
    keeper container holds it mounted, and empties it between sandboxes. The keeper never runs a repository's code.
    """

    def __init__(self, engine: Engine, spec: Spec, tools: CacheEntry) -> None:
        self.fits = _fit(spec, tools)
        self.lower: Sequence[Volume] = ()
        self.idle_since = 0.0
        self._engine = engine
        self._overlay: Volume | None = None
        self._keeper: DockerContainer | None = None
        self._removal = threading.Lock()
        self.volume = engine.create_tmpfs_volume("scratch", spec.limits.disk_bytes)
        thread = ThreadPoolExecutor(1)
        self._started = thread.submit(self._start_keeper, spec, tools)
        thread.shutdown(wait=False)

    def _start_keeper(self, spec: Spec, tools: CacheEntry) -> None:
        host = {
            "Mounts": [
                self._engine.mount(self.volume, SCRATCH, writable=True),
                *tools_mounts(self._engine, tools, set()),
            ],
            "CapAdd": ["CHOWN", "DAC_OVERRIDE", "FOWNER"],
        }
        self._keeper = DockerContainer(self._engine, "keeper", spec.image, host, User="0:0")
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
        keeper = self._keeper
        return keeper is not None and keeper.shell.answers()

    def wipe(self) -> bool:
        keeper = self._keeper
        with suppress(SandboxError):
            return keeper is not None and keeper.shell.call(WIPE)[0] == 0
        return False

    def remove_keeper(self) -> None:
        """Safe while a sandbox runs, because that sandbox has the tmpfs mounted too."""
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


class ScratchPool:
    """Keeps emptied scratch volumes, so that the next sandbox need not wait for a new volume and keeper."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._idle: list[ScratchVolume] = []
        self._all: WeakSet[ScratchVolume] = WeakSet()
        self._reuse = True

    def take(self, spec: Spec, tools: CacheEntry, lower: Sequence[Volume]) -> ScratchVolume:
        while True:
            with self._lock:
                fitting = [scratch for scratch in reversed(self._idle) if scratch.fits == _fit(spec, tools)]
                if not fitting:
                    break
                scratch = max(fitting, key=lambda scratch: scratch.lower == lower)  # its overlay can be reused too
                self._idle.remove(scratch)
            if scratch.is_alive():
                return scratch
            scratch.remove()
        scratch = ScratchVolume(self._engine, spec, tools)
        with self._lock:
            self._all.add(scratch)
        return scratch

    def give_back(self, scratch: ScratchVolume) -> None:
        """Call this only after the container that used it has been removed."""
        if self._reuse and scratch.wipe():
            scratch.idle_since = time.monotonic()
            with self._lock:
                self._idle.append(scratch)
        else:
            scratch.remove()

    def expire(self, seconds: float, keep: int = 0) -> None:
        """Remove those that have been idle for `seconds`, and all but the `keep` most recent."""
        with self._lock:
            fresh = [scratch for scratch in self._idle if time.monotonic() - scratch.idle_since < seconds]
            idle, self._idle = self._idle, fresh[max(len(fresh) - keep, 0) :]
            expired = [scratch for scratch in idle if scratch not in self._idle]
        with ThreadPoolExecutor(4) as threads:
            threads.map(ScratchVolume.remove, expired)

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Remove the keepers while the block removes the sandboxes, and then the rest."""
        with self._lock:
            self._reuse = False
            scratches = list(self._all)
        with ThreadPoolExecutor(4) as threads:
            threads.map(ScratchVolume.remove_keeper, scratches)
            yield
        self.expire(0)


def _fit(spec: Spec, tools: CacheEntry) -> tuple[object, ...]:
    """What must be equal for a scratch volume to be reused."""
    return tools.volume, spec.limits.disk_bytes


CPU_PERIOD = 100_000  # microseconds. Unlike NanoCpus, a quota may exceed what the host has.
BACKGROUND_CPU_SHARES = 100  # against the 1,024 of any other container; with fewer it starves on a busy worker


class NoOverlay(SandboxUnavailable):
    """The engine cannot mount a copy-on-write volume."""


class DockerLauncher:
    """With `overlay`, a layer holds what its build changed. Without, it holds the whole tree, which is copied."""

    def __init__(self, engine: Engine, cache: LayerCache) -> None:
        self._engine = engine
        self._cache = cache
        self.scratches = ScratchPool(engine)

    def launch(
        self, spec: Spec, layers: Sequence[CacheEntry], *, overlay: bool, into: Volume | None = None
    ) -> SupervisedSandbox:
        """What is written under ROOT is thrown away, unless it goes `into` a new layer."""
        engine = self._engine
        if spec.runtime and engine.is_podman:
            raise SandboxUnavailable(
                f"Podman's socket has no runtime {spec.runtime!r}: it ignores that setting, and would run the checks "
                "without it. Use Docker, or take `runtime` out of the policy."
            )
        if spec.egress:  # gVisor has its own loopback, so it could not reach the proxy's relay
            spec = replace(spec, runtime=None)
        with engine_errors("start a sandbox"), ExitStack() as undo:
            tools = ensure_tools_volume(engine, self._cache, spec.image)
            lower = [layer.volume for layer in reversed(layers)]
            # Mounting the layers lets the supervisor's scan see them, and keeps the engine from removing them.
            mounts = [engine.mount(volume, f"{LAYERS}/{depth:03}") for depth, volume in enumerate(lower)]
            copied = room_for_copy(layers, overlay=overlay)
            room = spec.limits.disk_bytes + copied
            host = _limits(engine, spec, copied)
            first_request = f"/bin/sh -c : </dev/null >/dev/null && cd {ROOT}"  # the first start of a program is slow
            scratch = None
            if into and overlay:
                copy = create_overlay(engine, [*lower, tools.volume], into)
                undo.callback(engine.remove_volume, copy.name)
                mounts.append(engine.mount(copy, ROOT, writable=True))
            elif into:
                mounts.append(Mount(ROOT, f"{into.path}/upper", "bind"))
            elif overlay:
                scratch = self.scratches.take(spec, tools, [*lower, tools.volume])
                undo.push(lambda failed, *_: scratch.remove() if failed else self.scratches.give_back(scratch))
                mounts.append(engine.mount(scratch.overlay([*lower, tools.volume]), ROOT, writable=True))
                mounts.append(engine.mount(scratch.volume, SCRATCH))
            else:
                host["Tmpfs"][ROOT] = engine.tmpfs(room)
                first_request += f" && copy_in {f'{LAYERS}/000' if layers else TOOLS}/upper"

            env: dict[str, str] = {}
            if spec.egress:
                route = undo.enter_context(open_egress(engine, spec.egress))
                host["NetworkMode"], env = route.network_mode, route.env
                mounts += route.mounts
            else:
                mounts += image_copy_mounts(engine, self._cache, spec.image)
            host["Mounts"] = mounts + tools_mounts(engine, tools, {ROOT, *host["Tmpfs"]})
            container = self._start(spec, host, first_request, scratch, undo)
            removal = undo.pop_all()

        one_at_a_time = threading.Lock()  # or the scratch could be wiped before the container has gone

        def remove() -> None:
            with one_at_a_time, suppress(*ENGINE_ERRORS):  # what stays is swept later
                removal.close()
                self._cache.remove_dropped()

        runner = CommandRunner(container, env, spec.limits.output_bytes)
        return SupervisedSandbox(container, runner, room=room, overlay=scratch is not None, remove=remove)

    def _start(
        self, spec: Spec, host: dict[str, Any], first_request: str, scratch: ScratchVolume | None, undo: ExitStack
    ) -> DockerContainer:
        config: dict[str, Any] = {"User": f"{UID}:{UID}", "Env": [f"HOME={HOME}", "USER=kiln", "LOGNAME=kiln"]}
        if not host.get("NetworkMode", "").startswith("container:"):
            config["Hostname"] = HOSTNAME
        try:
            container = DockerContainer(self._engine, "sandbox", spec.image, host, **config)
            undo.callback(container.remove)
            if scratch:
                scratch.wait_until_ready()
            container.start(first_request)
        except APIError as error:
            cause = str(error.explanation)
            if spec.runtime and re.search("unknown (or invalid )?runtime", cause, re.IGNORECASE):
                raise SandboxUnavailable(
                    f"Docker has no runtime {spec.runtime!r}. Install it, and list it in the engine's daemon.json."
                ) from error
            if OVERLAY_FAILED.search(cause) and not FOLDER_MISSING.search(cause):
                raise NoOverlay(f"Docker cannot mount a copy-on-write volume: {cause}") from error
            raise
        return container


def _limits(engine: Engine, spec: Spec, copied: int) -> dict[str, Any]:
    """The limits are raised by the `copied` bytes of a plain copy, so that the commands get all of theirs."""
    limits = spec.limits
    largest_file = limits.disk_bytes + copied
    return {
        "Runtime": spec.runtime,
        "Memory": limits.memory_bytes + copied,
        "MemorySwap": limits.memory_bytes + copied,
        "CpuPeriod": CPU_PERIOD,
        "CpuQuota": max(round(limits.cpus * CPU_PERIOD), 1000),
        "CpuShares": BACKGROUND_CPU_SHARES if spec.background else 0,
        "PidsLimit": limits.processes,
        "ShmSize": limits.disk_bytes,
        "Ulimits": [
            {"Name": "core", "Soft": 0, "Hard": 0},
            {"Name": "fsize", "Soft": largest_file, "Hard": largest_file},  # sparse files take no room until read
        ],
        "Tmpfs": {
            **dict.fromkeys(("/tmp", "/var/tmp"), engine.tmpfs(limits.disk_bytes, mode="1777")),
            HOME: engine.tmpfs(limits.disk_bytes),
        },
    }
