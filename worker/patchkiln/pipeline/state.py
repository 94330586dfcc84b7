"""What the pipeline needs from whoever runs it. A worker keeps this in Redis, and `patchkiln run` in memory.

A method that stores the job's progress raises Released if the job is no longer this attempt's.
"""

from typing import NamedTuple, Protocol

from patchkiln.forges.throttle import Throttle
from patchkiln.git.commit import Candidate
from patchkiln.git.stored import StoredCandidate
from patchkiln.interrupt import Interrupt
from patchkiln.results import Event, JobResult
from patchkiln.tree import Tree
from patchkiln.workspace.request import OtherSlots, RunCache


class Released(Exception):
    """This attempt no longer holds the job: it waits for its turn, was cancelled, or has gone to another worker."""


class JobStore(Protocol):
    """What outlives an attempt, so that any worker can go on where another stopped."""

    @property
    def runs(self) -> RunCache | None: ...

    @property
    def other_slots(self) -> OtherSlots | None:
        """What it is given to run comes to `Pipeline.run_shard` in another slot."""

    @property
    def throttle(self) -> Throttle: ...

    def emit(self, event: Event) -> None: ...

    def add_candidate(self, commit: str, candidate: Candidate, parent: Tree) -> None:
        """Store a candidate along with the progress, so that any worker can rebuild it. `parent` has its old files."""

    def candidate(self, commit: str) -> StoredCandidate | None: ...

    def result_of(self, job_id: str) -> JobResult:
        """Another job's. Raises UnknownJob."""

    def save_progress(self) -> None: ...

    def begin_landing(self) -> None:
        """Stores the progress. From now on, the job cannot end until it is known whether its commit landed."""

    def missed_landing(self) -> None:
        """Stores the progress. The job is known not to have landed, so it can be cancelled again."""

    def begin_delivery(self, timeout: float) -> None:
        """Stores the progress. A worker then raises Released, so that waiting for a forge holds no slot or branch."""


class Place(NamedTuple):
    """A job's place in its branch's merge queue."""

    first: bool = True  # no job is ahead
    parent: str | None = None  # the commit to build on, once the job ahead has offered one


class MergeQueue(Protocol):
    """The jobs for one branch, which are checked side by side and land in order. Each method updates `place`."""

    @property
    def place(self) -> Place: ...

    @property
    def interrupt(self) -> Interrupt:
        """Set when the work under way has become pointless: the job was cancelled, or the jobs ahead changed."""

    def offer(self, parent: str, candidate: str) -> bool:
        """Stores the progress, and has the jobs behind build on `candidate`. False if `place` was out of date."""

    def wait_for_turn(self) -> None:
        """Stores the progress. Gives up the slot, by raising Released, unless `place` has already changed."""

    def refresh(self) -> None:
        """Stores the progress. Learns why the work was interrupted."""
