"""Which files a checkout might convert. This errs towards yes, and git then decides."""

import os
import posixpath
import re
from fnmatch import fnmatchcase

from patchkiln.tree import EXECUTABLE, REGULAR, Entry, Tree

ATTRIBUTES = ".gitattributes"

# On Linux, `text` and `eol=lf` leave a blob as it is on its way out.
_CONVERTS = re.compile(r"\s(eol=crlf|ident\b|working-tree-encoding=|filter=lfs)")


class Attributes:
    """The .gitattributes files of one tree, read as they are needed."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._patterns: dict[str, list[str]] = {}
        self.files: dict[str, Entry] = {}  # those that bear on the paths asked about so far

    def may_convert(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        return any(fnmatchcase(name, pattern) for pattern in self._in_force(folder))

    def _in_force(self, folder: str) -> list[str]:
        if folder not in self._patterns:
            inherited = self._in_force(posixpath.dirname(folder)) if folder else []
            self._patterns[folder] = inherited + self._read(posixpath.join(folder, ATTRIBUTES))
        return self._patterns[folder]

    def _read(self, path: str) -> list[str]:
        entry = self._tree.entry(path)
        if entry is None or entry.mode not in (REGULAR, EXECUTABLE):
            return []
        self.files[path] = entry
        rules = os.fsdecode(self._tree.read(path)).removeprefix("\ufeff").split("\n")
        return [_name_pattern(rule.split()[0]) for rule in rules if _CONVERTS.search(rule) and rule[0] != "#"]


def _name_pattern(pattern: str) -> str:
    # Quotes, escapes, classes and macros mean something else to fnmatch, and git's `?` is one byte.
    return "*" if re.search(r'["\\\[?]', pattern) else pattern.rpartition("/")[2]
