"""Findings in a check's own output, written as compilers write them: `file:line: message`."""

import re
from collections.abc import Mapping

from patchkiln.gate.report import NOT_CHECKED, Report, WorkingFolder, apply_golangci_limits, gist
from patchkiln.results import Failure
from patchkiln.text import lines_of

_FINDING = re.compile(r"(?:vet: )?(?P<file>[^:\s][^:]*?\.\w+):(?P<line>\d{1,9})(?::\d+)*: (?P<message>.+)")
# tsc writes `a.ts(1,7): error TS2322: `, or with --pretty `a.ts:1:7 - error TS2322: `.
_TSC_FINDING = re.compile(r"(?P<file>[^:\s][^:]*?)[(:](?P<line>\d{1,9})[,:]\d+(?:\):| -) error (?P<message>TS\d+: .+)")
_RULE = re.compile(r"^([A-Z]+\d+):? | \[([\w.=-]+)\]$")  # flake8's and tsc's come first; mypy's and gcc's come last
_GO_LINTER = re.compile(r" \(([a-z][a-z\d_]+)\)$")  # as golangci-lint names it
_GO_PACKAGE = re.compile(r"# [^\[].*")  # vet's own findings follow `# [package]`, or no heading at all
_CUT = re.compile(r"\[\.\.\. [\d,]+ bytes cut \.\.\.\]")
_CAPPED = re.compile(
    r"^fatal error: too many errors emitted"  # clang
    r"|^compilation terminated due to -"  # gcc, with -fmax-errors or -Wfatal-errors
    r"|: too many errors$"  # Go
    r"|^only showing the first \d+ (errors|warnings)"  # javac
    r"|: note: \(Skipping most remaining errors"  # mypy
)
# An error after which the tool does not look at the rest of the file, the package or the project.
_BLOCKED = re.compile(
    r"\(errors prevented further checking\)$"  # mypy
    r"|^vet: "
    r"|:\d+: fatal error: "  # gcc and clang
    r"|^error TS\d+: "  # tsc, about its options
)
_CARET = re.compile(r"\s*[~^]+")
_LOCATION = re.compile(r"\.\w+:\d")
_LONGEST_LINE = 2000
_MOST_LINES = 8  # that are read below a finding


def parse(_files: Mapping[str, str], folder: WorkingFolder, text: str, command: str) -> Report:
    report = Report(kind="log")
    lines = [line[:_LONGEST_LINE] for line in lines_of(text)]
    linters = 0
    for index, line in enumerate(lines):
        if _CUT.fullmatch(line):
            report.problem = "its log is longer than limits.output"
        elif _CAPPED.search(line):
            report.capped = True
            continue
        elif _BLOCKED.search(line):
            report.problem = report.problem or NOT_CHECKED
        found = _TSC_FINDING.match(line) or _FINDING.match(line)
        if not found or found["message"].startswith("note: "):
            continue
        file, message = found["file"], found["message"]
        linter = _GO_LINTER.search(message) if file.endswith(".go") else None
        linters += bool(linter)
        # When an imported package does not compile, the compiler speaks, with no `vet: ` before its errors.
        if "go vet" in command and file.endswith(".go") and index and _GO_PACKAGE.fullmatch(lines[index - 1]):
            report.problem = report.problem or NOT_CHECKED
        rule = linter or _RULE.search(message)
        if rule:
            message = message[: rule.start()] + message[rule.end() :]
        # Below other tools' findings, an indented line may be about anything.
        if found.re is _TSC_FINDING or (file.endswith((".go", ".java")) and not linter):
            message = "\n".join([message, *_continuation(lines[index + 1 : index + 1 + _MOST_LINES])])
        report.failures.append(
            Failure(
                id=rule[rule.lastindex or 0] if rule else "finding",
                message=gist(message.removeprefix("error: ")),
                file=folder.locate(file),
                line=int(found["line"]),
            )
        )
    if "golangci-lint" in command or linters * 2 >= len(report.failures) > 0:  # `make lint` does not name it
        apply_golangci_limits(report, command)
    # When a file does not parse, tsc reports only errors of syntax, and these are numbered from 1000 to 1999.
    if report.failures and all(re.fullmatch(r"TS1\d{3}", failure.id) for failure in report.failures):
        report.capped = True
    return report


def _continuation(below: list[str]) -> list[str]:
    """The rest of a message. Quoted code and other locations are left out, since they change when the code moves."""
    rest = []
    for line, following in zip(below, [*below[1:], ""], strict=False):
        if _CARET.fullmatch(line) or _CARET.fullmatch(following):
            continue
        if not line[0].isspace():
            break
        if not _LOCATION.search(line):
            rest.append(line)
    return rest
