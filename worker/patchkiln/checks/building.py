"""Making a snapshot's layers: the prepared source, warm caches, and what has changed since."""

import io
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import replace

from patchkiln.checks.archive import EMPTY_FOLDER, archive
from patchkiln.checks.environment import Environment, build_layer, replace_stand_ins
from patchkiln.checks.index import Index, Snapshot
from patchkiln.checks.products import bytecode_tags, origins
from patchkiln.checks.sending import send
from patchkiln.checks.steps import Rejection, Steps
from patchkiln.checks.storage import digest
from patchkiln.checks.tracked import TrackedFiles
from patchkiln.checks.trial import Trial
from patchkiln.errors import Fault
from patchkiln.git.checkout import delta, tags, write_snapshot
from patchkiln.results import Event
from patchkiln_sandbox.api import ENV, REPO, Backend, Sandbox, Spec

# -I keeps the repository's own modules out of the compiler. Git is told to ignore what it leaves.
_COMPILE = (
    "command -v python3 || exit 0; mkdir -p .git/info; echo __pycache__/ >> .git/info/exclude;"
    ' python3 -I -m compileall -qq . "$PATCHKILN_ENV"'
)
_GENERATIONS = 8
_NOTES_KEPT = 24 * 3600  # seconds, for layers that are not there


def family_of(trial: Trial, environment: Environment) -> str:
    return digest(environment.key, trial.policy.prepare, trial.policy.warm, bool(trial.policy.build))


class Builder:
    def __init__(self, backend: Backend, index: Index) -> None:
        self._backend, self._index = backend, index

    def shared(self, trial: Trial, environment: Environment) -> Snapshot:
        """A snapshot of the trial's published commit, for any job to use."""
        trial = trial.at(trial.published)
        family, policy, repository = family_of(trial, environment), trial.policy, trial.repository
        self._index.forget_evicted(time.time() - _NOTES_KEPT)

        def on_default_branch() -> bool:
            tip = repository.tip(repository.default_branch())
            return tip is not None and repository.is_ancestor(trial.commit, tip)

        def build(sandbox: Sandbox) -> None:
            products = _prepare(trial, sandbox)
            trusted = not (policy.prepare or policy.warm) or on_default_branch()
            made = Snapshot(family, trial.commit, (key,), time.time(), trusted, origins(products))
            self._index.add(replace(made, bytecode=_beside_source(products)))

        # A layer whose note is lost cannot be used, so all who want one go on to the same next name.
        for generation in range(_GENERATIONS):
            key = digest(family, trial.commit, generation)
            build_layer(self._backend, trial, key, environment.spec, build)
            for snapshot in self._index.list(family):
                if snapshot.layers[0] == key and not snapshot.caught_up:
                    return snapshot
            self._backend.drop_layer(key)
        raise Fault("snapshots vanish as soon as they are built: raise cache_size, or see what is deleting data_dir")

    def private(self, trial: Trial, environment: Environment) -> str:
        """A layer prepared from the candidate itself. The caller drops it."""
        key = uuid.uuid4().hex
        build_layer(self._backend, trial, key, environment.spec, lambda sandbox: _prepare(trial, sandbox))
        return key

    def warm(self, trial: Trial, environment: Environment, snapshot: Snapshot, budget: float) -> Snapshot:
        """Add a layer of caches. Built-in warming stops after `budget` seconds, and keeps what it has by then."""
        trial = replace(trial.at(snapshot.commit), emit=lambda _: None)
        scripts = trial.policy.warm
        key = digest(snapshot.layers, snapshot.finished)

        def build(sandbox: Sandbox) -> None:
            steps = Steps(trial, sandbox, TrackedFiles(trial))
            if scripts is None:
                sandbox.run([steps.command(None, _COMPILE, timeout=budget)])
            for script in scripts or ():
                # A linter that finds faults has still filled its cache, but one that was killed may have torn it.
                if sandbox.run([steps.command(None, script)])[0].ending != "exited":
                    raise Rejection("setup_failed", f"warm did not finish: {script}")
            steps.guard("warm", "setup_failed")
            products = steps.tracked.untracked(sandbox)
            bytecode = snapshot.bytecode | _beside_source(products)
            layers = (*snapshot.layers, key)
            warm = replace(snapshot, layers=layers, finished=time.time(), is_warm=True)
            self._index.add(replace(warm, warmed=origins(products), bytecode=bytecode))

        return self._on_top(trial, environment, snapshot, key, build)

    def catch_up(self, trial: Trial, environment: Environment, snapshot: Snapshot) -> Snapshot:
        """Add a layer of what has changed up to the published commit. Its cost follows that change."""
        trial = trial.at(trial.published)
        key = digest(snapshot.layers, snapshot.finished, trial.commit)

        def build(sandbox: Sandbox) -> None:
            tag_objects = tags.tag_objects(tags.tags_on(trial.repository, trial.commit))
            send(trial, sandbox, snapshot, {})
            tags.note_held(trial.repository, trial.commit, tag_objects)  # or every job would send them again
            layers = (*snapshot.layers, key)
            self._index.add(replace(snapshot, commit=trial.commit, layers=layers, finished=time.time(), caught_up=True))

        return self._on_top(trial, environment, snapshot, key, build)

    def _on_top(
        self, trial: Trial, environment: Environment, below: Snapshot, key: str, build: Callable[[Sandbox], None]
    ) -> Snapshot:
        build_layer(self._backend, trial, key, stacked(environment, below.layers), build)
        return next((made for made in self._index.list(below.family) if made.layers[-1] == key), below)


def stacked(environment: Environment, layers: tuple[str, ...]) -> Spec:
    return replace(environment.spec, layers=environment.spec.layers + layers)


def _prepare(trial: Trial, sandbox: Sandbox) -> list[str]:
    """Write the commit's files, with HEAD at its parent, and run `prepare`. Returns the paths that it made."""
    repository = trial.repository
    trial.emit(Event(type="stage", data={"stage": "snapshot"}))
    with tempfile.TemporaryFile() as tar:
        write_snapshot(repository, trial.parent, tar)
        tar.seek(0)
        sandbox.write(tar)
    sandbox.write(archive({ENV: EMPTY_FOLDER}))
    if trial.commit != trial.parent:
        change = delta(repository, trial.parent, trial.parent, trial.commit, newer_than=time.time() - 1)
        sandbox.write(io.BytesIO(change.tar), change.delete)
    if trial.policy.setup:
        replace_stand_ins(trial, sandbox)
    if not trial.policy.prepare:
        return []
    steps = Steps(trial, sandbox, TrackedFiles(trial, sent=[""]))
    steps.run("prepare", trial.policy.prepare, "setup_failed")
    steps.guard("prepare", "setup_failed")
    return steps.tracked.untracked(sandbox)


def _beside_source(products: list[str]) -> frozenset[str]:
    return bytecode_tags(path for path in products if path.startswith(f"{REPO}/"))
