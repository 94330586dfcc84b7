"""Which installation and process made a container, volume or cgroup, and whether that process is still alive.

An installation is everything that shares one data folder. An owner is one backend in one process.
"""

import secrets
import socket
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from patchkiln_sandbox.storage import digest, locked, write_atomically


def installation_id(data_dir: Path) -> str:
    """The id comes from the host name and the path, so it is the same after the folder is deleted.

    It is also stored in the folder, so that containers with different host names agree on it.
    """
    path = data_dir / "installation"
    with suppress(FileNotFoundError):
        if stored := path.read_text():
            return stored
    write_atomically(path, digest(socket.gethostname(), data_dir.resolve()))
    return path.read_text()


class Owner:
    """Shows that it is alive by holding a lock file in `owners/`. The kernel releases it when the process dies."""

    def __init__(self, data_dir: Path) -> None:
        self.data_dir = data_dir
        self.installation = installation_id(data_dir)
        self.id = secrets.token_hex(8)
        self._folder = data_dir / "owners"
        self._lock = self._acquire(wait=True)

    def renew(self) -> None:
        """Take the lock again if its file was deleted."""
        if self._lock.is_locked:  # not after `close`
            with suppress(Timeout):  # the usual case: the file is there, and we hold it
                deleted, self._lock = self._lock, self._acquire(wait=False)
                deleted.release()

    def living(self) -> set[str]:
        """The ids of the installation's live owners.

        List the things to sweep before calling this. Otherwise a new owner's things could be listed without it.
        """
        self.renew()
        return {path.name for path in self._folder.iterdir() if self._is_alive(path.name)}

    def close(self) -> None:
        (self._folder / self.id).unlink(missing_ok=True)
        self._lock.release()

    def _acquire(self, *, wait: bool) -> FileLock:
        lock = FileLock(self._folder / self.id, mode=0o600, blocking=wait, thread_local=False)
        lock.acquire()
        return lock

    def _is_alive(self, owner_id: str) -> bool:
        """Also removes a dead owner's file."""
        try:
            with locked(self._folder / owner_id, wait=False):
                return owner_id == self.id
        except Timeout:
            return True
