"""Read a check's report. It comes from the sandbox, so nothing about it is trusted.

To add a format, name it in `ReportKind` (config/policy.py), write a module here that turns its text into a Report, and
give it a row in FORMATS. If it holds tests and not a linter's findings, add it to `holds_tests` beside `ReportKind`.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from patchkiln.config.policy import ReportKind
from patchkiln.gate.formats import junit, sarif
from patchkiln.gate.formats.log import parse as parse_log
from patchkiln.gate.report import Report, Unreadable, WorkingFolder

MAX_REPORT_BYTES = 32 << 20
_MAX_PARTS = 500_000  # XML tags, JSON objects or lines: each costs far more memory than its few bytes


class Format(NamedTuple):
    parse: Callable[[Mapping[str, str], WorkingFolder, str, str], Report]  # given the files, folder, log and command
    suffixes: tuple[str, ...]  # of its files, the usual one first; none if the check's log is the report
    part_mark: bytes  # there is about one in each of its parts


FORMATS: dict[ReportKind, Format] = {
    "junit": Format(junit.parse, (".xml",), b"<"),
    "sarif": Format(sarif.parse, (".sarif", ".json"), b"{"),
    "log": Format(parse_log, (), b"\n"),
}


def parse_report(
    kind: ReportKind, files: Mapping[str, bytes], *, root: str, cwd: str, log: str = "", command: str = ""
) -> Report:
    """Never raises: what is wrong with a report is its `problem`.

    `files` is what the check left at $PATCHKILN_REPORT: a folder's files by their paths in it, or one file as "".
    `root` is the copy's path in the sandbox. `log` and `command` are the check's.
    """
    parse, suffixes, part_mark = FORMATS[kind]
    contents = list(files.values()) if suffixes else [log.encode()]
    if suffixes and not any(contents):
        return Report(kind=kind, problem="it wrote no report to $PATCHKILN_REPORT")
    if sum(map(len, contents)) > MAX_REPORT_BYTES:
        return Report(kind=kind, problem=f"its report is larger than {MAX_REPORT_BYTES >> 20} MiB")
    if sum(data.count(part_mark) for data in contents) > _MAX_PARTS:
        return Report(kind=kind, problem=f"its report has more than {_MAX_PARTS:,} parts")
    folder = WorkingFolder(root, cwd)
    texts = {name: files[name].decode("utf-8-sig", errors="replace") for name in sorted(files)}
    try:
        return parse(texts, folder, log, command)
    except Unreadable as error:
        return Report(kind=kind, problem=f"its report is {error}")
