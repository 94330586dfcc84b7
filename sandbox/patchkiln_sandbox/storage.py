"""Keys, small files and locks under the data folder. Any of those files may be deleted at any time."""

import hashlib
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock


def digest(*parts: object) -> str:
    """A short name for any key, safe in a path or a label."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}")
    temporary.write_text(text)
    temporary.replace(path)


def save(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, default=sorted))


def load(path: Path) -> Any:
    """What `save` wrote, or None if it is gone or a crash has cut it short."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Exclude other threads and processes. Without `wait`, raises `filelock.Timeout` if the lock is taken."""
    lock = FileLock(path, mode=0o600, blocking=wait, poll_interval=0.01)
    while not lock.is_locked:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # the data folder was deleted while we waited
            lock.acquire()
    try:
        yield
    finally:
        # There is a lock for every key, so the files must not pile up. Deleting one while it is held is safe, because
        # filelock tries again when the file that it has locked turns out to be deleted.
        path.unlink(missing_ok=True)
        lock.release()
