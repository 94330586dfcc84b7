"""A fresh sandbox that holds a candidate, on the right environment and snapshot."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from patchkiln.errors import Fault
from patchkiln.tree import File
from patchkiln.workspace.basis import Basis, basis_of
from patchkiln.workspace.environment import Environment, Environments
from patchkiln.workspace.finder import Finder
from patchkiln.workspace.layers import Snapshot, send
from patchkiln.workspace.renewal import Renewer
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.snapshots import Snapshots
from patchkiln.workspace.tracked import TrackedFiles
from patchkiln.workspace.version import version_variables
from patchkiln.workspace.workspace import StepFailed, Workspace
from patchkiln_sandbox.api import Backend, Command, DiskFull, Sandbox, SandboxError

# A prepared snapshot keeps neither processes nor what is outside the copy, so a job that prepares its own must not.
_CLEAN_UP = (
    'kill -9 -1; for folder in /tmp /var/tmp /dev/shm "$HOME"; do'
    ' chmod -R u+w "$folder"; rm -rf "$folder"/* "$folder"/.[!.]* "$folder"/..?*; done'
)


class _Evicted(SandboxError):
    """A layer went between our finding it and our opening it."""


class Provisioner:
    """Opens workspaces, building the environment and the snapshot that each needs. Safe across threads."""

    def __init__(self, backend: Backend, finder: Finder, data_dir: Path, background: bool) -> None:
        self.backend = backend
        self.environments = Environments(backend, finder)
        self.snapshots = Snapshots(backend, data_dir, background)
        self.renewer = Renewer(self.snapshots, finder, data_dir)
        self._finder, self._background = finder, background

    @contextmanager
    def open(
        self,
        request: CheckRequest,
        environment: Environment,
        extra: Iterable[tuple[str, File]] = (),
        *,
        for_fix: bool = False,
    ) -> Iterator[Workspace]:
        """The candidate's copy, with `extra` files beside it. Raises StepFailed if the batch broke setup or prepare."""
        basis = basis_of(_owner(request, environment), environment, self._finder)
        try:
            sandbox, snapshot = self._start(request, basis, for_fix)
        except _Evicted:
            self._set_up(request, environment)
            sandbox, snapshot = self._start(request, basis, for_fix)
        is_watched = self._background and not request.background
        renewing = self.renewer.beside(request, basis, snapshot) if is_watched else nullcontext()
        with closing(sandbox), renewing, request.interrupt.cancelling(sandbox.kill):
            try:
                send(request, sandbox, snapshot, dict(extra))
            except DiskFull:
                raise StepFailed("policy", "The batch's files do not fit within limits.disk.") from None
            workspace = Workspace(request, sandbox, TrackedFiles(request, request.since(snapshot.commit)))
            if request.policy.prepare and not snapshot.prepared:
                self._prepare(workspace)
            yield workspace

    def _start(self, request: CheckRequest, basis: Basis, for_fix: bool) -> tuple[Sandbox, Snapshot]:
        snapshots, environment = self.snapshots, basis.environment
        snapshot = snapshots.find(request, basis)
        if snapshot is None:
            self._set_up(request, environment)
            snapshot = snapshots.builder.source(basis)
            snapshots.drop_superseded(request, snapshot)
        snapshot = snapshots.improve(request, basis, snapshot)
        spec = snapshots.spec(request, environment, snapshot, for_fix=for_fix)
        try:
            return self.backend.open(spec), snapshot
        except SandboxError as error:
            if all(map(self.backend.has_layer, spec.layers)):
                raise
            raise _Evicted(str(error)) from error

    def _set_up(self, request: CheckRequest, environment: Environment) -> None:
        """Build the environment. A failure counts against the batch only if setup works without it."""
        try:
            self.environments.build(_owner(request, environment), environment)
        except StepFailed as failure:
            parent = request.of_parent()
            before = self.environments.describe(parent)
            if before.key == environment.key:
                raise _not_the_batch(failure) from None
            try:
                # The parent's cached layer proves nothing: a release may have been withdrawn since it was built.
                self.environments.try_out(parent, before)
            except StepFailed:
                raise _not_the_batch(failure) from None
            raise

    def _prepare(self, workspace: Workspace) -> None:
        """Run `prepare` in the job's own sandbox. A failure counts against the batch only if it works without it."""
        request = workspace.request
        try:
            workspace.run("prepare", request.policy.prepare, "setup_failed", version_variables(request))
            workspace.sandbox.run([Command(_CLEAN_UP)])
            workspace.guard("prepare", "setup_failed")
        except StepFailed as failure:
            if request.candidate == request.parent:
                raise _not_the_batch(failure) from None
            parent = request.of_parent()
            with self.open(parent, self.environments.describe(parent)):  # raises a Fault if it is broken too
                pass
            raise


def _owner(request: CheckRequest, environment: Environment) -> CheckRequest:
    """The request for the environment's own commit. Layers under its key must be made of that commit's setup files."""
    return request if request.candidate == environment.commit else replace(request, candidate=environment.commit)


def _not_the_batch(failure: StepFailed) -> Fault:
    timed_out = any(result.status == "timed_out" for result in failure.verdict.checks)
    return Fault(f"the environment is broken without the batch too: {failure}", lasting=not timed_out)
