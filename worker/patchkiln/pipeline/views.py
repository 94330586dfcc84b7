"""The steps that look at a draft's files, each with bounded output."""

import io
from collections.abc import Iterator
from itertools import islice

from patchkiln.errors import BadRequest
from patchkiln.jobs import steps
from patchkiln.jobs.job import JobOutcome
from patchkiln.patch.errors import PatchError
from patchkiln.patch.paths import clean_path
from patchkiln.pipeline.context import Context
from patchkiln.pipeline.resolve import starting_point
from patchkiln.tree import FOLDER, LINK, SUBMODULE, Tree

MAX_READ_BYTES = 256 << 10
MAX_GREP_BYTES = 32 << 10
MAX_LISTED = 2000


def view(context: Context, step: steps.View) -> JobOutcome:
    try:
        return JobOutcome(status="unchanged", text=_text(context, step))
    except PatchError as error:
        raise BadRequest(str(error)) from None


def _text(context: Context, step: steps.View) -> str:
    repository = context.repository
    if isinstance(step, steps.Show):
        for commit in filter(None, (step.commit, step.since)):
            if not context.candidates.fetch(commit):
                raise BadRequest(f"Candidate {commit[:12]} is no longer kept.")
        since = step.since or repository.parent(step.commit) or step.commit
        return repository.diff(since, step.commit, limit=MAX_READ_BYTES)
    parent, candidate = starting_point(context)
    match step:
        case steps.Read():
            return _read(repository.tree(candidate), step)
        case steps.Ls():
            return _ls(repository.tree(candidate), step)
        case steps.Diff():
            return repository.diff(parent, candidate, paths=step.paths, limit=MAX_READ_BYTES)
        case steps.Grep(pattern=pattern, paths=paths, fixed=fixed, ignore_case=ignore_case):
            return repository.grep(
                candidate, pattern, paths=paths, fixed=fixed, ignore_case=ignore_case, limit=MAX_GREP_BYTES
            )


def _read(tree: Tree, step: steps.Read) -> str:
    path = clean_path(step.path)
    entry = tree.entry(path)
    if entry is None:
        raise BadRequest(f"There is no file {path}.")
    if entry.mode in (FOLDER, SUBMODULE):
        raise BadRequest(f"{path} is a {'folder' if entry.mode == FOLDER else 'submodule'}, not a file.")
    data = tree.read(path)
    if entry.mode == LINK:
        raise BadRequest(f"{path} is a link to {data.decode(errors='replace')}.")
    if b"\0" in data:
        raise BadRequest(f"{path} is a binary file of {len(data)} bytes.")
    lines = data.count(b"\n") + (not data.endswith(b"\n"))
    start, end = step.start or 1, min(step.end or lines, lines)
    if start > end:
        raise BadRequest(f"{path} has lines 1 to {lines}, so there are none from {start} to {step.end or lines}.")
    part = b"".join(islice(io.BytesIO(data), start - 1, end))
    # Cut text could be taken for the whole and written back, so too much is refused.
    if len(part) > MAX_READ_BYTES:
        fitting = part.count(b"\n", 0, MAX_READ_BYTES)
        advice = f"Read lines {start} to {start + fitting - 1} first." if fitting else f"Line {start} alone is longer."
        raise BadRequest(f"{path} has {lines} lines, and one read gives at most {MAX_READ_BYTES} bytes. {advice}")
    return part.decode(errors="replace")


def _ls(tree: Tree, step: steps.Ls) -> str:
    folder = "" if step.path in ("", ".", "./", "/") else clean_path(step.path.rstrip("/"))
    if folder and not tree.list(folder):
        raise BadRequest(f"There is no folder {folder}.")
    paths = list(islice(_walk(tree, folder, step.recursive), MAX_LISTED + 1))
    if len(paths) > MAX_LISTED:
        paths[-1] = f"[cut after {MAX_LISTED} entries; list a folder further down]"
    return "".join(f"{path}\n" for path in paths)


def _walk(tree: Tree, folder: str, recursive: bool) -> Iterator[str]:
    for name, entry in sorted(tree.list(folder).items()):
        path = f"{folder}/{name}" if folder else name
        if entry.mode != FOLDER:
            yield path
        elif recursive:
            yield from _walk(tree, path, recursive)
        else:
            yield f"{path}/"
