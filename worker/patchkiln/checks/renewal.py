"""Warming snapshots and keeping them close to their branches, between jobs."""

import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from patchkiln.checks.environment import Environment
from patchkiln.checks.index import Snapshot
from patchkiln.checks.snapshots import NEAR, Snapshots, best_effort, drift, serves
from patchkiln.checks.trial import Trial
from patchkiln.git.repository import Repository
from patchkiln.interrupt import Interrupt
from patchkiln_sandbox.api import Backend

WARMING = 30.0  # seconds, for the built-in warming
REST = 3  # times as long as a renewal took, so that renewals use a bounded share of the machine
LONGEST_REST = 5.0  # seconds
REST_AFTER_FAILURE = 300.0


class Renewer:
    def __init__(self, backend: Backend, snapshots: Snapshots) -> None:
        self._backend, self._snapshots = backend, snapshots
        self._lock = threading.Lock()
        self._rest_until: dict[str, float] = {}
        self._thread: threading.Thread | None = None
        self._closing = Interrupt()

    def is_due(self, trial: Trial, snapshot: Snapshot) -> bool:
        if self._is_busy() or time.monotonic() < self._rest_until.get(snapshot.family, 0):
            return False
        snapshots = self._snapshots
        return (
            snapshots.is_cold(trial, snapshot)
            or snapshots.should_prepare(trial, snapshot)
            or _has_drifted(trial, snapshot)
        )

    def start(self, trial: Trial, environment: Environment, snapshot: Snapshot) -> None:
        """Renew in the background. The environment must be that of the published commit."""
        prepared = bool(snapshot.prepared) or self._snapshots.should_prepare(trial, snapshot)
        trial = replace(trial.at(trial.published), interrupt=self._closing, emit=lambda _: None)
        with self._lock:
            if not self._is_busy():
                work = (trial, environment, snapshot.family, prepared)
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

    def _renew(self, trial: Trial, environment: Environment, family: str, prepared: bool) -> None:
        snapshots, started, rest = self._snapshots, time.monotonic(), REST_AFTER_FAILURE
        with best_effort("renewal", trial):
            snapshot = snapshots.base(trial, environment, prepared=prepared)
            if not serves(trial, snapshot):  # what `prepare` made has turned out not to be reusable
                snapshot = snapshots.base(trial, environment, prepared=False)
            snapshot = snapshots.warmed(trial, environment, snapshot, WARMING)
            if _has_drifted(trial, snapshot):
                snapshot = snapshots.builder.catch_up(trial, environment, snapshot)
            self._backend.open(snapshots.spec(trial, environment, snapshot)).close()  # the demand starts its pool
            snapshots.drop_superseded(trial, snapshot)
            rest = min(REST * (time.monotonic() - started), LONGEST_REST)
        self._rest_until[family] = time.monotonic() + rest


def _has_drifted(trial: Trial, snapshot: Snapshot) -> bool:
    """Each job sends the files and the commits that its snapshot lacks."""
    repository, commit = trial.repository, trial.published
    if drift(trial, snapshot) > NEAR:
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
