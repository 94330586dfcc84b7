"""The file that $PATCHKILN_CHANGED names. A variable alone could not hold ten thousand paths."""

import os
import posixpath
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from patchkiln.checks.storage import digest
from patchkiln.config.paths import matcher
from patchkiln.tree import REGULAR, File
from patchkiln_sandbox.api import ROOT

VARIABLE = "PATCHKILN_CHANGED"


class ChangedList(NamedTuple):
    name: str  # under the sandbox's root; equal lists have equal names
    file: File

    @property
    def env(self) -> dict[str, str]:
        return {VARIABLE: f"{ROOT}/{self.name}"}


def changed_list(changed: Iterable[str], patterns: Sequence[str] = (), cwd: str = ".") -> ChangedList:
    """One path a line, as seen from `cwd`. A batch cannot name a path with a control character."""
    paths = sorted(filter(matcher(patterns), changed) if patterns else changed)
    if cwd != ".":
        paths = [posixpath.relpath(f"/{path}", f"/{cwd}") for path in paths]
    # A tool would take `-x` for an option and `@x` for a file of arguments.
    text = "".join(f"./{path}\n" if path[0] in "-@" else f"{path}\n" for path in paths)
    return ChangedList(f"changed-{digest(text)}", File(REGULAR, os.fsencode(text)))
