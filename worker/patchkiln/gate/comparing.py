"""What changed between the parent's report and the candidate's."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from patchkiln.gate.report import Report
from patchkiln.results import Failure

T = TypeVar("T")
_GO_SUBTEST = re.compile(r"(::(?:Test|Fuzz)\w*/).*", re.DOTALL)


class Difference(NamedTuple):
    new: list[Failure]
    already_failing: list[str]
    fixed: list[str]
    vanished: list[str]


def compare(before: Report, after: Report) -> Difference:
    return _compare_tests(before, after) if after.kind == "junit" else _compare_findings(before, after)


def _compare_tests(before: Report, after: Report) -> Difference:
    ran_before, ran_after = _ran(before), _ran(after)
    known_before, known_after = {*ran_before, *before.skipped}, {*ran_after, *after.skipped}

    def renamed(test: str) -> Hashable:
        """A case whose id only one side knows may be the other side's case of the same function."""
        return ("case", test) if test in known_before and test in known_after else function_of(test)

    mended, new = _cancel(
        before.failures, after.failures, lambda failure: failure.id, lambda failure: renamed(failure.id)
    )
    vanished, _ = _cancel(ran_before, ran_after, lambda test: test, renamed)
    fixed, _ = _cancel([failure.id for failure in mended], vanished, lambda test: test)
    return Difference(new, [failure.id for failure in _without(after.failures, new)], fixed, vanished)


def _compare_findings(before: Report, after: Report) -> Difference:
    # Only counts decide. The finer keys go first so that the findings left over are the ones that the batch added.
    fixed, new = _cancel(
        before.failures,
        after.failures,
        lambda finding: (finding.id, finding.file, finding.message, finding.line),
        lambda finding: (finding.id, finding.file, finding.message),
        lambda finding: (finding.id, finding.file),
        lambda finding: (finding.id, finding.message),  # moved to another file
    )
    return Difference(new, list(map(_label, _without(after.failures, new))), list(map(_label, fixed)), [])


def _cancel(old: Sequence[T], new: Sequence[T], *keys: Callable[[T], Hashable]) -> tuple[list[T], list[T]]:
    """Pair items off one to one, by each key in turn. Returns what is left of each side."""
    for key in keys:
        old, new = _surplus(old, new, key), _surplus(new, old, key)
    return list(old), list(new)


def _surplus(items: Sequence[T], others: Sequence[T], key: Callable[[T], Hashable]) -> list[T]:
    partners = Counter(map(key, others))
    left = []
    for item in items:
        if partners[name := key(item)]:
            partners[name] -= 1
        else:
            left.append(item)
    return left


def _without(failures: list[Failure], some: list[Failure]) -> list[Failure]:
    return _surplus(failures, some, id)


def _ran(report: Report) -> list[str]:
    return [*report.passed, *(failure.id for failure in report.failures)]


def function_of(test: str) -> str:
    """The id without its parameters, which can hold a version number."""
    return test.partition("[")[0] if test.endswith("]") else _GO_SUBTEST.sub(r"\1", test)


def _label(finding: Failure) -> str:
    return f"{finding.id} in {finding.file}" if finding.file else finding.id
