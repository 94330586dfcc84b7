"""Choosing the snapshot that serves a job, making one when there is none, and renewing it between jobs.

A snapshot is a read-only copy of a branch's commit, on which a job needs to write only the files that differ. A
prepared one also holds what `prepare` made, and serves while all that `prepare` read is unchanged. Any other job gets
one that is not prepared, and runs `prepare` in its own sandbox.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import structlog

from patchkiln.git.repository import Repository
from patchkiln.interrupt import Interrupt, Interrupted
from patchkiln.workspace.ahead import ahead_of
from patchkiln.workspace.environment import Environment
from patchkiln.workspace.layers import Snapshot, SnapshotBuilder, SnapshotIndex, family_of, stacked
from patchkiln.workspace.request import CheckRequest
from patchkiln_sandbox.api import Backend, Spec

NEAR = 16  # files or commits that every job must send before its own
FAR = 500  # files, from which a new snapshot is better than catching up
INLINE_WARMING = 2.0  # seconds of built-in warming that a job may have to wait for
SLOW_PREPARE = 3.0  # seconds, from which a job does better to keep what `prepare` made for the next one
BRANCHES_KEPT = 3  # snapshots of each sort in a family, for branches that have drifted apart
SPECS_REMEMBERED = 16  # for each repository
WARMING = 30.0  # seconds, for the built-in warming
REST = 3  # times as long as a renewal took, so that renewals use a bounded share of the machine
LONGEST_REST = 5.0  # seconds
REST_AFTER_FAILURE = 300.0

log = structlog.get_logger()


class Snapshots:
    """With `background`, a Renewer does between jobs what a job would otherwise have to wait for."""

    def __init__(self, backend: Backend, data_dir: Path, background: bool) -> None:
        self._backend, self._background = backend, background
        self._index = SnapshotIndex(backend, data_dir)
        self.builder = SnapshotBuilder(backend, self._index)
        self._lock = threading.Lock()
        self._specs: dict[str, OrderedDict[Spec, None]] = {}
        self._failed: set[tuple[str, str]] = set()  # what could not be built, and for which commit or layer

    def find(self, request: CheckRequest, environment: Environment) -> Snapshot | None:
        """The best snapshot that can serve the request, if there is one."""
        for prepared in (True, False) if request.policy.prepare else (False,):
            nearest = _nearest(request, self._usable(request, environment, prepared))
            # With no Renewer, one that is far from the tip has to be replaced now.
            if nearest and (self._background or drift(request, nearest) <= FAR):
                return nearest
        return None

    def can_improve(self, request: CheckRequest, snapshot: Snapshot) -> bool:
        return self._prepares_first(request, snapshot) or (not self._background and self.is_cold(request, snapshot))

    def improve(self, request: CheckRequest, environment: Environment, snapshot: Snapshot) -> Snapshot:
        """Do what is worth waiting for before the job starts. The tip must have this environment."""
        at_tip = request.of_tip()
        if self._prepares_first(request, snapshot):
            prepared = self.to_build_on(at_tip, environment, prepared=True)
            snapshot = prepared if serves(request, prepared) else snapshot
        if not self._background and self.is_cold(request, snapshot):
            below = self.to_build_on(at_tip, environment, prepared=bool(snapshot.prepared))
            warm = self.warmed(at_tip, environment, below, INLINE_WARMING)
            snapshot = warm if serves(request, warm) else snapshot
        return snapshot

    def should_prepare(self, request: CheckRequest, snapshot: Snapshot) -> bool:
        """Whether a prepared snapshot of the tip is likely to serve batches like this one."""
        if snapshot.prepared or not request.policy.prepare or ("prepare", request.tip) in self._failed:
            return False
        last, tree = next(self._index.list(snapshot.family, prepared=True), None), request.repository.tree
        if last is None or last.prepared is None:
            return True
        return not last.prepared.changed_by(request.since(request.tip), tree(request.tip), tree(request.candidate))

    def to_build_on(self, at_tip: CheckRequest, environment: Environment, *, prepared: bool) -> Snapshot:
        """A snapshot for the tip to add layers to, made if there is none. Preparing it may fail."""
        usable = (one for one in self._usable(at_tip, environment, prepared) if not one.caught_up)
        if (nearest := _nearest(at_tip, usable)) and drift(at_tip, nearest) <= FAR:
            return nearest
        sources = (one for one in self._usable(at_tip, environment, False) if len(one.layers) == 1)
        snapshot = _nearest(at_tip, sources)
        if snapshot is None or drift(at_tip, snapshot) > FAR:
            snapshot = self.builder.source(at_tip, environment)
        if prepared:
            # If it fails, the job runs `prepare` itself, and finds out who is to blame.
            with self._once("prepare", at_tip, at_tip.candidate):
                snapshot = self.builder.prepare(at_tip, environment, snapshot)
        self.drop_superseded(at_tip, snapshot)
        return snapshot

    def is_cold(self, request: CheckRequest, snapshot: Snapshot) -> bool:
        return not snapshot.warmed and request.policy.warm != [] and ("warm", snapshot.layers[-1]) not in self._failed

    def warmed(self, request: CheckRequest, environment: Environment, snapshot: Snapshot, budget: float) -> Snapshot:
        """The snapshot with its warm caches or, if warming fails, as it is."""
        if self.is_cold(request, snapshot):
            with self._once("warm", request, snapshot.layers[-1]):
                snapshot = self.builder.warm(request, environment, snapshot, budget)
        return snapshot

    def spec(self, request: CheckRequest, environment: Environment, snapshot: Snapshot) -> Spec:
        """The spec to open. If it is new, the sandboxes started ahead for the repository's other specs go."""
        spec = replace(stacked(environment, snapshot.layers), ahead=ahead_of(request))
        with self._lock:
            seen = self._specs.setdefault(request.config.name, OrderedDict())
            superseded = [] if spec in seen else list(seen)
            seen[spec] = None
            seen.move_to_end(spec)
            if len(seen) > SPECS_REMEMBERED:
                seen.popitem(last=False)
        for old in superseded:
            self._backend.retire(old)
        return spec

    def drop_superseded(self, request: CheckRequest, newest: Snapshot) -> None:
        """Drop the older snapshots of the same sort, but for those whose layers another one needs."""
        repository, prepared = request.repository, bool(newest.prepared)
        kept, other_sort = [newest], list(self._index.list(newest.family, prepared=not prepared))
        for old in list(self._index.list(newest.family, prepared=prepared)):
            if newest.layers[-1] in old.layers or any(old.layers[-1] in one.layers for one in (*kept, *other_sort)):
                continue
            superseded = not repository.has(old.commit) or (
                newest.trusted >= old.trusted and repository.is_ancestor(old.commit, newest.commit)
            )
            if superseded or len(kept) == BRANCHES_KEPT:
                self._index.drop(old)
            else:
                kept.append(old)

    def _prepares_first(self, request: CheckRequest, snapshot: Snapshot) -> bool:
        if not self.should_prepare(request, snapshot):
            return False
        last = next(self._index.list(snapshot.family, prepared=True), None)
        return last is None or (not self._background and last.prepare_seconds > SLOW_PREPARE)

    def _usable(self, request: CheckRequest, environment: Environment, prepared: bool) -> Iterator[Snapshot]:
        repository = request.repository
        for snapshot in self._index.list(family_of(request, environment), prepared=prepared):
            if repository.has(snapshot.commit) and (
                snapshot.trusted or repository.is_ancestor(snapshot.commit, request.tip)
            ):
                yield snapshot

    @contextmanager
    def _once(self, what: str, request: CheckRequest, subject: str) -> Iterator[None]:
        """Build a layer that jobs can do without. If that fails, it is not tried for the same subject again."""
        with best_effort(what, request):
            try:
                yield
            except Interrupted:
                raise
            except Exception:
                self._failed.add((what, subject))
                raise


