"""What a check's report says, whichever format it came in."""

import posixpath
import re
from typing import Literal, NamedTuple

from patchkiln.config.policy import ReportKind
from patchkiln.gate.text import clip, lines_of
from patchkiln.results import Failure, Model

NOT_LOADED = "some tests could not be loaded"
# difflib's pointer at the line above, and pytest's advice to people.
_ASIDE = re.compile(r"\?[-+^ ]+|\[\+\d+ more lines?;.*|Use -v+ to .*")


class Report(Model):
    """Ids may repeat: some runners let two tests share a name."""

    kind: ReportKind
    problem: str | None = None  # why these results are not complete, as a clause: "its report is missing"
    capped: bool = False  # the linter may have left findings out
    runner: Literal["pytest", "go"] | None = None  # set for the runners that can be told which tests to run
    passed: list[str] = []
    skipped: list[str] = []
    failures: list[Failure] = []


class Unreadable(Exception):
    """The report is not in the promised format."""


class Place(NamedTuple):
    """Where a check ran."""

    root: str  # the copy's absolute path in the sandbox
    cwd: str

    def locate(self, path: str) -> str | None:
        """A path that a tool printed, from the repository's root. None if it lies outside."""
        absolute = posixpath.normpath(posixpath.join(self.root, self.cwd, path))
        inside = absolute.removeprefix(self.root.rstrip("/") + "/")
        return None if inside == absolute else clip(inside, 1000)


def gist(message: str) -> str:
    """The start of a failure's message."""
    lines = (line.strip() for line in lines_of(message[:4000]))
    return clip("\n".join([line for line in lines if not _ASIDE.fullmatch(line)][:6]), 500)
