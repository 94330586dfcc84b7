"""Maintaining and evicting the git caches in a data dir. This needs no credentials and no network."""

import time
from contextlib import closing, suppress
from pathlib import Path

import structlog

from patchkiln.errors import BadRequest, Fault
from patchkiln.git.cache import MARKER, ROOT, USED, Busy, locked, remove
from patchkiln.git.refs import read_text
from patchkiln.git.repository import Repository
from patchkiln.git.transport import Source

IDLE = 900.0  # seconds without a job before a cache may be evicted

log = structlog.get_logger()


def sweep_repositories(data_dir: Path, cache_bytes: int) -> None:
    """Maintain each cache, then evict idle ones, longest idle first, until all fit in `cache_bytes`."""
    for path in _caches(data_dir):
        try:
            _maintain(path, data_dir)
        except (Fault, OSError) as error:
            log.warning("git upkeep failed", cache=str(path), error=str(error))

    sizes = {path: _size(path) for path in _caches(data_dir)}
    for path in sorted(sizes, key=_last_used):
        if sum(sizes.values()) > cache_bytes and time.time() > _last_used(path) + IDLE:
            _evict(path)
            del sizes[path]


def _caches(data_dir: Path) -> list[Path]:
    return [path for path in data_dir.absolute().glob(f"{ROOT}/*") if path.is_dir()]


def _maintain(path: Path, data_dir: Path) -> None:
    address = read_text(path / MARKER)
    if not address:
        with suppress(Busy), locked(path, timeout=0):  # whoever is building it holds the lock
            if not read_text(path / MARKER):
                remove(path)
        return
    try:
        repository = Repository(Source(address), data_dir)
    except BadRequest:  # the repository is gone
        _evict(path)
        return
    with closing(repository):
        if repository.git_dir == path:
            repository.maintain()
        else:  # another repository has taken its place
            _evict(path)


def _evict(path: Path) -> None:
    with suppress(Busy, OSError), locked(path, timeout=0):
        remove(path)


def _last_used(path: Path) -> float:
    try:
        return (path / USED).stat().st_mtime
    except FileNotFoundError:
        return 0.0


def _size(path: Path) -> int:
    total = 0
    with suppress(FileNotFoundError):
        for file in path.rglob("*"):
            with suppress(FileNotFoundError):
                total += file.lstat().st_blocks * 512
    return total
