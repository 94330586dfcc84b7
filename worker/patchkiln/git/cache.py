"""Our private git dir for one repository. It may be deleted or damaged at any moment, and is then built again."""

import hashlib
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import lock_descriptor

from patchkiln.errors import Fault
from patchkiln.git.process import Coprocess, Git, GitFailed, os_errors_as_faults
from patchkiln.git.waits import waiting_for_remote
from patchkiln.interrupt import Interrupt

ROOT = "git"  # under the data dir
MARKER = "patchkiln-source"  # holds the repository's address; written last, so it also says "complete"
USED = "patchkiln-used"  # its time says when a job last used the cache
PRUNED = "patchkiln-pruned"  # its time says when old candidates were last dropped
CANDIDATE_LIFE = 3600  # seconds; a candidate that is needed later is written again from the job's record
LOOSE_LIMIT = 1000  # more loose objects than this are packed
MAINTENANCE_TIMEOUT = 3600.0
LOCK_TIMEOUT = 600.0
FROZEN_AFTER = 20.0  # seconds without a heartbeat from the lock's holder
DAMAGE = re.compile(
    r"^(error|fatal): .*(is corrupt|is empty|not a git repository|unable to read|bad tree|bad object refs/)", re.M
)
# A fetch reads the user's own configuration, for its proxies and credentials. These settings are not theirs to choose.
OVERRIDES = "[core]\nlogAllRefUpdates = false\nsharedRepository = false\n[fetch]\nwriteCommitGraph = false\n"
SMALL_MEMORY = {"core.packedGitWindowSize": "1m", "core.packedGitLimit": "16m", "core.deltaBaseCacheLimit": "8m"}


class GitCache:
    """Call `ready` before each use. It builds the git dir if that is missing or was discarded."""

    def __init__(self, data_dir: Path, address: str, fill: Callable[[], None], variant: str = "") -> None:
        """`fill` calls `init` and adds the objects. It runs with the lock held."""
        self.path = data_dir.absolute() / ROOT / hashlib.sha256(os.fsencode(f"{address} {variant}")).hexdigest()[:24]
        self._address, self._fill = address, fill
        self._marker = self.path / MARKER
        self._git = Git(self.path)
        self._coprocesses: list[Coprocess] = []
        self._build: tuple[int, int] | None = None

    def init(self, object_format: str) -> None:
        """Nothing is left to git's defaults, which change between its versions."""
        options = ("--quiet", "--bare", "--template=", "--initial-branch=main", f"--object-format={object_format}")
        self._git("init", *options)
        with (self.path / "config").open("a") as config:
            config.write(OVERRIDES)
        (self.path / "info").mkdir(exist_ok=True)
        # A repository's own attributes must not choose how its patches are merged or counted.
        (self.path / "info/attributes").write_text("* !diff !merge\n")

    def ready(self) -> Git:
        """Build the cache if need be, and return a way to run git in it."""
        build = self._current_build()
        if build is None:
            with os_errors_as_faults(), locked(self.path):
                if not self._marker.exists():
                    remove(self.path)
                    self._fill()
                    (self.path / USED).touch()
                    self._marker.write_bytes(os.fsencode(self._address))
            build = self._current_build()
        if build != self._build:
            self.close()  # the long-lived processes still have the last build's packs open
            self._build = build
        return self._git

    def git(self, *args: str, input: bytes | None = None, env: Mapping[str, str] | None = None) -> bytes:
        with self.watching():
            return self.ready()(*args, input=input, env=env)

    def coprocess(self, *args: str, max_requests: int = 100_000) -> Coprocess:
        self._coprocesses.append(Coprocess(Git(self.path, settings=SMALL_MEMORY), *args, max_requests=max_requests))
        return self._coprocesses[-1]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Discard the cache if git finds it damaged, so that the next attempt succeeds."""
        try:
            yield
        except GitFailed as error:
            if DAMAGE.search(error.detail):
                self.discard()
            raise

    def discard(self) -> None:
        with os_errors_as_faults():
            self._marker.unlink(missing_ok=True)

    def mark_used(self) -> None:
        with suppress(OSError):
            (self.path / USED).touch()

    def close(self) -> None:
        for coprocess in self._coprocesses:
            coprocess.close()

    def prune_candidates(self) -> None:
        """Drop old candidates. Git walks the whole history for this, so it runs at most once in CANDIDATE_LIFE."""
        git, stamp = self.ready(), self.path / PRUNED
        with suppress(FileNotFoundError):
            if time.time() < stamp.stat().st_mtime + CANDIDATE_LIFE:
                return
        stamp.touch()
        if any(self.path.glob("objects/??/*")):
            run_maintenance(git, "prune", f"--expire={CANDIDATE_LIFE}.seconds.ago")

    def _current_build(self) -> tuple[int, int] | None:
        """Tells one build of the cache from the next. None if there is no complete one."""
        try:
            status = self._marker.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns


def run_maintenance(git: Git, *args: str) -> None:
    done = git.run_with_watchdog(*args, timeout=MAINTENANCE_TIMEOUT)
    if done.returncode:
        raise GitFailed(args[0], done.stderr)


class Busy(Fault):
    """Another process kept the cache's lock."""


@contextmanager
def locked(path: Path, timeout: float = LOCK_TIMEOUT) -> Iterator[None]:
    """The sole right, among threads and processes, to build or remove the cache at `path` and to write its refs.

    The holder keeps touching the lock file as a heartbeat. A fetch may take minutes, so others wait long for a holder
    that is at work, but they soon give up on one that is frozen.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("a") as lock:
        with waiting_for_remote() as interrupt:  # the holder may be fetching
            _acquire(lock, timeout, interrupt)
        released = threading.Event()
        heartbeat = threading.Thread(target=_beat, args=(lock, released), name="git-lock", daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            released.set()
            heartbeat.join()


def _acquire(lock: IO[str], timeout: float, interrupt: Interrupt) -> None:
    began = last_beat = time.monotonic()
    last_mtime = None
    while not lock_descriptor(lock.fileno(), blocking=False):
        now, mtime = time.monotonic(), os.fstat(lock.fileno()).st_mtime_ns
        if mtime != last_mtime:
            last_mtime, last_beat = mtime, now
        if now - began >= timeout:
            raise Busy(f"another process holds {lock.name}")
        if now - last_beat >= FROZEN_AFTER:
            raise Busy(f"a process that seems to be frozen holds {lock.name}")
        interrupt.check()
        time.sleep(0.005)


def _beat(lock: IO[str], released: threading.Event) -> None:
    while not released.wait(FROZEN_AFTER / 10):
        with suppress(OSError):
            os.utime(lock.fileno())


def remove(path: Path) -> None:
    (path / MARKER).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(path)
