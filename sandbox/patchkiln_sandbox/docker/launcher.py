"""Making a sandbox's container: its limits, and its copy of the layers."""

import re
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from docker.errors import APIError
from docker.types import Mount

from patchkiln_sandbox.api import HOME, ROOT, UID, SandboxUnavailable, Spec
from patchkiln_sandbox.docker.container import Container
from patchkiln_sandbox.docker.egress import open_egress
from patchkiln_sandbox.docker.engine import ENGINE_ERRORS, Engine, Volume, engine_errors
from patchkiln_sandbox.docker.kit import ensure_kit, kit_mounts
from patchkiln_sandbox.docker.scratch import Scratch, Scratches, create_overlay
from patchkiln_sandbox.docker.store import Entry, Store
from patchkiln_sandbox.supervised.commands import Runner
from patchkiln_sandbox.supervised.layout import HOSTNAME, KIT, LAYERS, SCRATCH, room_for_copy
from patchkiln_sandbox.supervised.sandbox import SupervisedSandbox

CPU_PERIOD = 100_000  # microseconds. Unlike NanoCpus, a quota may exceed what the host has.


class NoOverlay(SandboxUnavailable):
    """The engine cannot mount a copy-on-write volume."""


class Launcher:
    """With `overlay`, a layer holds what its build changed. Without, it holds the whole tree, which is copied."""

    def __init__(self, engine: Engine, store: Store) -> None:
        self._engine = engine
        self._store = store
        self.scratches = Scratches(engine)

    def launch(
        self, spec: Spec, layers: Sequence[Entry], *, overlay: bool, into: Volume | None = None
    ) -> SupervisedSandbox:
        """What is written under ROOT is thrown away, unless it goes `into` a new layer."""
        engine = self._engine
        if spec.egress:  # a runtime with a kernel of its own has its own loopback too, where no relay listens
            spec = replace(spec, runtime=None)
        with engine_errors("start a sandbox"), ExitStack() as undo:
            kit = ensure_kit(engine, self._store, spec.image)
            lower = [layer.volume for layer in reversed(layers)]
            # Mounting the layers lets the survey see them, and keeps the engine from removing them.
            mounts = [engine.mount(volume, f"{LAYERS}/{depth:03}") for depth, volume in enumerate(lower)]
            copied = room_for_copy(layers[-1].size) if layers and not overlay else 0
            room = spec.limits.disk_bytes + copied
            host = _limits(spec, copied)
            first_request = f"/bin/sh -c : </dev/null >/dev/null && cd {ROOT}"  # the first start of a program is slow
            scratch = None
            if into and overlay:
                copy = create_overlay(engine, [*lower, kit.volume], into)
                undo.callback(engine.remove_volume, copy.name)
                mounts.append(engine.mount(copy, ROOT, writable=True))
            elif into:
                mounts.append(Mount(ROOT, f"{into.path}/upper", "bind"))
            elif overlay:
                scratch = self.scratches.take(spec, kit, [*lower, kit.volume])
                undo.push(lambda failed, *_: scratch.remove() if failed else self.scratches.give_back(scratch))
                mounts.append(engine.mount(scratch.overlay([*lower, kit.volume]), ROOT, writable=True))
                mounts.append(engine.mount(scratch.volume, SCRATCH))
            else:
                host["Tmpfs"][ROOT] = _tmpfs(room)
                first_request += f" && copy_in {f'{LAYERS}/000' if layers else KIT}/upper"

            env: dict[str, str] = {}
            if spec.egress:
                route = undo.enter_context(open_egress(engine, spec.egress))
                host["NetworkMode"], env = route.network_mode, route.env
                mounts += route.mounts
            host["Mounts"] = mounts + kit_mounts(engine, kit, {ROOT, *host["Tmpfs"]})
            container = self._start(spec, host, first_request, scratch, undo)
            removal = undo.pop_all()

        one_at_a_time = threading.Lock()  # or the scratch could be wiped before the container has gone

        def remove() -> None:
            with one_at_a_time, suppress(*ENGINE_ERRORS):  # what stays is swept later
                removal.close()
                self._store.remove_dropped()

        runner = Runner(container, env, spec.limits.output_bytes)
        return SupervisedSandbox(container, runner, room=room, overlay=scratch is not None, remove=remove)

    def _start(
        self, spec: Spec, host: dict[str, Any], first_request: str, scratch: Scratch | None, undo: ExitStack
    ) -> Container:
        config: dict[str, Any] = {"User": f"{UID}:{UID}", "Env": [f"HOME={HOME}", "USER=kiln", "LOGNAME=kiln"]}
        if not host.get("NetworkMode", "").startswith("container:"):
            config["Hostname"] = HOSTNAME
        try:
            container = Container(self._engine, "sandbox", spec.image, host, **config)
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
            if "lowerdir=" in cause and "no such file" not in cause:
                raise NoOverlay(f"Docker cannot mount a copy-on-write volume: {cause}") from error
            raise
        return container


def _limits(spec: Spec, copied: int) -> dict[str, Any]:
    """A plain copy takes `copied` bytes of memory and disk, which are not the commands' to pay."""
    limits = spec.limits
    largest_file = limits.disk_bytes + copied
    return {
        "Runtime": spec.runtime,
        "Memory": limits.memory_bytes + copied,
        "MemorySwap": limits.memory_bytes + copied,
        "CpuPeriod": CPU_PERIOD,
        "CpuQuota": max(round(limits.cpus * CPU_PERIOD), 1000),
        "PidsLimit": limits.processes,
        "ShmSize": limits.disk_bytes,
        "Ulimits": [
            {"Name": "core", "Soft": 0, "Hard": 0},
            {"Name": "fsize", "Soft": largest_file, "Hard": largest_file},  # sparse files take no room until read
        ],
        "Tmpfs": {"/tmp": _tmpfs(limits.disk_bytes, mode="1777"), HOME: _tmpfs(limits.disk_bytes)},
    }


def _tmpfs(size: int, mode: str = "755") -> str:
    return f"exec,size={size},mode={mode},uid={UID},gid={UID}"
