"""Read a check's report. It comes from the sandbox, so nothing about it is trusted.

To add a format: name it in `ReportKind` (config/policy.py), write a module here that turns its text into a Report, and
call that from `parse_report`. Reports of the kind "junit" hold tests, and all others hold findings.
"""

from collections.abc import Mapping

from patchkiln.config.policy import ReportKind
from patchkiln.gate.formats import junit, sarif
from patchkiln.gate.formats.log import parse as parse_log
from patchkiln.gate.report import Report, Unreadable, WorkingFolder

MAX_REPORT_BYTES = 32 << 20
_MAX_PARTS = 500_000  # XML tags, JSON objects or lines: each costs far more memory than its few bytes
_PART_MARKS = {"junit": b"<", "sarif": b"{", "log": b"\n"}


def parse_report(
    kind: ReportKind, files: Mapping[str, bytes], *, root: str, cwd: str, log: str = "", command: str = ""
) -> Report:
    """Never raises: what is wrong with a report is its `problem`.

    `files` is what the check left at $PATCHKILN_REPORT: a folder's files by their paths in it, or one file as "".
    `root` is the copy's path in the sandbox. `log` and `command` are the check's.
    """
    contents = [log.encode()] if kind == "log" else list(files.values())
    if not any(contents) and kind != "log":
        return Report(kind=kind, problem="it wrote no report to $PATCHKILN_REPORT")
    if sum(map(len, contents)) > MAX_REPORT_BYTES:
        return Report(kind=kind, problem=f"its report is larger than {MAX_REPORT_BYTES >> 20} MiB")
    if sum(data.count(_PART_MARKS[kind]) for data in contents) > _MAX_PARTS:
        return Report(kind=kind, problem=f"its report has more than {_MAX_PARTS:,} parts")
    folder = WorkingFolder(root, cwd)
    texts = {name: files[name].decode("utf-8-sig", errors="replace") for name in sorted(files)}
    try:
        if kind == "junit":
            return junit.parse(texts, folder, log, command)
        return sarif.parse(texts, folder, command) if kind == "sarif" else parse_log(log, folder, command)
    except Unreadable as error:
        return Report(kind=kind, problem=f"its report is {error}")
