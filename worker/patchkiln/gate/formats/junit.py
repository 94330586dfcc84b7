"""JUnit XML. Each runner writes its own dialect, and some say in their log what they leave out of the report.

Every <testcase> becomes a `_Case`. A function for the runner turns those into `_Test`s, one for each test that really
exists, and `parse` sorts the tests by outcome. tests/gate/recorded has the real output that each rule comes from.
"""

import contextlib
import functools
import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, ParseError, fromstring

from defusedxml import ElementTree

from patchkiln.gate.formats.log import parse as parse_log
from patchkiln.gate.report import (
    ALL_SKIPPED,
    NO_TESTS,
    NOT_CHECKED,
    NOT_LOADED,
    Report,
    Unreadable,
    WorkingFolder,
    gist,
)
from patchkiln.results import Failure
from patchkiln.text import clip, lines_of, plain

_Runner = Literal["pytest", "unittest", "go", "node", "jest", "other"]
# "unknown" is for a test that either passed or is a todo. It is not listed as passed.
_Outcome = Literal["passed", "skipped", "expected_failure", "unknown"]

_MAX_DEPTH = 32
_LONGEST_ID = 1000
_SUITES = ("testsuites", "testsuite")
_FAULTS = ("failure", "error")
_TEARDOWN = "teardown"

# What XML forbids, and runners write all the same: colour codes, other control characters, and references to them.
_FORBIDDEN = re.compile(
    r"(?:\x1b|&#0*27;|&#x0*1[bB];)\[[\d;?]*[A-Za-z]|[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffe\uffff]"
    r"|&#0*(?P<decimal>\d{1,7});|&#x0*(?P<hex>[\da-fA-F]{1,6});"
)
_TIMESTAMP = re.compile(r"[-_ ]?(?<!\d)(20\d{12}(?!\d)|20\d\d-\d\d-\d\d[T ]\d\d:\d\d(:\d\d[.\d]*)?(Z|[+-]\d\d:?\d\d)?)")
_QUALIFIED = re.compile(r"[\w$-]+([./\\][\w$-]+)+")  # a class with its package, or a path
_NOT_RUN = {"disabled", "notrun", "skipped", "suppressed", "pending", "todo"}
# CTest writes these as skipped, though it counts them as failed.
_COULD_NOT_START = re.compile(r"Unable to find executable|Required Files Missing|Fixture dependency failed")

# Messages that say nothing; the element's text then has the cause.
_BLAND = re.compile(
    r'|Failed|test failed|collection failure|thread .* panicked at \S+|failed on setup with "file /[\s\S]*'
)
_NOISE = re.compile(
    r"^[ \t]*(=== [A-Z]+ |--- FAIL|thread .* panicked at |note: run with|● Test suite failed|at .*(:\d+\)?|>\))$).*"
    r"|^stack backtrace:[\s\S]*",
    re.M,
)
_ANY_FRAME = re.compile(r"""(?<![^\s("'])(?:file://)?([\w./@+-]+\.[a-z]+)(?::|", line )(\d{1,9})""")
_INSTALLED = re.compile(r"(^|/)(node_modules|site-packages)/")

_PYTEST_CAUSE = re.compile(r"^E +(.*)", re.M)
_PYTEST_FRAME = re.compile(r"^([^\s:]+):(\d{1,9}):", re.M)
_PYTEST_SUMMARY = re.compile(r"(?:FAILED|SUBFAILED(?P<label>[\[(].*?[\])])) (?P<rest>\S+::.*)")
_PYTEST_HEADING = re.compile(r"_+ (?P<name>[\w.]+(?:\[.*?\])?)(?: (?P<label>[\[(].*))? _+")
_PYTEST_SUBTEST_TOTAL = re.compile(r"contains \d+ failed subtests?")
_UNITTEST_SUBTEST = re.compile(r"(\w+) ([\[(].*)", re.DOTALL)
_UNITTEST_FIXTURE = re.compile(r"((?:setUp|tearDown)(?:Class|Module)) \((\S+)\)")
_UNITTEST_TEARDOWN = re.compile(r", in (tearDown|asyncTearDown)$", re.M)
# As pytest-cov, Jest, Vitest, nyc and c8 say it.
_LOW_COVERAGE = re.compile(
    r"^FAIL Required test coverage|^Jest: .*threshold.* not met|^ERROR: Coverage for .* threshold"
)
_GO_CRASH = re.compile(r"^(panic|fatal error): ", re.M)
_GO_RERUN = re.compile(r"DONE \d+ runs, ")
_JS_FILE = re.compile(r"\.[cm]?[jt]sx?$")
_NODE_LOCATION = re.compile(r"test at (.+):(\d{1,9}):\d+")
_NODE_RESULT = re.compile(r" *([✔✖]) (.+?)(?: \([\d.]+ms\))?( # EXPECTED FAILURE)?")
_JEST_NOT_LOADED = "Test suite failed to run"
_JEST_HOOK = "Test execution failure: could be caused by test hooks"
_JEST_TOTAL = re.compile(r"Test Suites: .* (\d{1,9}) total")
_MOCHA_HOOK = re.compile(r'"(before all|before each|after each|after all)" hook\b')


