"""Making a snapshot's layers: the source, what `prepare` and `warm` make of it, and updates with the tools' caches."""

import functools
import os
import posixpath
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from patchkiln.errors import Fault
from patchkiln.results import Event, Model
from patchkiln.tree import REGULAR, File
from patchkiln.workspace.basis import Basis
from patchkiln.workspace.caches import BYTECODE, Caches, steps_of
from patchkiln.workspace.checkout import Delta, delta, record_sent, tag_objects, tags_on, write_snapshot
from patchkiln.workspace.environment import Environment, build_layer, replace_stand_ins
from patchkiln.workspace.inputs import UNKNOWN, Inputs, Tracer
from patchkiln.workspace.request import CheckRequest
from patchkiln.workspace.tracked import TrackedFiles
from patchkiln.workspace.version import version_variables
from patchkiln.workspace.warming import Warming
from patchkiln.workspace.workspace import StepFailed, Workspace
from patchkiln_sandbox.api import ENV, REPO, Backend, Sandbox, SandboxError, Spec
from patchkiln_sandbox.archive import EMPTY_FOLDER, archive
from patchkiln_sandbox.storage import digest, load, save


class Snapshot(Model):
    """A stack of layers. This is stored as a note in the data folder, where every process can read it."""

    family: str  # snapshots of one family have the same environment, `prepare` and `warm`
    commit: str
    landed: str  # the same, unless `commit` is this one with a batch's setup files
    layers: tuple[str, ...]  # the source; then perhaps what `prepare` made, what `warm` made, and updates
    built: float  # when
    dated: float  # no file in it has a later date, which may be a few seconds after `built`
    trusted: bool = True  # it ran no code, or only the default branch's, so it may serve any branch
    prepared: Inputs | None = None  # what `prepare` read, if it has run
    prepare_seconds: float = 0
    warmed: Inputs | None = None  # what `warm` read, if it has run
    bytecode: dict[str, frozenset[str]] = {}  # for each __pycache__ in the copy, its tags, such as `cpython-312`
    updates: int = 0  # how many of its top layers only hold changed files and the tools' caches
    caches: Caches | None = None


class SnapshotIndex:
    def __init__(self, backend: Backend, data_dir: Path) -> None:
        self._backend, self._folder = backend, data_dir / "snapshots" / backend.name

    def add(self, snapshot: Snapshot) -> None:
        """Note a snapshot before its layer is kept, so that whoever sees the layer finds the note."""
        save(self._folder / snapshot.family / snapshot.layers[-1], snapshot.model_dump())

    def list(self, family: str, *, prepared: bool, first: Set[str] = frozenset()) -> Iterator[Snapshot]:
        """The family's whole snapshots, with or without the work of `prepare`, from the newest to the oldest.

        Those whose top layer is among `first` come before the others.
        """
        noted = []
        with suppress(FileNotFoundError), os.scandir(self._folder / family) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    noted.append(_read(entry.path, entry.stat().st_mtime_ns))
        for snapshot in sorted(filter(None, noted), key=lambda one: (one.layers[-1] not in first, -one.built)):
            if bool(snapshot.prepared) == prepared and all(map(self._backend.has_layer, snapshot.layers)):
                yield snapshot

    def announce(self, family: str) -> None:
        """Tell the other processes that the layer of a noted snapshot is there now."""
        with suppress(FileNotFoundError):
            os.utime(self._folder / family)

    def version(self, family: str) -> int:
        """Changes when a snapshot of the family is added or dropped, by any process."""
        with suppress(FileNotFoundError):
            return (self._folder / family).stat().st_mtime_ns
        return 0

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


_NOTE_FORMAT = 7  # part of each key, so that no note or snapshot of another shape is ever read
_GENERATIONS = 8
_NOTES_KEPT = 24 * 3600  # seconds, for layers that are not there


def family_of(request: CheckRequest, environment: Environment) -> str:
    policy = request.policy
    steps = policy.prepare, version_variables(request), policy.warm
    return digest(environment.key, steps, policy.runtime, policy.limits.cpus, _NOTE_FORMAT)


def stacked(environment: Environment, layers: tuple[str, ...]) -> Spec:
    return replace(environment.spec, layers=environment.spec.layers + layers)


