"""Choosing the snapshot that serves a job, and keeping snapshots close to their branches."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from patchkiln.checks.building import Builder, family_of, stacked
from patchkiln.checks.environment import Environment
from patchkiln.checks.index import Index, Snapshot
from patchkiln.checks.products import feeds
from patchkiln.checks.trial import Trial
from patchkiln.git.repository import Repository
from patchkiln.interrupt import Interrupt, Interrupted
from patchkiln_sandbox.api import Backend, Spec

RENEW_AFTER = 32  # files or commits that every job must send before its own
RENEW_INLINE_AFTER = 1000  # with no background, a job has to wait for the renewal
INLINE_WARMING = 2.0  # seconds of built-in warming that a job may have to wait for
REST = 4  # times as long as a renewal took, so that they use a bounded share of the machine
REST_AFTER_FAILURE = 600.0  # seconds
COMMITS_KEPT = 3  # in a family, for branches that have drifted apart
SPECS_REMEMBERED = 16  # for each repository


class Snapshots:
    def __init__(self, backend: Backend, data_dir: Path, background: bool) -> None:
        self._backend, self._background = backend, background
        self._index = Index(backend, data_dir)
        self._builder = Builder(backend, self._index)
        self._lock = threading.Lock()
        self._specs: dict[str, OrderedDict[Spec, None]] = {}
        self._rest_until: dict[str, float] = {}
        self._renewal: threading.Thread | None = None
        self._closing = Interrupt()

    def find(self, trial: Trial, environment: Environment) -> Snapshot | None:
        """The nearest snapshot that can serve the trial, if there is one."""
        nearest: tuple[int, Snapshot] | None = None
        for snapshot in self._usable(trial, environment):
            if not self.serves(trial, snapshot):
                continue
            drift = len(trial.repository.compare(snapshot.commit, trial.published))
            if nearest is None or drift < nearest[0]:
                nearest = drift, snapshot
            if drift <= RENEW_AFTER:
                break
        if nearest is None or (not self._background and nearest[0] > RENEW_INLINE_AFTER):
            return None
        return nearest[1]

    def serves(self, trial: Trial, snapshot: Snapshot) -> bool:
        """Whether a delta leaves nothing behind that was made from a file which has since changed or gone."""
        if not (snapshot.prepared or snapshot.warmed):
            return True
        for path, (_, new) in trial.repository.compare(snapshot.commit, trial.commit).items():
            # `build` remakes what has changed, but build tools seldom remove the product of a source that is gone.
            if (new is None or not trial.policy.build) and feeds(path, snapshot.prepared):
                return False
            if new is None and feeds(path, snapshot.warmed):
                return False
        return True

    def make(self, trial: Trial, environment: Environment) -> Snapshot:
        """A snapshot of the published commit, whose environment this must be."""
        snapshot = self._builder.shared(trial, environment)
        if not self._background:
            snapshot = self._warm(trial, environment, snapshot, INLINE_WARMING)
        self._drop_superseded(trial, snapshot)
        return snapshot

    @contextmanager
    def private(self, trial: Trial, environment: Environment) -> Iterator[Spec]:
        """A snapshot of the candidate itself, for this job alone."""
        key = self._builder.private(trial, environment)
        spec = stacked(environment, (key,))
        try:
            yield spec
        finally:
            self._backend.retire(spec)
            self._backend.drop_layer(key)

    def spec(self, trial: Trial, environment: Environment, snapshot: Snapshot) -> Spec:
        """The spec to open. The first use of a new one retires the repository's other pools; demand refills any."""
        spec = stacked(environment, snapshot.layers)
        with self._lock:
            seen = self._specs.setdefault(trial.config.name, OrderedDict())
            superseded = [] if spec in seen else list(seen)
            seen[spec] = None
            seen.move_to_end(spec)
            if len(seen) > SPECS_REMEMBERED:
                seen.popitem(last=False)
        for old in superseded:
            self._backend.retire(old)
        return spec

    def needs_tending(self, trial: Trial, snapshot: Snapshot) -> bool:
        if not self._background or time.monotonic() < self._rest_until.get(snapshot.family, 0):
            return False
        return _is_cold(trial, snapshot) or _has_drifted(trial, snapshot)

    def tend(self, trial: Trial, environment: Environment, snapshot: Snapshot) -> None:
        """Warm or renew a snapshot in the background, unless another is being tended."""
        trial = replace(trial, interrupt=self._closing, emit=lambda _: None)
        with self._lock:
            if not (self._renewal and self._renewal.is_alive()):
                work = (trial, environment, snapshot)
                self._renewal = threading.Thread(target=self._renew, args=work, name="patchkiln-renewal", daemon=True)
                self._renewal.start()

    def settle(self) -> None:
        """Wait for the renewal under way."""
        with self._lock:
            renewal = self._renewal
        if renewal:
            renewal.join()

    def close(self) -> None:
        self._closing.set()
        self.settle()

    def _usable(self, trial: Trial, environment: Environment) -> Iterator[Snapshot]:
        repository = trial.repository
        for snapshot in self._index.list(family_of(trial, environment)):
            if repository.has(snapshot.commit) and (
                snapshot.trusted or repository.is_ancestor(snapshot.commit, trial.published)
            ):
                yield snapshot

    def _renew(self, trial: Trial, environment: Environment, snapshot: Snapshot) -> None:
        started, rest = time.monotonic(), REST_AFTER_FAILURE
        with _best_effort("renewal", trial):
            if _has_drifted(trial, snapshot):
                snapshot = self._builder.shared(trial, environment)
            snapshot = self._warm(trial, environment, snapshot)
            self._backend.open(self.spec(trial, environment, snapshot)).close()  # the demand starts its pool
            self._drop_superseded(trial, snapshot)
            if not _is_cold(trial, snapshot):
                rest = REST * (time.monotonic() - started)
        self._rest_until[snapshot.family] = time.monotonic() + rest

    def _warm(
        self, trial: Trial, environment: Environment, snapshot: Snapshot, budget: float | None = None
    ) -> Snapshot:
        if _is_cold(trial, snapshot):
            with _best_effort("warming", trial):
                self._builder.warm(trial, environment, snapshot, budget)
        return next((new for new in self._index.list(snapshot.family) if new.commit == snapshot.commit), snapshot)

    def _drop_superseded(self, trial: Trial, newest: Snapshot) -> None:
        repository, kept = trial.repository, {newest.commit}
        for old in list(self._index.list(newest.family)):
            if old.commit in kept:
                continue
            superseded = not repository.has(old.commit) or (
                newest.trusted >= old.trusted and repository.is_ancestor(old.commit, newest.commit)
            )
            if superseded or len(kept) == COMMITS_KEPT:
                self._index.drop(old)
            else:
                kept.add(old.commit)


def _is_cold(trial: Trial, snapshot: Snapshot) -> bool:
    return not snapshot.is_warm and trial.policy.warm != []


def _has_drifted(trial: Trial, snapshot: Snapshot) -> bool:
    """Each job sends the files and the commits that its snapshot lacks."""
    repository, commit = trial.repository, trial.published
    if len(repository.compare(snapshot.commit, commit)) > RENEW_AFTER:
        return True
    if snapshot.commit in _recent_history(repository, commit):
        return False
    return set(_recent_history(repository, snapshot.commit)).isdisjoint(_recent_history(repository, commit))


def _recent_history(repository: Repository, commit: str | None) -> Iterator[str]:
    for _ in range(RENEW_AFTER + 1):
        if commit is None or not repository.has(commit):  # a shallow repository lacks its oldest commit's parent
            return
        yield commit
        commit = repository.parent(commit)


@contextmanager
def _best_effort(what: str, trial: Trial) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        pass  # a job notices at its next step
    except Exception as error:
        import structlog  # slow to import, and seldom needed

        structlog.get_logger().warning(f"snapshot {what} failed", repo=trial.config.name, error=str(error))