class _Case(NamedTuple):
    """A <testcase>, with the suites around it from the outside in."""

    element: Element
    suites: tuple[Element, ...]

    @property
    def name(self) -> str:
        return self.element.get("name", "")

    @property
    def group(self) -> str:
        return self.element.get("classname", "")

    @property
    def faults(self) -> list[Element]:
        """Surefire and nextest keep a retried test's other attempts under other tags, so those are left out."""
        return [child for child in self.element if child.tag in _FAULTS]


@dataclass(slots=True)
class _Test:
    id: str
    outcome: _Outcome = "passed"  # counts only when there are no failures
    failures: list[Failure] = field(default_factory=list)
    problem: str | None = None  # set if its failure kept other tests from running
    suite: str = ""  # where it belongs, for `_charge_suite_failures`
    stands_for_suite: bool = False  # no test, but the failure of a suite whose tests ran


def parse(files: Mapping[str, str], folder: WorkingFolder, log: str, command: str) -> Report:
    roots = list(filter(None, (_document(name, text) for name, text in files.items())))
    if not roots:
        raise Unreadable("a folder with no JUnit XML in it")
    of_mypy = [root for root, _ in roots if root.get("name") == "mypy"]
    roots = [one for one in roots if one[0] not in of_mypy]
    findings = _mypy_findings(of_mypy, folder, command)
    if not roots:
        return findings
    lines = [line[:2000] for line in lines_of(log)]
    # A project may rename the suites by which these two are known.
    hint: _Runner | None = None
    if "" in files and "pytest" in command and re.search(r"--junit-?xml\b", command):
        hint = "pytest"
    elif re.search(r"\bjest\b", command) or any(map(_JEST_TOTAL.fullmatch, lines)):
        hint = "jest"
    by_runner: dict[_Runner, list[list[_Case]]] = defaultdict(list)
    tests = [_as_subtests("mypy", findings)] if of_mypy else []
    for root, from_node in roots:
        cases = list(_cases(root, ()))
        runner = "node" if from_node else _runner(root, cases, hint)
        by_runner[runner].append(cases)
        tests += _failed_suites(root, folder, trust_counts=runner != "go")[0]

    for runner, documents in by_runner.items():
        cases = [case for document in documents for case in document]
        if runner == "pytest":
            tests += _pytest_tests(documents, folder, lines)
        elif runner == "unittest":
            tests += _unittest_tests(cases, folder)
        elif runner == "go":
            tests += _go_tests(cases, folder, "--rerun-fails" in command or any(map(_GO_RERUN.match, lines)))
        elif runner == "node":
            tests += _node_tests(cases, folder, lines)
        elif runner == "jest":
            tests += _jest_tests(cases, folder, lines)
        else:
            # The name of a lone <testsuite> is that of the whole run, and tells no tests apart.
            lone = "" in files and roots[0][0].tag == "testsuite"
            tests += (_other_test(case, folder, case.suites[1:] if lone else case.suites) for case in cases)

    report = _report(_charge_suite_failures(tests))
    report.lacks_coverage = any(map(_LOW_COVERAGE.search, lines))
    if by_runner.keys() == {"pytest"}:
        report.runner = "pytest"
    elif by_runner.keys() == {"go"}:
        report.runner = "go"
    return report


def _mypy_findings(roots: list[Element], folder: WorkingFolder, command: str) -> Report:
    """mypy writes all its findings as one test. Once that was red, no finding would be new."""
    faults = (fault for root in roots for case in _cases(root, ()) for fault in case.faults)
    report = parse_log({}, folder, "\n".join(fault.text or "" for fault in faults), command)
    if any(root.get("errors", "0") != "0" for root in roots):  # it stopped, as it does at a syntax error
        report.problem = NOT_CHECKED
    return report


