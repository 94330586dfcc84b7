"""A handle on one job, and the options that a job is submitted with."""

import logging
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict, overload

from patchkiln.client.transport import Transport
from patchkiln.errors import BadRequest, Fault, StillOpen
from patchkiln.jobs.fields import user_name
from patchkiln.jobs.request import Answer, JobRequest, Priority, PublishOptions
from patchkiln.results import SHORT_ID, Approval, Event, JobResult
from patchkiln.text import plain

CANCEL_WAIT = 60.0
OUTAGE_LIMIT = 60.0  # how long to keep trying a server that does not answer, as during a restart
RETRY_PAUSE = 0.1
# How long one poll may block. It grows while the job is silent, so that waiting for an idle job costs little.
SHORTEST_POLL, LONGEST_POLL = 2.0, 20.0
# A job that waits for anything else, such as a worker or a remote, may wait until a person acts.
_ORDINARY_WAITS = (None, "slot", "merge_queue", "approval", "retry")

log = logging.getLogger("patchkiln")


class JobOptions(TypedDict, total=False):
    key: str | None  # an idempotency key: the same key and request give the same job
    priority: Priority
    metadata: Mapping[str, Any] | None  # returned as sent


class PullRequestFields(TypedDict, total=False):
    title: str  # default: the first line of the commit's message
    body: str  # Markdown, shown above the checks' results
    into: str  # default: the branch that the change started from, else the default branch
    draft: bool
    labels: Sequence[str]


class LandOptions(JobOptions, total=False):
    branch: str | None  # default: a new branch, patchkiln/<job id>
    message: str | None
    author: str | tuple[str, str] | None  # "Name <email>"
    expect: str | None  # land only on this tip, with no merging
    replace: bool  # rebuild the branch on the base, if Patchkiln made every commit that this drops
    dry_run: bool
    must_pass: Sequence[str]  # ids of tests that must run and pass
    all_pass: bool  # run every check, and excuse no old failure
    require_approval: bool
    pull_request: bool | PullRequestFields | None  # open one for the branch, or update the open one


class SubmitOptions(LandOptions, total=False):
    base: str | None  # the commit that the model read; default: the branch's tip
    root: str | os.PathLike[str] | None  # the folder that the model believes the repository to be in


class Poller:
    """Every decision in waiting for a job's result or events. Job and AsyncJob add only the I/O."""

    def __init__(self, job_id: str, timeout: float | None, after: str = "0") -> None:
        self.after = after  # the id of the last event that was read
        self.done = False  # whether the last event has been read
        self._job_id, self._timeout = job_id, timeout
        self._last_reply = self._last_event = time.monotonic()
        self._deadline = math.inf if timeout is None else self._last_reply + timeout
        self._job_is_final = False
        self._waiting_for: str | None = None

    @property
    def wait(self) -> float:
        """How long the next poll may block."""
        if self._job_is_final:
            return 0
        now = time.monotonic()
        return max(0, min(max(SHORTEST_POLL, 4 * (now - self._last_event)), LONGEST_POLL, self._deadline - now))

    def is_result(self, current: JobResult) -> bool:
        """Whether this is the final result. If it is not and the time is up, raises StillOpen."""
        self._last_reply = time.monotonic()
        self._warn_of_outage(current)
        if not current.final and self._last_reply >= self._deadline:
            # A caller who took this for a failure would not learn that the commit is on its branch.
            landed = "\n".join(["", *current.summary.split("\n")[:2]]) if current.commit else ""
            waits = f"\n{current.summary}" if current.waiting_for not in _ORDINARY_WAITS else ""
            raise StillOpen(f"job {self._job_id} is {current.status} after {self._timeout} s{landed or waits}")
        return current.final

    def deliver(self, events: list[Event], current: JobResult | None) -> Iterator[Event]:
        """Pass on one poll's events, then raise StillOpen if the time is up.

        After a poll with no events, give the job's status too: the final event may be one that `after` skips. If the
        job is final, one more poll picks up the events that came in between.
        """
        self._last_reply = time.monotonic()
        if current:
            self._warn_of_outage(current)
        self.done = self._job_is_final or bool(events and events[-1].final)
        self._job_is_final = current is not None and current.final
        if events:
            self.after, self._last_event = events[-1].id, self._last_reply
        yield from events
        if not (self.done or self._job_is_final) and time.monotonic() >= self._deadline:
            raise StillOpen(f"job {self._job_id} is still open after {self._timeout} s")

    def pause_after(self, fault: Fault) -> float:
        """How long to sleep before polling again. Raises the fault if it has gone on too long."""
        if time.monotonic() > min(self._deadline, self._last_reply + OUTAGE_LIMIT):
            raise fault
        return RETRY_PAUSE

    def _warn_of_outage(self, current: JobResult) -> None:
        """Unless the program has set up logging, Python prints this to standard error."""
        if current.waiting_for != self._waiting_for and current.waiting_for not in _ORDINARY_WAITS:
            log.warning("Job %s: %s", self._job_id[:SHORT_ID], " ".join(plain(current.summary).split()))
        self._waiting_for = current.waiting_for


