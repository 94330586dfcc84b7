"""Writing loose objects, the one thing done without git: its commands cost a process for each kind, or a pack a job."""

import hashlib
import os
import stat
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

TEMPORARY = "tmp_obj_patchkiln_"  # git passes over names that start with "tmp_obj_"
LONGEST_WRITE = 600.0  # seconds


class GitObject(NamedTuple):
    kind: str
    data: bytes
    oid: str


def new_object(kind: str, data: bytes, *, like: str) -> GitObject:
    """Name an object with the hash function that made the id `like`."""
    digest = hashlib.new("sha1" if len(like) == 40 else "sha256", _header(kind, data))
    digest.update(data)
    return GitObject(kind, data, digest.hexdigest())


def is_loose(git_dir: Path, oid: str) -> bool:
    return (git_dir / "objects" / _name(oid)).exists()


def write_loose(git_dir: Path, objects: Iterable[GitObject], *, durable: bool) -> None:
    """Put the objects in place in order, each whole or not at all, owned and shared as the objects folder is."""
    pending: dict[str, str] = {}
    with _opened(git_dir / "objects") as store:
        model = os.fstat(store)
        try:
            for item in objects:
                name = _name(item.oid)
                if name not in pending and not (durable and _freshen(store, name)):
                    pending[name] = f"{item.oid[:2]}/{TEMPORARY}{os.urandom(8).hex()}"
                    _write(store, pending[name], item, model, durable)
            if durable:
                for temporary in pending.values():
                    sync(temporary, store)
            for name, temporary in pending.items():
                os.rename(temporary, name, src_dir_fd=store, dst_dir_fd=store)
        except BaseException:
            _unlink(store, pending.values())
            raise


def remove_loose(git_dir: Path, oids: Iterable[str]) -> None:
    with suppress(FileNotFoundError), _opened(git_dir / "objects") as store:
        _unlink(store, map(_name, oids))


def remove_unfinished(git_dir: Path) -> None:
    """Remove what killed writers left."""
    for path in git_dir.glob(f"objects/??/{TEMPORARY}*"):
        with suppress(FileNotFoundError):
            if time.time() > path.stat().st_mtime + LONGEST_WRITE:
                path.unlink()


def sync(path: Path | str, folder: int | None = None) -> None:
    with _opened(path, folder) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened(path: Path | str, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _header(kind: str, data: bytes) -> bytes:
    return f"{kind} {len(data)}\0".encode()


def _name(oid: str) -> str:
    return f"{oid[:2]}/{oid[2:]}"


def _freshen(store: int, name: str) -> bool:
    """As git does, keep an object that is there already, and save it from the next prune."""
    try:
        os.utime(name, dir_fd=store)
    except OSError:
        return False
    return True


def _unlink(store: int, names: Iterable[str]) -> None:
    for name in names:
        with suppress(OSError):
            os.unlink(name, dir_fd=store)


def _write(store: int, name: str, item: GitObject, model: os.stat_result, durable: bool) -> None:
    with suppress(FileExistsError):
        os.mkdir(name[:2], dir_fd=store)
        with _opened(name[:2], store) as folder:
            _inherit(folder, model, stat.S_IMODE(model.st_mode))
    # A tree is mostly hashes, which do not compress, and the cache's copies are short-lived.
    level = 1 if durable and item.kind != "tree" else 0
    with os.fdopen(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400, dir_fd=store), "wb") as file:
        file.write(zlib.compress(_header(item.kind, item.data) + item.data, level))
        file.flush()
        _inherit(file.fileno(), model, model.st_mode & 0o444)
        if durable and hasattr(os, "posix_fadvise"):
            # This starts the write to disk now, so that the syncs that follow share one journal commit.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _inherit(descriptor: int, model: os.stat_result, mode: int) -> None:
    with suppress(PermissionError):
        os.fchown(descriptor, model.st_uid if os.geteuid() == 0 else -1, model.st_gid)
    with suppress(PermissionError):
        os.fchmod(descriptor, mode)