def _as_subtests(name: str, findings: Report) -> _Test:
    """A report that also has tests is compared by tests' ids. So each finding gets a name that holds no line number."""
    seen = Counter[str]()
    for finding in findings.failures:
        label = re.sub(r"line \d+", "line", f"{finding.file}: {finding.message} [{finding.id}]")
        seen[label] += 1
        finding.subtest = label if seen[label] == 1 else f"{label} #{seen[label]}"
    return _Test(name, failures=findings.failures, problem=findings.problem, suite=name)


def _report(tests: Iterable[_Test]) -> Report:
    report = Report(kind="junit")
    lists = {"passed": report.passed, "expected_failure": report.expected_failures}
    any_ran = False
    for test in tests:
        if test.problem and not report.problem:
            report.problem = test.problem
        if not test.id:
            continue
        name = _bounded(test.id)
        for failure in test.failures:
            failure.id = name
        if test.failures:
            report.failures += test.failures
        else:
            lists.get(test.outcome, report.skipped).append(name)
        any_ran = any_ran or bool(test.failures) or test.outcome != "skipped"
    if not any_ran:
        report.problem = report.problem or (ALL_SKIPPED if report.skipped else NO_TESTS)
    return report


def _charge_suite_failures(tests: list[_Test]) -> Iterator[_Test]:
    """Give a suite's own failure, such as one in its teardown, to its first test that ran.

    As a test of its own, it would seem to have vanished once a batch fixed it.
    """
    first: dict[str, _Test] = {}
    for test in tests:
        if not test.stands_for_suite and (test.failures or test.outcome != "skipped"):
            first.setdefault(test.suite, test)
    for test in tests:
        if test.stands_for_suite and test.suite in first:
            first[test.suite].failures += test.failures
    return (test for test in tests if not (test.stands_for_suite and test.suite in first))


# Reading the XML


def _document(name: str, text: str) -> tuple[Element, bool] | None:
    """A file's root, and whether Node wrote it. None for a file in a folder that is plainly something else."""
    if name and (not name.endswith(".xml") or ("<!DOCTYPE" in text and "<testsuite" not in text)):
        return None
    try:
        text = _FORBIDDEN.sub(_if_allowed, text).lstrip()
        # Only a DTD can make XML dangerous, and the parser that refuses one is three times slower.
        root = ElementTree.fromstring(text, forbid_dtd=True) if "<!DOCTYPE" in text else fromstring(text)
    except (ParseError, ValueError) as error:
        where = f"{clip(plain(name), 200)}: " if name else ""
        raise Unreadable(f"not valid XML ({where}{clip(str(error), 200)})") from None
    if root.tag in _SUITES:
        return root, "<!-- duration_ms " in text
    if not name:
        raise Unreadable("not JUnit XML")
    return None


def _if_allowed(found: re.Match[str]) -> str:
    code = int(found["decimal"]) if found["decimal"] else int(found["hex"] or "0", 16)
    allowed = code in (9, 10, 13) or 0x20 <= code < 0xD800 or 0xE000 <= code < 0xFFFE or 0x10000 <= code <= 0x10FFFF
    return found[0] if allowed else ""


def _cases(element: Element, suites: tuple[Element, ...], depth: int = 0) -> Iterator[_Case]:
    if depth > _MAX_DEPTH:
        raise Unreadable("nested too deeply")
    if element.tag == "testsuite":
        suites = (*suites, element)
    for child in element:
        if child.tag == "testcase":
            yield _Case(child, suites)
        elif child.tag in _SUITES:
            yield from _cases(child, suites, depth + 1)


def _runner(root: Element, cases: list[_Case], hint: _Runner | None) -> _Runner:
    suites = [root] if root.tag == "testsuite" else root.findall("testsuite")
    if hint == "pytest" or root.get("name") == "pytest tests" or any(suite.get("name") == "pytest" for suite in suites):
        return "pytest"
    if any(suite.find("properties/property[@name='go.version']") is not None for suite in suites):
        return "go"
    if any(element.get("file", "").endswith(".py") for element in (*suites, *(case.element for case in cases))):
        return "unittest"
    return "jest" if root.get("name") == "jest tests" or (hint == "jest" and root.tag == "testsuites") else "other"


