"""What changed between the parent's report and the candidate's."""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache

from patchkiln.config.policy import holds_tests
from patchkiln.gate.diff import BatchDiff
from patchkiln.gate.findings import pair_findings
from patchkiln.gate.pairing import Pairing
from patchkiln.gate.renames import find_renames
from patchkiln.gate.report import Report
from patchkiln.gate.rules import only_tests
from patchkiln.results import Failure

_GO_SUBTEST = re.compile(r"(::(?:Test|Fuzz)\w*/).*", re.DOTALL)
# What differs between two runs of the same code. A date or a time in a subtest's label is its input, and stays.
_ADDRESS = re.compile(
    r"""0x[0-9a-f]{6,} | \b(?=\d*[a-f])[0-9a-f]{8}[0-9a-f-]* | [0-9a-f]{8}-[0-9a-f-]{27}
    | /tmp/[^\s'"]*""",
    re.VERBOSE,
)
_TIME = re.compile(
    r"""\b1\d{9}(\.\d+|\d{3})? | \d{4}-\d\d-\d\d | \d\d?:\d\d:\d\d(\.\d+)? | datetime\([^)]*\)?
    | \b\d+(\.\d+)?\ ?(ms|s|seconds)\b""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Comparison:
    new: list[Failure] = field(default_factory=list)
    old: list[tuple[Failure, Failure]] = field(default_factory=list)  # as on the parent, and as on the candidate
    fixed: list[Failure] = field(default_factory=list)
    vanished: list[str] = field(default_factory=list)  # by their ids on the parent
    renamed: dict[str, str] = field(default_factory=dict)  # from the parent's ids to the candidate's


def compare(before: Report, after: Report, diff: BatchDiff) -> Comparison:
    if holds_tests(after.kind):
        return _compare_tests(before, after, diff)
    findings = pair_findings(before.failures, after.failures, diff)
    return Comparison(findings.new, findings.pairs, findings.old)


def fails_alike(one: Failure, other: Failure) -> bool:
    return _steady(one.message) == _steady(other.message)


def function_of(test: str) -> str:
    """The id without its parameters, which can hold a version number."""
    return test.partition("[")[0] if test.endswith("]") else _GO_SUBTEST.sub(r"\1", test)


def tests_run(report: Report) -> list[str]:
    """An id for each test that ran, however many of its subtests failed."""
    failed = [failure.id for failure in report.failures if failure.subtest is None]
    in_part = {failure.id: None for failure in report.failures if failure.subtest is not None}
    whole = set(failed)
    return [*report.passed, *report.expected_failures, *failed, *(test for test in in_part if test not in whole)]


def _compare_tests(before: Report, after: Report, diff: BatchDiff) -> Comparison:
    # Nearly always nothing has failed and nothing has gone, and a suite can have 100,000 tests.
    is_green = not (before.failures or after.failures) and before.expected_failures == after.expected_failures
    if is_green and (before.passed == after.passed or not Counter(before.passed) - Counter(after.passed)):
        return Comparison()
    renamed = _renamed(before, after, diff)
    before = _with_ids(before, renamed)
    on_both = {*tests_run(before), *before.skipped} & {*tests_run(after), *after.skipped}

    def function(test: str) -> Hashable:
        """A case whose id only one side knows may be the other side's case of the same function."""
        return None if test in on_both else function_of(test)

    failures, new_ids = Pairing(before.failures, after.failures), set(renamed.values())
    failures.by(lambda one: (one.id, one.subtest, _steady(one.message)))
    # An id that is not exactly the parent's is weaker evidence, so there the message's first line has to agree.
    failures.by(lambda one: None if one.id in new_ids else (one.id, one.subtest))
    failures.by(lambda one: (one.id, one.subtest and _ADDRESS.sub("", one.subtest), _first_line(one)))
    failures.by(lambda one: function(one.id) and (function(one.id), one.subtest, _first_line(one)))

    # Marking a passing test as an expected failure hides a regression just as skipping it does.
    given_up = set(after.expected_failures).intersection(before.passed).difference(before.expected_failures)
    tests = Pairing(tests_run(before), (test for test in tests_run(after) if test not in given_up))
    tests.by(lambda test: test)
    was_removed = _removed_cases(diff)
    ids_before = set(tests.old)
    tests.by(lambda test: None if test in ids_before and was_removed(test) else function(test))

    now_green = set(after.passed) | {failure.id for failure in after.failures if failure.subtest}
    now_green -= {failure.id for failure in failures.new}
    old_ids = {new: old for old, new in renamed.items()}
    return Comparison(
        new=failures.new,
        old=[(_with_id(old, old_ids), new) for old, new in failures.pairs],
        fixed=[failure for failure in failures.old if failure.id in now_green],
        vanished=[old_ids.get(test, test) for test in tests.old],
        renamed=renamed,
    )


def _removed_cases(diff: BatchDiff) -> Callable[[str], bool]:
    """A test of whether the batch took a case out of the test files, so that no new case can stand for it.

    It did if most words of the case's parameters have left those files, and have not left the code under test too. A
    case whose id holds a version, or whose expected value was edited, is still the same case.
    """

    @cache
    def lost() -> set[str]:
        in_tests = diff.count_word_changes(only_tests(diff.paths))
        return {word for word, change in in_tests.items() if change < 0 and diff.word_changes[word] >= change}

    def was_removed(test: str) -> bool:
        words = re.findall(r"\w+", test.removeprefix(function_of(test)))
        return 2 * sum(word in lost() for word in words) > len(words)

    return was_removed


def _renamed(before: Report, after: Report, diff: BatchDiff) -> dict[str, str]:
    def function(test: str) -> str:
        return function_of(test).removesuffix("/")

    ran_before, ran_after = tests_run(before), tests_run(after)
    old, new = dict.fromkeys(map(function, ran_before)), dict.fromkeys(map(function, ran_after))
    gone, added = [name for name in old if name not in new], [name for name in new if name not in old]
    names = find_renames(gone, added, diff) if gone and added else {}
    return {test: names[function(test)] + test[len(function(test)) :] for test in ran_before if function(test) in names}


def _with_ids(report: Report, ids: dict[str, str]) -> Report:
    return report.model_copy(
        update={
            "passed": [ids.get(test, test) for test in report.passed],
            "expected_failures": [ids.get(test, test) for test in report.expected_failures],
            "failures": [_with_id(failure, ids) for failure in report.failures],
        }
    )


def _with_id(failure: Failure, ids: dict[str, str]) -> Failure:
    return failure.model_copy(update={"id": ids[failure.id]}) if failure.id in ids else failure


def _first_line(failure: Failure) -> str:
    return _steady(failure.message.partition("\n")[0])


def _steady(text: str) -> str:
    return _TIME.sub("", _ADDRESS.sub("", text))
