"""The arguments that make a test runner run one test, given its name or the id that a failure showed."""

import re
from collections.abc import Callable, Mapping

from patchkiln.errors import BadRequest


def _last_part(test: str) -> str:
    return test.rpartition("::")[2]


def _pytest(test: str) -> list[str]:
    # -k narrows a command that names a folder of its own, to which a path would only add.
    path, *names = test.partition("[")[0].split("::")
    if path.endswith(".py") or "/" in path:
        return [test, "-k", " and ".join([path.rstrip("/").rpartition("/")[2], *names])]
    # To find a bare name pytest loads every file, and one that is broken must not keep the test from running.
    return ["-k", " and ".join([*path.split("."), *names]), "--continue-on-collection-errors"]


def _unittest(test: str) -> list[str]:
    return ["-k", re.sub(r"\.py\b", "", test.rpartition("/")[2]).replace("::", ".")]


def _as_pattern(test: str) -> str:
    return re.sub(r"[\\^$.*+?()[\]{}|]", r"\\\g<0>", _last_part(test))


# What a runner's command holds, which for `npm test` is only its options, and how that runner picks a test.
_RUNNERS: dict[str, Callable[[str], list[str]]] = {
    r"\bpy\.?test\b": _pytest,
    r"unittest|xmlrunner|manage\.py test": _unittest,
    r"\bgo test\b|\bgotestsum\b.* -- ": lambda test: ["-run", f"^{_as_pattern(test)}$"],
    r"\bcargo (nextest|test(?!.* --doc))\b": lambda test: [_last_part(test)],
    r"\b(jest|vitest)\b|--reporter=junit --outputFile": lambda test: ["-t", _as_pattern(test)],
    r"\bmocha\b|--reporter xunit": lambda test: ["--fgrep", _last_part(test)],
    r"\bnode\b.* --test\b": lambda test: [f"--test-name-pattern={_as_pattern(test)}"],
}


def select(test: str, checks: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Which of the checks, given with their commands, to run for this test, and with what arguments."""
    # Arguments are added at the end of a check's command, so only its last part can be given them.
    ends = {name: re.split(r"&&|;|\||(?<!\\)\n", run.strip())[-1].replace("\n", " ") for name, run in checks.items()}
    found = [
        (names, arguments(test))
        for runner, arguments in _RUNNERS.items()
        if (names := [name for name, command in ends.items() if re.search(runner, command)])
    ]
    if not found:
        raise BadRequest("It is not known how these checks pick a test. Leave `test` empty, and give `args` instead.")
    if len({name for names, _ in found for name in names}) > 1:
        runners = ", ".join(dict.fromkeys(name for names, _ in found for name in names))
        raise BadRequest(f"Several checks run tests: {runners}. Put the one that has this test in `names`.")
    return found[0]
