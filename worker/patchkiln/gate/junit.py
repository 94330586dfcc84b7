"""JUnit XML, in the dialects of pytest, xmlrunner, cargo-nextest, Go's reporters and Node's runner."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from patchkiln.gate.report import NOT_LOADED, Place, Report, Unreadable, gist
from patchkiln.gate.text import clip, plain
from patchkiln.results import Failure

_MAX_DEPTH = 32
_SUITES = ("testsuites", "testsuite")
# Messages that say nothing; the element's text then has the cause.
_BLAND = re.compile(
    r'|Failed|test failed|collection failure|thread .* panicked at \S+|failed on setup with "file /[\s\S]*'
)
_NOISE = re.compile(
    r"^[ \t]*(=== [A-Z]+ |--- FAIL|thread .* panicked at |note: run with).*|^stack backtrace:[\s\S]*", re.M
)
_PYTEST_CAUSE = re.compile(r"^E +(.*)", re.M)
_PYTEST_FRAME = re.compile(r"^([^\s:]+):(\d{1,9}):", re.M)
_ANY_FRAME = re.compile(r"""(?<![^\s("'])(?:file://)?([\w./@+-]+\.[a-z]+)(?::|", line )(\d{1,9})""")
_INSTALLED = re.compile(r"(^|/)(node_modules|site-packages)/")
_GO_CRASH = re.compile(r"^(panic|fatal error): ", re.M)
_SUBTEST = re.compile(r" .*", re.DOTALL)
_NODE_FILE = re.compile(r"\.[cm]?[jt]sx?$")


def parse(text: str, place: Place) -> Report:
    try:
        # Some runners leave colour codes in, which XML forbids.
        root = ElementTree.fromstring(plain(text).lstrip(), forbid_dtd=True)
    except (ParseError, ValueError) as error:
        raise Unreadable(f"not valid XML ({clip(str(error), 200)})") from None
    if root.tag not in _SUITES:
        raise Unreadable("not JUnit XML")
    from_node = "<!-- duration_ms " in text
    report = Report(kind="junit")
    for suites, case in _cases(root, ()):
        from_pytest = root.get("name") == "pytest tests" or suites == ("pytest",)
        from_unittest = not from_pytest and case.get("file", "").endswith(".py") and bool(case.get("classname"))
        group, name = case.get("classname", ""), case.get("name", "").removeprefix(place.root + "/")
        if not name:  # pytest's entry for the test under way when it was stopped
            report.problem = "its run was cut short"
            continue
        if from_pytest:
            test = _pytest_id(group, name, case.get("file", ""))
        elif from_node:
            file = case.get("file", "").removeprefix(place.root + "/")  # older versions of Node give none
            around = " > ".join(level for level in (file, *suites) if level and level != name)
            test = f"{clip(around, 300)} > {name}" if around else name
        else:
            if from_unittest:  # which names a subtest only when it fails
                name = _SUBTEST.sub("", name)
            test = "::".join(filter(None, [group or "".join(suites[-1:]), name]))
        fault = next((child for child in case if child.tag in ("failure", "error")), None)
        skip = case.find("skipped")
        # Node reports a `todo` test that throws as both skipped and failed.
        if skip is not None and (fault is None or skip.get("type") == "todo"):
            report.skipped.append(test)
        elif fault is None:
            report.passed.append(test)
        # Python's runners list a test again for its teardown, or for another subtest.
        elif not ((from_pytest or from_unittest) and report.failures and report.failures[-1].id == test):
            report.failures.append(_failure(test, case, fault, place, from_pytest))
            report.problem = report.problem or _incomplete(case, fault, from_node)
    if not (report.passed or report.failures):
        report.problem = report.problem or ("every test was skipped" if report.skipped else "its report holds no tests")
    return report


def _cases(element: Element, suites: tuple[str, ...], depth: int = 0) -> Iterator[tuple[tuple[str, ...], Element]]:
    """Each test case, with the names of the suites around it."""
    if depth > _MAX_DEPTH:
        raise Unreadable("nested too deeply")
    if element.tag == "testsuite":
        suites = (*suites, clip(element.get("name", ""), 200))
    for child in element:
        if child.tag == "testcase":
            yield suites, child
        elif child.tag in _SUITES:
            yield from _cases(child, suites, depth + 1)


def _pytest_id(group: str, name: str, file: str) -> str:
    """The node id again. pytest writes `tests/test_a.py::TestB` as `tests.test_a.TestB`."""
    if not group:  # a whole module, which failed to load or was skipped
        return file or name.replace(".", "/") + ".py"
    if name.endswith((".rst", ".txt", ".md")) and group.endswith(name):  # a file of doctests
        return f"{group.removesuffix(name).replace('.', '/')}{name}::{name}"
    parts = group.split(".")
    in_file = re.split(r"[./]", file.removesuffix(".py"))
    if parts[: len(in_file)] == in_file:  # not so for an inherited test
        return "::".join([file, *parts[len(in_file) :], name])
    end = len(parts)
    while end > 1 and parts[end - 1].lstrip("_")[:1].isupper():
        end -= 1
    return "::".join(["/".join(parts[:end]) + ".py", *parts[end:], name])


def _failure(test: str, case: Element, fault: Element, place: Place, from_pytest: bool) -> Failure:
    message, text = fault.get("message", ""), (fault.text or "")[:100_000]
    if _BLAND.fullmatch(message[:1000]):
        causes = _PYTEST_CAUSE.findall(text)[-6:] if from_pytest else []
        message = "\n".join(causes) or _NOISE.sub("", text[:4000]).strip() or message
    # Python prints the innermost frame last; the others print it first.
    frames = (_PYTEST_FRAME if from_pytest else _ANY_FRAME).findall(text)
    if from_pytest and frames and (library := frames[-1][0].partition("site-packages/")[2]):
        message = f"{gist(message)}\nRaised in {library}:{frames[-1][1]}"
    for path, line in reversed(frames) if from_pytest or "Traceback (most recent call last)" in text else frames:
        if (file := place.locate(path)) and not _INSTALLED.search(file):
            # Go gives a bare file name, in a folder that the report does not name.
            bare = "/" not in path and path.endswith(".go")
            message = message.removeprefix(f"{path}:{line}: ")
            return Failure(id=test, message=gist(message), file=path if bare else file, line=int(line))
    named = test.partition("::")[0] if from_pytest else case.get("file")
    return Failure(id=test, message=gist(message), file=place.locate(named) if named else None)


def _incomplete(case: Element, fault: Element, from_node: bool) -> str | None:
    """Whether this failure kept other tests from running."""
    group, name, message = case.get("classname"), case.get("name", ""), fault.get("message", "")
    if (
        message == "collection failure"
        or message.startswith("Failed to import test module")
        or group == "unittest.loader._FailedTest"
        or (not group and name == "TestMain")  # gotestsum
        or name in ("[build failed]", "[setup failed]")  # go-junit-report
        or (from_node and _NODE_FILE.search(name) and message == "test failed")
    ):
        return NOT_LOADED
    if message.startswith("worker ") and " crashed " in message:  # pytest-xdist
        return "a test crashed its process"
    if message in ("Failed", "Runtime error") and _GO_CRASH.search(fault.text or ""):
        return "a panic cut its run short"
    return None
