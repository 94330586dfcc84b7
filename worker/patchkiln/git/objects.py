"""Every object of one repository, candidates included, read through one long-lived `git cat-file`."""

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from cachetools import LRUCache

from patchkiln.errors import Fault
from patchkiln.git.cache import Cache
from patchkiln.git.commit import Commit, parse_commit
from patchkiln.git.folder import Folder
from patchkiln.git.loose import GitObject, is_loose, new_object, write_loose
from patchkiln.git.process import GitFailed, os_errors_as_faults, read_line
from patchkiln.tree import OBJECT_ID

MEMORY_BYTES = 4 * 2**20  # for all the repositories of a process
SMALL_OBJECT = 2**17
SHORT_WALK = 40  # commits; about what a new git process costs


def _weight(value: Folder | bytes) -> int:
    """Roughly the bytes that it takes in memory."""
    return 500 + len(value) * (110 if isinstance(value, Folder) else 1)


_memory: LRUCache[tuple[Path, str, str], Folder | bytes] = LRUCache(MEMORY_BYTES, _weight)
_memory_lock = threading.Lock()


class Objects:
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._reader = cache.coprocess("cat-file", "--batch-command")

    def has_commit(self, oid: str) -> bool:
        """Asks the disk, not our memory: other git processes are about to look there."""
        return self._fetch("commit", oid) is not None

    def require_commit(self, oid: str) -> None:
        if not self.has_commit(oid):
            raise Fault(f"the repository has no commit {oid}")

    def read(self, kind: str, oid: str) -> bytes:
        data = self._recall(kind, oid)
        if data is None:
            data = self._fetch(kind, oid)
            if data is None:
                if kind != "commit":
                    self.cache.discard()  # it may hold a commit without the rest
                raise Fault(f"the repository has no {kind} {oid}")
            self._remember(GitObject(kind, data, oid))
        return data.to_bytes() if isinstance(data, Folder) else data

    def commit(self, oid: str) -> Commit:
        return parse_commit(self.read("commit", oid))

    def folder(self, oid: str) -> Folder:
        folder = self._recall("tree", oid)
        if not isinstance(folder, Folder):
            folder = Folder.parse(self.read("tree", oid), oid)
            self.remember_folder(oid, folder)
        return folder

    def parents(self, oid: str) -> tuple[str, ...]:
        """None at the edge of a shallow history."""
        parents = self.commit(oid).parents
        with suppress(FileNotFoundError):
            if oid in (self.cache.path / "shallow").read_text():
                return ()
        return parents

    def is_ancestor(self, ancestor: str, commit: str) -> bool:
        # Nothing at or below the ancestor's parents can lead to it, which settles the usual cases in a step or two.
        seen = set(self.commit(ancestor).parents)
        queue = deque([commit])
        while queue and len(seen) < SHORT_WALK:
            current = queue.popleft()
            if current == ancestor:
                return True
            if current not in seen:
                seen.add(current)
                queue += self.parents(current)
        if not queue:
            return False
        done = self.cache.ready().run("merge-base", "--is-ancestor", ancestor, commit)
        if done.returncode not in (0, 1) or done.stderr:  # a commit that it cannot read is also a "no" to git
            raise GitFailed("merge-base", done.stderr)
        return done.returncode == 0

    def write(self, objects: Sequence[GitObject]) -> None:
        self.cache.ready()
        with os_errors_as_faults():
            write_loose(self.cache.path, objects, durable=False)
        for item in objects:
            self._remember(item)

    def remember_folder(self, oid: str, folder: Folder) -> None:
        with _memory_lock, suppress(ValueError):  # one folder may be past the whole bound
            _memory[self.cache.path, "tree", oid] = folder

    def _remember(self, item: GitObject) -> None:
        if item.kind != "tree" and len(item.data) <= SMALL_OBJECT:
            with _memory_lock:
                _memory[self.cache.path, item.kind, item.oid] = item.data

    def _recall(self, kind: str, oid: str) -> Folder | bytes | None:
        with _memory_lock:
            return _memory.get((self.cache.path, kind, oid))

    def _fetch(self, kind: str, oid: str) -> bytes | None:
        if not OBJECT_ID.fullmatch(oid):
            return None
        self.cache.ready()
        request = f"contents {oid}\n".encode()
        with self.cache.watching():
            found = self._reader.query(request, _read_object)
            if not found and is_loose(self.cache.path, oid) and not self._reader.query(request, _read_object):
                self.cache.discard()  # a power cut has emptied the file, and it hides any good copy
        if not found or (found.kind, found.oid) != (kind, oid):
            return None
        # `cat-file` does not look, and what we read may go on to be checked and landed.
        if new_object(kind, found.data, like=oid).oid != oid:
            self.cache.discard()
            raise Fault(f"the stored {kind} {oid} is damaged")
        return found.data


def _read_object(stream: IO[bytes]) -> GitObject | None:
    oid, kind, *size = read_line(stream).decode().split()
    if not size:
        return None
    data = stream.read(int(size[0]))
    read_line(stream)
    return GitObject(kind, data, oid)
