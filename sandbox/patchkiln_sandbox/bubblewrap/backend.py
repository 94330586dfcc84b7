"""The bubblewrap backend."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Literal

from patchkiln_sandbox.api import ENV, Command, Egress, Sandbox, SandboxError, SandboxUnavailable, Spec
from patchkiln_sandbox.bubblewrap import host, syscalls
from patchkiln_sandbox.bubblewrap.launcher import Launcher
from patchkiln_sandbox.bubblewrap.layers import Layers
from patchkiln_sandbox.owner import Owner
from patchkiln_sandbox.storage import digest, write_atomically
from patchkiln_sandbox.supervised.sandbox import SupervisedSandbox

ALLOW_USER = (
    "bubblewrap needs user namespaces. Allow them with `sudo sysctl user.max_user_namespaces=15000`, and on Ubuntu "
    "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`. A container's own rules may forbid them."
)
ALLOW_ROOT = "As root, bubblewrap needs CAP_SYS_ADMIN. Grant that to this container, or run as another user."
PLAIN = "not with this kernel, user and data folder, so each sandbox copies the whole tree"
# Replacing a lower folder takes extended attributes, which not every file system under an overlay has.
OVERLAY_PROBE = f"cd .. && rmdir {ENV} && mkdir {ENV}"


class BubblewrapBackend:
    name: Literal["docker", "bubblewrap"] = "bubblewrap"

    def __init__(self, data_dir: Path, *, copy_on_write: bool | None = None) -> None:
        syscalls.architecture()
        for name in host.PACKAGES:
            host.program(name)
        self._folder = data_dir.absolute() / "bubblewrap"
        with _host_errors():
            self._owner = Owner(data_dir)
        self._launcher = Launcher(data_dir.absolute(), self._owner)
        self._layers = Layers(self._folder)
        self._open: set[SupervisedSandbox] = set()
        self._lock = threading.Lock()
        self._closed = False
        self._remover = ThreadPoolExecutor(2, "sandbox-remove")
        try:
            self._overlay = self._probe(copy_on_write)
        except SandboxError as error:
            self.close()
            raise SandboxUnavailable(f"{error}\n{ALLOW_ROOT if self._launcher.as_root else ALLOW_USER}") from error

    def pin(self, image: str | None, packages: Sequence[str] = (), egress: Egress | None = None) -> str:
        if image:
            raise _needs_docker(f"the image {image}", "take `image` out of the policy")
        if packages:
            raise _needs_docker("system_packages", "install them on this machine and take them out of the policy")
        return host.identity()

    def open(self, spec: Spec) -> Sandbox:
        return self._launch(spec)

    def has_layer(self, key: str) -> bool:
        with _host_errors():
            return self._layers.find(self._layer_name(key)) is not None

    def build_layer(self, key: str, spec: Spec, build: Callable[[Sandbox], None]) -> None:
        # The build has the limits of any sandbox. Only what it leaves is copied to disk, by a second one.
        def fill(folder: Path) -> int:
            with closing(self._launch(spec)) as builder:
                build(builder)
                copier = self._launch(spec, into=folder)
                try:
                    return builder.export(copier)
                finally:
                    self._remove(copier)

        self._layers.ensure(self._layer_name(key), [self._layer_name(lower) for lower in spec.layers], fill)

    def drop_layer(self, key: str) -> None:
        with _host_errors():
            self._layers.drop(self._layer_name(key))

    def retire(self, spec: Spec) -> None:
        """No sandbox is started ahead."""

    def sweep(self, cache_bytes: int) -> None:
        with _host_errors():
            self._launcher.remove_leftovers()
            self._layers.trim(cache_bytes)

    def diagnose(self) -> list[tuple[str, bool, str]]:
        """What was tested, whether it is well, and the detail or how to mend it."""
        cgroups = self._launcher.cgroups
        advice = "run in a delegated cgroup, as with `systemd-run --user --scope`"
        weaker = {
            "memory": ("Memory", f"each process is limited, but not their sum; {advice}"),
            "pids": ("Process", "by rlimit" if self._launcher.counts_processes else f"not enforced; {advice}"),
            "cpu": ("CPU", f"not enforced; {advice}"),
        }
        return [
            ("Sandbox", True, f"bubblewrap, at {host.program('bwrap')}"),
            ("Copy-on-write", True, "in use" if self._overlay else PLAIN),
            ("Disk, time and output limits", True, "enforced"),
            *((f"{what} limit", True, "by cgroup" if name in cgroups else how) for name, (what, how) in weaker.items()),
        ]

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self._remover.shutdown()
        for sandbox in self._open.copy():
            self._remove(sandbox)
        self._owner.close()

    def _launch(self, spec: Spec, into: Path | None = None) -> SupervisedSandbox:
        if spec.runtime:
            raise _needs_docker(f"the runtime {spec.runtime}", "take `runtime` out of the policy")
        if spec.egress:
            raise _needs_docker("the network of `setup` and `lock`", "install the dependencies on this machine instead")
        with _host_errors(), ExitStack() as undo:
            self._owner.renew()
            layers = self._layers.hold([self._layer_name(key) for key in spec.layers], undo)
            sandbox = self._launcher.launch(spec.limits, layers, undo, overlay=self._overlay, into=into)
        sandbox.on_close = self._remove_later
        with self._lock:
            if not self._closed:
                self._open.add(sandbox)
                return sandbox
        sandbox.remove()
        raise SandboxError("The backend has been closed.")

    def _remove_later(self, sandbox: SupervisedSandbox) -> None:
        sandbox.kill()
        with suppress(RuntimeError):  # after `close`, which removes it
            self._remover.submit(self._remove, sandbox)

    def _remove(self, sandbox: SupervisedSandbox) -> None:
        with self._lock:
            if sandbox not in self._open:
                return
            self._open.remove(sandbox)
        sandbox.remove()
        with suppress(OSError):
            self._layers.remove_unrecorded()

    def _layer_name(self, key: str) -> str:
        return digest("layer", key, self._overlay, os.geteuid())

    def _probe(self, copy_on_write: bool | None) -> bool:
        """Start a sandbox, and tell whether overlays work. That they do is remembered for this kernel and user."""
        record = self._folder / f"overlay-{digest(os.uname().release, os.geteuid())}"
        if copy_on_write is not False:
            self._overlay = True
            with suppress(SandboxError):
                with closing(self._launch(Spec(""))) as sandbox:
                    _try(sandbox, OVERLAY_PROBE)
                if not record.exists():
                    self.build_layer("probe", Spec(""), lambda builder: _try(builder, OVERLAY_PROBE))
                    self.drop_layer("probe")
                    write_atomically(record, "yes")
                return True
        self._overlay = False
        with closing(self._launch(Spec(""))) as sandbox:
            _try(sandbox, ":")
        return False


def _try(sandbox: Sandbox, script: str) -> None:
    [outcome] = sandbox.run([Command(script, timeout=30)])
    if not outcome.ok:
        raise SandboxError(f"A command could not be run in a sandbox: {outcome.log or outcome.ending}")


def _needs_docker(what: str, otherwise: str) -> SandboxUnavailable:
    return SandboxUnavailable(f"The bubblewrap sandbox cannot provide {what}. Use a Docker engine, or {otherwise}.")


@contextmanager
def _host_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SandboxError(f"The bubblewrap sandbox failed: {error}") from error
