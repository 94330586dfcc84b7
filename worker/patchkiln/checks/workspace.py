"""A fresh sandbox that holds a candidate, on the right environment and snapshot."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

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
    def open(self, trial: Trial, environment: Environment, extra: Iterable[tuple[str, File]] = ()) -> Iterator[Steps]:
        """The candidate's copy, with `extra` files beside it. Raises Rejection if the batch broke setup or prepare."""
        try:
            sandbox, snapshot = self._start(trial, environment)
        except _Evicted:
            self._set_up(trial, environment)
            sandbox, snapshot = self._start(trial, environment)
        with closing(sandbox), trial.interrupt.ending(sandbox.kill):
            try:
                send(trial, sandbox, snapshot, dict(extra))
            except DiskFull:
                raise Rejection("policy", "The batch's files do not fit within limits.disk.") from None
            steps = Steps(trial, sandbox, TrackedFiles(trial, trial.since(snapshot.commit)))
            if trial.policy.prepare and not snapshot.prepared:
                self._prepare(steps)
            yield steps
        if self._background and self.renewer.is_due(trial, snapshot) and self._is_published(trial, environment):
            self.renewer.start(trial, environment, snapshot)

    def _start(self, trial: Trial, environment: Environment) -> tuple[Sandbox, Snapshot]:
        snapshots = self.snapshots
        snapshot = snapshots.find(trial, environment)
        if snapshot is None:
            self._set_up(trial, environment)
            snapshot = snapshots.builder.source(trial, environment)
            snapshots.drop_superseded(trial, snapshot)
        if snapshots.can_improve(trial, snapshot) and self._is_published(trial, environment):
            snapshot = snapshots.improve(trial, environment, snapshot)
        spec = snapshots.spec(trial, environment, snapshot)
        try:
            return self.backend.open(spec), snapshot
        except SandboxError as error:
            if all(map(self.backend.has_layer, spec.layers)):
                raise
            raise _Evicted(str(error)) from error

    def _set_up(self, trial: Trial, environment: Environment) -> None:
        """Build the environment. A failure counts against the batch only if setup works without it."""
        try:
            self.environments.build(trial, environment)
        except Rejection as rejection:
            parent = trial.at(trial.parent)
            before = self.environments.describe(parent)
            if before.key == environment.key:
                raise _not_the_batch(rejection) from None
            try:
                self.environments.build(parent, before)
            except Rejection:
                raise _not_the_batch(rejection) from None
            raise

    def _prepare(self, steps: Steps) -> None:
        """Run `prepare` in the job's own sandbox. A failure counts against the batch only if it works without it."""
        trial = steps.trial
        try:
            steps.run("prepare", trial.policy.prepare, "setup_failed")
            steps.guard("prepare", "setup_failed")
        except Rejection as rejection:
            if trial.commit == trial.parent:
                raise _not_the_batch(rejection) from None
            parent = replace(trial.at(trial.parent), emit=lambda _: None)
            with self.open(parent, self.environments.describe(parent)):  # raises a Fault if it is broken too
                pass
            raise

    def _is_published(self, trial: Trial, environment: Environment) -> bool:
        """Whether the published commit has this environment too."""
        if not environment.spec.layers:
            return True
        return self.environments.describe(trial.at(trial.published)).key == environment.key


def _not_the_batch(rejection: Rejection) -> Fault:
    timed_out = any(result.status == "timed_out" for result in rejection.verdict.checks)
    return Fault(f"the environment is broken without the batch too: {rejection}", lasting=not timed_out)
