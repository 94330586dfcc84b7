"""The bubblewrap backend, and the folders in which it keeps layers."""

import fcntl
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path

from patchkiln_sandbox.api import ENV, BackendName, Command, Egress, Sandbox, SandboxError, SandboxUnavailable, Spec
from patchkiln_sandbox.bubblewrap.container import PACKAGES, architecture, find_program
from patchkiln_sandbox.bubblewrap.launcher import BubblewrapLauncher, host_identity
from patchkiln_sandbox.cache import MAIN, MISSING_LAYER, CacheEntry, LayerCache, Volume
from patchkiln_sandbox.owner import Owner
from patchkiln_sandbox.storage import digest, write_atomically
from patchkiln_sandbox.supervised.sandbox import SupervisedSandbox, room_for_copy

TOO_OLD = "Patchkiln needs bubblewrap 0.7 or later. Install that, or use Docker."
ALLOW_USER = (
    "bubblewrap needs user namespaces. Allow them with `sudo sysctl user.max_user_namespaces=15000`. "
    "A container's own rules may forbid them."
)
APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
# A further command enters a sandbox through nsenter, and makes a user namespace there as the first one did.
APPARMOR_PROFILE = """\
bubblewrap needs user namespaces, and AppArmor keeps them from programs that have no profile. Give it one:

sudo tee /etc/apparmor.d/patchkiln <<'END'
abi <abi/4.0>,
profile patchkiln-bwrap "{bwrap}" flags=(unconfined) {{
  userns,
}}
profile patchkiln-nsenter "{nsenter}" flags=(unconfined) {{
  userns,
}}
END
sudo apparmor_parser --replace /etc/apparmor.d/patchkiln

If /etc/apparmor.d/bwrap-userns-restrict is there, `sudo aa-disable` it: it does not let a sandbox mount its copy."""
ALLOW_ROOT = "As root, bubblewrap needs CAP_SYS_ADMIN. Grant that to this container, or run as another user."
PLAIN = "not with this kernel, user and data folder, so each sandbox copies the whole tree"
# Replacing a lower folder takes extended attributes, which not every file system under an overlay has.
OVERLAY_PROBE = f"cd .. && rmdir {ENV} && mkdir {ENV}"