def _failed_suites(suite: Element, folder: WorkingFolder, trust_counts: bool) -> tuple[list[_Test], Counter[str]]:
    """The suites that failed outside any test case, and how many errors and failures are written out in this one.

    gotestsum's `errors` cannot be trusted, since it counts the lines that `go test` wrote to stderr.
    """
    failed: list[_Test] = []
    written: Counter[str] = Counter()
    for child in suite:
        if child.tag in _SUITES:
            inner, counts = _failed_suites(child, folder, trust_counts)
            failed += inner
            written += counts
        elif child.tag == "testcase" and len(
            child
        ):  # Surefire's totals include <flakyError>, <rerunFailure> and the like
            written.update(kind for part in child for kind in _FAULTS if part.tag.lower().endswith(kind))
    errors = _number(suite, "errors")
    # Mocha counts its <failure> elements as errors.
    explained = written["error"] + max(0, written["failure"] - _number(suite, "failures"))
    fault = next((child for child in suite if child.tag in _FAULTS), None)
    if fault is None and trust_counts and errors > explained:
        fault = Element("error", message="The report counts an error that belongs to no test")
    if fault is not None:
        failure = _failure(fault, folder, suite.get("file"))
        failed.append(_Test(_suite_name(suite, folder) or "(suite)", failures=[failure], problem=NOT_LOADED))
        written["error"] += max(1, errors - explained)
    return failed, written


def _number(element: Element, attribute: str) -> int:
    value = element.get(attribute, "")
    return int(value) if len(value) < 10 and value.isdecimal() else 0


# What all runners share


def _test(test_id: str, case: _Case, folder: WorkingFolder) -> _Test:
    element, faults = case.element, case.faults
    skip = element.find("skipped")
    status = element.get("status")
    if skip is not None and skip.get("type") == "todo":  # Node lists a todo that throws as failed too
        faults = []
    elif skip is not None and status == "notrun" and _COULD_NOT_START.match(skip.get("message", "")):
        faults = [skip]
    elif not faults and status in ("fail", "failed"):
        faults = [Element("failure")]
    # CTest gives the cause only as the test's output.
    output = element.findtext("system-out", "") if status == "fail" and len(faults) == 1 else ""
    failures = [_failure(fault, folder, element.get("file"), case.group, output) for fault in faults]
    problem = _incomplete(case, faults[0]) if faults else None
    return _Test(test_id, _outcome(element), _numbered(failures), problem)


def _outcome(element: Element) -> _Outcome:
    skip = element.find("skipped")
    if skip is None:
        return "skipped" if _NOT_RUN & {element.get("status"), element.get("result")} else "passed"
    expected = skip.get("type") in ("pytest.xfail", "XFAIL") and not skip.get("message", "").startswith("[NOTRUN]")
    return "expected_failure" if expected else "skipped"


def _numbered(failures: list[Failure]) -> list[Failure]:
    """Label one test's failures so that at most one is without a label, and it still counts as one test."""
    for number, failure in enumerate((failure for failure in failures if failure.subtest is None), 1):
        failure.subtest = f"#{number}" if number > 1 else None
    unnamed = (failure for failure in failures if failure.subtest == "(<subtest>)")  # as Python prints one
    for number, failure in enumerate(unnamed, 1):
        failure.subtest = f"#{number}"
    return failures


def _incomplete(case: _Case, fault: Element) -> str | None:
    """Whether this failure kept other tests from running."""
    group, name, message = case.group[:300], case.name[:300], fault.get("message", "")
    hook = _MOCHA_HOOK.match(name)
    if (
        message == "collection failure"  # pytest
        or message.startswith("Failed to import test module")
        or group in ("unittest.loader._FailedTest", _JEST_NOT_LOADED)
        or (not group and name == "TestMain")  # gotestsum
        or name in ("[build failed]", "[setup failed]")  # go-junit-report
        or (hook and hook[1] != "after all")
        or name in ("", "initializationError")  # GoogleTest's and JUnit's failures of a whole class
        or (name == group and "." in fault.get("type", ""))  # older Surefire's, with a Java exception as its type
    ):
        return NOT_LOADED
    if message.startswith("worker ") and " crashed " in message:  # pytest-xdist
        return "a test crashed its process"
    if message in ("Failed", "Runtime error") and _GO_CRASH.search(fault.text or ""):
        return "a panic cut its run short"
    # Go ends each failed test with this line, unless the test ended the process, as log.Fatal does.
    if message == "Failed" and (fault.text or "").startswith("=== RUN") and "--- FAIL" not in (fault.text or ""):
        return "a test ended its process, so later tests did not run"
    return None


