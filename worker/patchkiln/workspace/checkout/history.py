"""The commits that a copy holds."""

import heapq
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from patchkiln.git.commit import commit_time
from patchkiln.git.objects import Objects
from patchkiln.git.refs import read_text
from patchkiln.git.repository import Repository


class Outline(NamedTuple):
    time: int
    parents: tuple[str, ...]


def real_git_dir(repository: Repository) -> Path:
    """Where the refs, modules and LFS store are: in a local repository itself, or in a remote's mirror."""
    borrowed = read_text(repository.git_dir / "objects/info/alternates")
    return Path(borrowed).parent if borrowed else repository.git_dir


def shallow_boundary(repository: Repository) -> set[str]:
    return set((read_text(repository.git_dir / "shallow") or "").split())


def commits_beyond(objects: Objects, snapshot: str, head: str, boundary: set[str]) -> set[str]:
    """The history of `head` that the snapshot lacks.

    Both histories are walked newest first until they meet. Skewed dates can only add a commit that was not needed.
    """
    held, wanted, beyond = set[str](), set[str](), set[str]()
    queue: list[tuple[int, int, str]] = []

    def reach(oid: str, side: set[str]) -> None:
        if oid not in held and oid not in side and (side is held or oid not in beyond):
            side.add(oid)
            # Commits of one second take turns, so that neither side runs far past the meeting point.
            heapq.heappush(queue, (-_outline(objects, oid).time, len(held) + len(beyond), oid))

    reach(snapshot, held)
    reach(head, wanted)
    while wanted:
        oid = heapq.heappop(queue)[-1]
        wanted.discard(oid)
        if oid not in held:
            beyond.add(oid)
        for parent in () if oid in boundary else _outline(objects, oid).parents:
            reach(parent, held if oid in held else wanted)
    return beyond - held


@lru_cache(maxsize=8192)
def _outline(objects: Objects, oid: str) -> Outline:
    return Outline(commit_time(objects.read("commit", oid)), objects.commit(oid).parents)
