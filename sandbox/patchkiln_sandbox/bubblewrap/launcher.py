"""Making a sandbox: its view of the host, its copy of the layers, its limits and its user.

bwrap makes the namespaces, and a short script mounts the overlay before every privilege is given up. bwrap's own
overlay options would need version 0.11, and their upper layer has no size limit and cannot be surveyed.
"""

import os
import re
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from patchkiln_sandbox.api import ENV, HOME, REPO, ROOT, UID, Limits
from patchkiln_sandbox.bubblewrap import cgroups, host
from patchkiln_sandbox.bubblewrap.jail import Jail
from patchkiln_sandbox.bubblewrap.layers import Layer
from patchkiln_sandbox.owner import Owner
from patchkiln_sandbox.supervised.commands import Runner
from patchkiln_sandbox.supervised.layout import HOSTNAME, KIT, LAYERS, SCRATCH, room_for_copy
from patchkiln_sandbox.supervised.sandbox import SupervisedSandbox

ISOLATION = (
    *("--unshare-pid", "--as-pid-1", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--new-session", "--hostname", HOSTNAME, "--cap-add", "ALL", "--proc", "/proc", "--dev", "/dev"),
)
NO_PRIVILEGES = ("setpriv", "--no-new-privs", "--bounding-set=-all", "--inh-caps=-all", "--ambient-caps=-all")
VARIABLES = (f"PATH={host.PATH}", f"HOME={HOME}", "USER=kiln", "LOGNAME=kiln", "LANG=C.UTF-8")
BLANK = f"{KIT}/upper"  # the lowest layer


class Launcher:
    """With `overlay`, a layer holds what its build changed. Without, it holds the whole tree, which is copied."""

    def __init__(self, data_dir: Path, owner: Owner) -> None:
        self._data_dir, self._owner = data_dir, owner
        # Root's sandboxes run as another user. Anyone else's run as them, under another number.
        self.as_root = os.geteuid() == 0
        self.cgroups = cgroups.writable_parents()
        # Before Linux 5.14, and outside a user namespace, the limit counts all of that user's processes.
        kernel = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        self.counts_processes = not self.as_root and kernel >= (5, 14)

    def launch(
        self, limits: Limits, layers: Sequence[Layer], undo: ExitStack, *, overlay: bool, into: Path | None = None
    ) -> SupervisedSandbox:
        """What is written under ROOT is thrown away, unless it goes `into` a new layer. Removal closes `undo`."""
        copied = room_for_copy(layers[-1].size) if layers and not overlay else 0
        limits = replace(limits, memory_bytes=limits.memory_bytes + copied)
        room = limits.disk_bytes + copied
        cgroup = cgroups.Cgroup(self.cgroups, f"{self._prefix}{self._owner.id}-{secrets.token_hex(4)}")
        jail = Jail(cgroup, self._demotion(limits, room))
        undo.callback(jail.remove)
        cgroup.create(limits)

        options = [*ISOLATION, *host.mounts(self._data_dir)]
        if not self.as_root:
            options += ["--unshare-user", "--uid", "0", "--gid", "0"]
        options += [*_tmpfs("/tmp", limits.disk_bytes, 0o1777), *_tmpfs("/dev/shm", limits.disk_bytes, 0o1777)]
        options += [*_tmpfs(HOME, limits.disk_bytes), *_folder(BLANK), "--ro-bind", str(self._blank()), BLANK]
        if events := cgroup.memory_events():
            options += [*_folder(events[1].parent), "--ro-bind", *map(str, events)]
        lower = [f"{LAYERS}/{depth:03}" for depth in range(len(layers))]
        for layer, place in zip(reversed(layers), lower, strict=True):
            options += [*_folder(place), "--ro-bind", str(layer.folder), place]

        owned, mounting, first_request = [HOME], [], f"cd {ROOT}"
        if overlay:
            options += [*_folder(ROOT), *(["--bind", str(into), SCRATCH] if into else _tmpfs(SCRATCH, room))]
            options += [*_folder(f"{SCRATCH}/upper"), "--dir", f"{SCRATCH}/work"]
            owned += [f"{SCRATCH}/upper"]
            mounting = [self._overlay([*lower, KIT]), f"mount -no remount,bind,ro {SCRATCH}"]
        else:
            options += ["--bind", str(into / "upper"), ROOT] if into else _tmpfs(ROOT, room)
            owned += [ROOT]
            first_request += "" if into else f" && copy_in {[*lower, KIT][0]}/upper"
        setup = [f"chown {UID}:{UID} {' '.join(owned)}"] if self.as_root else []

        with ExitStack() as opened:
            fds = []
            for path, (mode, content) in host.files().items():
                fds.append(_in_memory(content, opened))
                options += [*_folder(Path(path).parent), "--perms", f"{mode:o}", "--file", str(fds[-1]), path]
            jail.launch(
                [*options, "--remount-ro", "/dev", "--remount-ro", "/"], fds, "\n".join(setup + mounting), first_request
            )
        runner = Runner(jail, {}, limits.output_bytes)
        return SupervisedSandbox(jail, runner, room=room, overlay=overlay, remove=undo.pop_all().close)

    def remove_leftovers(self) -> None:
        """A dead owner's processes ended with it. Only their cgroups stay."""
        names = {path.name for parent in self.cgroups.values() for path in parent.glob(f"{self._prefix}*")}
        living = self._owner.living()
        for name in names:
            if name.removeprefix(self._prefix).partition("-")[0] not in living:
                cgroups.Cgroup(self.cgroups, name).remove()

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
        """xino lets a survey tell a replaced folder. Only root may have redirect_dir, which lets one be renamed."""
        features = "redirect_dir=on" if self.as_root else "userxattr"
        folders = f"lowerdir={':'.join(f'{place}/upper' for place in lower)},upperdir={SCRATCH}/upper"
        options = f"nosuid,nodev,{folders},workdir={SCRATCH}/work,xino=on,index=off,metacopy=off,{features}"
        return f"mount -nit overlay -o {options} overlay {ROOT}"

    def _demotion(self, limits: Limits, largest_file: int) -> list[str]:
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
    """Made outright, because only its owner can enter one that bwrap makes in passing."""
    return ["--perms", "0755", "--dir", str(path)]


def _tmpfs(path: str, size: int, mode: int = 0o755) -> list[str]:
    return [*_folder(path), "--size", str(size), "--perms", f"{mode:o}", "--tmpfs", path]


def _in_memory(content: bytes, opened: ExitStack) -> int:
    file = opened.enter_context(os.fdopen(os.memfd_create("patchkiln"), "wb"))
    file.write(content)
    file.seek(0)
    return file.fileno()