def drift(request: CheckRequest, snapshot: Snapshot) -> int:
    """How many files the job sends besides its batch's."""
    return len(request.since(snapshot.commit).keys() - request.differences.keys())


def serves(request: CheckRequest, snapshot: Snapshot) -> bool:
    """Whether the snapshot, with the files that have changed since, is what a new machine would make."""
    differences, tree = request.since(snapshot.commit), request.repository.tree
    if snapshot.prepared and snapshot.prepared.changed_by(differences, tree(snapshot.commit), tree(request.candidate)):
        return False
    # A tool checks its cache against the files that are there, but seldom removes what it made of one that is gone.
    return not (snapshot.warmed and snapshot.warmed.deleted_by(differences))


def _nearest(request: CheckRequest, snapshots: Iterable[Snapshot]) -> Snapshot | None:
    """Of those that serve the request, the first that is near, or else the nearest."""
    nearest = None
    for snapshot in snapshots:
        if serves(request, snapshot):
            if drift(request, snapshot) <= NEAR:
                return snapshot
            nearest = min(nearest or snapshot, snapshot, key=lambda one: drift(request, one))
    return nearest


@contextmanager
def best_effort(what: str, request: CheckRequest) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        pass  # a job notices at its next step
    except Exception as error:
        log.warning("snapshot step failed", step=what, repo=request.config.name, error=str(error))


