"""How a job's result says what the job waits for."""

from patchkiln.jobs.job import JobOutcome, errored
from patchkiln.results import JobResult, WaitingFor

_AWAITED: dict[WaitingFor, str] = {
    "worker": "a worker, since none that serves the repository is running",
    "slot": "a free slot",
    "merge_queue": "the jobs ahead of it on its branch",
    "approval": "approval",
    "retry": "its next attempt",
    "remote": "the repository's remote",
    "registry": "a package registry",
    "forge": "the forge",
    "engine": "the container engine",
    "disk": "room on a worker's disk",
    "redis": "Redis",
}


def describe_wait(awaited: WaitingFor, cause: str = "") -> str:
    return f"Waiting for {_AWAITED[awaited]}.\n{cause}".strip()


def with_wait(result: JobResult, awaited: WaitingFor, cause: str) -> JobResult:
    if result.final:  # it has ended since the wait was seen
        return result
    # A question for a person and a delivery have a summary of their own, which names that wait.
    news = "" if result.summary and awaited in ("approval", "forge") else describe_wait(awaited, cause)
    return result.model_copy(update={"waiting_for": awaited, "summary": f"{result.summary}\n{news}".strip()})


def waited_too_long(awaited: WaitingFor, cause: str) -> JobOutcome:
    if awaited in ("worker", "slot"):
        return errored("No worker picked it up before the deadline.")
    return errored(f"It waited for {_AWAITED[awaited]} until its deadline.\n{cause}".strip())
