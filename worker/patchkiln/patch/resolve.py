"""Run a batch's calls in order on a staged tree, and report on every one of them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from patchkiln.calls import Call, CreateFile, DeleteFile, Envelope, Malformed, Operation, UnifiedDiff, WriteFile
from patchkiln.patch.envelope import Section, parse_envelope, parse_operation
from patchkiln.patch.errors import PatchError, abridged, printable
from patchkiln.patch.files import ApplyUnified, Editor
from patchkiln.patch.paths import clean_path, parents
from patchkiln.patch.placing import Ambiguous
from patchkiln.tree import Changes, Tree

State = Literal["applied", "failed", "skipped"]


@dataclass(frozen=True)
class CallReport:
    call_id: str
    state: State
    paths: list[str]
    text: str


@dataclass(frozen=True)
class Resolution:
    changes: Changes  # the net effect; empty unless every call applied
    reports: list[CallReport]
    ok: bool


def resolve(
    calls: Iterable[Call],
    tree: Tree,
    *,
    ambiguous: Ambiguous = "refuse",
    may_overwrite: bool = False,
    apply_unified: ApplyUnified,
) -> Resolution:
    editor = Editor(tree, ambiguous=ambiguous, may_overwrite=may_overwrite)
    batch = _Batch(editor, apply_unified)
    reports = [batch.run(call) for call in calls]
    ok = all(report.state == "applied" for report in reports)
    return Resolution(editor.staging.changes() if ok else {}, reports, ok)


class _Outcome(NamedTuple):
    state: State
    paths: list[str]
    lines: list[str]


class _Batch:
    def __init__(self, editor: Editor, apply_unified: ApplyUnified) -> None:
        self._editor, self._apply_unified = editor, apply_unified
        # Paths that are not as the model expects, and the folders that hold them, with the call to blame.
        self._spoiled: dict[str, str] = {}
        self._above_spoiled: dict[str, str] = {}

    def run(self, call: Call) -> CallReport:
        outcomes = []
        for outcome in self._outcomes(call.operation):
            outcomes.append(outcome)
            if outcome.state != "applied":
                self._spoil(outcome.paths, call.call_id)
        states = {outcome.state for outcome in outcomes}
        state: State = "failed" if "failed" in states else "skipped" if "skipped" in states else "applied"
        paths = list(dict.fromkeys(path for outcome in outcomes for path in outcome.paths))
        if state != "applied":
            self._spoil(paths, call.call_id)
        lines = [line for outcome in outcomes if outcome.state == state for line in outcome.lines]
        lines.sort(key=lambda text: "\n" not in text)  # a file with notes or details must not be the one cut
        return CallReport(call.call_id, state, paths, "\n".join(abridged(lines, "files")))

    def _outcomes(self, operation: Operation) -> Iterable[_Outcome]:
        if isinstance(operation, Malformed):
            yield _Outcome("failed", _valid(operation.paths), [operation.problem])
        elif isinstance(operation, UnifiedDiff):
            yield self._unified(operation.data)
        elif isinstance(operation, WriteFile):
            yield self._attempt(partial(self._editor.write, operation), operation.path)
        elif isinstance(operation, DeleteFile):
            yield self._section(Section("Delete", operation.path), in_envelope=False)
        else:
            try:
                if isinstance(operation, Envelope):
                    sections = parse_envelope(operation.patch)
                elif isinstance(operation, CreateFile):
                    sections = [parse_operation("Add", operation.path, operation.diff)]
                else:
                    sections = [parse_operation("Update", operation.path, operation.diff, operation.move_to)]
            except PatchError as error:
                named = error.paths if isinstance(operation, Envelope) else [operation.path]
                yield _Outcome("failed", _valid(named), [str(error)])
                return
            for section in sections:
                yield self._section(section, in_envelope=isinstance(operation, Envelope))

    def _section(self, section: Section, *, in_envelope: bool) -> _Outcome:
        apply = partial(self._editor.section, section, in_envelope=in_envelope)
        return self._attempt(apply, section.path, *filter(None, [section.move_to]))

    def _attempt(self, apply: Callable[[], str], *named: str) -> _Outcome:
        paths = _valid(named)
        if skipped := self._skipped(paths):
            return skipped
        try:
            return _Outcome("applied", paths, [apply()])
        except PatchError as error:
            prefix = f"{printable(paths[0])}: " if len(paths) == len(named) else ""
            return _Outcome("failed", paths, [f"{prefix}{error}"])

    def _unified(self, diff: bytes) -> _Outcome:
        try:
            changes = self._apply_unified(diff, self._editor.staging)
            return self._skipped(list(changes)) or _Outcome("applied", list(changes), self._editor.take(changes))
        except PatchError as error:
            paths = _valid(error.paths)
            return self._skipped(paths) or _Outcome("failed", paths, [str(error)])

    def _skipped(self, paths: list[str]) -> _Outcome | None:
        for path in paths if self._spoiled else ():
            blamed = [self._above_spoiled.get(path), *map(self._spoiled.get, (path, *parents(path)))]
            if call_id := next(filter(None, blamed), None):
                text = f"{printable(path)}: Not tried, because it depends on {printable(call_id)}, which did not apply."
                return _Outcome("skipped", paths, [text])
        return None

    def _spoil(self, paths: list[str], call_id: str) -> None:
        for path in paths:
            self._spoiled.setdefault(path, call_id)
            for parent in parents(path):
                self._above_spoiled.setdefault(parent, call_id)


def _valid(paths: Sequence[str]) -> list[str]:
    cleaned = []
    for path in paths:
        with suppress(PatchError):
            cleaned.append(clean_path(path))
    return cleaned
