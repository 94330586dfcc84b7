"""The rules on what a change may touch and how large it may be."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile

from patchkiln.config.paths import matcher
from patchkiln.config.policy import POLICY_FILE, Policy, parse_policy
from patchkiln.errors import ConfigError
from patchkiln.results import DiffStat
from patchkiln.text import some
from patchkiln.tree import LINK, SUBMODULE, Changes, File

# macOS passes over these code points in a name, and Windows over the dots and spaces that end one.
_IGNORED_IN_NAMES = re.compile(r"[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]|(?<![. ])[. ]++(?=/|$)")
_TESTS = (
    *("test/", "tests/", "testing/", "__tests__/", "spec/", "testdata/", "__snapshots__/"),
    *("test_*", "*_test.*", "*.test.*", "*.spec.*", "*_spec.rb", "tests.py", "tests.rs", "test.js", "*Test.java"),
)
_RUNNER_CONFIG = (
    *("conftest.py", "sitecustomize.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini"),
    *("noxfile.py", "pyproject.toml", "setup.cfg", ".coveragerc", "ruff.toml", ".ruff.toml", "mypy.ini", ".mypy.ini"),
    *("package.json", "jest.config.*", "vitest.config.*", ".mocharc*", "eslint.config.*", ".eslintrc*"),
    *("Cargo.toml", "nextest.toml", "clippy.toml", "**/.cargo/config*", ".golangci.*", "Makefile", f"/{POLICY_FILE}"),
)


@dataclass(frozen=True)
class Violations:
    refusals: list[str]  # sentences for the model; empty when the change may go on
    offending: list[str]  # the paths that those are about
    protected: list[str]  # the paths that need approval


def find_violations(
    policy: Policy, changes: Changes, stat: DiffStat, *, also_protected: Iterable[str] = ()
) -> Violations:
    """Judge the whole diff that would land. A move is in `changes` by both of its ends."""
    refusals = _too_large(policy, changes, stat)
    offending = []
    for patterns in policy.allowed_paths:
        as_written, folded = matcher(patterns), matcher(map(_fold, patterns))
        if outside := [path for path in changes if not (as_written(path) and folded(_fold(path)))]:
            refusals.append(f"Outside the allowed paths ({some(patterns, 20) or 'none'}): {some(outside)}.")
            offending += outside
    if problem := _policy_file_problem(changes.get(POLICY_FILE)):
        refusals.append(problem)
        offending.append(POLICY_FILE)
    guards = [_guard(tuple(patterns)) for patterns in policy.protected_paths if patterns]
    protected = [path for path, file in changes.items() if any(guard(path, file) for guard in guards)]
    return Violations(refusals, sorted(set(offending)), sorted({*protected, *also_protected}))


def touched_tests(paths: Iterable[str]) -> list[str]:
    """Those that look like tests or a runner's configuration."""
    return sorted(filter(matcher(_TESTS + _RUNNER_CONFIG), paths))


def only_tests(paths: Iterable[str]) -> list[str]:
    return sorted(filter(matcher(_TESTS), paths))


def _too_large(policy: Policy, changes: Changes, stat: DiffStat) -> list[str]:
    sizes = {
        "files": (len(changes), policy.max_changed_files),
        "lines": (stat.insertions + stat.deletions, policy.max_changed_lines),
        "bytes": (sum(len(file.data) for file in changes.values() if file), policy.max_changed_bytes),
    }
    return [
        f"The change is too large: {size:,} {unit}, and max_changed_{unit} is {limit:,}."
        for unit, (size, limit) in sizes.items()
        if limit is not None and size > limit
    ]


def _policy_file_problem(file: File | None) -> str | None:
    if file is None:
        return None
    if file.mode in (LINK, SUBMODULE):
        return f"{POLICY_FILE} must be a regular file."
    try:
        parse_policy(file.data)
    except ConfigError as error:
        return f"The change leaves a policy that cannot be read. {error}"
    return None


@functools.lru_cache(maxsize=256)
def _guard(patterns: tuple[str, ...]) -> Callable[[str, File | None], bool]:
    """A test of whether a change to a path reaches what the patterns name, on any file system."""
    as_written, folded = matcher(patterns), matcher(map(_fold, patterns))
    parents = {parent for pattern in patterns if not pattern.startswith("!") for parent in _parents(_fold(pattern))}

    def guards(path: str, file: File | None) -> bool:
        name = _fold(path)
        # With the slash, a file or link that takes a protected folder's place is caught too.
        if as_written(path) or folded(name) or folded(name + "/") or name in parents:
            return True
        leads_elsewhere = file is not None and file.mode in (LINK, SUBMODULE)
        return leads_elsewhere and any(
            parent.count("/") == name.count("/") and fnmatchcase(name, parent) for parent in parents
        )

    return guards


def _parents(pattern: str) -> list[str]:
    """The folders on the way to what an anchored pattern names."""
    segments = list(takewhile(lambda segment: segment != "**", pattern.strip("/").split("/")[:-1]))
    return ["/".join(segments[: depth + 1]) for depth in range(len(segments))]


def _fold(path: str) -> str:
    """The one spelling of all those that some file system takes for the same name."""
    return _IGNORED_IN_NAMES.sub("", unicodedata.normalize("NFC", path).casefold())
