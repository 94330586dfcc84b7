"""Which files a policy names: patterns as in a .gitignore file, and what requirements files include."""

import contextlib
import functools
import posixpath
import re
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

_INCLUDE = re.compile(r"""^[ \t]*(?:-[rc]|--requirement|--constraint)[ =]*["']?([^\s"']+)""", re.M)


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """A test of whether a path, or a folder above it, is named. The last pattern that fits decides."""
    return _compile(tuple(patterns))


def with_includes(requirements_files: Iterable[str], read: Callable[[str], bytes | None]) -> list[str]:
    """pip's requirements files, and all that they include. `read` gives None for a file that is not there."""
    found: dict[str, None] = {}
    waiting = deque(requirements_files)
    while waiting:
        path = waiting.popleft()
        if path not in found and (data := read(path)) is not None:
            found[path] = None
            names = _INCLUDE.findall(data.decode("utf-8-sig", errors="replace"))
            waiting += (posixpath.normpath(posixpath.join(posixpath.dirname(path), name)) for name in names)
    return list(found)


def check_pattern(pattern: str) -> str:
    """Refuse a pattern that would silently match nothing."""
    if {".", ".."} & set(pattern.removeprefix("!").split("/")):
        raise ValueError(f"{pattern!r} can match nothing: write /x for a path at the root, with no . or ..")
    if pattern != pattern.strip():
        raise ValueError(f"{pattern!r} starts or ends with a space")
    if re.search(r"\\[\w.]", pattern):
        raise ValueError(f"{pattern!r} holds a backslash: separate folders with /")
    with contextlib.suppress(ValueError, re.error):
        if _rule(pattern):
            return pattern
    raise ValueError(f"{pattern!r} can match nothing")


@functools.lru_cache(maxsize=1024)
def _compile(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    parts = [(_plain_part(pattern), pattern) for pattern in reversed(patterns)]
    rule_for = functools.cache(_rule)

    def matches(path: str) -> bool:
        for part, pattern in parts:
            if part in path and (rule := rule_for(pattern)) and rule.regex.search(path):
                return rule.include
        return False

    return matches


def _plain_part(pattern: str) -> str:
    """Text that every matching path holds. It spares most patterns from being compiled, which is slow."""
    return max(re.findall(r"[\w.-]+", pattern.partition("[")[0]), key=len, default="")


class _Pattern(NamedTuple):
    regex: re.Pattern[str]
    include: bool


def _rule(pattern: str) -> _Pattern | None:
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern  # slow to import, and many commands do without

    regex, include = GitIgnoreSpecPattern.pattern_to_regex(pattern)
    # DOTALL: a folder with a newline in its name must not hide what is below it.
    return _Pattern(re.compile(regex, re.DOTALL), bool(include)) if regex else None
