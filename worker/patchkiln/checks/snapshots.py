"""Choosing the snapshot that serves a job, and making one when there is none."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from patchkiln.checks.building import Builder, family_of, stacked
from patchkiln.checks.environment import Environment
from patchkiln.checks.index import Index, Snapshot
from patchkiln.checks.products import feeds
from patchkiln.checks.trial import Trial
from patchkiln.interrupt import Interrupted
from patchkiln_sandbox.api import Backend, Spec

NEAR = 16  # files or commits that every job must send before its own
FAR = 500  # files, from which a new snapshot is better than catching up
INLINE_WARMING = 2.0  # seconds of built-in warming that a job may have to wait for
BRANCHES_KEPT = 3  # snapshots in a family, for branches that have drifted apart
SPECS_REMEMBERED = 16  # for each repository


class Snapshots:
    def __init__(self, backend: Backend, data_dir: Path, background: bool) -> None:
        self._backend, self._background = backend, background
        self.index = Index(backend, data_dir)
        self.builder = Builder(backend, self.index)
        self._lock = threading.Lock()
        self._specs: dict[str, OrderedDict[Spec, None]] = {}
        self._tried_warming: set[str] = set()

    def find(self, trial: Trial, environment: Environment) -> Snapshot | None:
        """The nearest snapshot that can serve the trial, if there is one."""
        nearest = None
        for snapshot in self._usable(trial, environment):
            if serves(trial, snapshot):
                if drift(trial, snapshot) <= NEAR:
                    return snapshot
                nearest = min(nearest or snapshot, snapshot, key=lambda one: drift(trial, one))
        # With no background, nothing else would ever renew it.
        return nearest if nearest and (self._background or drift(trial, nearest) <= FAR) else None

    def make(self, trial: Trial, environment: Environment) -> None:
        """Make sure of a snapshot of the published commit, whose environment this must be."""
        if any(snapshot.commit == trial.published for snapshot in self._usable(trial, environment)):
            return
        snapshot = self.builder.shared(trial, environment)
        if not self._background:
            snapshot = self.warmed(trial, environment, snapshot, INLINE_WARMING)
        self.drop_superseded(trial, snapshot)

    @contextmanager
    def private(self, trial: Trial, environment: Environment) -> Iterator[Spec]:
        """A snapshot of the candidate itself, for this job alone."""
        key = self.builder.private(trial, environment)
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

    def is_cold(self, trial: Trial, snapshot: Snapshot) -> bool:
        return not snapshot.is_warm and trial.policy.warm != [] and snapshot.layers[0] not in self._tried_warming

    def warmed(self, trial: Trial, environment: Environment, snapshot: Snapshot, budget: float) -> Snapshot:
        """The snapshot with its warm caches or, if warming fails, as it is."""
        if self.is_cold(trial, snapshot):
            with best_effort("warming", trial):
                return self.builder.warm(trial, environment, snapshot, budget)
            self._tried_warming.add(snapshot.layers[0])
        return snapshot

    def drop_superseded(self, trial: Trial, newest: Snapshot) -> None:
        repository, kept = trial.repository, [newest]
        for old in list(self.index.list(newest.family)):
            if any(old.layers[-1] in snapshot.layers for snapshot in kept):
                continue
            superseded = not repository.has(old.commit) or (
                newest.trusted >= old.trusted and repository.is_ancestor(old.commit, newest.commit)
            )
            if superseded or len(kept) == BRANCHES_KEPT:
                self.index.drop(old)
            else:
                kept.append(old)

    def _usable(self, trial: Trial, environment: Environment) -> Iterator[Snapshot]:
        repository = trial.repository
        for snapshot in self.index.list(family_of(trial, environment)):
            if repository.has(snapshot.commit) and (
                snapshot.trusted or repository.is_ancestor(snapshot.commit, trial.published)
            ):
                yield snapshot


def drift(trial: Trial, snapshot: Snapshot) -> int:
    """How many files the job sends besides its batch's."""
    return len(trial.since(snapshot.commit).keys() - trial.differences.keys())


def serves(trial: Trial, snapshot: Snapshot) -> bool:
    """Whether a delta leaves nothing behind that was made from a file which has since changed or gone."""
    if not (snapshot.prepared or snapshot.warmed):
        return True
    for path, (_, new) in trial.since(snapshot.commit).items():
        # `build` remakes what has changed, but build tools seldom remove the product of a source that is gone.
        if (new is None or not trial.policy.build) and feeds(path, snapshot.prepared):
            return False
        if new is None and feeds(path, snapshot.warmed):
            return False
    return True


@contextmanager
def best_effort(what: str, trial: Trial) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        pass  # a job notices at its next step
    except Exception as error:
        fields = {"repo": trial.config.name, "error": str(error)}
        logging.getLogger(__name__).warning("snapshot %s failed", what, extra=fields)
