"""Making a sandbox: its view of the host, its copy of the layers, its limits and its user.

bwrap makes the namespaces, and a short script mounts the overlay before every privilege is given up. bwrap's own
overlay options would need version 0.11, and their upper layer has no size limit and cannot be scanned.
"""

import os
import re
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from patchkiln_sandbox.api import ENV, HOME, REPO, ROOT, UID, Limits
from patchkiln_sandbox.bubblewrap.container import (
    CGROUP_MOUNT,
    PATH,
    BubblewrapContainer,
    Cgroup,
    find_program,
    writable_cgroups,
)
from patchkiln_sandbox.owner import Owner
from patchkiln_sandbox.storage import digest
from patchkiln_sandbox.supervised.container import CommandRunner
from patchkiln_sandbox.supervised.sandbox import SupervisedSandbox
from patchkiln_sandbox.supervised.shell import GITCONFIG, HOSTNAME, HOSTS, LAYERS, SCRATCH, SUPERVISOR, TOOLS

ISOLATION = (
    *("--unshare-pid", "--as-pid-1", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--new-session", "--hostname", HOSTNAME, "--cap-add", "ALL", "--proc", "/proc", "--dev", "/dev"),
)
NO_PRIVILEGES = ("setpriv", "--no-new-privs", "--bounding-set=-all", "--inh-caps=-all", "--ambient-caps=-all")
VARIABLES = (
    *(f"PATH={PATH}", f"HOME={HOME}", "USER=kiln", "LOGNAME=kiln", "LANG=C.UTF-8"),
    "GIT_CONFIG_SYSTEM=/etc/gitconfig",  # a git under /usr/local would look elsewhere
)
BLANK = f"{TOOLS}/upper"  # the lowest layer


class BubblewrapLauncher:
    """With `overlay`, a layer holds what its build changed. Without, it holds the whole tree, which is copied."""

    def __init__(self, data_dir: Path, owner: Owner) -> None:
        self._data_dir, self._owner = data_dir, owner
        # Root's sandboxes run as user UID. Anyone else's run as that same user, who is mapped to UID inside.
        self.as_root = os.geteuid() == 0
        self.cgroups = writable_cgroups()
        # Before Linux 5.14, and outside a user namespace, the limit counts all of that user's processes.
        kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        self.counts_processes = not self.as_root and kernel >= (5, 14)

    def launch(
        self,
        limits: Limits,
        layers: Sequence[Path],
        copied: int,
        undo: ExitStack,
        *,
        overlay: bool,
        into: Path | None = None,
    ) -> SupervisedSandbox:
        """Start a sandbox on `layers`, lowest first, with `copied` bytes of extra room for a plain copy.

        What is written under ROOT is thrown away, unless it goes `into` a new layer. Removal closes `undo`.
        """
        limits = replace(limits, memory_bytes=limits.memory_bytes + copied)
        room = limits.disk_bytes + copied
        cgroup = Cgroup(self.cgroups, f"{self._prefix}{self._owner.id}-{secrets.token_hex(4)}")
        container = BubblewrapContainer(cgroup, self._drop_privileges(limits, room))
        undo.callback(container.remove)
        cgroup.create(limits)

        options = [*ISOLATION, *host_mounts(self._data_dir)]
        if not self.as_root:
            options += ["--unshare-user", "--uid", "0", "--gid", "0"]
        for shared in ("/tmp", "/var/tmp", "/dev/shm"):
            options += _tmpfs(shared, limits.disk_bytes, 0o1777)
        options += [*_tmpfs(HOME, limits.disk_bytes), *_folder(BLANK), "--ro-bind", str(self._blank()), BLANK]
        for name, counter in cgroup.counters().items():
            options += [*_folder(CGROUP_MOUNT), "--ro-bind", str(counter), str(CGROUP_MOUNT / name)]
        lower = [f"{LAYERS}/{depth:03}" for depth in range(len(layers))]
        for layer, place in zip(reversed(layers), lower, strict=True):
            options += [*_folder(place), "--ro-bind", str(layer), place]

        owned, mounting, first_request = [HOME], [], f"cd {ROOT}"
        if overlay:
            options += [*_folder(ROOT), *(["--bind", str(into), SCRATCH] if into else _tmpfs(SCRATCH, room))]
            options += [*_folder(f"{SCRATCH}/upper"), "--dir", f"{SCRATCH}/work"]
            owned += [f"{SCRATCH}/upper"]
            mounting = [self._overlay([*lower, TOOLS]), f"mount -no remount,bind,ro {SCRATCH}"]
        else:
            options += ["--bind", str(into / "upper"), ROOT] if into else _tmpfs(ROOT, room)
            owned += [ROOT]
            first_request += "" if into else f" && copy_in {[*lower, TOOLS][0]}/upper"
        setup = [f"chown {UID}:{UID} {' '.join(owned)}"] if self.as_root else []

        with ExitStack() as opened:
            fds = []
            for path, (mode, content) in generated_files().items():
                fds.append(_in_memory(content, opened))
                options += [*_folder(Path(path).parent), "--perms", f"{mode:o}", "--file", str(fds[-1]), path]
            container.launch(
                [*options, "--remount-ro", "/dev", "--remount-ro", "/"], fds, "\n".join(setup + mounting), first_request
            )
        runner = CommandRunner(container, {}, limits.output_bytes)
        return SupervisedSandbox(container, runner, room=room, overlay=overlay, remove=undo.pop_all().close)

    def remove_leftovers(self) -> None:
        """A dead owner's processes ended with it. Only their cgroups stay."""
        names = {path.name for parent in self.cgroups.values() for path in parent.glob(f"{self._prefix}*")}
        living = self._owner.living()
        for name in names:
            if name.removeprefix(self._prefix).partition("-")[0] not in living:
                Cgroup(self.cgroups, name).remove()

    @property
    def _prefix(self) -> str:
        return f"patchkiln-{self._owner.installation}-"

    def _blank(self) -> Path:
        folder = self._data_dir / "bubblewrap/blank"
        for path in (folder, folder / REPO, folder / ENV):
            path.mkdir(parents=True, exist_ok=True)
            path.chmod(0o755)
            if self.as_root:
                os.chown(path, UID, UID)
        return folder

    def _overlay(self, lower: Sequence[str]) -> str:
        """xino lets the scan detect a replaced folder. redirect_dir lets one be renamed, but only root may use it."""
        features = "redirect_dir=on" if self.as_root else "userxattr"
        folders = f"lowerdir={':'.join(f'{place}/upper' for place in lower)},upperdir={SCRATCH}/upper"
        options = f"nosuid,nodev,{folders},workdir={SCRATCH}/work,xino=on,index=off,metacopy=off,{features}"
        return f"mount -nit overlay -o {options} overlay {ROOT}"

    def _drop_privileges(self, limits: Limits, largest_file: int) -> list[str]:
        if self.as_root:
            become = [*NO_PRIVILEGES, f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
        else:
            become = ["unshare", f"--map-user={UID}", f"--map-group={UID}", "--keep-caps", *NO_PRIVILEGES]
        rlimits = ["--core=0", f"--fsize={largest_file}"]
        if "memory" not in self.cgroups:
            rlimits.append(f"--data={limits.memory_bytes}")
        if "pids" not in self.cgroups and self.counts_processes:
            rlimits.append(f"--nproc={limits.processes}")
        return [*become, "prlimit", *rlimits, "env", "--default-signal", "-i", *VARIABLES]


def _folder(path: str | Path) -> list[str]:
    """Make the folder explicitly. One that bwrap makes as a mount point's parent is open only to its owner."""
    return ["--perms", "0755", "--dir", str(path)]


def _tmpfs(path: str, size: int, mode: int = 0o755) -> list[str]:
    return [*_folder(path), "--size", str(size), "--perms", f"{mode:o}", "--tmpfs", path]


def _in_memory(content: bytes, opened: ExitStack) -> int:
    file = opened.enter_context(os.fdopen(os.memfd_create("patchkiln"), "wb"))
    file.write(content)
    file.seek(0)
    return file.fileno()


SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
# Of /etc, only what programs need in order to run. The rest may hold secrets.
ETC = (
    *("alternatives", "ld.so.cache", "ld-musl-*", "localtime", "os-release", "debian_version"),
    *("protocols", "services", "mime.types", "fonts", "terminfo", "ssl/certs", "java-*", "python3*", "perl"),
)
PRIVATE = ("/usr/src", "/usr/local/src", "/usr/local/etc")  # where people keep checkouts and settings
INSTALLED = ("/usr/bin", "/usr/local/bin", "/etc/ld.so.cache", "/var/lib/dpkg/status")  # an install touches one


def host_identity() -> str:
    """Stands in for an image's id. It changes when a package is installed on the host."""
    times = []
    for path in INSTALLED:
        with suppress(OSError):
            times.append(Path(path).stat().st_mtime_ns)
    return f"host:{digest(os.uname().machine, times)}"


def host_mounts(data_dir: Path) -> list[str]:
    """The bwrap options that show a sandbox the host's system folders, in place of an image."""
    options = ["--perms", "0755", "--dir", "/etc", "--perms", "0755", "--dir", "/etc/ssl"]
    for path in (Path("/", name) for name in SYSTEM):
        if path.is_symlink():
            options += ["--symlink", str(path.readlink()), str(path)]
        elif path.is_dir():
            options += ["--ro-bind", str(path), str(path)]
    for path in (path for pattern in ETC for path in Path("/etc").glob(pattern)):
        options += ["--ro-bind-try", str(path), str(path)]
    private = {Path(path).resolve() for path in (*PRIVATE, os.environ.get("HOME", "/home"), data_dir)}
    private -= {Path(path) for path in ("/", "/usr", *PATH.split(":"))}  # the homes of some system accounts
    for path in sorted(private):
        if path.is_relative_to("/usr") and path.is_dir() and private.isdisjoint(path.parents):
            options += ["--tmpfs", str(path), "--remount-ro", str(path)]
    return options


def generated_files() -> dict[str, tuple[int, bytes]]:
    """The mode and content of each file that is made for a sandbox."""
    return {
        **{f"{TOOLS}/bin/{name}": (0o111, Path(find_program(name)).read_bytes()) for name in ("sh", "tar", "head")},
        f"{TOOLS}/supervisor.sh": (0o444, SUPERVISOR),
        "/etc/gitconfig": (0o444, GITCONFIG),
        "/etc/hosts": (0o444, HOSTS),
        "/etc/nsswitch.conf": (0o444, b"hosts: files\n"),
        "/etc/passwd": (0o444, f"root:x:0:0::/:/bin/sh\nkiln:x:{UID}:{UID}::{HOME}:/bin/sh\n".encode()),
        "/etc/group": (0o444, f"root:x:0:\nkiln:x:{UID}:\n".encode()),
    }
