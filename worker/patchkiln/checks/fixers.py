"""`lock` and `fix`: the only commands whose changes to files are kept."""

from contextlib import closing
from dataclasses import replace

from patchkiln.checks.plan import changed_list
from patchkiln.config.paths import matcher
from patchkiln.git.commit import COMMITTER, Candidate, Signature
from patchkiln.text import encodable, some
from patchkiln.tree import Changes
from patchkiln.workspace.checkout import checked_in
from patchkiln.workspace.credentials import Credentials
from patchkiln.workspace.environment import initialise, is_installed, online, run_online, without_source
from patchkiln.workspace.finder import Finder
from patchkiln.workspace.provision import Provisioner
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.tracked import read_copy
from patchkiln.workspace.workspace import StepFailed, Workspace
from patchkiln_sandbox.api import REPO
from patchkiln_sandbox.archive import archive

_NAMED = 20  # files in a refusal


def needs_lock(finder: Finder, request: CheckRequest) -> bool:
    return bool(request.policy.lock and finder.changed_setup_files(request))


def files_to_fix(request: CheckRequest) -> list[str] | None:
    """The batch's files that `fix` is given. None if it need not run."""
    policy = request.policy
    if not policy.fix:
        return None
    return (list(filter(matcher(policy.fix_when), request.present)) or None) if policy.fix_when else request.present


def run_fixers(provisioner: Provisioner, finder: Finder, request: CheckRequest) -> Changes:
    changes = _lock(provisioner, finder, request) if needs_lock(finder, request) else {}
    locked = _with_changes(request, changes) if changes and request.policy.fix else request
    if (files := files_to_fix(locked)) is not None:
        changed = changed_list(files)
        with provisioner.open(locked, provisioner.environments.describe(locked), [changed]) as workspace:
            workspace.run("fix", request.policy.fix, "checks_failed", changed.env)
            changes |= _collect(workspace, "fix", request.policy.fix_paths)
    return changes


def _lock(provisioner: Provisioner, finder: Finder, request: CheckRequest) -> Changes:
    # The candidate's own setup may need the new lock file, so the tools come from its parent's environment.
    policy, parent = request.policy, request.of_parent()
    environment = provisioner.environments.describe(parent)
    spec = environment.spec
    try:
        provisioner.environments.build(parent, environment)
    except StepFailed:
        spec = replace(spec, layers=())
    files = sorted({*finder.setup_files(request), *finder.matching(request, policy.lock_paths)})
    credentials = Credentials(request.config.setup_secrets)
    with (
        closing(provisioner.backend.open(online(request, spec))) as sandbox,
        request.interrupt.cancelling(sandbox.kill),
    ):
        sandbox.write(archive({}), delete=[f"{REPO}/{path}" for path in environment.files])
        workspace = without_source(request, sandbox, files, credentials)
        if not spec.layers:
            initialise(workspace)
        run_online(workspace, "lock", policy.lock)
        changes = _collect(workspace, "lock", policy.lock_paths)
    if leaks := [path for path, file in changes.items() if file and credentials.found_in(file.data)]:
        raise StepFailed("policy", f"lock wrote a registry credential into {_names(leaks)}, which cannot be committed.")
    return changes


def _collect(workspace: Workspace, name: str, patterns: list[str]) -> Changes:
    """What the step did to tracked files, and the new files that the patterns declare. Others are ignored."""
    request, declared = workspace.request, matcher(patterns)
    altered = workspace.tracked.altered(workspace.sandbox)
    if strays := [path for path in altered if path not in request.differences and not declared(path)]:
        problem = f"{name} may change only the batch's files and {name}_paths, but it changed {_names(strays)}."
        raise StepFailed("policy", problem)
    made = [path.partition("/") for path in workspace.tracked.untracked(workspace.sandbox)] if patterns else []
    new = [path for top, _, path in made if top == REPO and declared(path) and not is_installed(path)]
    changes: Changes = {}
    room: int = request.policy.max_changed_bytes
    for path in sorted({*altered, *new}):
        if file := read_copy(workspace.sandbox, [path], room).get(path):
            if (room := room - len(file.data)) < 0:
                raise StepFailed("policy", f"{name} wrote more than max_changed_bytes.")
            changes[path] = checked_in(request.repository, request.candidate, path, file)
        elif path in altered:
            changes[path] = None
    return changes


def _with_changes(request: CheckRequest, changes: Changes) -> CheckRequest:
    signature = Signature(*COMMITTER, 0)
    whole = request.repository.changes(request.parent, request.candidate) | changes
    return replace(
        request, candidate=request.repository.write(Candidate(request.parent, whole, "Lock\n", signature, signature))
    )


def _names(paths: list[str]) -> str:
    return encodable(some(sorted(paths), _NAMED))
