"""A webhook's body: as much of the job as fits in a small message, and the address of the rest."""

from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_json

from patchkiln.queue.feed import Notice
from patchkiln.results import OPEN, JobResult

MAX_BYTES = 20_000  # as Standard Webhooks advises


def webhook_body(notice: Notice, job: JobResult, public_url: str | None) -> str:
    """A field is either whole, or empty and named in `omitted`, so a receiver never takes a part for the whole."""
    data = job.model_dump(mode="json")
    omitted: list[str] = []
    body = {
        "type": "job.approval_requested" if notice.status in OPEN else "job.finished",
        "timestamp": datetime.fromtimestamp(notice.time, UTC).isoformat(timespec="milliseconds"),
        "url": f"{public_url or ''}/v1/jobs/{job.job_id}",
        "omitted": omitted,
        "data": data,
    }
    for name, holders in _fields_to_omit(data):
        if _size(body) < MAX_BYTES:
            break
        field = name.rpartition(".")[2]
        if full := [holder for holder in holders if holder[field]]:
            omitted.append(name)
            for holder in full:
                holder[field] = type(holder[field])()
    return to_json(body).decode()


def _fields_to_omit(data: dict[str, Any]) -> list[tuple[str, list[dict[str, Any]]]]:
    """Each field that can be long, with the objects that have it, in the order in which they are given up."""
    in_checks = ("log", "failures", "already_failing", "failing_differently", "fixed", "vanished")
    in_job = ("outputs", "calls", "touched_tests", "text", "summary", "delivery_error")
    fields = {f"checks.{name}": data["checks"] for name in in_checks} | {name: [data] for name in in_job}
    if data["approval"]:
        fields |= {f"approval.{name}": [data["approval"]] for name in ("reasons", "note")}
    # A receiver may need the metadata to tell whose job this is, so it stays unless it is large itself.
    if _size(data["metadata"]) > MAX_BYTES // 2:
        fields["metadata"] = [data]

    def logs_then_largest(name: str) -> tuple[bool, int]:
        return name != "checks.log", -_size([holder[name.rpartition(".")[2]] for holder in fields[name]])

    return [*((name, fields[name]) for name in sorted(fields, key=logs_then_largest)), ("checks", [data])]


def _size(value: object) -> int:
    return len(to_json(value))