class BubblewrapBackend:
    name: BackendName = "bubblewrap"

    def __init__(self, data_dir: Path, *, copy_on_write: bool | None = None) -> None:
        architecture()
        for name in PACKAGES:
            find_program(name)
        self._folder = data_dir.absolute() / "bubblewrap"
        with _host_errors():
            self._owner = Owner(data_dir)
        self._launcher = BubblewrapLauncher(data_dir.absolute(), self._owner)
        self._volumes = FolderVolumes(self._folder / "trees")
        self._cache = LayerCache(self._folder, self._volumes)
        self._open: set[SupervisedSandbox] = set()
        self._lock = threading.Lock()
        self._closed = False
        self._remover = ThreadPoolExecutor(2, "sandbox-remove")
        try:
            self._overlay = self._probe(copy_on_write)
        except SandboxError as error:
            self.close()
            raise SandboxUnavailable(f"{error}\n{_advice(error, as_root=self._launcher.as_root)}") from error

    def pin(self, image: str | None, packages: Sequence[str] = (), egress: Egress | None = None) -> str:
        if image:
            raise _needs_docker(f"the image {image}", "take `image` out of the policy")
        if packages:
            raise _needs_docker("system_packages", "install them on this machine and take them out of the policy")
        return host_identity()

    def open(self, spec: Spec) -> Sandbox:
        _refuse_docker_features(spec)
        with _host_errors():
            layers = self._cache.require(self._entry_names(spec))
        return self._launch(spec, layers)

    def cache_image(self, image: str) -> None:
        """The programs are the host's own."""

    def one_job(self) -> AbstractContextManager[None]:
        return nullcontext()

    def start_ahead(self, spec: Spec) -> None:
        """There is no pool, since a sandbox starts in milliseconds."""

    def has_layer(self, key: str) -> bool:
        with _host_errors():
            return self._cache.find(self._entry_name(key)) is not None

    def build_layer(self, key: str, spec: Spec, build: Callable[[Sandbox], None]) -> None:
        # The build runs in an ordinary sandbox, within its limits. A second sandbox copies the result to disk.
        def fill(entry: CacheEntry, layers: list[CacheEntry]) -> None:
            with closing(self._launch(spec, layers)) as builder:
                build(builder)
                entry.volumes[MAIN] = self._volumes.create(entry.name)
                copier = self._launch(spec, layers, into=Path(entry.volume.path))
                try:
                    entry.size = builder.export(copier)
                finally:
                    self._remove(copier)

        _refuse_docker_features(spec)
        self._cache.ensure(self._entry_name(key), self._entry_names(spec), fill)

    def drop_layer(self, key: str) -> None:
        with _host_errors():
            self._cache.drop(self._entry_name(key))

    def retire(self, spec: Spec) -> None:
        """No sandbox is started ahead."""

    def sweep(self, cache_bytes: int) -> None:
        with _host_errors():
            self._launcher.remove_leftovers()
            self._cache.sweep(cache_bytes)

    def diagnose(self) -> list[tuple[str, bool, str]]:
        cgroups = self._launcher.cgroups
        advice = "run in a delegated cgroup, as with `systemd-run --user --scope`"
        weaker = {
            "memory": ("Memory", f"each process is limited, but not their sum; {advice}"),
            "pids": ("Process", "by rlimit" if self._launcher.counts_processes else f"not enforced; {advice}"),
            "cpu": ("CPU", f"not enforced; {advice}"),
        }
        return [
            ("Sandbox", True, f"bubblewrap, at {find_program('bwrap')}"),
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

    def _launch(self, spec: Spec, layers: list[CacheEntry], into: Path | None = None) -> SupervisedSandbox:
        with _host_errors(), ExitStack() as undo:
            self._owner.renew()
            folders = [self._volumes.hold(layer.volume.name, undo) for layer in layers]
            copied = room_for_copy(layers, overlay=self._overlay)
            sandbox = self._launcher.launch(spec.limits, folders, copied, undo, overlay=self._overlay, into=into)
        sandbox.on_close = self._remove_later
        with self._lock:
            if not self._closed:
                self._open.add(sandbox)
                return sandbox
        sandbox.remove()
        raise SandboxError("The backend has been closed.")

    def _remove_later(self, sandbox: SupervisedSandbox) -> None:
        sandbox.kill()
        with suppress(RuntimeError):  # the backend is closing, and removes it itself
            self._remover.submit(self._remove, sandbox)

    def _remove(self, sandbox: SupervisedSandbox) -> None:
        with self._lock:
            if sandbox not in self._open:
                return
            self._open.remove(sandbox)
        sandbox.remove()
        self._cache.remove_dropped()

    def _entry_name(self, key: str) -> str:
        return digest("layer", key, self._overlay, os.geteuid())

    def _entry_names(self, spec: Spec) -> list[str]:
        return [self._entry_name(key) for key in spec.layers]

    def _probe(self, copy_on_write: bool | None) -> bool:
        """Start a sandbox to see whether overlays work. The slower test, a layer's build, runs once for a kernel."""
        record = self._folder / f"overlay-{digest(os.uname().release, os.geteuid())}"
        if copy_on_write is not False:
            self._overlay = True
            with suppress(SandboxError):
                with closing(self.open(Spec(""))) as sandbox:
                    _try(sandbox, OVERLAY_PROBE)
                if not record.exists():
                    self.build_layer("probe", Spec(""), lambda builder: _try(builder, OVERLAY_PROBE))
                    self.drop_layer("probe")
                    write_atomically(record, "yes")
                return True
        self._overlay = False
        with closing(self.open(Spec(""))) as sandbox:
            _try(sandbox, ":")
        return False


def _try(sandbox: Sandbox, script: str) -> None:
    [outcome] = sandbox.run([Command(script, timeout=30)])
    if not outcome.ok:
        raise SandboxError(f"A command could not be run in a sandbox: {outcome.log or outcome.ending}")


def _refuse_docker_features(spec: Spec) -> None:
    if spec.runtime:
        raise _needs_docker(f"the runtime {spec.runtime}", "take `runtime` out of the policy")
    if spec.egress:
        raise _needs_docker("the network of `setup` and `lock`", "install the dependencies on this machine instead")


def _advice(error: SandboxError, *, as_root: bool) -> str:
    """What would let bubblewrap start."""
    if "Unknown option" in str(error):
        return TOO_OLD
    if as_root:
        return ALLOW_ROOT
    with suppress(OSError):
        if APPARMOR_SWITCH.read_text().strip() == "1":
            return APPARMOR_PROFILE.format_map({name: Path(find_program(name)).resolve() for name in PACKAGES})
    return ALLOW_USER


def _needs_docker(what: str, otherwise: str) -> SandboxUnavailable:
    return SandboxUnavailable(f"The bubblewrap sandbox cannot provide {what}. Use a Docker engine, or {otherwise}.")


@contextmanager
def _host_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SandboxError(f"The bubblewrap sandbox failed: {error}") from error


class FolderVolumes:
    """The layer cache's VolumeDriver. A volume is a folder on the host, named ENTRY-RANDOM.

    Each sandbox holds a shared lock on the folders that it uses, and removing one takes an exclusive lock.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def create(self, entry: str) -> Volume:
        folder = self._folder / f"{entry}-{secrets.token_hex(8)}"
        with _host_errors():
            self._folder.mkdir(mode=0o700, exist_ok=True)  # no other user may reach what a build left
            (folder / "upper").mkdir(parents=True)
            folder.chmod(0o755)
        return Volume(folder.name, str(folder))

    def hold(self, volume: str, stack: ExitStack) -> Path:
        """The volume's folder, which cannot be removed until `stack` closes."""
        folder = self._folder / volume
        with suppress(BlockingIOError, FileNotFoundError):
            stack.enter_context(_flock(folder, fcntl.LOCK_SH))
            if folder.is_dir():  # it may have been removed between opening and locking it
                return folder
        raise SandboxError(MISSING_LAYER)

    def exists(self, volume: str) -> bool:
        return (self._folder / volume).is_dir()

    def remove(self, volume: str) -> bool:
        folder = self._folder / volume
        with _host_errors():
            try:
                with suppress(FileNotFoundError), _flock(folder, fcntl.LOCK_EX):
                    # Rename it first, so that a crash cannot leave half of a layer under its recorded name.
                    _remove_tree(folder.rename(self._folder / f"removed-{secrets.token_hex(8)}"))
            except BlockingIOError:
                return False
        return True

    def entries_by_volume(self) -> dict[str, str]:
        return {folder.name: folder.name.partition("-")[0] for folder in self._folder.glob("*")}


@contextmanager
def _flock(folder: Path, operation: int) -> Iterator[None]:
    """Raises BlockingIOError instead of waiting.

    filelock cannot do this. Its shared locks belong to one thread, and a sandbox is removed by another thread than the
    one that started it.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_tree(folder: Path) -> None:
    """Builds leave read-only folders, such as Go's module cache."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