def _failure(
    fault: Element,
    folder: WorkingFolder,
    file: str | None,
    group: str = "",
    output: str = "",
    *,
    from_pytest: bool = False,
) -> Failure:
    """A failure, placed at its innermost frame in the repository, or else in `file`. `_report` fills in its id."""
    message, text = fault.get("message", ""), (fault.text or output)[:100_000]
    if _BLAND.fullmatch(message[:1000]):
        causes = _PYTEST_CAUSE.findall(text)[-6:] if from_pytest else []
        message = "\n".join(causes) or _NOISE.sub("", text[:4000]).strip() or message
    # Python prints the innermost frame last; the others print it first.
    frames = (_PYTEST_FRAME if from_pytest else _ANY_FRAME).findall(text)
    if from_pytest and frames and (library := frames[-1][0].partition("site-packages/")[2]):
        message = f"{gist(message)}\nRaised in {library}:{frames[-1][1]}"
    source = group[-200:].rpartition(".")[2].partition("$")[0]
    for path, line in reversed(frames) if from_pytest or "Traceback (most recent call last)" in text else frames:
        # Go and Java give a bare file name, in a folder that the report does not name.
        bare = "/" not in path and path.endswith((".go", ".java"))
        if bare and path.endswith(".java") and path != f"{source}.java":  # it may be one of JUnit's own
            continue
        if (found := folder.locate(path)) and not _INSTALLED.search(found):
            message = message.removeprefix(f"{path}:{line}: ").removeprefix(f"{path}:{line}\n")
            return Failure(id="", message=gist(message), file=clip(path, 1000) if bare else found, line=int(line))
    return Failure(id="", message=gist(message), file=folder.locate(file[:1000]) if file else None)


def _id(case: _Case, folder: WorkingFolder, suites: Sequence[Element]) -> str:
    """`classname::name`, behind the file or else the suites, unless the class name says as much."""
    group, name = _relative(case.group, folder), _relative(case.name, folder)
    names = [_suite_name(suite, folder) for suite in suites]
    if file := _file(case, folder):
        stem = re.sub(r"\.\w+$", "", file).replace("/", ".")
        outer = [] if f"{group.removeprefix('./').replace('/', '.')}.".startswith(f"{stem}.") else [file]
        outer += [] if group else [suite for suite in names[-1:] if suite != file]
    elif not group:
        outer = names or [_suite_name(suite, folder) for suite in case.suites[-1:]]
    else:
        # Surefire files a class under whichever suite ran it, and a package tells classes apart anyway.
        is_qualified = _QUALIFIED.fullmatch(group[:300])
        outer = [suite for suite in names if suite not in group[:1000] and (_JS_FILE.search(suite) or not is_qualified)]
    return "::".join(filter(None, [clip("::".join(filter(None, outer)), 300), group, name]))


def _file(case: _Case, folder: WorkingFolder) -> str:
    """The test's file as its runner names it, but never as an absolute path. Empty if the report does not say."""
    elements = (case.element, *reversed(case.suites))
    file = next(filter(None, (element.get("file") for element in elements)), "")[:1000]
    return (folder.locate(file) or "") if file.startswith("/") else file.removeprefix("./")


def _suite_name(suite: Element, folder: WorkingFolder) -> str:
    return _steady(suite.get("name", "")[:300], folder)


@functools.lru_cache(maxsize=2 * _MAX_DEPTH)
def _steady(name: str, folder: WorkingFolder) -> str:
    """A suite's name without what differs from run to run."""
    return _relative(_TIMESTAMP.sub("", name), folder)


def _relative(name: str, folder: WorkingFolder) -> str:
    return name.replace(f"{folder.root}/", "")


def _bounded(test_id: str) -> str:
    """An id is repeated for each failing subtest, so a huge one is shortened. The hash keeps it unique."""
    if len(test_id) <= _LONGEST_ID:
        return test_id
    return f"{test_id[: _LONGEST_ID - 100]}...{hashlib.sha256(test_id.encode()).hexdigest()[:16]}...{test_id[-50:]}"


def _other_test(case: _Case, folder: WorkingFolder, suites: Sequence[Element]) -> _Test:
    """A test of Mocha, CTest, GoogleTest, nextest, Surefire or a runner that we do not know. Each is listed once."""
    if not (case.name or case.faults):
        return _Test("", problem="its run was cut short")
    test = _test(_id(case, folder, suites) or "(suite)", case, folder)
    test.suite = f"{_file(case, folder)}::{case.group}"
    if test.failures and case.name.startswith('"after all" hook'):
        _make_teardown(test)
    return test


