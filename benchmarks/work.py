"""The job that everyone is given: a different three-file edit each time, a check, and a commit on a branch."""

import itertools
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import inputs
from tests.support import git

_numbers = itertools.count(1)


class WrongOutcome(Exception):
    """A job did not do what it was timed for."""


def expect(holds: object, problem: str) -> None:
    if not holds:
        raise WrongOutcome(problem)


@dataclass(frozen=True)
class Edit:
    calls: list[dict[str, str]]  # as V4A operations, for Patchkiln
    files: dict[str, str]  # already applied, for the peers
    branch: str


# Enters once the commit is on the branch. Leaving it is the teardown.
Contender = Callable[[Edit], AbstractContextManager[object]]


class Work:
    """A private copy of a repository, and the check to run on it."""

    def __init__(self, name: str, folder: Path, source: str, check: str = "true", **entry: object) -> None:
        self.name, self.check, self.repo = name, check, folder / f"{name}.git"
        git(folder, "clone", "-q", "--bare", inputs.repository(source), self.repo)
        self.files = {path: self._read("main", path) for path in inputs.EDITED[source]}
        self.entry = {"url": self.repo, "branches": ["*"], "checks": {"check": {"run": check}}} | entry

    def edit(self, files: dict[str, str] | None = None, branch: str | None = None) -> Edit:
        """Put a new comment above one definition in each file, as they are on `main` unless given."""
        number, calls, edited = next(_numbers), [], {}
        for path, text in (files or self.files).items():
            lines = [line for line in text.splitlines() if line.startswith(("def ", "class "))]
            line = lines[number % len(lines)]
            calls.append({"type": "update_file", "path": path, "diff": f"@@\n+# Edit {number}\n {line}\n"})
            edited[path] = text.replace(f"{line}\n", f"# Edit {number}\n{line}\n", 1)
        return Edit(calls, edited, branch or f"bench/{number}")

    def verify(self, edit: Edit) -> None:
        changed = git(self.repo, "diff-tree", "-r", "--name-only", f"{edit.branch}^", edit.branch).splitlines()
        expect(changed == sorted(edit.files), f"the tip of {edit.branch} changes {changed[:5]}")
        for path, text in edit.files.items():
            expect(self._read(edit.branch, path) == text, f"{edit.branch} does not have the edit to {path}")

    def _read(self, branch: str, path: str) -> str:
        return subprocess.check_output(["git", "-C", self.repo, "cat-file", "blob", f"{branch}:{path}"]).decode()
