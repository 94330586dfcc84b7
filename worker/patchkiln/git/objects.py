"""A repository's objects, candidates included: read through long-lived git processes, and written as loose files."""

import os
import stat
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import IO

from cachetools import LRUCache

from patchkiln.errors import Fault
from patchkiln.git.cache import GitCache
from patchkiln.git.commit import Commit, parse_commit
from patchkiln.git.formats import Folder, GitObject, new_object, object_header
from patchkiln.git.process import Coprocess, GitFailed, os_errors_as_faults, read_line
from patchkiln.tree import OBJECT_ID, Entry

MEMORY_BYTES = 4 * 2**20  # for all the repositories of a process
SMALL_OBJECT = 2**17  # bytes; larger objects are not kept in memory
TEMPORARY = "tmp_obj_patchkiln_"  # git ignores names that start with "tmp_obj_"
LONGEST_WRITE = 600.0  # seconds
END = b"end"  # `diff-tree --stdin` echoes a line that names no object, which marks the end of its answer


def _weight(value: Folder | bytes) -> int:
    """Roughly the bytes that it takes in memory."""
    return 500 + len(value) * (110 if isinstance(value, Folder) else 1)


_memory: LRUCache[tuple[Path, str, str], Folder | bytes] = LRUCache(MEMORY_BYTES, _weight)
_memory_lock = threading.Lock()


class Objects:
    def __init__(self, cache: GitCache) -> None:
        self.cache = cache
        self._reader = cache.coprocess("cat-file", "--batch")
        # `diff-tree` keeps every root tree that it has seen, so it is restarted often.
        diff_tree = ("diff-tree", "--stdin", "-r")
        self._lister = cache.coprocess(*diff_tree, "-t", "-z", "--ignore-submodules=none", max_requests=200)
        self._counter = cache.coprocess(*diff_tree, "--numstat", max_requests=200)
        # A job compares the same two or three pairs of trees several times.
        self._raw_diff = lru_cache(4)(partial(self._diff_trees, self._lister, read=_read_raw_diff))

    def has_commit(self, oid: str) -> bool:
        """Asks the disk and not our memory, because other git processes will look for the commit there."""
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
                    self.cache.discard()  # the cache may have a commit without its trees and blobs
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
        """Empty for a commit at the edge of a shallow history."""
        parents = self.commit(oid).parents
        with suppress(FileNotFoundError):
            if oid in (self.cache.path / "shallow").read_text():
                return ()
        return parents

    def is_ancestor(self, ancestor: str, commit: str) -> bool:
        done = self.cache.ready().run("merge-base", "--is-ancestor", ancestor, commit)
        if done.returncode not in (0, 1) or done.stderr:  # git also says "no" when it cannot read a commit
            raise GitFailed("merge-base", done.stderr)
        return done.returncode == 0

    def merge_base(self, one: str, other: str) -> str | None:
        """None if they share no history."""
        return next(iter(self.merge_bases(one, other)), None)

    def merge_bases(self, one: str, other: str) -> list[str]:
        """There are several after criss-cross merges."""
        done = self.cache.ready().run("merge-base", "--all", one, other)
        if done.returncode not in (0, 1):
            raise GitFailed("merge-base", done.stderr)
        return done.stdout.decode().split()

    def changed_entries(self, old_tree: str, new_tree: str) -> Iterator[tuple[str, Entry | None, Entry | None]]:
        """Each file and folder that differs, as it is in each tree. A folder comes before its contents.

        A file that becomes a folder, or the reverse, is listed as a removal and an addition.
        """
        if old_tree == new_tree:
            return
        fields = self._raw_diff(old_tree, new_tree)
        for details, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, new_mode, old_oid, new_oid, _ = details.decode().removeprefix(":").split()
            before, after = Entry(int(old_mode, 8), old_oid), Entry(int(new_mode, 8), new_oid)
            yield os.fsdecode(path), before if before.mode else None, after if after.mode else None

    def numstat(self, old_tree: str, new_tree: str) -> list[bytes]:
        """The lines of `git diff --numstat`."""
        return self._diff_trees(self._counter, old_tree, new_tree, _read_numstat)

    def write(self, objects: Sequence[GitObject]) -> None:
        self.cache.ready()
        with os_errors_as_faults():
            write_loose(self.cache.path, objects, durable=False)
        for item in objects:
            self._remember(item)

    def remember_folder(self, oid: str, folder: Folder) -> None:
        with _memory_lock, suppress(ValueError):  # raised for a folder that is larger than MEMORY_BYTES
            _memory[self.cache.path, "tree", oid] = folder

    def _diff_trees(
        self, process: Coprocess, old: str, new: str, read: Callable[[IO[bytes]], list[bytes]]
    ) -> list[bytes]:
        trees = f"{old} {new}".encode()

        def read_answer(stream: IO[bytes]) -> list[bytes] | None:
            return read(stream) if read_line(stream) == trees else None  # git repeats the ids if it has both trees

        self.cache.ready()
        with self.cache.watching():
            answer = process.query(b"%s\n%s\n" % (trees, END), read_answer)
        if answer is None:
            self.cache.discard()
            raise Fault(f"the repository lacks the tree {old} or {new}")
        return answer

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
        request = f"{oid}\n".encode()
        with self.cache.watching():
            found = self._reader.query(request, _read_object)
            if not found and is_loose(self.cache.path, oid) and not self._reader.query(request, _read_object):
                self.cache.discard()  # a power cut has emptied the file, and it hides any good copy
        if not found or (found.kind, found.oid) != (kind, oid):
            return None
        # `cat-file` does not verify the hash, and what we read may go on to be checked and landed.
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


