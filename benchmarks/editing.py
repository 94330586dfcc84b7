"""Scenarios that need no container: the patch engine, and a draft's steps."""

import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.lab import Lab
from benchmarks.report import OURS, Series, since
from benchmarks.work import expect
from patchkiln.patch.apply import apply_hunks
from patchkiln.patch.errors import PatchError
from patchkiln.patch.parse import parse_hunks
from tests.support import git

SIZES, HUNKS = (1_000, 10_000, 100_000), 10
PATTERN = "def slugify"  # it has few matches, so that bounded output cannot end the search early


def drafts(lab: Lab) -> None:
    """A draft's apply, read and grep on Django."""
    work = lab.warmed("django")
    draft, files, path = lab.kiln.client.draft(work.name), work.files, next(iter(work.files))

    def apply() -> float:
        nonlocal files
        edit, started = work.edit(files), time.perf_counter()
        result = draft.apply(edit.calls)
        elapsed, files = since(started), edit.files
        expect(result.status == "staged", result.summary)
        lab.kiln.results.append(result)
        return elapsed

    def read() -> float:
        started = time.perf_counter()
        text = draft.read(path)
        elapsed = since(started)
        expect(text == files[path], "the draft does not have the edits")
        return elapsed

    def grep(search: Callable[[], str]) -> float:
        started = time.perf_counter()
        lines = search().splitlines()
        elapsed = since(started)
        expect(len(lines) == len(matches), f"grep found {lines}")
        return elapsed

    for name, step in ("apply", apply), ("read", read):
        step()
        lab.report.finish(lab.our_series(f"draft {name}", step))

    in_commit = partial(git, work.repo, "grep", "-n", PATTERN, "main")
    matches, checkout = in_commit().splitlines(), Path(lab.folder, "checkout")
    git(lab.folder, "clone", "-q", work.repo, checkout)
    searches = {
        OURS: partial(draft.grep, PATTERN),
        "git, a commit": in_commit,
        "git, a checkout": partial(git, checkout, "grep", "-n", PATTERN),
    }
    ours, *theirs = (lab.series("draft grep", who, partial(grep, search)) for who, search in searches.items())
    lab.report.finish(ours, theirs)


def patch(lab: Lab) -> None:
    """The patch engine against the Agents SDK's `apply_diff`: ten hunks, of which the last hits or misses."""
    for case in "hit", "miss":
        for size in SIZES:
            text, diff, wanted = _sample(size, case == "hit")
            name = f"patch {case}, {size:,} lines"
            ours = _time(lab, name, OURS, partial(_ours, text.encode(), diff.encode()), wanted and wanted.encode())
            theirs = [_time(lab, name, "apply_diff", partial(_theirs, text, diff), wanted)] if lab.peer_names else []
            lab.report.finish(ours, theirs)


def _sample(size: int, hits: bool) -> tuple[str, str, str | None]:
    lines = [f"    total_{number} = combine(total_{number - 1}, {number % 97})\n" for number in range(size)]
    edited, diff = lines.copy(), ""
    for place in range(size // HUNKS - 10, size, size // HUNKS):
        old = lines[place] if hits or place < size - 10 else "    not in the file\n"
        edited[place] = f"    total_{place} = 0\n"
        before, after = (" " + " ".join(lines[start : start + 3]) for start in (place - 3, place + 1))
        diff += f"@@\n{before}-{old}+{edited[place]}{after}"
    return "".join(lines), diff, "".join(edited) if hits else None


def _ours(data: bytes, diff: bytes) -> bytes | None:
    with suppress(PatchError):
        return apply_hunks(data, parse_hunks(diff)).data
    return None


def _theirs(text: str, diff: str) -> str | None:
    from agents import apply_diff

    with suppress(ValueError):
        return apply_diff(text, diff)
    return None


def _time(lab: Lab, work: str, who: str, apply: Callable[[], object], wanted: object) -> Series:
    expect(apply() == wanted, f"{who} gave a wrong answer for {work}")
    return Series(work, who, [seconds * 1000 for seconds in timeit.repeat(apply, number=1, repeat=lab.runs)])