class SnapshotBuilder:
    """Every snapshot is of a Basis, so nothing that an unlanded batch wrote can serve another batch."""

    def __init__(self, backend: Backend, index: SnapshotIndex) -> None:
        self._backend, self._index = backend, index

    def source(self, basis: Basis) -> Snapshot:
        """The commit's files. No code runs to make it."""
        request, environment, landed = basis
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
            now = time.time()
            return Snapshot(family=family, commit=request.candidate, landed=landed, layers=(key,), built=now, dated=now)

        return self._build(request, family, environment.spec, "source", build)

    def prepare(self, basis: Basis, source: Snapshot) -> Snapshot:
        """Add what `prepare` makes. If that cannot be reused, the snapshot only records the fact."""
        request = basis.request

        def run(workspace: Workspace) -> dict[str, Any]:
            tracer, started = Tracer(workspace.sandbox), time.monotonic()
            if not tracer.works:
                return {"prepared": UNKNOWN}
            scripts = list(map(tracer.wrap, request.policy.prepare))
            workspace.run("prepare", scripts, "setup_failed", version_variables(request))
            seconds = time.monotonic() - started
            workspace.guard("prepare", "setup_failed")
            written = workspace.tracked.untracked(workspace.sandbox)
            inputs = tracer.inputs(request.repository.tree(request.tip), written)
            return {"prepared": inputs, "prepare_seconds": seconds, **_after_running(basis, source, written)}

        return self._extend(basis, source, "prepare", run, background=False)

    def warm(self, basis: Basis, below: Snapshot, *, background: bool) -> Snapshot:
        """Add all that the policy's `warm` commands write."""
        request = basis.request

        def run(workspace: Workspace) -> dict[str, Any]:
            tracer = Tracer(workspace.sandbox)
            for script in request.policy.warm or ():
                # A linter that finds faults has still filled its cache, but one that was killed may have torn it.
                if workspace.sandbox.run([workspace.command(None, tracer.wrap(script))])[0].ending != "exited":
                    raise StepFailed("setup_failed", f"warm did not finish: {script}")
            workspace.guard("warm", "setup_failed")
            written = workspace.tracked.untracked(workspace.sandbox)
            inputs = tracer.inputs(request.repository.tree(request.tip), written)
            return {"warmed": inputs, **_after_running(basis, below, written)}

        return self._extend(basis, below, "warm", run, background=background)

    def update(self, basis: Basis, below: Snapshot, *, background: bool) -> Snapshot:
        """Add the files that have changed since `below`, and what the checks cache when they run on them."""
        request, policy = basis.request, basis.request.policy

        def run(workspace: Workspace) -> dict[str, Any]:
            fields = {"updates": below.updates + 1}
            has_modules = any(path.endswith(".py") for path in request.since(below.commit))
            if policy.warm == [] or (below.caches and not below.caches.can_gain(policy) and not has_modules):
                return fields
            spec = replace(stacked(basis.environment, below.layers), background=background)
            with closing(self._backend.open(spec)) as sandbox, request.interrupt.cancelling(sandbox.kill):
                send(request, sandbox, below, {})
                thrown_away = Workspace(replace(request, emit=lambda _: None), sandbox, workspace.tracked)
                if not below.prepared:
                    with suppress(StepFailed):
                        thrown_away.run("prepare", policy.prepare, "setup_failed", version_variables(request))
                warming = Warming(thrown_away, hurried=not background)
                caches = warming.run(below.caches or Caches(steps=steps_of(policy)), is_first=not below.caches)
                kept = warming.copy_to(workspace.sandbox, caches)
            # Checks that fill caches are compilers and test runners, which read much of the image.
            if background and caches.useful and not below.caches:
                with suppress(SandboxError):
                    self._backend.cache_image(spec.image)
            return {**fields, "caches": caches, **(_after_running(basis, below, kept) if kept else {})}

        return self._extend(basis, below, ("update", steps_of(policy)), run, background=background)

    def _extend(
        self,
        basis: Basis,
        below: Snapshot,
        kind: object,
        run: Callable[[Workspace], dict[str, Any]],
        *,
        background: bool,
    ) -> Snapshot:
        """Add a layer with what has changed since `below`, and with what `run` writes. It returns the note's fields."""
        request = basis.request

        def build(sandbox: Sandbox, key: str) -> Snapshot:
            sent = tag_objects(tags_on(request.repository, request.candidate))
            sent.update(send(request, sandbox, below, {}).branch_tips)
            record_sent(request.repository, request.candidate, sent)  # or every job would send them again
            fields = run(Workspace(request, sandbox, TrackedFiles(request, request.since(below.commit))))
            fields["built"] = time.time()
            # The files that were just sent may be dated up to a second after `below`.
            fields["dated"] = max(fields["built"], below.dated + 1)
            return below.model_copy(
                update={"commit": request.candidate, "landed": basis.landed, "layers": (*below.layers, key), **fields}
            )

        spec = replace(stacked(basis.environment, below.layers), background=background)
        return self._build(request, below.family, spec, (kind, below.layers, below.built), build)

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
                self._index.announce(family)
                return snapshot
            self._backend.drop_layer(key)
        raise Fault("snapshots vanish as soon as they are built: raise cache_size, or see what is deleting data_dir")


def _after_running(basis: Basis, below: Snapshot, written: Iterable[str]) -> dict[str, Any]:
    """The fields of a snapshot that holds what the repository's own code has written."""
    repository = basis.request.repository
    tip = repository.tip(repository.default_branch())
    trusted = below.trusted and tip is not None and repository.is_ancestor(basis.landed, tip)
    bytecode = dict(below.bytecode)
    for found in map(BYTECODE.fullmatch, written):
        if found and found[1].startswith(f"{REPO}/"):
            folder = found[1].removeprefix(f"{REPO}/")
            bytecode[folder] = bytecode.get(folder, frozenset()) | {found[3]}
    return {"trusted": trusted, "bytecode": bytecode}


def send(request: CheckRequest, sandbox: Sandbox, snapshot: Snapshot, extra: Mapping[str, File]) -> Delta:
    """Turn the sandbox's copy of the snapshot into a copy of the candidate, and write the `extra` files beside it."""
    commits = snapshot.commit, request.parent, request.candidate
    change = delta(request.repository, *commits, newer_than=snapshot.dated, branch=request.branch)
    emptied, removed = _stale_bytecode(request, snapshot)
    differences = request.since(snapshot.commit)
    if snapshot.caches:
        removed += snapshot.caches.stale(differences)
    sandbox.write(archive({**extra, **emptied}, then=change.tar), [*change.delete, *removed])
    # On a snapshot less than a second old, the files are dated ahead. Each cargo command would then build again.
    if any(path.endswith(".rs") for path in differences):
        time.sleep(min(max(int(snapshot.dated) + 1 - time.time(), 0), 2))
    return change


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
