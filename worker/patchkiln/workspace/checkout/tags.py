"""The tags that a copy holds: those on its history, since the others would give away other branches.

Git is started only when a tag or a snapshot is new.
"""

import time
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from patchkiln.git.refs import read_text
from patchkiln.git.repository import Repository
from patchkiln.workspace.checkout.dotgit import lines
from patchkiln.workspace.checkout.history import real_git_dir

NOTES = "snapshot-tags"  # a folder in the private git dir
NOTE_SECONDS = 30 * 86400
SETTLED_SECONDS = 1.0  # a second change within one tick of the file system's clock leaves no trace


class Tag(NamedTuple):
    name: str
    objects: list[str]  # none for a lightweight tag, several for a tag of a tag
    commit: str

    @property
    def oid(self) -> str:
        return self.objects[0] if self.objects else self.commit


def current(repository: Repository) -> list[Tag]:
    return _watcher(repository).current()


def tags_on(repository: Repository, snapshot: str, beyond: Set[str] = frozenset()) -> list[Tag]:
    """The tags on the snapshot's history or on the commits `beyond` it."""
    tags = current(repository)
    reached = _reached_from(repository, snapshot)
    if unknown := {tag.commit for tag in tags if tag.commit not in reached}:
        outside = set(repository.git("rev-list", "--stdin", input=lines([*unknown, f"^{snapshot}"])).decode().split())
        reached.update({commit: commit not in outside for commit in unknown})
    return [tag for tag in tags if reached[tag.commit] or tag.commit in beyond]


def tag_objects(tags: Iterable[Tag]) -> set[str]:
    return {oid for tag in tags for oid in tag.objects}


def note_held(repository: Repository, snapshot: str, oids: Iterable[str]) -> None:
    """Record a snapshot's tag objects, a line for each snapshot of that commit, so that jobs need not send them."""
    notes = repository.git_dir / NOTES
    notes.mkdir(exist_ok=True)
    with (notes / snapshot).open("ab", buffering=0) as note:
        note.write(lines([" ".join(["held", *oids])]))
    for old in notes.iterdir():
        with suppress(FileNotFoundError):
            if old.stat().st_mtime < time.time() - NOTE_SECONDS:
                old.unlink()


def held(repository: Repository, snapshot: str) -> set[str]:
    """The tag objects that every snapshot of this commit is known to hold."""
    note = read_text(repository.git_dir / NOTES / snapshot) or ""
    return set.intersection(*(set(line.split()[1:]) for line in note.split("\n")))


class _Watcher:
    """A repository's tags, listed again only when the files that hold them have changed."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._git_dir = real_git_dir(repository)
        self._last: tuple[dict[Path, int], list[Tag]] = {}, []

    def current(self) -> list[Tag]:
        times, tags = self._last
        if not times or any(_changed_at(path) != when for path, when in times.items()):
            times = {path: _changed_at(path) for path in self._places()}
            settled = max(times.values()) / 1e9 < time.time() - SETTLED_SECONDS
            tags = list(self._list({tag.oid: tag for tag in tags}))
            self._last = times if settled else {}, tags
        return tags

    def _places(self) -> list[Path]:
        """Git renames each loose ref into place, which dates its folder."""
        fixed = [self._git_dir / name for name in ("packed-refs", "reftable", "refs/tags")]
        return [*fixed, *self._git_dir.glob("refs/tags/**/")]

    def _list(self, known: dict[str, Tag]) -> Iterator[Tag]:
        refs = self._repository.tags()
        if new := [oid for oid in refs.values() if oid not in known]:
            kinds = self._repository.git("cat-file", "--batch-check=%(objecttype)", input=lines(new)).splitlines()
            known |= {oid: tag for oid, kind in zip(new, kinds, strict=True) if (tag := self._peel(oid, kind))}
        return (known[oid]._replace(name=name) for name, oid in refs.items() if oid in known)

    def _peel(self, oid: str, kind: bytes) -> Tag | None:
        chain = []
        while kind == b"tag":
            chain.append(oid)
            _, target, _, kind = self._repository.objects.read("tag", oid).split(maxsplit=4)[:4]
            oid = target.decode()
        return Tag("", chain, oid) if kind == b"commit" else None


_watcher = lru_cache(maxsize=64)(_Watcher)


@lru_cache(maxsize=64)
def _reached_from(repository: Repository, snapshot: str) -> dict[str, bool]:
    """Whether each tagged commit is on the snapshot's history, filled in as tags are met."""
    return {}


def _changed_at(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0
