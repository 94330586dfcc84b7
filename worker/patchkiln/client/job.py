"""A handle on one job."""

import math
import time
from collections.abc import Iterator

from patchkiln.client.transport import Transport
from patchkiln.errors import BadRequest, Fault, StillOpen
from patchkiln.jobs.fields import user_name
from patchkiln.jobs.request import Answer, JobRequest
from patchkiln.results import Approval, Event, JobResult

CANCEL_WAIT = 60.0
OUTAGE_LIMIT = 60.0  # how long a wait outlasts a server that is away, as in a restart
# Seconds between looks at a job that is silent. They grow with the silence, so that an idle watcher costs little.
FIRST_LOOK, LAST_LOOK = 2.0, 20.0


class Watch:
    """The bookkeeping of following a job's events, apart from how they are read."""

    def __init__(self, job_id: str, after: str, timeout: float | None) -> None:
        self.after, self.over = after, False
        self._job_id, self._timeout = job_id, timeout
        self._heard = self._silent_since = time.monotonic()
        self._deadline = math.inf if timeout is None else self._heard + timeout

    @property
    def wait(self) -> float:
        now = time.monotonic()
        return max(0, min(max(FIRST_LOOK, 4 * (now - self._silent_since)), LAST_LOOK, self._deadline - now))

    def saw(self, events: list[Event]) -> None:
        self._heard = time.monotonic()
        if events:
            self.after, self._silent_since = events[-1].id, self._heard
            self.over |= events[-1].final

    def settled(self, current: JobResult) -> bool:
        """Whether a wait for the result is over. Raises StillOpen if it is the time that ran out."""
        self._heard = time.monotonic()
        if not current.final and self._heard >= self._deadline:
            raise StillOpen(f"job {self._job_id} is {current.status} after {self._timeout} s")
        return current.final

    def lost_touch(self, fault: Fault) -> None:
        if time.monotonic() > min(self._deadline, self._heard + OUTAGE_LIMIT):
            raise fault

    def check_deadline(self) -> None:
        if not self.over and time.monotonic() >= self._deadline:
            raise StillOpen(f"job {self._job_id} is still open after {self._timeout} s")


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
        watch = Watch(self.id, "0", timeout)
        while True:
            try:
                if watch.settled(current := self._transport.wait(self.id, watch.wait)):
                    return current
            except Fault as fault:
                watch.lost_touch(fault)
                time.sleep(0.1)

    def events(self, after: str = "0", timeout: float | None = None) -> Iterator[Event]:
        """The events after the one with that id, as they happen, up to the final status."""
        watch = Watch(self.id, after, timeout)
        while not watch.over:
            try:
                events = self._transport.events(self.id, watch.after, watch.wait)
                if not events and self.status().final:
                    events, watch.over = self._transport.events(self.id, watch.after, 0), True
            except Fault as fault:
                watch.lost_touch(fault)
                time.sleep(0.1)
                continue
            watch.saw(events)
            yield from events
            watch.check_deadline()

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

    def diff(self, timeout: float | None = 60) -> str:
        """The job's candidate as a unified diff, which is empty while it has none. For a draft's edit, that edit."""
        current = self.status()
        if current.candidate in (None, current.base) or current.status == "unchanged":
            return ""
        since = current.base if current.status == "staged" else None
        request = JobRequest.of(repo=current.repo, step={"action": "show", "commit": current.candidate, "since": since})
        return answered(Job(self._transport, self._transport.submit(request)).result(timeout)).text or ""

    def _decide(self, candidate: str, approved: bool, by: str | None, note: str) -> None:
        words = Answer.of(candidate=candidate, by=by or user_name(), note=note)
        self._transport.decide(self.id, Approval(approved=approved, **dict(words)))


def answered(result: JobResult) -> JobResult:
    """For steps whose answer is a value, so that a refusal must be an exception."""
    if not result.ok:
        raise (BadRequest if result.status == "rejected" else Fault)(result.summary)
    return result
