"""The steps that look at a draft's files, each with bounded output."""

import base64
import io
import json
import re
from collections.abc import Iterator
from itertools import islice, product

from patchkiln.config.operator import RepoConfig
from patchkiln.config.paths import check_pattern, matcher
from patchkiln.errors import BadRequest, ConfigError
from patchkiln.gate.rules import find_violations
from patchkiln.git.repository import Repository
from patchkiln.jobs import steps
from patchkiln.jobs.job import JobOutcome
from patchkiln.patch.errors import PatchError
from patchkiln.patch.lines import is_utf8
from patchkiln.patch.paths import PathCleaner, parents
from patchkiln.patch.staging import StagedTree
from patchkiln.pipeline.context import Context
from patchkiln.pipeline.resolve import roots, starting_point
from patchkiln.results import DiffStat
from patchkiln.text import numbered_window
from patchkiln.tree import FOLDER, LINK, SUBMODULE, Tree

MAX_READ_BYTES = 256 << 10
MAX_GREP_BYTES = 32 << 10
MAX_LISTED = 2000
_MAX_GLOBS = 64  # that one glob's braces stand for
_WILDCARD = re.compile(r"[*?[{]")
_INSTALLED = re.compile(r"site-packages|dist-packages|node_modules|^/kiln/env/|^\.\./env/")


def view(context: Context, step: steps.View) -> JobOutcome:
    try:
        return JobOutcome(status="unchanged", text=_text(context, step))
    except PatchError as error:
        raise BadRequest(str(error)) from None


def diff_for_review(config: RepoConfig, repository: Repository, parent: str, candidate: str) -> str:
    """If the diff has to be cut, the files that can need approval come first, so that no large file hides them."""
    diff = repository.diff(parent, candidate, limit=MAX_READ_BYTES)
    if not diff.endswith("to see the rest]\n"):
        return diff
    try:
        policy = config.policy_in(repository.tree(parent))
    except ConfigError:  # the batch may be meant to repair it
        policy = config.policy(None)
    files = repository.changes(parent, candidate)
    setup = [path for one in policy.by_environment() for path in filter(matcher(one.setup_files), files)]
    protected = find_violations(policy, files, DiffStat(), also_protected=setup).protected
    protected.sort(key=lambda path: len(file.data) if (file := files[path]) else 0)
    return repository.diff(parent, candidate, first=protected[:MAX_LISTED], limit=MAX_READ_BYTES)


def _text(context: Context, step: steps.View) -> str:
    repository = context.repository
    if isinstance(step, steps.Show):
        for commit in filter(None, (step.commit, step.since)):
            if not context.candidates.fetch(commit):
                raise BadRequest(f"Candidate {commit[:12]} is no longer kept.")
        if step.form == "bundle":
            return base64.b64encode(context.candidates.bundle(step.commit)).decode()
        if step.form == "policy":
            repository.refresh()
            return json.dumps(context.policy_at(context.tip()).model_dump())  # pydantic's JSON has no infinity
        since = step.since or repository.parent(step.commit) or step.commit
        return diff_for_review(context.config, repository, since, step.commit)
    parent, candidate = starting_point(context)
    tree = repository.tree(candidate)
    match step:
        case steps.Read():
            return _read(tree, _find(context, step.path, tree), step)
        case steps.Ls():
            globs = _globs(context, step.glob, tree) if step.glob else []
            return _ls(tree, _find(context, step.path, tree), step.recursive, globs)
        case steps.Diff():
            paths = [spec for path in step.paths for spec in _pathspecs(context, path, tree, repository.tree(parent))]
            return repository.diff(parent, candidate, paths=paths, limit=MAX_READ_BYTES)
        case steps.Grep():
            paths = [spec for path in step.paths for spec in _pathspecs(context, path, tree)]
            options = step.model_dump(include={"fixed", "ignore_case", "context", "files_only"})
            return repository.grep(candidate, step.pattern, paths=paths, limit=MAX_GREP_BYTES, **options)


def _find(context: Context, given: str, *trees: Tree) -> str:
    """The path of a file or folder that one of the trees has."""
    advice = " Installed packages are not in the draft: use read_dependency." * bool(_INSTALLED.search(given))
    try:
        path = PathCleaner(trees[0], roots(context)).file_or_folder(given)
    except PatchError as error:
        raise BadRequest(advice.strip() or str(error)) from None
    if not any(tree.entry(path) for tree in trees):
        raise BadRequest(f"There is no file or folder {path}.{advice or StagedTree(trees[0]).near_names(path)}")
    return path