def _read_numstat(stream: IO[bytes]) -> list[bytes]:
    return list(iter(lambda: read_line(stream), END))


def _read_raw_diff(stream: IO[bytes]) -> list[bytes]:
    """Two NUL-terminated fields for each entry: its modes and ids, and its path."""
    fields = [b""]
    while True:
        first, *others = read_line(stream).split(b"\0")
        fields[-1] += first
        fields += others
        if fields[-1] == END and len(fields) % 2:
            return fields[:-1]
        fields[-1] += b"\n"  # this newline is part of a path


def is_loose(git_dir: Path, oid: str) -> bool:
    return (git_dir / "objects" / _loose_name(oid)).exists()


def has_promisor_packs(objects: Path) -> bool:
    """Whether this is the objects folder of a partial clone."""
    return any(objects.glob("pack/*.promisor"))


def write_loose(git_dir: Path, objects: Iterable[GitObject], *, durable: bool) -> None:
    """Write the objects in order, each whole or not at all, with the owner and permissions of the objects folder.

    Long-lived `git hash-object` and `git mktree` processes would add over 5 ms to a job, which writes its objects
    twice: to the cache, and durably to the repository. Git syncs each object alone, while these share one flush.
    """
    pending: dict[str, str] = {}
    with _opened(git_dir / "objects") as store:
        store_status = os.fstat(store)
        try:
            for item in objects:
                name = _loose_name(item.oid)
                if name not in pending and not (durable and _freshen(store, name)):
                    pending[name] = f"{item.oid[:2]}/{TEMPORARY}{os.urandom(8).hex()}"
                    _write_temporary(store, pending[name], item, store_status, durable)
            if durable:
                for temporary in pending.values():
                    sync(temporary, store)
            for name, temporary in pending.items():
                os.rename(temporary, name, src_dir_fd=store, dst_dir_fd=store)
        except BaseException:
            _unlink(store, pending.values())
            raise


def remove_loose(git_dir: Path, oids: Iterable[str]) -> None:
    with suppress(FileNotFoundError), _opened(git_dir / "objects") as store:
        _unlink(store, map(_loose_name, oids))


def remove_unfinished(git_dir: Path) -> None:
    """Remove the temporary files that a killed `write_loose` left."""
    for path in git_dir.glob(f"objects/??/{TEMPORARY}*"):
        with suppress(FileNotFoundError):
            if time.time() > path.stat().st_mtime + LONGEST_WRITE:
                path.unlink()


def sync(path: Path | str, folder: int | None = None) -> None:
    with _opened(path, folder) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened(path: Path | str, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _loose_name(oid: str) -> str:
    return f"{oid[:2]}/{oid[2:]}"


def _freshen(store: int, name: str) -> bool:
    """Whether the object is there already. If so it gets a new time, as in git, so that the next prune keeps it."""
    try:
        os.utime(name, dir_fd=store)
    except OSError:
        return False
    return True


def _unlink(store: int, names: Iterable[str]) -> None:
    for name in names:
        with suppress(OSError):
            os.unlink(name, dir_fd=store)


def _write_temporary(store: int, name: str, item: GitObject, store_status: os.stat_result, durable: bool) -> None:
    with suppress(FileExistsError):
        os.mkdir(name[:2], dir_fd=store)
        with _opened(name[:2], store) as folder:
            _set_owner_and_mode(folder, store_status, stat.S_IMODE(store_status.st_mode))
    # A tree is mostly hashes, which do not compress, and the cache's copies are short-lived.
    level = 1 if durable and item.kind != "tree" else 0
    with os.fdopen(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400, dir_fd=store), "wb") as file:
        file.write(zlib.compress(object_header(item.kind, item.data) + item.data, level))
        file.flush()
        _set_owner_and_mode(file.fileno(), store_status, store_status.st_mode & 0o444)
        if durable and hasattr(os, "posix_fadvise"):
            # This starts the write to disk now, so that the syncs that follow share one journal commit.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _set_owner_and_mode(descriptor: int, store_status: os.stat_result, mode: int) -> None:
    with suppress(PermissionError):
        os.fchown(descriptor, store_status.st_uid if os.geteuid() == 0 else -1, store_status.st_gid)
    with suppress(PermissionError):
        os.fchmod(descriptor, mode)
