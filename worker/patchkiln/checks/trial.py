"""What the pipeline hands over to have a candidate judged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from patchkiln.interrupt import Interrupt
from patchkiln.results import Event
from patchkiln.tree import Entry

if TYPE_CHECKING:
    from patchkiln.config.operator import RepoConfig
    from patchkiln.config.policy import Policy
    from patchkiln.git.repository import Repository


class RunCache(Protocol):
    """Where finished runs are remembered. It may forget at any time."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...


@dataclass(frozen=True)
class Trial:
    config: RepoConfig
    policy: Policy
    repository: Repository
    parent: str
    commit: str
    published: str  # the nearest ancestor of `commit` on a real branch; `parent` may be another candidate
    interrupt: Interrupt
    emit: Callable[[Event], None]
    cache: RunCache | None = None
    must_pass: Sequence[str] = ()
    only: Sequence[str] = ()  # names of the checks to run; empty: all
    extra_args: Sequence[str] = ()
    reuse_passes: bool = False

    @cached_property
    def differences(self) -> dict[str, tuple[Entry | None, Entry | None]]:
        """The batch's files, before and after."""
        return self.repository.compare(self.parent, self.commit)

    @property
    def present(self) -> list[str]:
        """The batch's files that the commit has."""
        return [path for path, (_, new) in self.differences.items() if new]

    def at(self, commit: str) -> Trial:
        """A trial of an ancestor, with no batch on top."""
        published = commit if self.published == self.commit else self.published
        return replace(self, parent=commit, commit=commit, published=published)
