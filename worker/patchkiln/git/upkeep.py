"""Keeping object stores small and quick."""

import time
from contextlib import suppress
from pathlib import Path

from patchkiln.git.cache import Busy, locked
from patchkiln.git.process import Git, GitFailed

TIMEOUT = 3600.0
LOOSE_LIMIT = 1000
CANDIDATE_LIFE = 3600  # seconds; a candidate that is wanted later is written again from its record
PRUNED = "patchkiln-pruned"


def pack_loose_objects(git: Git, git_dir: Path) -> None:
    """Unlike `git gc`, this drops no object and locks no ref, so it suits a repository that is not ours."""
    if _loose_estimate(git_dir) > LOOSE_LIMIT:
        _run(git, "repack", "-d", "-l", "-n", "-q", "--geometric=2", "--no-write-bitmap-index")


def prune_candidates(cache_dir: Path) -> None:
    """Pruning walks the whole history, so it is done once in a candidate's life."""
    stamp = cache_dir / PRUNED
    with suppress(FileNotFoundError):
        if time.time() < stamp.stat().st_mtime + CANDIDATE_LIFE:
            return
    stamp.touch()
    if any(cache_dir.glob("objects/??/*")):
        _run(Git(cache_dir), "prune", f"--expire={CANDIDATE_LIFE}.seconds.ago")


def compact_mirror(cache_dir: Path) -> None:
    settings = {
        "gc.auto": str(LOOSE_LIMIT),
        "gc.cruftPacks": "true",
        "gc.pruneExpire": f"{CANDIDATE_LIFE}.seconds.ago",
        # Refs are written only under the cache's lock, which a long collection must not hold.
        "gc.packRefs": "false",
        "repack.writeBitmaps": "false",
    }
    git = Git(cache_dir, settings=settings)
    _run(git, "gc", "--auto", "--quiet")
    with suppress(Busy), locked(cache_dir, timeout=0):
        remove_ref_locks(cache_dir)
        git("pack-refs", "--all")


def remove_ref_locks(cache_dir: Path) -> None:
    """Whoever holds the cache's lock knows that any lock of git's in it is a dead process's."""
    for pattern in ("*.lock", "packed-refs.new", "refs/**/*.lock"):
        for lock in cache_dir.glob(pattern):
            lock.unlink(missing_ok=True)


def _loose_estimate(git_dir: Path) -> int:
    """Ids spread evenly over 256 folders."""
    return 16 * sum(1 for _ in git_dir.glob("objects/0?/*"))


def _run(git: Git, *args: str) -> None:
    done = git.run_leashed(*args, timeout=TIMEOUT)
    if done.returncode:
        raise GitFailed(args[0], done.stderr)