def _pathspecs(context: Context, given: str, *trees: Tree) -> list[str]:
    if given.startswith(":"):  # git's own syntax
        return [given]
    path = _relative(context, given, trees[0]).rstrip("/")
    wildcard = _WILDCARD.search(path)
    if not wildcard or any(tree.entry(path) for tree in trees):  # a real name may look like a glob: app/[id].tsx
        return [f":(literal){_find(context, given, *trees)}"]
    _find(context, path[: wildcard.start()].rpartition("/")[0], *trees)
    globs = _globs(context, given, trees[0])
    # Only with `:(glob)` can `**/` stand for no folder at all.
    return [*globs, *(f":(glob){glob}" for glob in globs if "**" in glob)]


def _relative(context: Context, glob: str, tree: Tree) -> str:
    return (PathCleaner(tree, roots(context)).below_root(glob) or glob).removeprefix("./")


def _read(tree: Tree, path: str, step: steps.Read) -> str:
    entry = tree.entry(path)
    assert entry
    if entry.mode == FOLDER and step.numbered:
        return _ls(tree, path, recursive=False, globs=[])
    if entry.mode in (FOLDER, SUBMODULE):
        raise BadRequest(f"{path or '.'} is a {'folder' if entry.mode == FOLDER else 'submodule'}, not a file.")
    data = tree.read(path)
    if entry.mode == LINK:
        raise BadRequest(f"{path} is a link to {data.decode(errors='replace')}.")
    if b"\0" in data:
        raise BadRequest(f"{path} is a binary file of {len(data)} bytes.")
    lines = data.count(b"\n") + (not data.endswith(b"\n"))
    start, end = step.start or 1, min(step.end or lines, lines)
    rest = islice(io.BytesIO(data), min(start - 1, lines), None)
    if step.numbered:
        texts = (line.removesuffix(b"\n").decode(errors="backslashreplace") for line in rest)
        window = numbered_window(texts, path, total=lines if data else 0, start=step.start, end=step.end)
        return (
            window
            + "[The file is not UTF-8. Each \\xNN stands for one byte, and cannot be matched in an edit.]\n"
            * (not is_utf8(data))
        )
    if start > end:
        raise BadRequest(f"{path} has lines 1 to {lines}, so there are none from {start} to {step.end or lines}.")
    part = b"".join(islice(rest, end - start + 1))
    # Cut or altered text could be taken for the real one and written back, so both are refused.
    if len(part) > MAX_READ_BYTES:
        fitting = part.count(b"\n", 0, MAX_READ_BYTES)
        advice = f"Read lines {start} to {start + fitting - 1} first." if fitting else f"Line {start} alone is longer."
        raise BadRequest(f"{path} has {lines} lines, and one read gives at most {MAX_READ_BYTES} bytes. {advice}")
    try:
        return part.decode()
    except UnicodeDecodeError as error:
        line = start + part.count(b"\n", 0, error.start)
        raise BadRequest(f"Line {line} of {path} is not UTF-8. A `numbered` read shows such bytes as \\xNN.") from None


def _ls(tree: Tree, folder: str, recursive: bool, globs: list[str]) -> str:
    if folder and not tree.list(folder):
        raise BadRequest(f"{folder} is not a folder.")
    found = _walk(tree, folder, recursive or bool(globs))
    if globs:
        matches = matcher(globs)
        found = (path for path in found if matches(path) or matches(path.removeprefix(f"{folder}/")))
    paths = list(islice(found, MAX_LISTED + 1))
    if len(paths) > MAX_LISTED:
        paths[-1] = f"[cut after {MAX_LISTED} entries; list a folder further down]"
    return "".join(f"{path}\n" for path in paths)


def _globs(context: Context, given: str, tree: Tree) -> list[str]:
    """As git's patterns, which have no braces. A leading folder that exists stands for itself, even app/[id]."""
    glob = _relative(context, given, tree)
    folder = next(filter(tree.entry, reversed(parents(glob))), "")
    parts = re.split(r"\{([^{}]*)\}", glob.removeprefix(folder))
    parts[0] = _WILDCARD.sub(r"\\\g<0>", folder) + parts[0]
    choices = product(*(part.split(",") if number % 2 else [part] for number, part in enumerate(parts)))
    globs = ["".join(choice) for choice in islice(choices, _MAX_GLOBS + 1)]
    if len(globs) > _MAX_GLOBS:
        raise BadRequest(f"The glob's braces stand for more than {_MAX_GLOBS} patterns.")
    try:
        return list(map(check_pattern, globs))
    except ValueError as error:
        raise BadRequest(f"The glob {error}.") from None


def _walk(tree: Tree, folder: str, recursive: bool) -> Iterator[str]:
    for name, entry in sorted(tree.list(folder).items()):
        path = f"{folder}/{name}" if folder else name
        if entry.mode != FOLDER:
            yield path
        elif recursive:
            yield from _walk(tree, path, recursive)
        else:
            yield f"{path}/"
