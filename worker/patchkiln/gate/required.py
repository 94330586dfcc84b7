"""`must_pass`: the tests that a caller insists on."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence

from patchkiln.gate.report import Report

_LEVEL = re.compile(r"::| > ")
_PARAMETERS = re.compile(r"(?<=\w)\[")  # a bracket may also open a folder's name, as in `app/[id]/page.test.js`


def unmet(must_pass: Sequence[str], reports: Iterable[tuple[str, Report]]) -> dict[str, str]:
    """Why each id did not pass. An id may name several tests; all must pass. Reports come with their check's cwd."""
    if not must_pass:
        return {}
    outcomes: dict[str, set[str]] = {_spelling(name): set() for name in must_pass}
    for cwd, report in reports:
        failed = [failure.id for failure in report.failures]
        lists = {
            "passed": report.passed,
            "was skipped": report.skipped,
            "is an expected failure": report.expected_failures,
            "failed": failed,
        }
        for outcome, tests in lists.items():
            for test in set(tests):
                for name in outcomes.keys() & map(_spelling, _names(test, cwd)):
                    outcomes[name].add(outcome)
    seen = {name: outcomes[_spelling(name)] for name in must_pass}
    # min(): "failed" is named before the others.
    return {name: min(found - {"passed"}, default="did not run") for name, found in seen.items() if found != {"passed"}}


def _names(test: str, cwd: str) -> Iterator[str]:
    """The test's own id, those of the function, class and file around it, and its id without the outer levels."""
    function, parameters = _split(test)
    levels = _LEVEL.split(function, maxsplit=32)
    for cut in range(len(levels)):
        outer, inner = "::".join(levels[: cut + 1]), "::".join(levels[cut:])
        yield from (outer, posixpath.join(cwd, outer), inner, inner + parameters)
    yield posixpath.join(cwd, test)


def _spelling(name: str) -> str:
    """One spelling for `tests/test_a.py::B::c` and `tests.test_a.B.c`: a report may not say where the file ends."""
    function, parameters = _split(name.removeprefix("./"))
    return re.sub(r"\.py::|::| > |/", ".", function.removesuffix(".py")) + parameters


def _split(test: str) -> tuple[str, str]:
    """The function, and its parameters in their brackets."""
    found = _PARAMETERS.search(test) if test.endswith("]") else None
    return (test[: found.start()], test[found.start() :]) if found else (test, "")
