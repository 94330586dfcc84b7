"""Making a snapshot's layers: the source, what `prepare` makes of it, warm caches, and what has changed since."""

import functools
import os
import posixpath
import re
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from patchkiln.errors import Fault
from patchkiln.results import Event, Model
from patchkiln.tree import REGULAR, File
from patchkiln.workspace.checkout import delta, record_sent_tags, tag_objects, tags_on, write_snapshot
from patchkiln.workspace.environment import Environment, build_layer, replace_stand_ins
from patchkiln.workspace.inputs import UNKNOWN, Inputs, Tracer
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.tracked import TrackedFiles
from patchkiln.workspace.workspace import StepFailed, Workspace
from patchkiln_sandbox.api import ENV, REPO, Backend, Sandbox, Spec
from patchkiln_sandbox.archive import EMPTY_FOLDER, archive
from patchkiln_sandbox.storage import digest, load, save


class Snapshot(Model):
    """A stack of layers. This is stored as a note in the data folder, where every process can read it."""

    family: str  # snapshots of one family have the same environment, `prepare` and `warm`
    commit: str
    layers: tuple[str, ...]  # the source; then perhaps what `prepare` made, warm caches, and what has changed since
    finished: float  # nothing in it is newer than this time
    trusted: bool = True  # it ran no code, or only the default branch's, so it may serve any branch
    prepared: Inputs | None = None  # what `prepare` read, if it has run
    prepare_seconds: float = 0
    warmed: Inputs | None = None  # what warming read, if it has run
    bytecode: dict[str, frozenset[str]] = {}  # for each __pycache__ in the copy, its tags, such as `cpython-312`
    caught_up: bool = False  # its top layer only brings the snapshot below it up to `commit`


class SnapshotIndex:
    def __init__(self, backend: Backend, data_dir: Path) -> None:
        self._backend, self._folder = backend, data_dir / "snapshots" / backend.name

    def add(self, snapshot: Snapshot) -> None:
        """Note a snapshot before its layer is kept, so that whoever sees the layer finds the note."""
        save(self._folder / snapshot.family / snapshot.layers[-1], snapshot.model_dump())

    def list(self, family: str, *, prepared: bool) -> Iterator[Snapshot]:
        """The family's whole snapshots, with or without the work of `prepare`, newest first."""
        noted = []
        with suppress(FileNotFoundError), os.scandir(self._folder / family) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    noted.append(_read(entry.path, entry.stat().st_mtime_ns))
        for snapshot in sorted(filter(None, noted), key=lambda snapshot: snapshot.finished, reverse=True):
            if bool(snapshot.prepared) == prepared and all(map(self._backend.has_layer, snapshot.layers)):
                yield snapshot

    def get(self, family: str, top_layer: str) -> Snapshot | None:
        path = self._folder / family / top_layer
        with suppress(FileNotFoundError):
            return _read(str(path), path.stat().st_mtime_ns)
        return None

    def drop(self, snapshot: Snapshot) -> None:
        (self._folder / snapshot.family / snapshot.layers[-1]).unlink(missing_ok=True)
        self._backend.drop_layer(snapshot.layers[-1])

    def forget_evicted(self, older_than: float) -> None:
        for note in self._folder.glob("*/*"):
            with suppress(OSError):
                if note.stat().st_mtime < older_than and not self._backend.has_layer(note.name):
                    note.unlink()
                    note.parent.rmdir()


@functools.lru_cache(maxsize=256)
def _read(path: str, _version: int) -> Snapshot | None:
    note = load(Path(path))
    return Snapshot.model_validate(note) if note else None


