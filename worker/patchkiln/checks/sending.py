"""Turning a sandbox's copy of a snapshot into a copy of a later commit."""

import posixpath
from collections.abc import Mapping

from patchkiln.checks.archive import archive
from patchkiln.checks.index import Snapshot
from patchkiln.checks.trial import Trial
from patchkiln.git.checkout import delta
from patchkiln.tree import REGULAR, File
from patchkiln_sandbox.api import REPO, Sandbox


def send(trial: Trial, sandbox: Sandbox, snapshot: Snapshot, extra: Mapping[str, File]) -> None:
    change = delta(trial.repository, snapshot.commit, trial.parent, trial.commit, newer_than=snapshot.finished)
    emptied, removed = _stale_bytecode(trial, snapshot)
    sandbox.write(archive({**extra, **emptied}, then=change.tar), [*change.delete, *removed])


def _stale_bytecode(trial: Trial, snapshot: Snapshot) -> tuple[dict[str, File], list[str]]:
    """Python would notice that it is stale, but `grep -r` would find the old text in it."""
    emptied, removed = {}, []
    tree = trial.repository.tree(trial.commit)
    differences = trial.since(snapshot.commit) if snapshot.bytecode else {}
    for path, (old, new) in differences.items():
        folder, name = posixpath.split(path)
        cache = posixpath.join(folder, "__pycache__")
        if old and name.endswith(".py") and not tree.entry(cache):
            for tag in snapshot.bytecode:
                bytecode = f"{REPO}/{cache}/{name.removesuffix('.py')}.{tag}.pyc"
                if new:
                    emptied[bytecode] = File(REGULAR, b"")  # cheaper than starting `rm`
                elif tree.list(folder):
                    removed.append(bytecode)
    return emptied, removed
