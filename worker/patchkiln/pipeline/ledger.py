"""What the pipeline needs from whoever runs it: a memory, and a place in its branch's merge queue."""

from typing import NamedTuple, Protocol

from patchkiln.checks.trial import RunCache
from patchkiln.git.candidate import Candidate
from patchkiln.interrupt import Interrupt
from patchkiln.results import Event


class Released(Exception):
    """This attempt no longer holds the job: it waits for its turn, was cancelled, or has gone to another worker."""


class Place(NamedTuple):
    first: bool = True  # no job is ahead
    top: str | None = None  # the commit to build on, once the job ahead has one


class Ledger(Protocol):
    """Each step but `emit` and `keep` saves the job's progress and updates `place`, or raises Released."""

    place: Place
    interrupt: Interrupt  # set when the work under way has become pointless
    cache: RunCache | None

    def emit(self, event: Event) -> None: ...

    def keep(self, commit: str, candidate: Candidate) -> None:
        """Store a candidate, with the next step, so that any worker can rebuild it."""

    def candidate(self, commit: str) -> Candidate | None: ...

    def offer(self, parent: str, top: str) -> bool:
        """Have the jobs behind build on `top`. False if the jobs ahead have changed since `place` was read."""

    def wait_for_turn(self) -> None:
        """Give up the slot until `place` changes. Returns only if it already has."""

    def catch_up(self) -> None:
        """Learn why the work was interrupted."""

    def begin_landing(self) -> None:
        """Record `progress.landing`. From here on, nothing ends the job but knowing whether that commit landed."""

    def missed(self) -> None:
        """The branch has moved without the commit."""
