"""Remembered runs of checks, for `patchkiln run`, which has no Redis to keep them in."""

import time
from contextlib import suppress
from pathlib import Path

from patchkiln.checks.trial import RUN_CACHE_TTL


class RunFolder:
    """A file that a crash has cut short fails its checksum when it is read, and counts as forgotten."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> bytes | None:
        path = self._folder / key
        with suppress(OSError):
            return None if _has_expired(path) else path.read_bytes()
        return None

    def put(self, key: str, value: bytes) -> None:
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / key).write_bytes(value)

    def sweep(self) -> None:
        for path in filter(_has_expired, self._folder.glob("*")):
            path.unlink(missing_ok=True)


def _has_expired(path: Path) -> bool:
    return path.stat().st_mtime < time.time() - RUN_CACHE_TTL