# A __pycache__ in a folder of data could be seen by a test, so only the modules at the top and in the project's own
# packages are compiled. With -W error, a module that warns is left to warn when it is imported. -I keeps the
# repository's modules out of the compiler.
_COMPILE_MODULES = """\
import compileall, os, pathlib, re
def compile_package(folder, skipped):
    compileall.compile_dir(folder, maxlevels=0, quiet=2)
    for marker in folder.glob("*/__init__.py"):
        if not marker.parent.is_symlink() and not re.fullmatch(skipped, marker.parent.name):
            compile_package(marker.parent, "tests?")
for top in filter(os.path.isdir, (".", "src", "lib")):
    compile_package(pathlib.Path(top), "test.*|.*tests?|docs?|examples?")
compileall.compile_dir(os.environ["PATCHKILN_ENV"], quiet=2)
"""
_COMPILE = (
    "command -v python3 || exit 0; mkdir -p .git/info; echo __pycache__/ >> .git/info/exclude;"
    f" python3 -I -W error -c {shlex.quote(_COMPILE_MODULES)}"
)
_BYTECODE = re.compile(rf"{REPO}/((?:.*/)?__pycache__)/[^./]+\.([^/]+)\.pyc")
_NOTE_FORMAT = 2  # part of each key, so that no note of another shape is ever read
_GENERATIONS = 8
_NOTES_KEPT = 24 * 3600  # seconds, for layers that are not there


def family_of(request: CheckRequest, environment: Environment) -> str:
    policy = request.policy
    return digest(environment.key, policy.prepare, policy.warm, policy.runtime, policy.limits.cpus, _NOTE_FORMAT)


def stacked(environment: Environment, layers: tuple[str, ...]) -> Spec:
    return replace(environment.spec, layers=environment.spec.layers + layers)


class SnapshotBuilder:
    """Every snapshot is of the request's tip, so nothing that an unlanded batch wrote gets into one."""

    def __init__(self, backend: Backend, index: SnapshotIndex) -> None:
        self._backend, self._index = backend, index

    def source(self, request: CheckRequest, environment: Environment) -> Snapshot:
        """The commit's files. No code runs to make it."""
        request = request.of_tip()
        family = family_of(request, environment)
        self._index.forget_evicted(time.time() - _NOTES_KEPT)

        def build(sandbox: Sandbox, key: str) -> Snapshot:
            request.emit(Event(type="stage", data={"stage": "snapshot"}))
            with tempfile.TemporaryFile() as tar:
                write_snapshot(request.repository, request.candidate, tar)
                tar.seek(0)
                sandbox.write(tar)
            sandbox.write(archive({ENV: EMPTY_FOLDER}))
            if request.policy.setup:
                replace_stand_ins(request, sandbox)
            return Snapshot(family=family, commit=request.candidate, layers=(key,), finished=time.time())

        return self._build(request, family, environment.spec, "source", build)

    def prepare(self, request: CheckRequest, environment: Environment, source: Snapshot) -> Snapshot:
        """Add what `prepare` makes. If that cannot be reused, the snapshot only records the fact."""

        def run(workspace: Workspace) -> dict[str, Any]:
            tracer, started = Tracer(workspace.sandbox), time.monotonic()
            if not tracer.works:
                return {"prepared": UNKNOWN}
            workspace.run("prepare", list(map(tracer.wrap, request.policy.prepare)), "setup_failed")
            seconds = time.monotonic() - started
            workspace.guard("prepare", "setup_failed")
            inputs = tracer.inputs(request.repository.tree(request.tip))
            return {"prepared": inputs, "prepare_seconds": seconds, **_after_running(workspace, source)}

        return self._extend(request, environment, source, "prepare", run)

    def warm(self, request: CheckRequest, environment: Environment, below: Snapshot, budget: float) -> Snapshot:
        """Add a layer of caches. Built-in warming stops after `budget` seconds, and keeps what it has by then."""

        def compile_python(workspace: Workspace) -> dict[str, Any]:
            workspace.sandbox.run([workspace.command(None, _COMPILE, timeout=budget)])
            workspace.guard("warm", "setup_failed")
            return {"warmed": Inputs(), "bytecode": _bytecode(workspace, below)}

        def run(workspace: Workspace) -> dict[str, Any]:
            tracer = Tracer(workspace.sandbox)
            for script in request.policy.warm or ():
                # A linter that finds faults has still filled its cache, but one that was killed may have torn it.
                if workspace.sandbox.run([workspace.command(None, tracer.wrap(script))])[0].ending != "exited":
                    raise StepFailed("setup_failed", f"warm did not finish: {script}")
            workspace.guard("warm", "setup_failed")
            return {"warmed": tracer.inputs(request.repository.tree(request.tip)), **_after_running(workspace, below)}

        return self._extend(request, environment, below, "warm", compile_python if request.policy.warm is None else run)

    def catch_up(self, request: CheckRequest, environment: Environment, below: Snapshot) -> Snapshot:
        return self._extend(request, environment, below, "catch up", lambda _: {"caught_up": True})

    def _extend(
        self,
        request: CheckRequest,
        environment: Environment,
        below: Snapshot,
        kind: str,
        run: Callable[[Workspace], dict[str, Any]],
    ) -> Snapshot:
        """Add a layer with what has changed since `below`, and with what `run` writes. It returns the note's fields."""
        request = request.of_tip()

        def build(sandbox: Sandbox, key: str) -> Snapshot:
            sent = tag_objects(tags_on(request.repository, request.candidate))
            send(request, sandbox, below, {})
            record_sent_tags(request.repository, request.candidate, sent)  # or every job would send them again
            fields = run(Workspace(request, sandbox, TrackedFiles(request, request.since(below.commit))))
            # The files that were just sent may be dated up to a second after `below`.
            finished = max(time.time(), below.finished + 1)
            layers = (*below.layers, key)
            return below.model_copy(
                update={"commit": request.candidate, "layers": layers, "finished": finished, **fields}
            )

        spec = stacked(environment, below.layers)
        return self._build(request, below.family, spec, (kind, below.layers, below.finished), build)

    def _build(
        self, request: CheckRequest, family: str, spec: Spec, name: object, build: Callable[[Sandbox, str], Snapshot]
    ) -> Snapshot:
        # A layer is useless if its note has been deleted. Every process then tries the same next key, so that they
        # still share one build.
        for generation in range(_GENERATIONS):
            key = digest(family, request.candidate, name, generation)

            def build_and_note(sandbox: Sandbox, key: str = key) -> None:
                self._index.add(build(sandbox, key))

            build_layer(self._backend, request, key, spec, build_and_note)
            if snapshot := self._index.get(family, key):
                return snapshot
            self._backend.drop_layer(key)
        raise Fault("snapshots vanish as soon as they are built: raise cache_size, or see what is deleting data_dir")