def _make_teardown(test: _Test) -> None:
    test.stands_for_suite = True
    for failure in test.failures:
        failure.subtest = f"suite {_TEARDOWN}"


# pytest


def _pytest_tests(documents: list[list[_Case]], folder: WorkingFolder, log: list[str]) -> Iterator[_Test]:
    """pytest lists a test again for each retry, and for an error in teardown after a failure."""
    groups: list[tuple[str, list[_Case]]] = []
    for cases in documents:
        by_id: dict[str, list[_Case]] = defaultdict(list)
        for case in cases:
            if name := case.name:
                by_id[_pytest_id(case.group, name, case.element.get("file", ""))].append(case)
            else:  # the test under way when pytest was stopped
                yield _Test("", problem="its run was cut short")
        groups += by_id.items()
    summary, headings = _pytest_labels(log, {test_id for test_id, _ in groups})
    for test_id, cases in groups:
        if len(cases) == 1 and not len(cases[0].element):  # nearly every test, in a suite of any size
            yield _Test(test_id)
            continue
        # Under `--dist=each` a repeat is no retry, so a failure that the log confirms stands.
        confirmed = [case for case in cases if case.element.find("failure") is not None] if test_id in summary else []
        last = cases[-1]
        is_teardown = bool(last.faults) and all(map(_in_teardown, last.faults))
        earlier = confirmed[-1:] or (cases[-2:-1] if is_teardown else [])
        attempt = [last] if last.element.find("failure") is not None else [*earlier, last]
        faults = [(case, fault) for case in attempt for fault in case.faults]

        # The report does not say which <failure> is a subtest's. The log lists them in the same order.
        total = sum(fault.tag == "failure" for _, fault in faults)
        function, bracket, parameters = test_id.partition("::")[2].partition("[")
        logged = (summary.get(test_id, []), headings.get(function.replace("::", ".") + bracket + parameters, []))
        labels = iter(next((found for found in logged if len(found) == total), []))
        test = _Test(test_id, _outcome(last.element))
        file = test_id.partition("::")[0]
        for case, fault in faults:
            label = next(labels, None) if fault.tag == "failure" else _TEARDOWN if _in_teardown(fault) else None
            if not (test.failures and _PYTEST_SUBTEST_TOTAL.fullmatch(fault.get("message", ""))):
                test.failures.append(_failure(fault, folder, file, from_pytest=True))
                test.failures[-1].subtest = label
                test.problem = test.problem or _incomplete(case, fault)
        _numbered(test.failures)
        yield test


def pytest_failure(test_id: str, message: str, traceback: str, folder: WorkingFolder) -> Failure:
    """The failure as it would stand in the report, which a run that is stopped never writes."""
    fault = Element("failure", message=plain(message))
    fault.text = plain(traceback)
    failure = _failure(fault, folder, test_id.partition("::")[0], from_pytest=True)
    return failure.model_copy(update={"id": _bounded(plain(test_id))})


def _in_teardown(fault: Element) -> bool:
    return fault.get("message", "").startswith("failed on teardown")


def _pytest_labels(log: list[str], ids: set[str]) -> tuple[dict[str, list[str | None]], dict[str, list[str | None]]]:
    """The labels of each test's failures, where None is its own: by id from the summary, and by name from headings.

    `-r` can leave failures out of the summary, and `--tb=no` leaves out the headings.
    """
    summary: dict[str, list[str | None]] = defaultdict(list)
    headings: dict[str, list[str | None]] = defaultdict(list)
    for line in log:
        if found := _PYTEST_SUMMARY.fullmatch(line[:500]):
            parts = found["rest"].split(" - ", 8)  # which sets off the message, but may be in a parameter too
            names = (" - ".join(parts[:end]) for end in range(1, len(parts) + 1))
            summary[next((name for name in names if name in ids), "")].append(found["label"])
        elif line.endswith("_") and (found := _PYTEST_HEADING.fullmatch(line[:500])):
            headings[found["name"]].append(found["label"])
    return summary, headings


def _pytest_id(group: str, name: str, file: str) -> str:
    """The node id again. pytest writes `tests/test_a.py::TestB` as `tests.test_a.TestB`."""
    if not group:  # a whole module, which failed to load or was skipped
        return file or name.replace(".", "/") + ".py"
    if name.endswith((".rst", ".txt", ".md")) and group.endswith(name):  # a file of doctests
        return f"{group.removesuffix(name).replace('.', '/')}{name}::{name}"
    return f"{_pytest_scope(group, file)}::{name}"