class Renewer:
    """Prepares and warms a worker's snapshots, and keeps them close to their branches, on a thread of its own."""

    def __init__(self, backend: Backend, snapshots: Snapshots) -> None:
        self._backend, self._snapshots = backend, snapshots
        self._lock = threading.Lock()
        self._rest_until: dict[str, float] = {}
        self._thread: threading.Thread | None = None
        self._closing = Interrupt()

    def is_due(self, request: CheckRequest, snapshot: Snapshot) -> bool:
        if self._is_busy() or time.monotonic() < self._rest_until.get(snapshot.family, 0):
            return False
        snapshots = self._snapshots
        return (
            snapshots.is_cold(request, snapshot)
            or snapshots.should_prepare(request, snapshot)
            or _has_drifted(request, snapshot)
        )

    def start(self, request: CheckRequest, environment: Environment, snapshot: Snapshot) -> None:
        """Renew in the background. The environment must be that of the tip."""
        prepared = bool(snapshot.prepared) or self._snapshots.should_prepare(request, snapshot)
        request = replace(request.of_tip(), interrupt=self._closing, emit=lambda _: None)
        with self._lock:
            if not self._is_busy():
                work = (request, environment, snapshot.family, prepared)
                self._thread = threading.Thread(target=self._renew, args=work, name="patchkiln-renewal", daemon=True)
                self._thread.start()

    def settle(self) -> None:
        with self._lock:
            thread = self._thread
        if thread:
            thread.join()

    def close(self) -> None:
        self._closing.set()
        self.settle()

    def _is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _renew(self, request: CheckRequest, environment: Environment, family: str, prepared: bool) -> None:
        snapshots, started, rest = self._snapshots, time.monotonic(), REST_AFTER_FAILURE
        with best_effort("renewal", request):
            snapshot = snapshots.to_build_on(request, environment, prepared=prepared)
            if not serves(request, snapshot):  # what `prepare` made has turned out not to be reusable
                snapshot = snapshots.to_build_on(request, environment, prepared=False)
            snapshot = snapshots.warmed(request, environment, snapshot, WARMING)
            if _has_drifted(request, snapshot):
                snapshot = snapshots.builder.catch_up(request, environment, snapshot)
            self._backend.open(snapshots.spec(request, environment, snapshot)).close()  # fills the pool
            snapshots.drop_superseded(request, snapshot)
            rest = min(REST * (time.monotonic() - started), LONGEST_REST)
        self._rest_until[family] = time.monotonic() + rest


def _has_drifted(request: CheckRequest, snapshot: Snapshot) -> bool:
    """Whether the tip is more than NEAR files or commits away. Each job has to send those."""
    repository, commit = request.repository, request.tip
    if drift(request, snapshot) > NEAR:
        return True
    if snapshot.commit in _recent_history(repository, commit):
        return False
    return set(_recent_history(repository, snapshot.commit)).isdisjoint(_recent_history(repository, commit))


def _recent_history(repository: Repository, commit: str | None) -> Iterator[str]:
    for _ in range(NEAR + 1):
        if commit is None:
            return
        yield commit
        commit = repository.parent(commit)
