"""Read what is stored: a job's record as a JobRecord or as the result that a caller sees, candidates and runs."""

import json
from typing import cast

from patchkiln.errors import Fault, UnknownJob
from patchkiln.git.stored import StoredCandidate
from patchkiln.jobs.job import (
    DraftState,
    JobOutcome,
    JobRecord,
    Progress,
    cancelled,
    denied,
    errored,
    rejected,
    to_result,
)
from patchkiln.jobs.request import WITHOUT_CALLS, JobRequest
from patchkiln.jobs.waiting import waited_too_long
from patchkiln.queue.store import FORMAT, Record, Store, faults, key
from patchkiln.results import Approval, JobResult, Status, WaitingFor

# Leaves out the request, which can be large. `brief` is the request without its calls. The calls are needed only to
# build the outputs of a job that ended without a worker.
BRIEF_FIELDS = (
    b"format",
    b"status",
    b"submitted",
    b"faults",
    b"ttl",
    b"brief",
    b"progress",
    b"draft_state",
    b"decision",
    b"ending",
    b"result",
)


def check_format(record: Record) -> None:
    if int(record[b"format"]) != FORMAT:
        message = f"The record has format {int(record[b'format'])}, and this release reads {FORMAT}. Upgrade it."
        raise Fault(message)


def read_job(job_id: str, record: Record) -> JobRecord:
    """If the record was read without its `request` field, the job's request has no calls."""
    check_format(record)
    progress = Progress.model_validate_json(record.get(b"progress", b"{}"))
    # A person's answer is stored beside the progress, and replaces the question in it.
    if progress.approval and b"decision" in record:
        decision = Approval.model_validate_json(record[b"decision"])
        progress.approval = decision.model_copy(update={"reasons": progress.approval.reasons})
    return JobRecord(
        id=job_id,
        request=(
            JobRequest.model_validate_json(record[b"request"])
            if b"request" in record
            else JobRequest.model_validate_json(record[b"brief"], context=WITHOUT_CALLS)
        ),
        submitted_at=int(record[b"submitted"]) / 1e6,
        progress=progress,
        draft=DraftState.model_validate_json(record[b"draft_state"]) if b"draft_state" in record else None,
        attempts=int(record[b"faults"]) + 1,
        trace=json.loads(record.get(b"trace", b"{}")),
        result_ttl=int(record[b"ttl"]) / 1000,
    )


def read_result(job_id: str, record: Record) -> JobResult:
    if b"result" in record:
        check_format(record)
        return JobResult.model_validate_json(record[b"result"])
    job = read_job(job_id, record)
    stored = json.loads(record.get(b"ending", b"{}"))
    if delivery := job.progress.delivery:
        cause = "The job was cancelled." if stored.get("cause") == "cancelled" else stored.get("detail", "")
        return to_result(job, delivery.given_up(cause) if "cause" in stored else delivery.waiting(cause))
    if "cause" in stored:
        return to_result(job, _closed(job, stored["cause"], stored.get("detail", ""), stored.get("service", "worker")))
    return to_result(
        job, JobOutcome(status=cast(Status, record[b"status"].decode()), summary=stored.get("summary", ""))
    )


def read_stored_result(store: Store, job_id: str) -> JobResult:
    """The result of a job that a worker finished."""
    with faults():
        result = store.redis.hget(key("job", job_id), "result")
    if result is None:
        raise UnknownJob(f"The result of job {job_id} has expired.")
    return JobResult.model_validate_json(result)


def read_candidate(store: Store, repo: str, commit: str) -> StoredCandidate | None:
    with faults():
        data = store.redis.get(key("candidate", repo, commit))
    return StoredCandidate(data) if data else None


class RedisRunCache:
    """Results of checks, for all workers. New ones go with the next save, which saves a wait for the disk."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.unsaved: dict[str, bytes] = {}

    def get(self, name: str, /) -> bytes | None:
        with faults():
            return self.unsaved.get(name) or self._store.redis.get(key("run", name)) or None

    def put(self, name: str, value: bytes, /) -> None:
        self.unsaved[name] = value


def _closed(job: JobRecord, cause: str, detail: str, awaited: WaitingFor) -> JobOutcome:
    """The outcome of a job that `close` in lua/endings.lua ended."""
    match cause, job.progress.approval:
        case "cancelled", _:
            return cancelled()
        case "denied", Approval() as approval:
            return denied(approval)
        case "unanswered", _:
            return rejected("denied", "Rejected: the change needed approval, and nobody gave it in time.")
        case "unclaimed", _:
            return waited_too_long(awaited, detail)
    return errored(detail)
