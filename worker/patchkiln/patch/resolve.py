"""Run a batch's calls in order on a staged tree, and report on every one of them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

from patchkiln.calls import (
    Call,
    CreateFile,
    DeleteFile,
    Envelope,
    Insert,
    Malformed,
    MultiReplace,
    Operation,
    Replace,
    UnifiedDiff,
    WriteFile,
)
from patchkiln.patch.apply import TreeEditor
from patchkiln.patch.errors import PatchError, abridged, one_line
from patchkiln.patch.match import SearchBudget
from patchkiln.patch.parse import FileSection, parse_envelope, parse_operation
from patchkiln.patch.paths import PathCleaner, parents
from patchkiln.patch.place import Ambiguous
from patchkiln.patch.staging import StagedTree
from patchkiln.patch.storing import Git, store
from patchkiln.patch.unified import DiffApplier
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
    git: Git,
    *,
    roots: Iterable[str] = (),
    published: Tree | None = None,
    ambiguous: Ambiguous = "refuse",
    may_overwrite: bool = False,
) -> Resolution:
    """Errors name the first of the `roots`. If `tree` holds a draft's earlier edits, `published` is the one below."""
    staged, budget = StagedTree(tree, published), SearchBudget()
    paths = PathCleaner(staged, roots)
    editor = TreeEditor(staged, paths, budget, ambiguous=ambiguous, may_overwrite=may_overwrite)
    batch = _Batch(editor, DiffApplier(staged, paths, budget, git), paths)
    reports = [batch.run(call) for call in calls]
    changes, problems = store(staged, git)
    if problems:
        reports = [_blamed(report, problems) for report in reports]
    ok = not problems and all(report.state == "applied" for report in reports)
    return Resolution(changes if ok else {}, reports, ok)


def _blamed(report: CallReport, problems: dict[str, str]) -> CallReport:
    lines = [f"{one_line(path)}: {problems[path]}" for path in report.paths if path in problems]
    if not lines or report.state != "applied":
        return report
    return replace(report, state="failed", text="\n".join(abridged(lines, "files")))


class _FileReport(NamedTuple):
    """What became of one part of a call. An envelope has a part for each file, and other calls have one."""

    state: State
    paths: list[str]
    lines: list[str]


class _Batch:
    def __init__(self, editor: TreeEditor, diffs: DiffApplier, paths: PathCleaner) -> None:
        self._editor, self._diffs, self._paths = editor, diffs, paths
        # After a call fails, its paths are not as the model expects, so later calls on them are skipped. These map
        # such paths, and the folders that hold them, to that call's id.
        self._blocked_paths: dict[str, str] = {}
        self._blocked_folders: dict[str, str] = {}

    def run(self, call: Call) -> CallReport:
        reports = []
        for report in self._apply(call.operation):
            reports.append(report)
            if report.state != "applied":
                self._block(report.paths, call.call_id)
        states = {report.state for report in reports}
        state: State = "failed" if "failed" in states else "skipped" if "skipped" in states else "applied"
        paths = list(dict.fromkeys(path for report in reports for path in report.paths))
        if state != "applied":
            self._block(paths, call.call_id)
        lines = [line for report in reports if report.state == state for line in report.lines]
        # A long list is cut short, so files with notes or details go first.
        lines.sort(key=lambda text: "\n" not in text)
        return CallReport(call.call_id, state, paths, "\n".join(abridged(lines, "files")))

    def _apply(self, operation: Operation) -> Iterable[_FileReport]:
        if isinstance(operation, Malformed):
            yield _FileReport("failed", self._valid(operation.paths), [operation.problem])
        elif isinstance(operation, UnifiedDiff):
            yield self._unified(operation.data)
        elif isinstance(operation, WriteFile):
            yield self._attempt(partial(self._editor.write_file, operation), operation.path)
        elif isinstance(operation, Replace | MultiReplace):
            yield self._attempt(partial(self._editor.replace, operation), operation.path)
        elif isinstance(operation, Insert):
            yield self._attempt(partial(self._editor.insert, operation), operation.path)
        elif isinstance(operation, DeleteFile):
            yield self._section(FileSection("Delete", operation.path), in_envelope=False)
        else:
            clean = self._paths.file
            try:
                if isinstance(operation, Envelope):
                    sections = parse_envelope(operation.patch)
                elif isinstance(operation, CreateFile):
                    sections = [parse_operation("Add", operation.path, operation.diff, None, clean)]
                else:
                    sections = [parse_operation("Update", operation.path, operation.diff, operation.move_to, clean)]
            except PatchError as error:
                named = error.paths if isinstance(operation, Envelope) else [operation.path]
                yield _FileReport("failed", self._valid(named), [str(error)])
                return
            for section in sections:
                yield self._section(section, in_envelope=isinstance(operation, Envelope))

    def _section(self, section: FileSection, *, in_envelope: bool) -> _FileReport:
        apply = partial(self._editor.apply_section, section, in_envelope=in_envelope)
        return self._attempt(apply, section.path, *filter(None, [section.move_to]))

    def _attempt(self, apply: Callable[[], str], *named: str) -> _FileReport:
        paths = self._valid(named)
        if skipped := self._skipped(paths):
            return skipped
        try:
            return _FileReport("applied", paths, [apply()])
        except PatchError as error:
            prefix = f"{one_line(paths[0])}: " if len(paths) == len(named) else ""
            return _FileReport("failed", paths, [f"{prefix}{error}"])

    def _unified(self, diff: bytes) -> _FileReport:
        try:
            paths, lines = self._diffs.apply(diff)
            return self._skipped(paths) or _FileReport("applied", paths, lines)
        except PatchError as error:
            paths = self._valid(error.paths)
            return self._skipped(paths) or _FileReport("failed", paths, [str(error)])

    def _skipped(self, paths: list[str]) -> _FileReport | None:
        for path in paths if self._blocked_paths else ():
            blamed = [self._blocked_folders.get(path), *map(self._blocked_paths.get, (path, *parents(path)))]
            if call_id := next(filter(None, blamed), None):
                text = f"{one_line(path)}: Not tried, because it depends on {one_line(call_id)}, which did not apply."
                return _FileReport("skipped", paths, [text])
        return None

    def _block(self, paths: list[str], call_id: str) -> None:
        for path in paths:
            self._blocked_paths.setdefault(path, call_id)
            for parent in parents(path):
                self._blocked_folders.setdefault(parent, call_id)

    def _valid(self, paths: Sequence[str]) -> list[str]:
        cleaned = []
        for path in paths:
            with suppress(PatchError):
                cleaned.append(self._paths.file(path))
        return cleaned
