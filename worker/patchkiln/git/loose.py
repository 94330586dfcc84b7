"""Writing loose objects, the one thing done without git: its commands cost a process for each kind, or a pack a job."""

import hashlib
import os
import stat
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from patchkiln.git.process import os_errors_as_faults


class GitObject(NamedTuple):
    kind: str
    data: bytes
    oid: str


def new_object(kind: str, data: bytes, *, like: str) -> GitObject:
    """Name an object with the hash function that made the id `like`."""
    digest = hashlib.new("sha1" if len(like) == 40 else "sha256", _header(kind, data))
    digest.update(data)
    return GitObject(kind, data, digest.hexdigest())


def loose_path(git_dir: Path, oid: str) -> Path:
    return git_dir.joinpath("objects", oid[:2], oid[2:])


def write_loose(git_dir: Path, objects: Iterable[GitObject], *, durable: bool) -> None:
    """Put the objects in place in order, each whole or not at all, owned and shared as the objects folder is."""
    pending: dict[Path, Path] = {}
    with os_errors_as_faults():
        model = (git_dir / "objects").stat()
        try:
            for item in objects:
                path = loose_path(git_dir, item.oid)
                if path not in pending:
                    # `git prune` knows this prefix, should we be killed before the rename.
                    pending[path] = path.with_name(f"tmp_obj_{os.urandom(8).hex()}")
                    _write(pending[path], item, model, durable)
            if durable:
                for temporary in pending.values():
                    sync(temporary)
            for path, temporary in pending.items():
                temporary.replace(path)
        except BaseException:
            for temporary in pending.values():
                temporary.unlink(missing_ok=True)
            raise


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _header(kind: str, data: bytes) -> bytes:
    return f"{kind} {len(data)}\0".encode()


def _write(path: Path, item: GitObject, model: os.stat_result, durable: bool) -> None:
    try:
        file = path.open("xb")
    except FileNotFoundError:
        with suppress(FileExistsError):
            path.parent.mkdir()
            _inherit(path.parent, model, stat.S_IMODE(model.st_mode))
        file = path.open("xb")
    with file:
        # A tree is mostly hashes, which do not compress, and the cache's copies are short-lived.
        level = 1 if durable and item.kind != "tree" else 0
        file.write(zlib.compress(_header(item.kind, item.data) + item.data, level))
        file.flush()
        _inherit(file.fileno(), model, model.st_mode & 0o444)
        if durable and hasattr(os, "posix_fadvise"):
            # This starts the write to disk now, so that the syncs that follow share one journal commit.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _inherit(target: Path | int, model: os.stat_result, mode: int) -> None:
    with suppress(PermissionError):
        os.chown(target, model.st_uid if os.geteuid() == 0 else -1, model.st_gid)
    with suppress(PermissionError):
        os.chmod(target, mode)
