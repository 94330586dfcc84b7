"""Path patterns, as in a .gitignore file."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """A test of whether a path, or a folder above it, is named. The last pattern that fits decides."""
    return _compile(tuple(patterns))


def check_pattern(pattern: str) -> str:
    """Refuse a pattern that would silently match nothing."""
    if {".", ".."} & set(pattern.removeprefix("!").split("/")):
        raise ValueError(f"{pattern!r} can match nothing: write /x for a path at the root, with no . or ..")
    if pattern != pattern.strip():
        raise ValueError(f"{pattern!r} starts or ends with a space")
    if re.search(r"\\[\w.]", pattern):
        raise ValueError(f"{pattern!r} holds a backslash: separate folders with /")
    with contextlib.suppress(ValueError, re.error):
        if GitIgnoreSpecPattern(pattern).include is not None:
            return pattern
    raise ValueError(f"{pattern!r} can match nothing")


@functools.lru_cache(maxsize=1024)
def _compile(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    translated = map(GitIgnoreSpecPattern.pattern_to_regex, reversed(patterns))
    # DOTALL: a folder with a newline in its name must not hide what is below it.
    rules = [(re.compile(regex, re.DOTALL).search, bool(include)) for regex, include in translated if regex]

    def matches(path: str) -> bool:
        for search, include in rules:
            if search(path):
                return include
        return False

    return matches
