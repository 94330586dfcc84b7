"""Keeping a worker's snapshots prepared, warm and close to their branches, on a thread of its own.

Each slot of a worker is a process with a Renewer. They share the layers, of which one at a time is built, and each
starts its own spares.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import Timeout

from patchkiln.interrupt import Interrupt
from patchkiln.workspace.basis import Basis, basis_of
from patchkiln.workspace.finder import Finder
from patchkiln.workspace.layers import Snapshot
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.snapshots import Snapshots, best_effort, has_drifted
from patchkiln_sandbox.storage import locked

MOST_WATCHED = 16

# These are in seconds.
POLL = 0.2
IDLE = 0.5  # with no job on the worker, after which a renewal may start
FRESH = 60.0  # for which caches are not renewed, since that replaces every spare and slows the jobs beside it
WATCHED = 300.0  # after a job, for which its branch is followed
SWITCHING = 2.0  # that the other slots get to start their spares, before the old snapshot is dropped
LONGEST_REST = 5.0
REST_AFTER_FAILURE = 300.0

# A busy worker renews too, after so many times as long as the last renewal took.
REST = 3  # if the branch has drifted, so that every job sends many files
PATIENCE = 10


@dataclass
class _Watch:
    """A kind of job that this process has run, and expects again."""

    request: CheckRequest
    basis: Basis
    snapshot: Snapshot  # the one that such jobs use
    prepared: bool
    branch: str | None
    until: float = 0
    seen: int = 0  # the version of the index, when it was last looked at
    renewed: str = ""  # the basis that needs no more work
    wanted: float = 0  # since when it has needed some
    cost: float = 1.0  # what the last renewal took
    rest_until: float = 0
    drop_at: float = 0


class Renewer:
    def __init__(self, snapshots: Snapshots, finder: Finder, data_dir: Path) -> None:
        self._snapshots, self._finder = snapshots, finder
        self._folder = data_dir / "renewal"
        self._lock = threading.Lock()
        self._working = threading.Lock()
        self._watches: dict[tuple[str, bool, str | None], _Watch] = {}
        self._jobs = 0
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._closing = Interrupt()

    @contextmanager
    def beside(self, request: CheckRequest, basis: Basis, snapshot: Snapshot) -> Iterator[None]:
        """Note a job, for as long as it has a sandbox. Caches are filled at once if its snapshot has none."""
        request, at_basis = (replace(one, interrupt=self._closing, emit=lambda _: None) for one in (request, basis[0]))
        basis = basis._replace(request=at_basis)
        prepared = bool(snapshot.prepared) or self._snapshots.should_prepare(request, basis, snapshot)
        branch = _branch_to_follow(request)
        with self._lock:
            new = _Watch(request, basis, snapshot, prepared, branch)
            watch = self._watches.setdefault((snapshot.family, prepared, branch), new)
            if (snapshot.layers, prepared) != (watch.snapshot.layers, watch.prepared):
                watch.seen, watch.renewed, watch.prepared = 0, "", prepared
            watch.request, watch.basis, watch.snapshot, watch.branch = request, basis, snapshot, branch
            watch.until = time.monotonic() + WATCHED
            self._jobs += 1
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="patchkiln-renewal", daemon=True)
                self._thread.start()
        try:
            self._note_activity()
            yield
        finally:
            self._note_activity()
            with self._lock:
                self._jobs -= 1

    def settle(self) -> None:
        """Do now, and wait for, all that would be done in time."""
        self._look(at_once=True)

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        with self._lock:
            thread = self._thread
        if thread:
            thread.join()

    def _run(self) -> None:
        while not self._wake.wait(POLL):
            self._look(at_once=False)
            with self._lock:
                latest = sorted(self._watches.items(), key=lambda item: item[1].until)[-MOST_WATCHED:]
                self._watches = {key: one for key, one in latest if one.until > time.monotonic()}
                if not self._watches:
                    self._thread = None
                    return

    def _look(self, *, at_once: bool) -> None:
        with self._working:
            with self._lock:
                watches = list(self._watches.values())
            for watch in watches:
                if time.monotonic() >= watch.rest_until and not self._closing.is_set:
                    watch.rest_until = time.monotonic() + REST_AFTER_FAILURE
                    with best_effort("renewal", watch.request):
                        self._tend(watch, at_once=at_once)
                        watch.rest_until = 0

    def _tend(self, watch: _Watch, *, at_once: bool) -> None:
        snapshots, basis = self._snapshots, self._current_basis(watch)
        if watch.renewed != basis.commit:
            watch.wanted = watch.wanted or time.monotonic()
            if at_once or self._is_due(watch, basis):
                with suppress(Timeout), locked(self._folder / "lock", wait=at_once):
                    self._renew(watch, basis)
        version = snapshots.index.version(watch.snapshot.family)
        if watch.seen != version:
            watch.seen = version
            old, best = watch.snapshot, snapshots.best(basis, prepared=watch.prepared)
            if best and best.built > old.built:
                snapshots.switch(basis, old, best)
                watch.snapshot = best
        if watch.drop_at and (at_once or time.monotonic() > watch.drop_at):
            watch.drop_at = 0
            snapshots.drop_superseded(basis.request, watch.snapshot)

    def _renew(self, watch: _Watch, basis: Basis) -> None:
        started = time.time()
        snapshot = self._snapshots.renew(basis, prepared=watch.prepared)
        watch.prepared, watch.seen = bool(snapshot.prepared), 0
        watch.renewed, watch.wanted = basis.commit, 0
        if snapshot.built > started:
            watch.cost, watch.drop_at = time.time() - started, time.monotonic() + SWITCHING

    def _current_basis(self, watch: _Watch) -> Basis:
        """The basis of the next job. Once the last one has landed, that is its candidate."""
        request, basis = watch.request, watch.basis
        tip = request.repository.tip(watch.branch) if watch.branch else None
        if tip and tip != basis.landed:
            moved = basis_of(replace(request, tip=tip), basis.environment, self._finder)
            # A tip with other setup files needs another environment, which only a job can ask for.
            if moved.commit == tip:
                watch.basis = moved
                return moved
            watch.branch = None
        return basis

    def _is_due(self, watch: _Watch, basis: Basis) -> bool:
        waited = time.monotonic() - watch.wanted
        snapshot = watch.snapshot
        if self._snapshots.is_cold(basis.request, snapshot):
            return True
        is_fresh = time.time() - snapshot.built < FRESH and bool(snapshot.prepared) == watch.prepared
        if not is_fresh and (waited > PATIENCE * watch.cost or self._is_idle()):
            return True
        return waited > min(REST * watch.cost, LONGEST_REST) and has_drifted(basis.request, watch.snapshot)

    def _is_idle(self) -> bool:
        with suppress(FileNotFoundError):
            return not self._jobs and time.time() - (self._folder / "activity").stat().st_mtime > IDLE
        return not self._jobs

    def _note_activity(self) -> None:
        """Tell the other slots that the worker is busy."""
        try:
            (self._folder / "activity").touch()
        except FileNotFoundError:
            self._folder.mkdir(parents=True, exist_ok=True)


def _branch_to_follow(request: CheckRequest) -> str | None:
    """The branch whose tip the job starts from. A new branch is not followed, as many never get a second job."""
    repository = request.repository
    if request.branch and repository.tip(request.branch) == request.tip:
        return request.branch
    default = repository.default_branch()
    return default if repository.tip(default) == request.tip else None
