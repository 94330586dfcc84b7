"""Limits on memory, processes and CPU, through whichever cgroups this process may make."""

import os
import re
from contextlib import suppress
from pathlib import Path

from patchkiln_sandbox.api import Limits

MOUNT = Path("/sys/fs/cgroup")
CONTROLLERS = ("memory", "pids", "cpu")
CPU_PERIOD = 100_000  # microseconds; the kernel's default


def writable_parents(mount: Path = MOUNT, membership: Path = Path("/proc/self/cgroup")) -> dict[str, Path]:
    """For each controller that can be used, the cgroup to make a sandbox's in."""
    parents: dict[str, Path] = {}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, names, path = line.split(":", 2)
            if names:
                parents |= dict.fromkeys(names.split(","), mount / names / path.lstrip("/"))
            elif (mount / "cgroup.controllers").exists():
                # In version 2, only the root can have both processes and children with limits, so ours are siblings.
                parent = mount / Path(path).parent.relative_to("/")
                parents |= dict.fromkeys((parent / "cgroup.subtree_control").read_text().split(), parent)
    return {name: path for name, path in parents.items() if name in CONTROLLERS and os.access(path, os.W_OK)}


class Cgroup:
    def __init__(self, parents: dict[str, Path], name: str) -> None:
        self.folders = {controller: parent / name for controller, parent in parents.items()}

    def create(self, limits: Limits) -> None:
        memory, quota = limits.memory_bytes, max(round(limits.cpus * CPU_PERIOD), 1000)
        settings = {
            "memory.max": memory,
            "memory.swap.max": 0,
            "memory.limit_in_bytes": memory,
            "memory.memsw.limit_in_bytes": memory,
            "pids.max": limits.processes,
            "cpu.max": quota,
        }
        for folder in set(self.folders.values()):
            folder.mkdir()
            for name, value in settings.items():
                if (folder / name).exists():  # each version has its own names, and swap may not be counted
                    (folder / name).write_text(str(value))
            with suppress(OSError):  # version 1 refuses a quota above its parent's, which then binds instead
                (folder / "cpu.cfs_quota_us").write_text(str(quota))

    def doors(self) -> list[Path]:
        """The files that a process with one thread writes 0 to, to join. `tasks` spares it a wait for a global lock."""
        folders = set(self.folders.values())
        return [folder / ("tasks" if (folder / "tasks").exists() else "cgroup.procs") for folder in folders]

    def memory_events(self) -> tuple[Path, Path] | None:
        """The file that counts the kills for want of memory, and its place in a container."""
        folder = self.folders.get("memory")
        if folder is None:
            return None
        if (folder / "memory.events").exists():
            return folder / "memory.events", MOUNT / "memory.events"
        return folder / "memory.oom_control", MOUNT / "memory/memory.oom_control"

    def ran_out_of_memory(self) -> bool:
        with suppress(OSError):
            events = self.memory_events()
            return bool(events and re.search(r"^oom_kill [1-9]", events[0].read_text(), re.M))
        return False

    def remove(self) -> None:
        for folder in self.folders.values():
            with suppress(OSError):  # one that is still emptying is swept later
                folder.rmdir()
