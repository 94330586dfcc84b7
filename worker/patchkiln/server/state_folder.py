"""Where `patchkiln up` keeps the files of its Redis, which are the only copy of its jobs, drafts and tokens."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import filelock
import structlog

from patchkiln.errors import BadRequest, Fault

REDIS = "redis"  # the subfolder that Redis writes to

log = structlog.get_logger()


def folder_for(top: Path, subject: Path) -> Path:
    """One for each repository or operator's file, so that jobs and results are there again at the next start."""
    return top.expanduser() / "up" / hashlib.sha256(os.fsencode(subject.resolve())).hexdigest()[:12]


def cached_folder(data_dir: Path, subject: Path) -> Path:
    """Where release 0.1.0 kept them. For a repository it wrote an operator's file, and named the folder after that."""
    return folder_for(data_dir, folder_for(data_dir, subject) / "worker.toml" if subject.is_dir() else subject)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        lock = filelock.FileLock(folder / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise BadRequest("`patchkiln up` is already running for this") from None
    with lock:
        yield


def carry_over(old: Path, new: Path) -> None:
    """Move Redis's files out of the cache. Wherever this is cut short, one whole copy is left for the next start."""
    files = list(old.glob("appendonly*"))  # a folder, or before Redis 7 one file
    if not files:
        return
    is_same_folder = old.samefile(new)  # as when `state_dir` is `data_dir`. The caller has locked `new`.
    with nullcontext() if is_same_folder else locked(old):
        if (new / REDIS).exists():
            log.warning("the cache folder has other jobs and tokens, which are not used", cache=str(old), used=str(new))
            return
        # A copy and not a rename, since the two folders may be on different file systems.
        partial = new / f"{REDIS}.partial"
        try:
            shutil.rmtree(partial, ignore_errors=True)
            shutil.copytree(old, partial, ignore=shutil.ignore_patterns("lock", "*.log", "redis.conf", "redis.toml"))
            for path in [*partial.rglob("*"), partial]:
                _sync(path)
            partial.rename(new / REDIS)
            for path in (new, *new.parents[:3]):  # the folders above it may be new too
                _sync(path)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise Fault(f"The jobs and tokens in {old} could not be copied to {new}, so they stay: {error}") from None
        for path in files if is_same_folder else [old]:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
