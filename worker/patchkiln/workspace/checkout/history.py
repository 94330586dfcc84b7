"""The commits, branches and tags that a sandbox's copy holds.

It gets every commit of its HEAD's history, which `git describe` needs, but the files of only the recent ones. Its
branches and tags all point into that history, since anything else would give away other branches.
"""

import time
from collections.abc import Iterable, Set
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from patchkiln.git.partial import is_partial
from patchkiln.git.process import as_lines
from patchkiln.git.refs import read_text
from patchkiln.git.repository import DETACHED, Repository

DEPTH = 20  # commits besides HEAD whose files the copy holds
SHORT_WALK = 32  # commits
SENT = "snapshot-tags"  # a folder in the private git dir
SENT_LIFE = 30 * 86400  # seconds


def real_git_dir(repository: Repository) -> Path:
    """Where the refs, modules and LFS store are: in a local repository itself, or in a remote's mirror."""
    borrowed = read_text(repository.git_dir / "objects/info/alternates")
    return Path(borrowed).parent if borrowed else repository.git_dir


def shallow_boundary(repository: Repository) -> set[str]:
    return set((read_text(repository.git_dir / "shallow") or "").split())


def commits_beyond(repository: Repository, snapshot: str, head: str) -> set[str]:
    """The history of `head` that the snapshot lacks."""
    # Most often a few commits have landed in a row, and following them saves starting git.
    commits, commit = set[str](), head
    while commit != snapshot and len(commits) < SHORT_WALK and len(before := repository.objects.parents(commit)) == 1:
        commits.add(commit)
        commit = before[0]
    if commit == snapshot:
        return commits
    return set(repository.git("rev-list", head, f"^{snapshot}", "--").decode().split())


def with_files(repository: Repository, head: str, branch_tips: Iterable[str] = ()) -> list[str]:
    """The commits whose files the copy holds, nearest first. A partial clone lacks old files, so it gives HEAD's."""
    if _is_partial(repository):
        return [head]
    return list(dict.fromkeys([*_recent(repository, head), *branch_tips]))


_is_partial = lru_cache(maxsize=64)(is_partial)


def _recent(repository: Repository, head: str) -> list[str]:
    """`head` and the DEPTH commits nearest to it."""
    boundary, commits = shallow_boundary(repository), [head]
    for commit in commits:
        if len(commits) > DEPTH:
            break
        if commit not in boundary:
            commits += [parent for parent in parents(repository, commit) if parent not in commits]
    return commits[: DEPTH + 1]


@lru_cache(maxsize=1024)
def parents(repository: Repository, commit: str) -> tuple[str, ...]:
    """As the commit names them, whether or not a shallow repository has them."""
    return repository.objects.commit(commit).parents


def branches(repository: Repository, head: str, target: str | None) -> dict[str, str]:
    """The target branch is at `head`, and the default branch is where `head` forked from it."""
    found, default = {}, repository.default_branch()
    if default != target and (tip := repository.tip(default)):
        on_default = set(_recent(repository, tip))
        near = next((commit for commit in _recent(repository, head) if commit in on_default), None)
        found[default] = near or _merge_base(repository, tip, head)
    if target:
        found[target] = head
    return {name: commit for name, commit in found.items() if commit and name != DETACHED}


@lru_cache(maxsize=64)
def _merge_base(repository: Repository, one: str, other: str) -> str | None:
    return repository.objects.merge_base(one, other)


class Tag(NamedTuple):
    name: str
    objects: list[str]  # none for a lightweight tag, several for a tag of a tag
    commit: str

    @property
    def oid(self) -> str:
        return self.objects[0] if self.objects else self.commit


def all_tags(repository: Repository) -> list[Tag]:
    """The repository's tags that lead to a commit."""
    return _as_tags(repository, tuple(repository.tags().items()))


@lru_cache(maxsize=16)
def _as_tags(repository: Repository, refs: tuple[tuple[str, str], ...]) -> list[Tag]:
    """`refs` are names and ids. The answer is remembered, because most jobs see the same tags as the job before."""
    peeled = _peeled(repository)
    new = [oid for _, oid in refs if oid not in peeled]
    if new:
        kinds = repository.git("cat-file", "--batch-check=%(objecttype)", input=as_lines(new)).splitlines()
        peeled.update({oid: _peel(repository, oid, kind) for oid, kind in zip(new, kinds, strict=True)})
    tags = {name: peeled[oid] for name, oid in refs}
    return [Tag(name, tag.objects, tag.commit) for name, tag in tags.items() if tag]


def _peel(repository: Repository, oid: str, kind: bytes) -> Tag | None:
    """Follow tag objects to their commit. The result has no name."""
    chain = []
    while kind == b"tag":
        chain.append(oid)
        _, target, _, kind = repository.objects.read("tag", oid).split(maxsplit=4)[:4]
        oid = target.decode()
    return Tag("", chain, oid) if kind == b"commit" else None


def tags_on(repository: Repository, snapshot: str, beyond: Set[str] = frozenset()) -> list[Tag]:
    """The tags on the snapshot's history or on the commits `beyond` it."""
    tags = all_tags(repository)
    reached = _reached_from(repository, snapshot)
    unknown = {tag.commit for tag in tags if tag.commit not in reached}
    if unknown:
        outside = set(
            repository.git("rev-list", "--stdin", input=as_lines([*unknown, f"^{snapshot}"])).decode().split()
        )
        reached.update({commit: commit not in outside for commit in unknown})
    return [tag for tag in tags if reached[tag.commit] or tag.commit in beyond]


def tag_objects(tags: Iterable[Tag]) -> set[str]:
    return {oid for tag in tags for oid in tag.objects}


def record_sent(repository: Repository, snapshot: str, oids: Iterable[str]) -> None:
    """Record the tag objects and the branches' commits that a snapshot holds, so that jobs need not send them again.

    One commit may have several snapshots, so each adds a line to the commit's file.
    """
    folder = repository.git_dir / SENT
    folder.mkdir(exist_ok=True)
    with (folder / snapshot).open("ab", buffering=0) as record:
        record.write(as_lines([" ".join(["held", *oids])]))
    for old in folder.iterdir():
        with suppress(FileNotFoundError):
            if old.stat().st_mtime < time.time() - SENT_LIFE:
                old.unlink()


def already_sent(repository: Repository, snapshot: str) -> set[str]:
    """What `record_sent` was told for every snapshot of this commit."""
    record = read_text(repository.git_dir / SENT / snapshot) or ""
    return set.intersection(*(set(line.split()[1:]) for line in record.split("\n")))


@lru_cache(maxsize=64)
def _peeled(repository: Repository) -> dict[str, Tag | None]:
    """What each tag's id leads to, filled in as tags are met. An id's meaning never changes."""
    return {}


@lru_cache(maxsize=64)
def _reached_from(repository: Repository, snapshot: str) -> dict[str, bool]:
    """Whether each tagged commit is on the snapshot's history, filled in as tags are met."""
    return {}
