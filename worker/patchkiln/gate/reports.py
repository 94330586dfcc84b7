"""Read a check's report. It comes from the sandbox, so nothing about it is trusted."""

from patchkiln.config.policy import ReportKind
from patchkiln.gate.report import Place, Report, Unreadable

__all__ = ["MAX_REPORT_BYTES", "Report", "parse_report"]

MAX_REPORT_BYTES = 32 << 20
_MAX_PARTS = 500_000  # XML tags or JSON objects: each costs far more memory than its few bytes


def parse_report(kind: ReportKind, data: bytes | None, *, root: str, cwd: str) -> Report:
    """Never raises: what is wrong with a report is its `problem`. `root` is the copy's path in the sandbox."""
    if not data:
        return Report(kind=kind, problem="it wrote no report to $PATCHKILN_REPORT")
    if len(data) > MAX_REPORT_BYTES:
        return Report(kind=kind, problem=f"its report is larger than {MAX_REPORT_BYTES >> 20} MiB")
    if data.count(b"<" if kind == "junit" else b"{") > _MAX_PARTS:
        return Report(kind=kind, problem=f"its report has more than {_MAX_PARTS:,} parts")
    # Imported here, so that a job with no report does not load the parsers.
    from patchkiln.gate import junit, sarif

    parse = junit.parse if kind == "junit" else sarif.parse
    try:
        return parse(data.decode("utf-8-sig", errors="replace"), Place(root, cwd))
    except Unreadable as error:
        return Report(kind=kind, problem=f"its report is {error}")
