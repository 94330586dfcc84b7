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
    translated = ((pattern, *GitIgnoreSpecPattern.pattern_to_regex(pattern)) for pattern in reversed(patterns))
    rules = [(_plain_part(pattern), regex, bool(include)) for pattern, regex, include in translated if regex]
    # DOTALL: a folder with a newline in its name must not hide what is below it.
    compiled = functools.cache(functools.partial(re.compile, flags=re.DOTALL))

    def matches(path: str) -> bool:
        for part, regex, include in rules:
            if part in path and compiled(regex).search(path):
                return include
        return False

    return matches


def _plain_part(pattern: str) -> str:
    """Text that every matching path holds. It spares most patterns from being compiled, which is slow."""
    return max(re.findall(r"[\w.-]+", pattern.partition("[")[0]), key=len, default="")
