"""Telling the ref locks that a killed Patchkiln left from those of a user's git.

A lock file does not say whose it is. So while it moves a branch, Patchkiln holds a note in the git dir, under flock.
A note that nobody holds marks a landing that was cut short, and dates the locks that came of it.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from patchkiln.git.process import GitFailed
from patchkiln.git.refs import read_text

NOTE = "patchkiln-landing-"
GRACE = 1.0  # seconds for a git whose parent died to finish by itself
WINDOW = 5.0  # the longest time from a note to its locks


def ref_locks(common_dir: Path, ref: str) -> list[Path]:
    """The lock files that stand in the way of `ref`. Git also locks a HEAD that names it."""
    heads = [common_dir / "HEAD", *common_dir.glob("worktrees/*/HEAD")]
    locks = [common_dir / f"{ref}.lock", common_dir / "reftable/tables.list.lock"]
    locks += [head.with_suffix(".lock") for head in heads if read_text(head) == f"ref: {ref}"]
    return [lock for lock in locks if read_text(lock) is not None]


@contextmanager
def noted(common_dir: Path, ref: str, commit: str) -> Iterator[None]:
    """The note stays if git may have been killed."""
    path = common_dir / f"{NOTE}{os.urandom(8).hex()}"
    with path.open("xb", buffering=0) as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        note.write(os.fsencode(f"{ref} {commit}"))
        try:
            yield
        except GitFailed as error:
            if not error.killed:
                path.unlink(missing_ok=True)
            raise
        path.unlink(missing_ok=True)


def clear_stale_locks(common_dir: Path) -> None:
    for path in common_dir.glob(f"{NOTE}*"):
        with suppress(FileNotFoundError, BlockingIOError), path.open("rb") as note:
            written = path.stat().st_mtime
            if time.time() < written + GRACE:
                continue
            fcntl.flock(note, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ref, _, commit = os.fsdecode(note.read()).partition(" ")
            ours = [
                lock
                for lock in (ref_locks(common_dir, ref) if ref.startswith("refs/") and ".." not in ref else [])
                if read_text(lock) == commit or (not read_text(lock) and 0 <= lock.stat().st_mtime - written < WINDOW)
            ]
            if all(time.time() > lock.stat().st_mtime + GRACE for lock in ours):
                for file in (*ours, path):
                    file.unlink()
