"""Choosing the snapshot that serves a job, and deciding which layers to build for it.

A snapshot is a read-only copy of a branch's commit, on which a job needs to write only the files that differ. A
prepared one also holds what `prepare` made, and serves while all that `prepare` read is unchanged. Any other job gets
one that is not prepared, and runs `prepare` in its own sandbox.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import structlog

from patchkiln.git.repository import Repository
from patchkiln.interrupt import Interrupted
from patchkiln.workspace.ahead import ahead_of, ahead_of_fix
from patchkiln.workspace.basis import Basis
from patchkiln.workspace.environment import Environment
from patchkiln.workspace.layers import Snapshot, SnapshotBuilder, SnapshotIndex, family_of, stacked
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.warming import mostly_compiles
from patchkiln_sandbox.api import Ahead, Backend, Spec

NEAR = 16  # files or commits that every job must send before its own
FAR = 500  # files, from which a new snapshot is better than an update
MOST_UPDATES = 4  # layers; the next one goes on the first again
SLOW_PREPARE = 3.0  # seconds, from which a job does better to keep what `prepare` made for the next one
BRANCHES_KEPT = 3  # snapshots of each sort in a family, for branches that have drifted apart
SPECS_REMEMBERED = 16  # for each project

log = structlog.get_logger()


class Snapshots:
    """With `background`, a Renewer does between jobs what a job would otherwise have to wait for."""

    def __init__(self, backend: Backend, data_dir: Path, background: bool) -> None:
        self._backend, self._background = backend, background
        self.index = SnapshotIndex(backend, data_dir)
        self.builder = SnapshotBuilder(backend, self.index)
        self._lock = threading.Lock()
        # By repository and project, those that this process may have spares for.
        self._specs: dict[tuple[str, str | None], OrderedDict[Spec, None]] = {}
        self._failed: set[tuple[str, str]] = set()  # what could not be built, and for which commit or layer

    def find(self, request: CheckRequest, basis: Basis) -> Snapshot | None:
        """The best snapshot that can serve the request, if there is one."""
        with self._lock:
            started = {spec.layers[-1] for spec in self._specs.get(_user(request), ()) if self._background}
        for prepared in (True, False) if request.policy.prepare else (False,):
            # A newer one comes first only once the Renewer has started its spares.
            nearest = _nearest(request, self._usable(basis, prepared, first=started))
            # With no Renewer, one that is far from the tip has to be replaced now.
            if nearest and (self._background or drift(request, nearest) <= FAR):
                return nearest
        return None

    def improve(self, request: CheckRequest, basis: Basis, snapshot: Snapshot) -> Snapshot:
        """Do what is worth waiting for before the job starts."""
        if self._prepares_first(request, basis, snapshot):
            prepared = self._to_build_on(basis, prepared=True)
            snapshot = prepared if serves(request, prepared) else snapshot
        if self._warms_first(request, basis, snapshot):
            with best_effort("warming", request):
                renewed = self.renew(basis, prepared=bool(snapshot.prepared))
                snapshot = renewed if serves(request, renewed) else snapshot
        return snapshot

    def should_prepare(self, request: CheckRequest, basis: Basis, snapshot: Snapshot) -> bool:
        """Whether a prepared snapshot of the basis is likely to serve batches like this one."""
        if snapshot.prepared or not request.policy.prepare or ("prepare", basis.commit) in self._failed:
            return False
        last, tree = next(self.index.list(snapshot.family, prepared=True), None), request.repository.tree
        if last is None or last.prepared is None:
            return True
        return not last.prepared.changed_by(request.since(basis.commit), tree(basis.commit), tree(request.candidate))

    def is_cold(self, request: CheckRequest, snapshot: Snapshot) -> bool:
        return not snapshot.caches and request.policy.warm != []

    def best(self, basis: Basis, *, prepared: bool) -> Snapshot | None:
        """The newest snapshot that is near the basis, or else the nearest."""
        return _nearest(basis.request, self._usable(basis, prepared))

    def renew(self, basis: Basis, *, prepared: bool) -> Snapshot:
        """The best snapshot for the basis, with whatever layers are worth adding to it."""
        request = basis.request
        best = self.best(basis, prepared=prepared)
        if best and not self.is_cold(request, best) and not _is_behind(basis, best):
            return best
        below = self._to_update(basis, best) if best and best.caches else None
        if below is None:
            below = self._to_build_on(basis, prepared=prepared)
            if not serves(request, below):  # what `prepare` made has turned out not to be reusable
                return self.renew(basis, prepared=False)
            if request.policy.warm and not below.warmed and ("warm", below.layers[-1]) not in self._failed:
                with self._once("warm", request, below.layers[-1]):
                    below = self.builder.warm(basis, below, background=self._background)
        if self.is_cold(request, below) or _is_behind(basis, below):
            below = self.builder.update(basis, below, background=self._background)
        if not self._background:
            self.drop_superseded(request, below)
        return below

    def spec(
        self, request: CheckRequest, environment: Environment, snapshot: Snapshot, *, for_fix: bool = False
    ) -> Spec:
        """The spec to open. If the repository's image or limits have changed, the spares for its other specs go."""
        if request.background:
            return replace(stacked(environment, snapshot.layers), background=True)
        spec = _spec(request, environment, snapshot, for_fix)
        with self._lock:
            seen = self._specs.setdefault(_user(request), OrderedDict())
            superseded = [] if spec in seen else [old for old in seen if _settings(old) != _settings(spec)]
            seen[spec] = None
            seen.move_to_end(spec)
            if len(seen) > SPECS_REMEMBERED:
                seen.popitem(last=False)
        for old in superseded:
            self._backend.retire(old)
        return spec

    def switch(self, basis: Basis, old: Snapshot, new: Snapshot) -> None:
        """Start the spares for the new snapshot, and only then have this process's jobs use it."""
        request, environment, _ = basis
        uses = (False, True) if request.policy.fix else (False,)
        for for_fix in uses:
            self._backend.start_ahead(_spec(request, environment, new, for_fix))
        self.spec(request, environment, new)
        # The default branch's snapshot goes on serving that branch.
        if (new.trusted or not old.trusted) and bool(new.prepared) >= bool(old.prepared):
            for retired in {_spec(request, environment, old, for_fix) for for_fix in uses}:
                with self._lock:
                    self._specs[_user(request)].pop(retired, None)
                self._backend.retire(retired)

    def drop_superseded(self, request: CheckRequest, newest: Snapshot) -> None:
        """Drop the older snapshots of the same sort, but for those whose layers another one needs."""
        repository, prepared = request.repository, bool(newest.prepared)
        kept, other_sort = [newest], list(self.index.list(newest.family, prepared=not prepared))
        for old in list(self.index.list(newest.family, prepared=prepared)):
            if old.built > newest.built or newest.layers[-1] in old.layers:
                other_sort.append(old)
            elif not any(old.layers[-1] in one.layers for one in (*kept, *other_sort)):
                superseded = not repository.has(old.commit) or (
                    newest.trusted >= old.trusted and repository.is_ancestor(old.landed, newest.landed)
                )
                if superseded or sum(one.trusted == old.trusted for one in kept) == BRANCHES_KEPT:
                    self.index.drop(old)
                else:
                    kept.append(old)

    def _to_update(self, basis: Basis, best: Snapshot) -> Snapshot | None:
        """The snapshot, or the part of it, that the next update goes on. None if it is better to start again."""
        assert best.caches
        first = self.index.get(best.family, best.layers[-best.updates])
        if first is None or drift(basis.request, first) > FAR:
            return None
        if best.updates < MOST_UPDATES and best.caches.can_gain(basis.request.policy):
            return best
        return first if serves(basis.request, first) else None

    def _to_build_on(self, basis: Basis, *, prepared: bool) -> Snapshot:
        """A snapshot with no updates, made if there is none. Preparing it may fail."""
        request = basis.request
        usable = (one for one in self._usable(basis, prepared) if not one.updates)
        if (nearest := _nearest(request, usable)) and drift(request, nearest) <= FAR:
            return nearest
        snapshot = _nearest(request, (one for one in self._usable(basis, False) if len(one.layers) == 1))
        if snapshot is None or drift(request, snapshot) > FAR:
            snapshot = self.builder.source(basis)
        if prepared and ("prepare", basis.commit) not in self._failed:
            # If it fails, the job runs `prepare` itself, and finds out who is to blame.
            with self._once("prepare", request, basis.commit):
                snapshot = self.builder.prepare(basis, snapshot)
        if not self._background:
            self.drop_superseded(request, snapshot)
        return snapshot

    def _prepares_first(self, request: CheckRequest, basis: Basis, snapshot: Snapshot) -> bool:
        if not self.should_prepare(request, basis, snapshot):
            return False
        last = next(self.index.list(snapshot.family, prepared=True), None)
        return last is None or (not self._background and last.prepare_seconds > SLOW_PREPARE)

    def _warms_first(self, request: CheckRequest, basis: Basis, snapshot: Snapshot) -> bool:
        if not self._background:
            return self.is_cold(request, snapshot) or _has_old_caches(basis, snapshot)
        # Otherwise the parent's run, the candidate's and the Renewer's would each compile everything.
        is_parents_run = request.candidate == request.parent
        return is_parents_run and self.is_cold(request, snapshot) and mostly_compiles(request.policy)

    def _usable(self, basis: Basis, prepared: bool, first: Set[str] = frozenset()) -> Iterator[Snapshot]:
        repository = basis.request.repository
        for snapshot in self.index.list(family_of(basis.request, basis.environment), prepared=prepared, first=first):
            if repository.has(snapshot.commit) and (
                snapshot.trusted or repository.is_ancestor(snapshot.landed, basis.landed)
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
    if snapshot.caches and not snapshot.caches.serve(request.policy, differences):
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


def _spec(request: CheckRequest, environment: Environment, snapshot: Snapshot, for_fix: bool) -> Spec:
    # `fix` has spares of its own. One that it took from the checks would be replaced, imports and all, while they run.
    return replace(stacked(environment, snapshot.layers), ahead=ahead_of_fix(request) if for_fix else ahead_of(request))


def _user(request: CheckRequest) -> tuple[str, str | None]:
    return request.config.name, request.policy.project


def _settings(spec: Spec) -> Spec:
    return replace(spec, layers=(), ahead=Ahead())


def _is_behind(basis: Basis, snapshot: Snapshot) -> bool:
    """Whether an update would save jobs any work."""
    request = basis.request
    if has_drifted(request, snapshot):
        return True
    if not (snapshot.caches and snapshot.caches.can_gain(request.policy) and request.since(snapshot.commit)):
        return False
    return not request.repository.is_ancestor(basis.landed, snapshot.landed)  # as for a draft that started earlier


def _has_old_caches(basis: Basis, snapshot: Snapshot) -> bool:
    return bool(snapshot.caches and snapshot.caches.useful) and drift(basis.request, snapshot) > NEAR


def has_drifted(request: CheckRequest, snapshot: Snapshot) -> bool:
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
