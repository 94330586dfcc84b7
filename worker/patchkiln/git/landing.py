"""The outcomes of moving a branch."""

import re
from dataclasses import dataclass

from patchkiln.git.objects import Objects

# Git's words for a branch `a` beside a branch `a/b`, and for a name too long for the disk.
IMPOSSIBLE_NAME = re.compile(r"exists; cannot create|non-empty directory|File name too long")


@dataclass(frozen=True)
class Landed:
    """The commit is on the branch."""


@dataclass(frozen=True)
class Moved:
    """The branch is not where it was expected, and lacks the commit."""

    tip: str | None = None


@dataclass(frozen=True)
class Refused:
    """The branch may not be moved, and is as it was."""

    message: str


Landing = Landed | Moved | Refused


def landed_or_moved(objects: Objects, commit: str, tip: str | None) -> Landed | Moved:
    """What it means that the branch is at `tip`, and not where it was expected."""
    return Landed() if tip and objects.is_ancestor(commit, tip) else Moved(tip)
