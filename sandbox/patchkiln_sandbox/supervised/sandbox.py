"""The `Sandbox` of both backends: moving files in and out of a started container, and finding what changed."""

import io
import os
import posixpath
import re
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import IO, Any, Self

from patchkiln_sandbox.api import ENV, REPO, ROOT, Ahead, Command, DiskFull, Files, Outcome, SandboxError, Terminal
from patchkiln_sandbox.archive import EMPTY_FOLDER, archive
from patchkiln_sandbox.cache import CacheEntry
from patchkiln_sandbox.supervised.container import CommandRunner, Container
from patchkiln_sandbox.supervised.files import ShellReader, batches
from patchkiln_sandbox.supervised.limits import FILE_TOO_LARGE, KILLED
from patchkiln_sandbox.supervised.shell import BULK_TIMEOUT, Shell, quote

READY_TIMEOUT = 5.0  # seconds


def room_for_copy(layers: Sequence[CacheEntry], *, overlay: bool) -> int:
    """The bytes that a plain copy of the top layer takes, which are added to the sandbox's memory and disk limits.

    A tmpfs rounds each file up to a page, which about doubles a tree of small files.
    """
    return 2 * layers[-1].size if layers and not overlay else 0


class SupervisedSandbox:
    """Implements `api.Sandbox`. `room` is its disk limit, and `remove` frees everything that was made for it."""

    def __init__(
        self, container: Container[Any], runner: CommandRunner, *, room: int, overlay: bool, remove: Callable[[], None]
    ) -> None:
        self.warm = False
        self.container = container
        self.remove = remove
        self.on_close: Callable[[SupervisedSandbox], None] = lambda _: remove()
        self._shell: Shell = container.shell
        self._runner = runner
        self._room = room
        self._overlay = overlay
        self._closed = False

    def get_ready(self, ahead: Ahead) -> None:
        """Use the time for which a spare waits."""
        printed = threading.Semaphore(0)
        for command in ahead.commands:
            self.start(replace(command, on_output=lambda _: printed.release()))
        self._runner.get_ready(ahead.side_by_side)
        for _ in ahead.commands:
            printed.acquire(timeout=READY_TIMEOUT)
        self._shell.expect_files()

    def write(self, tar: IO[bytes], delete: Iterable[str] = ()) -> None:
        _write(self._shell, tar, delete)

    def write_beside(self, tar: IO[bytes], delete: Iterable[str] = ()) -> None:
        shell, _ = self.container.another_shell()
        shell.call(f"cd {ROOT}")
        _write(shell, tar, delete)
        shell.hang_up()

    def run(self, commands: Sequence[Command]) -> list[Outcome]:
        return self._runner.run(commands)

    def start(self, command: Command) -> Callable[[], str]:
        return self._runner.start(command)

    def terminal(self, command: Command, rows: int, columns: int) -> AbstractContextManager[Terminal]:
        return self._runner.terminal(command, rows, columns)

    def changed(self, ignoring: str | None = None) -> set[str]:
        changed = changed_paths(self._shell.call(quote(["changes", ignoring or ""]), BULK_TIMEOUT)[1]) - {ignoring}
        return changed if self._overlay else changed | {REPO, ENV}

    def read(self, paths: Iterable[str], limit: int) -> Files:
        return ShellReader(lambda: self._shell).read(paths, limit)

    def export(self, target: Self) -> int:
        """Stop every process, and make the same changes in another sandbox. Returns their size."""
        self._shell.call("kill -9 -1")
        listed = self.changed()
        size = self.copy((path for path in listed if posixpath.dirname(path) not in listed), target)
        target.write(archive({REPO: EMPTY_FOLDER, ENV: EMPTY_FOLDER}, mtime=0))
        return size

    def copy(self, paths: Iterable[str], target: Self) -> int:
        paths = sorted(paths)
        target.write(io.BytesIO(), paths)
        size = 0
        for batch in batches(f"./{path}" for path in paths):
            present = quote(_names(self._shell.call(f"present {batch}")[1]))
            if not present:
                continue
            reply = self._shell.ask(f"pack ${{gnu:+--format=posix}} {present}", BULK_TIMEOUT)
            with tempfile.TemporaryFile() as tar:
                while chunk := reply.read(1 << 20):
                    size += tar.write(chunk)
                    if size > 2 * self._room:  # sparse files; the factor allows for headers
                        raise DiskFull("The layer does not fit within the sandbox's disk limit.")
                if reply.status():
                    raise SandboxError("A layer could not be kept, because some of its files cannot be read.")
                target.write(tar)
        return size

    def kill(self) -> None:
        self.container.kill()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with suppress(SandboxError):
                self._shell.send("kill -9 -1\n")
            self.on_close(self)


def _write(shell: Shell, tar: IO[bytes], delete: Iterable[str]) -> None:
    for batch in batches(posixpath.join(ROOT, path) for path in delete):
        if shell.call(f"remove {batch}", BULK_TIMEOUT)[0]:
            raise SandboxError("Files could not be removed from the sandbox.")
    size = tar.seek(0, io.SEEK_END)
    if not size:
        return
    status, output = shell.unpack(tar, size)
    message = output[-1000:].decode(errors="replace")
    # The files are kept in memory, and no one file may be larger than the disk (SIGXFSZ).
    if status in (KILLED, FILE_TOO_LARGE) or (status and re.search("No space left|Wrote only|short write", message)):
        raise DiskFull("The files do not fit within the sandbox's limits on disk and memory.")
    if status:
        raise SandboxError(f"Files could not be written to the sandbox: {message}")


def _names(listing: bytes) -> list[str]:
    return os.fsdecode(listing).split("\0")[:-1]


INODE = (1 << 48) - 1  # the overlay puts a lower layer's number in the bits above


def changed_paths(scan: bytes) -> set[str]:
    """The changed paths, from the supervisor's scan of the overlay's upper layer.

    Every name there is a change, except a folder that is only there because something in it was written. The overlay
    marks a replaced or renamed folder with attributes that only root can read, so we compare inodes instead: a folder
    that was only written in keeps the lower layer's inode. A folder whose inodes are unknown counts as changed.
    """
    changed: set[str] = set()
    merged = {"."}
    for record in os.fsdecode(scan).split("\0")[:-1]:
        if not record.startswith("/"):
            changed.add(record)
            continue
        _, inodes, folder = record.split("/", 2)
        if posixpath.dirname(folder) in merged and _is_merged([int(inode) for inode in inodes.split()]):
            changed.discard(folder)
            merged.add(folder)
    return {path.removeprefix("./") for path in changed}


def _is_merged(inodes: list[int]) -> bool:
    return len(inodes) == 2 and inodes[0] > INODE and inodes[0] & INODE == inodes[1]
