"""Choosing the snapshot that serves a job, and making one when there is none.

There are two sorts. A prepared one holds what `prepare` made, and serves while all that `prepare` read is unchanged.
Any other job gets one that is not prepared, and runs `prepare` in its own sandbox.
"""

import logging
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from patchkiln.checks.building import Builder, family_of, stacked
from patchkiln.checks.environment import Environment
from patchkiln.checks.index import Index, Snapshot
from patchkiln.checks.trial import Trial
from patchkiln.interrupt import Interrupted
from patchkiln_sandbox.api import Backend, Spec

NEAR = 16  # files or commits that every job must send before its own
FAR = 500  # files, from which a new snapshot is better than catching up
INLINE_WARMING = 2.0  # seconds of built-in warming that a job may have to wait for
SLOW_PREPARE = 3.0  # seconds, from which a job does better to keep what `prepare` made for the next one
BRANCHES_KEPT = 3  # snapshots of each sort in a family, for branches that have drifted apart
SPECS_REMEMBERED = 16  # for each repository


class Snapshots:
    def __init__(self, backend: Backend, data_dir: Path, background: bool) -> None:
        self._backend, self._background = backend, background
        self._index = Index(backend, data_dir)
        self.builder = Builder(backend, self._index)
        self._lock = threading.Lock()
        self._specs: dict[str, OrderedDict[Spec, None]] = {}
        self._failed: set[tuple[str, str]] = set()  # what could not be built, and for which commit or layer

    def find(self, trial: Trial, environment: Environment) -> Snapshot | None:
        """The best snapshot that can serve the trial, if there is one."""
        for prepared in (True, False) if trial.policy.prepare else (False,):
            nearest = _nearest(trial, self._usable(trial, environment, prepared))
            # With no background, nothing else would ever renew one that is far.
            if nearest and (self._background or drift(trial, nearest) <= FAR):
                return nearest
        return None

    def can_improve(self, trial: Trial, snapshot: Snapshot) -> bool:
        return self._prepares_first(trial, snapshot) or (not self._background and self.is_cold(trial, snapshot))

    def improve(self, trial: Trial, environment: Environment, snapshot: Snapshot) -> Snapshot:
        """Do what is worth waiting for before the job starts. The published commit must have this environment."""
        published = trial.at(trial.published)
        if self._prepares_first(trial, snapshot):
            prepared = self.base(published, environment, prepared=True)
            snapshot = prepared if serves(trial, prepared) else snapshot
        if not self._background and self.is_cold(trial, snapshot):
            base = self.base(published, environment, prepared=bool(snapshot.prepared))
            warm = self.warmed(published, environment, base, INLINE_WARMING)
            snapshot = warm if serves(trial, warm) else snapshot
        return snapshot

    def should_prepare(self, trial: Trial, snapshot: Snapshot) -> bool:
        """Whether a prepared snapshot of the published commit is likely to serve batches like this one."""
        if snapshot.prepared or not trial.policy.prepare or ("prepare", trial.published) in self._failed:
            return False
        last, tree = next(self._index.list(snapshot.family, prepared=True), None), trial.repository.tree
        if last is None or last.prepared is None:
            return True
        return not last.prepared.changed_by(trial.since(trial.published), tree(trial.published), tree(trial.commit))

    def base(self, published: Trial, environment: Environment, *, prepared: bool) -> Snapshot:
        """A snapshot for the published commit to add layers to, made if there is none. Preparing it may fail."""
        usable = (one for one in self._usable(published, environment, prepared) if not one.caught_up)
        if (nearest := _nearest(published, usable)) and drift(published, nearest) <= FAR:
            return nearest
        sources = (one for one in self._usable(published, environment, False) if len(one.layers) == 1)
        snapshot = _nearest(published, sources)
        if snapshot is None or drift(published, snapshot) > FAR:
            snapshot = self.builder.source(published, environment)
        if prepared:
            # If it fails, the job runs `prepare` itself, and finds out who is to blame.
            with self._once("prepare", published, published.commit):
                snapshot = self.builder.prepare(published, environment, snapshot)
        self.drop_superseded(published, snapshot)
        return snapshot

    def is_cold(self, trial: Trial, snapshot: Snapshot) -> bool:
        return not snapshot.warmed and trial.policy.warm != [] and ("warm", snapshot.layers[-1]) not in self._failed

    def warmed(self, trial: Trial, environment: Environment, snapshot: Snapshot, budget: float) -> Snapshot:
        """The snapshot with its warm caches or, if warming fails, as it is."""
        if self.is_cold(trial, snapshot):
            with self._once("warm", trial, snapshot.layers[-1]):
                snapshot = self.builder.warm(trial, environment, snapshot, budget)
        return snapshot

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

    def drop_superseded(self, trial: Trial, newest: Snapshot) -> None:
        """Drop the older snapshots of the same sort, but for those whose layers another one needs."""
        repository, prepared = trial.repository, bool(newest.prepared)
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

    def _prepares_first(self, trial: Trial, snapshot: Snapshot) -> bool:
        if not self.should_prepare(trial, snapshot):
            return False
        last = next(self._index.list(snapshot.family, prepared=True), None)
        return last is None or (not self._background and last.prepare_seconds > SLOW_PREPARE)

    def _usable(self, trial: Trial, environment: Environment, prepared: bool) -> Iterator[Snapshot]:
        repository = trial.repository
        for snapshot in self._index.list(family_of(trial, environment), prepared=prepared):
            if repository.has(snapshot.commit) and (
                snapshot.trusted or repository.is_ancestor(snapshot.commit, trial.published)
            ):
                yield snapshot

    @contextmanager
    def _once(self, what: str, trial: Trial, subject: str) -> Iterator[None]:
        """Build a layer that jobs can do without. If that fails, it is not tried for the same subject again."""
        with best_effort(what, trial):
            try:
                yield
            except Interrupted:
                raise
            except Exception:
                self._failed.add((what, subject))
                raise


def drift(trial: Trial, snapshot: Snapshot) -> int:
    """How many files the job sends besides its batch's."""
    return len(trial.since(snapshot.commit).keys() - trial.differences.keys())


def serves(trial: Trial, snapshot: Snapshot) -> bool:
    """Whether the snapshot, with the files that have changed since, is what a new machine would make."""
    differences, tree = trial.since(snapshot.commit), trial.repository.tree
    if snapshot.prepared and snapshot.prepared.changed_by(differences, tree(snapshot.commit), tree(trial.commit)):
        return False
    # A tool checks its cache against the files that are there, but seldom removes what it made of one that is gone.
    return not (snapshot.warmed and snapshot.warmed.deleted_by(differences))


def _nearest(trial: Trial, snapshots: Iterable[Snapshot]) -> Snapshot | None:
    """Of those that serve the trial, the first that is near, or else the nearest."""
    nearest = None
    for snapshot in snapshots:
        if serves(trial, snapshot):
            if drift(trial, snapshot) <= NEAR:
                return snapshot
            nearest = min(nearest or snapshot, snapshot, key=lambda one: drift(trial, one))
    return nearest


@contextmanager
def best_effort(what: str, trial: Trial) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        pass  # a job notices at its next step
    except Exception as error:
        fields = {"repo": trial.config.name, "error": str(error)}
        logging.getLogger(__name__).warning("snapshot %s failed", what, extra=fields)
