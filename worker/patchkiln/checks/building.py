"""Making a snapshot's layers: the source, what `prepare` makes of it, warm caches, and what has changed since."""

import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from patchkiln.checks.archive import EMPTY_FOLDER, archive
from patchkiln.checks.environment import Environment, build_layer, replace_stand_ins
from patchkiln.checks.index import Index, Snapshot
from patchkiln.checks.inputs import UNKNOWN, Inputs, Tracer
from patchkiln.checks.sending import send
from patchkiln.checks.steps import Rejection, Steps
from patchkiln.checks.storage import digest
from patchkiln.checks.tracked import TrackedFiles
from patchkiln.checks.trial import Trial
from patchkiln.errors import Fault
from patchkiln.git.checkout import tags, write_snapshot
from patchkiln.results import Event
from patchkiln_sandbox.api import ENV, REPO, Backend, Sandbox, Spec

# -I keeps the repository's own modules out of the compiler. Git is told to ignore what it leaves.
_COMPILE = (
    "command -v python3 || exit 0; mkdir -p .git/info; echo __pycache__/ >> .git/info/exclude;"
    ' python3 -I -m compileall -qq . "$PATCHKILN_ENV"'
)
_BYTECODE = re.compile(rf"{REPO}/(?:.*/)?__pycache__/[^./]+\.([^/]+)\.pyc")
_GENERATIONS = 8
_NOTES_KEPT = 24 * 3600  # seconds, for layers that are not there


def family_of(trial: Trial, environment: Environment) -> str:
    policy = trial.policy
    return digest(environment.key, policy.prepare, policy.warm, policy.runtime, policy.limits.cpus)


def stacked(environment: Environment, layers: tuple[str, ...]) -> Spec:
    return replace(environment.spec, layers=environment.spec.layers + layers)


class Builder:
    """Every snapshot is of the trial's published commit, so nothing that an unlanded batch wrote gets into one."""

    def __init__(self, backend: Backend, index: Index) -> None:
        self._backend, self._index = backend, index

    def source(self, trial: Trial, environment: Environment) -> Snapshot:
        """The commit's files. No code runs to make it."""
        trial = trial.at(trial.published)
        family = family_of(trial, environment)
        self._index.forget_evicted(time.time() - _NOTES_KEPT)

        def build(sandbox: Sandbox, key: str) -> Snapshot:
            trial.emit(Event(type="stage", data={"stage": "snapshot"}))
            with tempfile.TemporaryFile() as tar:
                write_snapshot(trial.repository, trial.commit, tar)
                tar.seek(0)
                sandbox.write(tar)
            sandbox.write(archive({ENV: EMPTY_FOLDER}))
            if trial.policy.setup:
                replace_stand_ins(trial, sandbox)
            return Snapshot(family=family, commit=trial.commit, layers=(key,), finished=time.time())

        return self._build(trial, family, environment.spec, "source", build)

    def prepare(self, trial: Trial, environment: Environment, source: Snapshot) -> Snapshot:
        """Add what `prepare` makes. If that cannot be reused, the snapshot only records the fact."""

        def run(steps: Steps) -> dict[str, Any]:
            tracer, started = Tracer(steps.sandbox), time.monotonic()
            if not tracer.works:
                return {"prepared": UNKNOWN}
            steps.run("prepare", list(map(tracer.wrap, trial.policy.prepare)), "setup_failed")
            seconds = time.monotonic() - started
            steps.guard("prepare", "setup_failed")
            inputs = tracer.inputs(trial.repository.tree(trial.published))
            return {"prepared": inputs, "prepare_seconds": seconds, **_after_running(steps, source)}

        return self._extend(trial, environment, source, "prepare", run)

    def warm(self, trial: Trial, environment: Environment, below: Snapshot, budget: float) -> Snapshot:
        """Add a layer of caches. Built-in warming stops after `budget` seconds, and keeps what it has by then."""

        def compile_python(steps: Steps) -> dict[str, Any]:
            steps.sandbox.run([steps.command(None, _COMPILE, timeout=budget)])
            steps.guard("warm", "setup_failed")
            return {"warmed": Inputs(), "bytecode": _bytecode(steps, below)}

        def run(steps: Steps) -> dict[str, Any]:
            tracer = Tracer(steps.sandbox)
            for script in trial.policy.warm or ():
                # A linter that finds faults has still filled its cache, but one that was killed may have torn it.
                if steps.sandbox.run([steps.command(None, tracer.wrap(script))])[0].ending != "exited":
                    raise Rejection("setup_failed", f"warm did not finish: {script}")
            steps.guard("warm", "setup_failed")
            return {"warmed": tracer.inputs(trial.repository.tree(trial.published)), **_after_running(steps, below)}

        return self._extend(trial, environment, below, "warm", compile_python if trial.policy.warm is None else run)

    def catch_up(self, trial: Trial, environment: Environment, below: Snapshot) -> Snapshot:
        return self._extend(trial, environment, below, "catch up", lambda _: {"caught_up": True})

    def _extend(
        self, trial: Trial, environment: Environment, below: Snapshot, kind: str, run: Callable[[Steps], dict[str, Any]]
    ) -> Snapshot:
        """Add a layer with what has changed since `below`, and with what `run` writes. It returns the note's fields."""
        trial = trial.at(trial.published)

        def build(sandbox: Sandbox, key: str) -> Snapshot:
            tag_objects = tags.tag_objects(tags.tags_on(trial.repository, trial.commit))
            send(trial, sandbox, below, {})
            tags.note_held(trial.repository, trial.commit, tag_objects)  # or every job would send them again
            fields = run(Steps(trial, sandbox, TrackedFiles(trial, trial.since(below.commit))))
            # The files that were just sent may be dated up to a second after `below`.
            finished = max(time.time(), below.finished + 1)
            layers = (*below.layers, key)
            return below.model_copy(update={"commit": trial.commit, "layers": layers, "finished": finished, **fields})

        spec = stacked(environment, below.layers)
        return self._build(trial, below.family, spec, (kind, below.layers, below.finished), build)

    def _build(
        self, trial: Trial, family: str, spec: Spec, name: object, build: Callable[[Sandbox, str], Snapshot]
    ) -> Snapshot:
        # A layer is useless if its note has been deleted. Every process then tries the same next key, so that they
        # still share one build.
        for generation in range(_GENERATIONS):
            key = digest(family, trial.commit, name, generation)

            def build_and_note(sandbox: Sandbox, key: str = key) -> None:
                self._index.add(build(sandbox, key))

            build_layer(self._backend, trial, key, spec, build_and_note)
            if snapshot := self._index.get(family, key):
                return snapshot
            self._backend.drop_layer(key)
        raise Fault("snapshots vanish as soon as they are built: raise cache_size, or see what is deleting data_dir")


def _after_running(steps: Steps, below: Snapshot) -> dict[str, Any]:
    """The fields of a snapshot in which the repository's own code has run."""
    repository = steps.trial.repository
    tip = repository.tip(repository.default_branch())
    trusted = below.trusted and tip is not None and repository.is_ancestor(steps.trial.commit, tip)
    return {"trusted": trusted, "bytecode": _bytecode(steps, below)}


def _bytecode(steps: Steps, below: Snapshot) -> frozenset[str]:
    """A tag such as `cpython-312` for each Python that has left bytecode in the copy."""
    made = map(_BYTECODE.fullmatch, steps.tracked.untracked(steps.sandbox))
    return below.bytecode | {found[1] for found in made if found}