def _after_running(workspace: Workspace, below: Snapshot) -> dict[str, Any]:
    """The fields of a snapshot in which the repository's own code has run."""
    repository = workspace.request.repository
    tip = repository.tip(repository.default_branch())
    trusted = below.trusted and tip is not None and repository.is_ancestor(workspace.request.candidate, tip)
    return {"trusted": trusted, "bytecode": _bytecode(workspace, below)}


def _bytecode(workspace: Workspace, below: Snapshot) -> dict[str, frozenset[str]]:
    caches = dict(below.bytecode)
    for path in workspace.tracked.untracked(workspace.sandbox):
        if found := _BYTECODE.fullmatch(path):
            caches[found[1]] = caches.get(found[1], frozenset()) | {found[2]}
    return caches


def send(request: CheckRequest, sandbox: Sandbox, snapshot: Snapshot, extra: Mapping[str, File]) -> None:
    """Turn the sandbox's copy of the snapshot into a copy of the candidate, and write the `extra` files beside it."""
    change = delta(request.repository, snapshot.commit, request.parent, request.candidate, newer_than=snapshot.finished)
    emptied, removed = _stale_bytecode(request, snapshot)
    sandbox.write(archive({**extra, **emptied}, then=change.tar), [*change.delete, *removed])


def _stale_bytecode(request: CheckRequest, snapshot: Snapshot) -> tuple[dict[str, File], list[str]]:
    """The .pyc files of changed modules, to empty or remove. Python would ignore them, but `grep -r` would not."""
    emptied, removed = {}, []
    tree = request.repository.tree(request.candidate)
    for path, (old, new) in request.since(snapshot.commit).items():
        folder, name = posixpath.split(path)
        cache = posixpath.join(folder, "__pycache__")
        if old and name.endswith(".py") and cache in snapshot.bytecode and not tree.entry(cache):
            for tag in snapshot.bytecode[cache]:
                bytecode = f"{REPO}/{cache}/{name.removesuffix('.py')}.{tag}.pyc"
                if new:
                    emptied[bytecode] = File(REGULAR, b"")  # starting `rm` would add a fifth to a small job
                elif tree.list(folder):
                    removed.append(bytecode)
    return emptied, removed
