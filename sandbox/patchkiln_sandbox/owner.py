"""Who made a thing, and whether they still live."""

import fcntl
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from patchkiln_sandbox.storage import digest, write_atomically


def installation_id(data_dir: Path) -> str:
    """Derived, so that it outlives the folder's deletion; stored, so that containers that share the folder agree."""
    path = data_dir / "installation"
    with suppress(FileNotFoundError):
        if stored := path.read_text():
            return stored
    write_atomically(path, digest(socket.gethostname(), data_dir.resolve()))
    return path.read_text()


def _lock(path: Path, operation: int) -> int:
    """A descriptor that holds the lock on the file that is now at `path`."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, operation)
        except BaseException:
            os.close(descriptor)
            raise
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Exclude other threads and processes, leaving no file behind. Raises BlockingIOError rather than not `wait`."""
    descriptor = _lock(path, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        os.close(descriptor)


class Owner:
    """One backend's claim on what it makes. The kernel ends the claim when the process dies."""

    def __init__(self, data_dir: Path) -> None:
        self.installation = installation_id(data_dir)
        self.id = secrets.token_hex(8)
        self._folder = data_dir / "owners"
        self._descriptor = _lock(self._folder / self.id, fcntl.LOCK_EX)

    def renew(self) -> None:
        """Claim again if the data folder was deleted."""
        if not os.fstat(self._descriptor).st_nlink:
            with suppress(BlockingIOError):
                renewed = _lock(self._folder / self.id, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.dup2(renewed, self._descriptor, inheritable=False)
                os.close(renewed)

    def is_alive(self, owner_id: str) -> bool:
        """Whether an owner of this installation lives. A dead one's file is removed."""
        try:
            with locked(self._folder / owner_id, wait=False):
                return owner_id == self.id
        except BlockingIOError:
            return True

    def living(self) -> set[str]:
        """All live owners. List their things first: whoever made a listed thing had claimed before that."""
        self.renew()
        return {path.name for path in self._folder.iterdir() if self.is_alive(path.name)}

    def close(self) -> None:
        (self._folder / self.id).unlink(missing_ok=True)
        os.close(self._descriptor)
