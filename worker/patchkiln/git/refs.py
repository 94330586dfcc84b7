"""Refs: reading one or all tags, the results of moving a branch, and clearing the locks that a killed landing left."""

import errno
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import lock_descriptor

from patchkiln.git.objects import Objects
from patchkiln.git.process import Git, GitFailed, as_lines, os_errors_as_faults

HEADS = "refs/heads/"
TAGS = "refs/tags/"
SYMBOLIC = "ref: "
NOTE = "patchkiln-landing-"  # how the names of the files that `noted` writes begin
GRACE = 1.0  # seconds that a git whose parent has died gets to finish by itself
WINDOW = 5.0  # the most seconds between writing a note and git's taking its locks
CLOCK_STEP = 2 * 10**9  # nanoseconds; no disk's dates are coarser
# Git's words for a branch `a` beside a branch `a/b`, and for a name too long for the disk.
IMPOSSIBLE_NAME = re.compile(r"exists; cannot create|non-empty directory|File name too long")


class Refs:
    """Reads one ref from git's files, or through git where the refs are in a reftable.

    A job reads refs many times, and a process for each would cost 2 ms. A long-lived `git cat-file` will not do: it
    cannot say what a symbolic ref names, and it guesses at other names when the ref does not exist.
    """

    def __init__(self, common_dir: Path) -> None:
        self._common_dir = common_dir
        self.reftable = (common_dir / "reftable").is_dir()
        self._packed: tuple[object, bytes] = None, b""

    def read(self, name: str, git_dir: Path | None = None) -> str | None:
        """An object id, or "ref: " and another name. `git_dir` says whose HEAD is meant."""
        git_dir = git_dir or self._common_dir
        if self.reftable:
            git = Git(git_dir)
            if target := git.run("symbolic-ref", "--quiet", "--no-recurse", name).stdout:
                return SYMBOLIC + os.fsdecode(target[:-1])
            return git.run("show-ref", "--verify", "--hash", name).stdout.decode().strip() or None
        # In this order, since git packs a ref before it removes the file.
        return read_text(git_dir / name) or self._read_packed(name)

    def follow(self, name: str, git_dir: Path | None = None) -> tuple[str, str | None]:
        """The name that symbolic refs lead to, and its object id."""
        for _ in range(5):  # git's own limit
            value = self.read(name, git_dir)
            if not value or not value.startswith(SYMBOLIC):
                return name, value
            name, git_dir = value.removeprefix(SYMBOLIC), None
        return name, None

    def _read_packed(self, name: str) -> str | None:
        try:
            with (self._common_dir / "packed-refs").open("rb") as file:
                status = os.fstat(file.fileno())
                version = status.st_ino, status.st_ctime_ns, status.st_size
                known, lines = self._packed
                if version != known:
                    lines = file.read()
                    self._packed = version, lines
        except FileNotFoundError:
            return None
        end = lines.find(b" %s\n" % os.fsencode(name))
        return lines[lines.rfind(b"\n", 0, end) + 1 : end].decode() if end > 0 else None


class Tags:
    """A repository's tags, listed again only when the files that hold them have changed. Safe across threads."""

    def __init__(self, git: Git, common_dir: Path) -> None:
        self._git, self._common_dir = git, common_dir
        self._lock = threading.Lock()
        self._ids: dict[str, str] = {}
        self._versions: dict[Path, tuple[int, int] | None] = {}  # empty: the list must not be used again

    def read(self) -> dict[str, str]:
        """Each tag's id. The answer is the same object for as long as the tags are the same."""
        with self._lock, os_errors_as_faults():
            if self._versions and all(_version(path) == known for path, known in self._versions.items()):
                return self._ids
            # Git changes a ref by renaming a file, which changes its folder's date.
            self._versions, settled = {}, time.time_ns() - CLOCK_STEP
            places = [self._common_dir / name for name in ("packed-refs", "reftable/tables.list", "refs/tags")]
            places += [Path(folder) for folder, _, _ in os.walk(self._common_dir / "refs/tags")]
            versions = {path: _version(path) for path in places}
            ids = {name.removeprefix(TAGS): oid for name, oid in list_refs(self._git, TAGS).items()}
            self._ids = self._ids if ids == self._ids else ids
            # A change within the same tick of the disk's clock would leave the date as it is.
            if all(changed < settled for _, changed in filter(None, versions.values())):
                self._versions = versions
            return self._ids


