"""A fresh sandbox that holds a candidate, on the right environment and snapshot."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from patchkiln.checks.archive import archive
from patchkiln.checks.changed import ChangedList
from patchkiln.checks.environment import Environment, Environments
from patchkiln.checks.finder import Finder
from patchkiln.checks.index import Snapshot
from patchkiln.checks.renewal import Renewer
from patchkiln.checks.sending import send
from patchkiln.checks.snapshots import Snapshots
from patchkiln.checks.steps import Rejection, Steps
from patchkiln.checks.tracked import TrackedFiles
from patchkiln.checks.trial import Trial
from patchkiln.errors import Fault
from patchkiln.tree import File
from patchkiln_sandbox.api import Backend, DiskFull, Sandbox, SandboxError


class _Evicted(SandboxError):
    """A layer went between our finding it and our opening it."""


class Workspaces:
    def __init__(self, backend: Backend, finder: Finder, data_dir: Path, background: bool) -> None:
        self.backend = backend
        self.environments = Environments(backend, finder)
        self.snapshots = Snapshots(backend, data_dir, background)
        self.renewer = Renewer(backend, self.snapshots)
        self._background = background

    @contextmanager
    def open(self, trial: Trial, environment: Environment, lists: Iterable[ChangedList] = ()) -> Iterator[Steps]:
        """The candidate's copy, with `lists` beside it. Raises Rejection if the batch broke setup or prepare."""
        with ExitStack() as stack:
            try:
                sandbox, snapshot = self._start(trial, environment, stack)
            except _Evicted:
                self._set_up(trial, environment)
                sandbox, snapshot = self._start(trial, environment, stack)
            stack.enter_context(closing(sandbox))
            with trial.interrupt.ending(sandbox.kill):
                _write(trial, sandbox, snapshot, dict(lists))
                sent = trial.since(snapshot.commit) if snapshot else {}
                yield Steps(trial, sandbox, TrackedFiles(trial, sent))
        is_due = self._background and snapshot and self.renewer.is_due(trial, snapshot)
        if snapshot and is_due and self._is_published(trial, environment):
            self.renewer.start(trial, environment, snapshot)

    def _set_up(self, trial: Trial, environment: Environment) -> None:
        """Build the environment. A failure counts against the batch only if setup works without it."""
        try:
            self.environments.build(trial, environment)
        except Rejection as rejection:
            parent = trial.at(trial.parent)
            before = self.environments.describe(parent)
            if before.key == environment.key or not _succeeds(lambda: self.environments.build(parent, before)):
                raise _not_the_batch(rejection) from None
            raise

    def _start(self, trial: Trial, environment: Environment, stack: ExitStack) -> tuple[Sandbox, Snapshot | None]:
        snapshot, broken_before = self.snapshots.find(trial, environment), False
        if snapshot is None:
            self._set_up(trial, environment)
        if snapshot is None and self._is_published(trial, environment):
            try:
                self.snapshots.make(trial, environment)
            except Rejection as rejection:
                if trial.commit == trial.published:
                    raise _not_the_batch(rejection) from None
                broken_before = True  # the batch may be the one that mends it
            snapshot = self.snapshots.find(trial, environment)
        if snapshot:
            spec = self.snapshots.spec(trial, environment, snapshot)
        else:
            try:
                spec = stack.enter_context(self.snapshots.private(trial, environment))
            except Rejection as rejection:
                if broken_before:
                    raise _not_the_batch(rejection) from None
                raise
        try:
            return self.backend.open(spec), snapshot
        except SandboxError as error:
            if all(map(self.backend.has_layer, spec.layers)):
                raise
            raise _Evicted(str(error)) from error

    def _is_published(self, trial: Trial, environment: Environment) -> bool:
        """Whether the published commit has this environment too."""
        if not environment.spec.layers:
            return True
        return self.environments.describe(trial.at(trial.published)).key == environment.key


def _write(trial: Trial, sandbox: Sandbox, snapshot: Snapshot | None, extra: Mapping[str, File]) -> None:
    try:
        if snapshot:
            send(trial, sandbox, snapshot, extra)
        else:
            sandbox.write(archive(extra))
    except DiskFull:
        raise Rejection("policy", "The batch's files do not fit within limits.disk.") from None


def _not_the_batch(rejection: Rejection) -> Fault:
    timed_out = any(result.status == "timed_out" for result in rejection.verdict.checks)
    return Fault(f"the environment is broken without the batch too: {rejection}", lasting=not timed_out)


def _succeeds(step: Callable[[], None]) -> bool:
    try:
        step()
    except Rejection:
        return False
    return True