@functools.lru_cache(maxsize=64)
def _pytest_scope(group: str, file: str) -> str:
    parts = group.split(".")
    in_file = re.split(r"[./]", file.removesuffix(".py"))
    if parts[: len(in_file)] == in_file:  # not so for an inherited test
        return "::".join([file, *parts[len(in_file) :]])
    end = len(parts)
    while end > 1 and parts[end - 1].lstrip("_")[:1].isupper():
        end -= 1
    return "::".join(["/".join(parts[:end]) + ".py", *parts[end:]])


# unittest, through xmlrunner


def _unittest_tests(cases: list[_Case], folder: WorkingFolder) -> Iterable[_Test]:
    """xmlrunner lists a test again for each subtest that failed or was skipped, and for an error in teardown."""
    tests: dict[str, _Test] = {}
    for case in cases:
        group, name, label = case.group, case.name, None
        if fixture := _UNITTEST_FIXTURE.fullmatch(name):
            name, group = fixture.groups()
        elif subtest := _UNITTEST_SUBTEST.fullmatch(name):
            name, label = subtest[1], clip(subtest[2], 500)
        # A dotted class name has the module in it. The `file` of an inherited or decorated test is another one.
        entry = _test(f"{group}::{name}" if fixture or "." in group else _plain_id(case, folder, name), case, folder)
        entry.suite = group
        for failure, fault in zip(entry.failures, case.faults, strict=False):
            failure.subtest = label or (_TEARDOWN if _UNITTEST_TEARDOWN.search(fault.text or "") else None)
        if fixture and entry.failures and name.startswith("setUp"):
            entry.problem = NOT_LOADED
        elif fixture and entry.failures:
            _make_teardown(entry)
        test = tests.setdefault(entry.id, entry)
        if test is not entry:
            test.failures += entry.failures
            test.problem = test.problem or entry.problem
            test.outcome = entry.outcome if test.outcome == "passed" else test.outcome
    for test in tests.values():
        _numbered(test.failures)
    return tests.values()


def _plain_id(case: _Case, folder: WorkingFolder, name: str) -> str:
    return _id(case._replace(element=Element("testcase", case.element.attrib, name=name)), folder, case.suites)


# Go


def _go_tests(cases: list[_Case], folder: WorkingFolder, reran: bool) -> Iterator[_Test]:
    """Go gives no two tests of a package one name, so a repeat comes from `--rerun-fails` or from `-count`.

    gotestsum sorts the attempts by outcome. A pass ends the reruns, but under `-count` every attempt has to pass.
    """
    attempts: dict[str, list[_Test]] = defaultdict(list)
    for case in cases:
        test = _test(_id(case, folder, case.suites), case, folder)
        attempts[test.id].append(test)
    passed = {name for name, tries in attempts.items() if any(t.outcome == "passed" and not t.failures for t in tries)}
    # A parent passes in the rerun of one subtest, even if another one fails for good.
    red_parents: set[str] = set()
    for name, tries in attempts.items():
        if name not in passed and any(test.failures for test in tries):
            levels = name[:_LONGEST_ID].rsplit("/", _MAX_DEPTH)
            red_parents |= passed.intersection("/".join(levels[:end]) for end in range(1, len(levels)))
    for name, tries in attempts.items():
        failed = [test for test in tries if test.failures]
        if failed and not (reran and name in passed and name not in red_parents):
            final = failed[-1]
        else:
            final = _Test(name, "passed" if name in passed else "skipped")
        final.problem = next((test.problem for test in tries if test.problem), None)
        yield final


# Node's own runner