def _version(path: Path) -> tuple[int, int] | None:
    """Its inode, and when it last changed. Opening it makes a network file system ask its server."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return status.st_ino, status.st_ctime_ns


def read_text(path: Path) -> str | None:
    """One of git's small files, or None if there is none."""
    with os_errors_as_faults():
        try:
            return os.fsdecode(path.read_bytes()).rstrip("\r\n")
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG):
                return None
            raise


def list_refs(git: Git, prefix: str) -> dict[str, str]:
    """The id of each ref below a prefix that ends in a slash."""
    listing = git("for-each-ref", "--format=%(refname) %(objectname)", prefix)
    return dict(line.split(" ") for line in os.fsdecode(listing).split("\n")[:-1])


class RefUpdate(NamedTuple):
    """A compare-and-swap. None stands for a ref that does not exist."""

    ref: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class Landed:
    """The commit is on the branch."""


@dataclass(frozen=True)
class Moved:
    """The branch or the job's receipt is not as it was expected, and the branch lacks the commit."""

    tip: str | None = None


@dataclass(frozen=True)
class Refused:
    """The branch may not be moved, and is as it was."""

    message: str


LandResult = Landed | Moved | Refused


def landed_or_moved(objects: Objects, commit: str, tip: str | None) -> Landed | Moved:
    """The result when the branch is at `tip` and not where we expected. An earlier attempt may have landed it."""
    return Landed() if tip and objects.is_ancestor(commit, tip) else Moved(tip)


def ref_locks(common_dir: Path, ref: str) -> list[Path]:
    """The lock files that stand in the way of `ref`. Git also locks a HEAD that names it."""
    heads = [common_dir / "HEAD", *common_dir.glob("worktrees/*/HEAD")]
    locks = [common_dir / f"{ref}.lock", common_dir / "reftable/tables.list.lock"]
    locks += [head.with_suffix(".lock") for head in heads if read_text(head) == f"ref: {ref}"]
    return [lock for lock in locks if read_text(lock) is not None]


@contextmanager
def noted(common_dir: Path, updates: Sequence[RefUpdate]) -> Iterator[None]:
    """Keep a note of the ref updates that are under way, locked for as long as this process lives.

    A git that is killed leaves its ref locks behind. The note then stays too, and tells `clear_stale_locks` that those
    locks are ours and not a user's.
    """
    path = common_dir / f"{NOTE}{os.urandom(8).hex()}"
    with path.open("xb", buffering=0) as note:
        lock_descriptor(note.fileno())
        note.write(as_lines(f"{update.ref} {update.new}" for update in updates))
        try:
            yield
        except GitFailed as error:
            if not error.killed:
                path.unlink(missing_ok=True)
            raise
        path.unlink(missing_ok=True)


def clear_stale_locks(common_dir: Path) -> None:
    """Remove the notes of landings that were killed, and the ref locks that they left."""
    for path in common_dir.glob(f"{NOTE}*"):
        with suppress(FileNotFoundError), path.open("rb") as note:
            written = path.stat().st_mtime
            if time.time() < written + GRACE or not lock_descriptor(note.fileno(), blocking=False):
                continue
            updates = (line.partition(" ") for line in os.fsdecode(note.read()).split("\n"))
            # A lock is ours if it holds our commit, or if it is empty and was made just after the note.
            ours = {
                lock
                for ref, _, commit in updates
                if ref.startswith("refs/") and ".." not in ref
                for lock in ref_locks(common_dir, ref)
                if read_text(lock) == commit or (not read_text(lock) and 0 <= lock.stat().st_mtime - written < WINDOW)
            }
            if all(time.time() > lock.stat().st_mtime + GRACE for lock in ours):
                for file in (*ours, path):
                    file.unlink()
