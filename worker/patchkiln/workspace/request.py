"""What the pipeline hands over to have commands run on a candidate."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from patchkiln.gate.diff import BatchDiff
from patchkiln.gate.verdict import Gate
from patchkiln.interrupt import Interrupt
from patchkiln.results import Event

if TYPE_CHECKING:
    from patchkiln.config.operator import RepoConfig
    from patchkiln.config.policy import Policy
    from patchkiln.git.repository import Repository
    from patchkiln.git.trees import Differences

RUN_CACHE_TTL = 24 * 3600  # seconds


class RunCache(Protocol):
    """Where finished runs are remembered. It may forget at any time."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...


class OtherSlots(Protocol):
    """Runs shards of a request's checks in idle slots, of this worker or of others. Safe across threads."""

    def idle(self) -> int:
        """How many slots could start a shard now."""

    def run(self, shard: bytes, receive: Callable[[bytes], None], interrupt: Interrupt) -> bool:
        """Have a slot call `Checker.run_shard` with the same request, and pass on each message that it sends.

        Returns False if no slot took the shard at once, or if the one that did was lost or failed.
        """


@dataclass(frozen=True)
class CheckRequest:
    config: RepoConfig
    policy: Policy
    repository: Repository
    parent: str
    candidate: str
    tip: str  # the branch's; for a draft or a new branch, the commit that the change started from
    interrupt: Interrupt
    emit: Callable[[Event], None]
    cache: RunCache | None = None
    must_pass: Sequence[str] = ()
    only: Sequence[str] = ()  # names of the checks to run; empty: all
    extra_args: Sequence[str] = ()
    reuse_passes: bool = False
    require_approval: bool = False
    all_pass: bool = False
    branch: str | None = None  # that the job reads or lands on
    background: bool = False  # nobody waits for it, so it yields the CPU to others
    other_slots: OtherSlots | None = None  # None: shards run in this process
    _compared: dict[str, Differences] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def differences(self) -> Differences:
        """The batch's files, before and after."""
        return self.since(self.parent)

    @cached_property
    def gate(self) -> Gate:
        repository = self.repository
        diff = BatchDiff(
            repository.tree(self.parent), repository.tree(self.candidate), self.differences, repository.hunks
        )
        return Gate(self.policy, diff, self.must_pass, self.require_approval, self.all_pass)

    @property
    def by_environment(self) -> list[CheckRequest]:
        """The same request for each environment of a monorepo. Everything that opens a sandbox takes one of these."""
        if not self.policy.projects:
            return [self]
        requests = [replace(self, policy=policy) for policy in self.policy.by_environment()]
        for request in requests:
            vars(request)["_compared"] = self._compared
        return requests

    @property
    def present(self) -> list[str]:
        """The batch's files that the candidate has."""
        return [path for path, (_, new) in self.differences.items() if new]

    def since(self, old: str) -> Differences:
        """The files that differ between another commit and this one."""
        if old not in self._compared:
            self._compared[old] = self.repository.compare(old, self.candidate)
        return self._compared[old]

    @property
    def altered(self) -> list[str]:
        """The batch's files that the parent has."""
        return [path for path, (old, _) in self.differences.items() if old]

    def apart(self, interrupt: Interrupt, emit: Callable[[Event], None]) -> CheckRequest:
        """The same request, with all that it has worked out, for a sandbox that can be stopped on its own."""
        other = copy.copy(self)
        vars(other).update(interrupt=interrupt, emit=emit)
        return other

    def of_tip(self) -> CheckRequest:
        """The same request for the tip, with no batch on top."""
        return replace(self, parent=self.tip, candidate=self.tip)

    def of_parent(self) -> CheckRequest:
        """The same request for the parent, with no batch on top. Its output is not sent to the caller."""
        return replace(self, candidate=self.parent, must_pass=(), all_pass=False, emit=lambda _: None)
