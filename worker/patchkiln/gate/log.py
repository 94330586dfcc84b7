"""Findings in a check's own output, written as compilers write them: `file:line: message`."""

import re

from patchkiln.gate.report import Place, Report, gist
from patchkiln.gate.text import lines_of
from patchkiln.results import Failure

_FINDING = re.compile(r"(?:vet: )?(?P<file>[^:\s][^:]*?\.\w+):(?P<line>\d{1,9})(?::\d+)*: (?P<message>.+)")
_RULE = re.compile(r"^([A-Z]+\d+):? | \[([\w.=-]+)\]$")  # flake8's comes first; mypy's and gcc's come last
_CUT = re.compile(r"\[\.\.\. [\d,]+ bytes cut \.\.\.\]")
_LONGEST_LINE = 2000


def parse(text: str, place: Place) -> Report:
    report = Report(kind="log")
    for line in lines_of(text):
        if _CUT.fullmatch(line):
            report.problem = "its log is longer than limits.output"
        elif line.endswith("(errors prevented further checking)"):  # mypy
            report.problem = "some files could not be checked"
        elif (found := _FINDING.match(line[:_LONGEST_LINE])) and not found["message"].startswith("note: "):
            rule = _RULE.search(found["message"])
            report.failures.append(
                Failure(
                    id=rule[1] or rule[2] if rule else "finding",
                    message=gist(_RULE.sub("", found["message"], count=1).removeprefix("error: ")),
                    file=place.locate(found["file"]),
                    line=int(found["line"]),
                )
            )
    return report