def _node_tests(cases: list[_Case], folder: WorkingFolder, log: list[str]) -> Iterator[_Test]:
    """The report shows neither an expected failure nor the failure of a suite or parent test. `spec` prints both."""
    results = [_NODE_RESULT.fullmatch(line[:500]) for line in log]
    expected = {found[2] for found in results if found and found[3]}
    listed: Counter[tuple[str, str]] = Counter()
    suites: dict[tuple[str, str], str] = {}  # by file and name: the id of the first test in it that ran
    for case in cases:
        name = _relative(case.name, folder)
        file = _relative(case.element.get("file", "")[:1000], folder)  # older versions of Node give none
        names = [clip(suite.get("name", ""), 200) for suite in case.suites]
        around = " > ".join(level for level in (file, *names) if level and level != name)
        test = _test(f"{clip(around, 300)} > {name}" if around else name, case, folder)
        test.suite = test.id
        if test.failures:
            listed[file, name] += 1
            test.problem = _node_problem(name, case.faults[0]) if case.faults else None
        elif test.outcome == "passed" and name in expected:
            test.outcome = "expected_failure"
        if test.failures or test.outcome != "skipped":
            for suite in names:
                suites.setdefault((file, suite), test.id)
        yield test

    for line, result, message in zip(log, results[1:], log[2:], strict=False):
        if result and result[1] == "✖" and (where := _NODE_LOCATION.fullmatch(line)):
            file, name = folder.locate(where[1]) or "", result[2]
            key = (file, name) if (file, name) in suites else ("", name)
            if listed[key]:
                listed[key] -= 1
            elif key in suites:
                label = f"(in {name})"
                failure = Failure(id="", message=gist(message), file=file or None, line=int(where[2]), subtest=label)
                yield _Test(name, failures=[failure], suite=suites[key], stands_for_suite=True)


def _node_problem(name: str, fault: Element) -> str | None:
    not_loaded = (
        (_JS_FILE.search(name) and fault.get("message") == "test failed")
        or fault.get("type") == "cancelledByParent"  # as after a failed `before` hook
        or (fault.get("type") == "testCodeFailure" and "at SuiteContext." in (fault.text or ""))  # `describe` threw
    )
    return NOT_LOADED if not_loaded else None


# Jest, through jest-junit


def _jest_tests(cases: list[_Case], folder: WorkingFolder, log: list[str]) -> Iterator[_Test]:
    by_file: dict[tuple[Element, ...], list[_Case]] = defaultdict(list)
    for case in cases:
        by_file[case.suites].append(case)
    for number, (suites, in_file) in enumerate(by_file.items()):
        if in_file[0].group == _JEST_NOT_LOADED:  # which is listed twice
            yield _test(in_file[0].name, in_file[0], folder)
            continue
        # By default a suite is named after its file's first `describe`, which changes when one is put before it.
        named = [suite for suite in suites if _JS_FILE.search(suite.get("name", "")[-10:])]
        tests = []
        for case in in_file:
            if _JEST_HOOK in case.name:
                _unwrap_json(case.faults)
            test = _test(_id(case._replace(suites=tuple(named)), folder, named), case, folder)
            test.suite = f"jest {number}"
            if _JEST_HOOK in case.name:
                _make_teardown(test)
            else:
                tests.append((case, test))
            yield test
        if suites and "tests" in suites[-1].attrib:
            _mark_todos(tests, len(tests) - _number(suites[-1], "tests"))

    # By default a file that did not load is left out of the report.
    if any((total := _JEST_TOTAL.fullmatch(line)) and int(total[1]) > len(by_file) for line in log):
        reported = {case.name for case in cases if case.group == _JEST_NOT_LOADED}
        for heading, line, message in zip(log, log[1:], log[2:], strict=False):
            if heading.lstrip().startswith("FAIL ") and line.endswith(f"● {_JEST_NOT_LOADED}"):
                file = re.sub(r" \([\d.]+ m?s\)$", "", heading).split()[-1].removeprefix("./")
                if file not in reported:
                    reported.add(file)
                    failure = Failure(id="", message=gist(message), file=folder.locate(file))
                    yield _Test(file, failures=[failure], problem=NOT_LOADED)


def _unwrap_json(faults: list[Element]) -> None:
    """jest-junit writes the error of a hook as JSON."""
    for fault in faults:
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            fault.text = json.loads(fault.text or "")["stack"].encode(errors="replace").decode()


def _mark_todos(tests: list[tuple[_Case, _Test]], todos: int) -> None:
    """jest-junit writes a todo like a test that passed in no time, and only leaves it out of the suite's total.

    The policy that `init` writes adds each test's status as a property. Without that, any such test may be the todo.
    """
    if todos <= 0:
        return
    bare = [(case.element, test) for case, test in tests if test.outcome == "passed" and not test.failures]
    certain = [
        test for element, test in bare if element.find("properties/*[@name='status'][@value='todo']") is not None
    ]
    instant = [test for element, test in bare if not element.get("time", "").strip("0.")]
    suspects = next((some for some in (certain, instant) if len(some) >= todos), [test for _, test in bare])
    for test in suspects:
        test.outcome = "skipped" if len(suspects) <= todos else "unknown"
