"""`lock` and `fix`: the only commands whose changes to files are kept."""

from contextlib import closing
from dataclasses import replace

from patchkiln.checks.archive import archive
from patchkiln.checks.changed import changed_list
from patchkiln.checks.credentials import Credentials
from patchkiln.checks.environment import initialise, is_installed, online, run_online, without_source
from patchkiln.checks.finder import Finder
from patchkiln.checks.steps import Rejection, Steps
from patchkiln.checks.tracked import read_copy
from patchkiln.checks.trial import Trial
from patchkiln.checks.workspace import Workspaces
from patchkiln.config.paths import matcher
from patchkiln.gate.text import some
from patchkiln.git.candidate import COMMITTER, Candidate, Signature
from patchkiln.git.checkout import checked_in
from patchkiln.names import encodable
from patchkiln.tree import Changes
from patchkiln_sandbox.api import REPO

_NAMED = 20  # files in a refusal


def needs_lock(finder: Finder, trial: Trial) -> bool:
    return bool(trial.policy.lock and finder.changed_setup_files(trial))


def amend(workspaces: Workspaces, finder: Finder, trial: Trial) -> Changes:
    changes = _lock(workspaces, finder, trial) if needs_lock(finder, trial) else {}
    if trial.policy.fix:
        locked = _with_changes(trial, changes) if changes else trial
        changed = changed_list(locked.present)
        with workspaces.open(locked, workspaces.environments.describe(locked), [changed]) as steps:
            steps.run("fix", trial.policy.fix, "checks_failed", changed.env)
            changes |= _collect(steps, "fix", trial.policy.fix_paths)
    return changes


def _lock(workspaces: Workspaces, finder: Finder, trial: Trial) -> Changes:
    # The candidate's own setup may need the new lock file, so the tools come from its parent's environment.
    policy, parent = trial.policy, trial.at(trial.parent)
    environment = workspaces.environments.describe(parent)
    spec = environment.spec
    try:
        workspaces.environments.build(parent, environment)
    except Rejection:
        spec = replace(spec, layers=())
    files = sorted({*finder.setup_files(trial), *finder.matching(trial, policy.lock_paths)})
    credentials = Credentials(trial.config.setup_secrets)
    with closing(workspaces.backend.open(online(trial, spec))) as sandbox, trial.interrupt.ending(sandbox.kill):
        sandbox.write(archive({}), delete=[f"{REPO}/{path}" for path in environment.files])
        steps = without_source(trial, sandbox, files, credentials)
        if not spec.layers:
            initialise(steps)
        run_online(steps, "lock", policy.lock)
        changes = _collect(steps, "lock", policy.lock_paths)
    if leaks := [path for path, file in changes.items() if file and credentials.found_in(file.data)]:
        raise Rejection("policy", f"lock wrote a registry credential into {_names(leaks)}, which cannot be committed.")
    return changes


def _collect(steps: Steps, name: str, patterns: list[str]) -> Changes:
    """What the step did to tracked files, and the new files that the patterns declare. The rest is litter."""
    trial, declared = steps.trial, matcher(patterns)
    altered = steps.tracked.altered(steps.sandbox)
    if strays := [path for path in altered if path not in trial.differences and not declared(path)]:
        problem = f"{name} may change only the batch's files and {name}_paths, but it changed {_names(strays)}."
        raise Rejection("policy", problem)
    made = [path.partition("/") for path in steps.tracked.untracked(steps.sandbox)] if patterns else []
    new = [path for top, _, path in made if top == REPO and declared(path) and not is_installed(path)]
    changes: Changes = {}
    room: int = trial.policy.max_changed_bytes
    for path in sorted({*altered, *new}):
        if file := read_copy(steps.sandbox, [path], room).get(path):
            if (room := room - len(file.data)) < 0:
                raise Rejection("policy", f"{name} wrote more than max_changed_bytes.")
            changes[path] = checked_in(trial.repository, trial.commit, path, file)
        elif path in altered:
            changes[path] = None
    return changes


def _with_changes(trial: Trial, changes: Changes) -> Trial:
    signature = Signature(*COMMITTER, 0)
    whole = trial.repository.changes(trial.parent, trial.commit) | changes
    return replace(trial, commit=trial.repository.write(Candidate(trial.parent, whole, "Lock\n", signature, signature)))


def _names(paths: list[str]) -> str:
    return encodable(some(sorted(paths), _NAMED))