class Job:
    def __init__(self, transport: Transport, job_id: str) -> None:
        self._transport = transport
        self.id = job_id

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def status(self) -> JobResult:
        """The job as it is now, without waiting. While it is open it has no outputs."""
        return self._transport.look(self.id)

    def result(self, timeout: float | None = None) -> JobResult:
        """Wait for the final result. After `timeout` seconds this raises StillOpen, and the job goes on."""
        poller = Poller(self.id, timeout)
        while True:
            try:
                current = self._transport.wait(self.id, poller.wait)
            except Fault as fault:
                time.sleep(poller.pause_after(fault))
            else:
                if poller.is_result(current):
                    return current

    def events(self, after: str = "0", timeout: float | None = None) -> Iterator[Event]:
        """The events after the one with that id, as they happen, up to the final status."""
        poller = Poller(self.id, timeout, after)
        while not poller.done:
            try:
                events = self._transport.events(self.id, poller.after, poller.wait)
                current = None if events else self.status()
            except Fault as fault:
                time.sleep(poller.pause_after(fault))
            else:
                yield from poller.deliver(events, current)

    def cancel(self) -> JobResult:
        """Stop the job, and give its final result, which is `committed` if the commit won the race."""
        self._transport.cancel(self.id)
        return self.result(CANCEL_WAIT)

    def approve(self, candidate: str, *, by: str | None = None, note: str = "") -> None:
        """Let the job go on. `candidate` is the commit that was looked at: `status().approval.candidate`."""
        self._decide(candidate, True, by, note)

    def deny(self, candidate: str, *, by: str | None = None, note: str = "") -> None:
        """End the job. The model is shown the note."""
        self._decide(candidate, False, by, note)

    def retry(self) -> "Job":
        """Run a job that ended in an `error` again, as a new job. Asking twice gives the same one."""
        return Job(self._transport, self._transport.retry(self.id))

    @overload
    def publish(
        self, *, pull_request: bool | PullRequestFields = ..., timeout: float | None = ..., wait: Literal[True] = ...
    ) -> JobResult: ...
    @overload
    def publish(self, *, pull_request: bool | PullRequestFields = ..., wait: Literal[False]) -> "Job": ...
    def publish(
        self, *, pull_request: bool | PullRequestFields = False, timeout: float | None = None, wait: bool = True
    ) -> "JobResult | Job":
        """Push a rejected job's candidate to patchkiln/failed/<job id>, with a draft pull request if asked.

        That is a job of its own, which path rules may reject and which may wait for approval. This gives its result.
        """
        job = Job(self._transport, self._transport.publish(self.id, PublishOptions.of(pull_request=pull_request)))
        return job.result(timeout) if wait else job

    def diff(self, timeout: float | None = 60) -> str:
        """The job's candidate as a unified diff, which is empty while it has none. For a draft's edit, that edit."""
        current = self.status()
        if current.candidate in (None, current.base) or current.status == "unchanged":
            return ""
        since = current.base if current.status == "staged" else None
        request = JobRequest.of(repo=current.repo, step={"action": "show", "commit": current.candidate, "since": since})
        job = Job(self._transport, self._transport.submit(request))
        return raise_unless_ok(job.result(timeout)).text or ""

    def _decide(self, candidate: str, approved: bool, by: str | None, note: str) -> None:
        decision = Answer.of(candidate=candidate, by=by or user_name(), note=note)
        self._transport.decide(self.id, Approval(approved=approved, **dict(decision)))


def raise_unless_ok(result: JobResult) -> JobResult:
    """For methods that return something other than the result, and so can report a refusal only by raising."""
    if not result.ok:
        raise (BadRequest if result.status == "rejected" else Fault)(result.summary)
    return result
