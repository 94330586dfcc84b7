"""What a check's report says, whichever format it came in."""

import posixpath
import re
from collections import Counter
from typing import Literal, NamedTuple

from patchkiln.config.policy import ReportKind
from patchkiln.results import Failure, Model
from patchkiln.text import clip, lines_of

NOT_LOADED = "some tests could not be loaded"
NO_TESTS = "its report holds no tests"
ALL_SKIPPED = "every test was skipped"
NOT_CHECKED = "some files could not be checked"
# difflib's pointer at the line above, and pytest's advice to people.
_ASIDE = re.compile(r"\?[-+^ ]+|\[\+\d+ more lines?;.*|Use -v+ to .*")


class Report(Model):
    """Each test is in one list. Ids may repeat, since some runners let two tests share a name.

    A test may have several failures. At most one of them has no `subtest`.
    """

    kind: ReportKind
    problem: str | None = None  # why these results are not complete, as a clause: "its report is missing"
    capped: bool = False  # the linter may have left findings out
    lacks_coverage: bool = False  # the runner failed the run for its coverage, whatever the tests did
    runner: Literal["pytest", "go"] | None = None  # set for the runners that can be told which tests to run
    passed: list[str] = []
    skipped: list[str] = []  # also those that are disabled, or still to be written
    expected_failures: list[str] = []  # they ran, but did not pass
    failures: list[Failure] = []


class Unreadable(Exception):
    """The report is not in the promised format."""


class WorkingFolder(NamedTuple):
    """Where a check ran."""

    root: str  # the copy's absolute path in the sandbox
    cwd: str

    def locate(self, path: str) -> str | None:
        """A path that a tool printed, from the repository's root. None if it lies outside."""
        start = self.cwd
        if path.endswith(".rs"):  # in a workspace's member, Rust names files from the workspace's root
            names = start.split("/")
            inner = (cut for cut in range(len(names)) if path.startswith("/".join([*names[cut:], ""])))
            start = "/".join(names[: next(inner, len(names))])
        absolute = posixpath.normpath(posixpath.join(self.root, start, path))
        inside = absolute.removeprefix(self.root.rstrip("/") + "/")
        return None if inside == absolute else clip(inside, 1000)


def gist(message: str) -> str:
    """The start of a failure's message."""
    lines = (line.strip() for line in lines_of(message[:4000]))
    return clip("\n".join([line for line in lines if not _ASIDE.fullmatch(line)][:6]), 500)


def apply_golangci_limits(report: Report, command: str) -> None:
    """Mark what golangci-lint may have left out. It does not say when it has reached a limit."""
    if any(finding.id == "typecheck" for finding in report.failures):  # no linter runs on code that does not compile
        report.problem = report.problem or NOT_CHECKED
    limits = (
        ("max-same-issues", 3, Counter(finding.message for finding in report.failures)),
        ("max-issues-per-linter", 50, Counter(finding.id for finding in report.failures)),
    )
    for option, default, counts in limits:
        given = re.findall(rf"--{option}[= ]+(\d{{1,9}})", command)
        limit = int(given[-1]) if given else default
        if 0 < limit <= max(counts.values(), default=0):
            report.capped = True
