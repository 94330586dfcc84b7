"""A repository on this machine. Its objects are borrowed, and nothing is written to it before a landing."""

import errno
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from patchkiln.errors import BadRequest
from patchkiln.git import worktrees
from patchkiln.git.cache import Cache
from patchkiln.git.folder import is_folder
from patchkiln.git.landing import IMPOSSIBLE_NAME, Landed, Landing, Refused, landed_or_moved
from patchkiln.git.loose import GitObject, is_loose, remove_loose, remove_unfinished, sync, write_loose
from patchkiln.git.objects import Objects
from patchkiln.git.process import Coprocess, Git, GitFailed, read_line
from patchkiln.git.refs import HEADS, Refs, clear_stale_locks, noted, read_text, ref_locks
from patchkiln.git.trees import compare, differences
from patchkiln.git.upkeep import pack_loose_objects
from patchkiln.git.worktrees import WorkTree
from patchkiln.tree import SUBMODULE

UPDATE_REF = ("update-ref", "--no-deref", "--create-reflog", "-m", "patchkiln: land", "--stdin")
LOCK_WAIT = 3.0  # seconds that one attempt waits for a ref lock
LOCK_ABANDONED = 120.0  # the age at which someone else's lock is taken as their answer


class Local:
    def __init__(self, path: Path, data_dir: Path, *, owns_work_tree: bool) -> None:
        path = path.resolve()
        # Never by search: a plain folder inside some repository is not that repository.
        named = path / ".git" if (path / ".git").exists() else path
        try:
            self.git_dir, self._common_dir, self._object_format, bare = _describe(named)
        except GitFailed as error:
            raise BadRequest(f"{path} is not the top of a git repository: {error.detail}") from None
        self._owns_work_tree = owns_work_tree
        self._named_tree = WorkTree(self.git_dir, path) if named != path and not bare else None
        self._main_tree = self._named_tree
        if self.git_dir != self._common_dir or not self._named_tree:
            folder = self._common_dir.parent if self._common_dir.name == ".git" else None
            bare = bare or _describe(self._common_dir)[3]
            self._main_tree = None if bare else WorkTree(self._common_dir, folder)

        self.address = str(path)
        self.refs = Refs(self._common_dir)
        self.git = Git(self.git_dir)
        self.cache = Cache(data_dir, str(self._common_dir), self._fill, variant=self._object_format)
        self.objects = Objects(self.cache)
        self._account = _account_for(self._common_dir)
        self._writer = Git(self._common_dir, **self._account)
        self._updater = Coprocess(self._writer, *UPDATE_REF, max_requests=1000)

    def refresh(self) -> None:
        self.cache.ready()
        self._copy_shallow()

    def checked_out(self, branch: str) -> bool:
        return bool(self._holders(self.refs.follow(HEADS + branch)[0].removeprefix(HEADS)))

    def uncommitted(self, paths: Sequence[str]) -> list[str]:
        return worktrees.uncommitted(self._named_tree.git(self._account), paths) if self._named_tree else []

    def land(self, branch: str, old: str | None, commit: str) -> Landing:
        ref = HEADS + branch
        deadline = time.monotonic() + LOCK_WAIT
        failure: GitFailed | None = None
        while True:
            target, tip = self.refs.follow(ref)
            if target != ref:
                return Refused(f"{branch} is a symbolic ref to {target}; name that branch instead")
            if self._once_held(ref, commit):
                return Landed()
            if tip != old:
                return landed_or_moved(self.objects, commit, tip)
            if failure and (refusal := self._weigh(failure, ref, commit, deadline)):
                return refusal
            try:
                with worktrees.signals_held() if self._owns_work_tree else nullcontext():
                    return self._move(branch, old, commit)
            except GitFailed as error:
                failure = error
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                    return Refused(f"{self.address} cannot be written to: {error}")
                raise

    def maintain(self) -> None:
        clear_stale_locks(self._common_dir)
        remove_unfinished(self._common_dir)
        self._copy_shallow()
        pack_loose_objects(self._writer, self._common_dir)

    def close(self) -> None:
        self._updater.close()
        self.cache.close()

    def _fill(self) -> None:
        self.cache.init(self._object_format)
        (self.cache.path / "objects/info/alternates").write_bytes(os.fsencode(self._common_dir / "objects") + b"\n")
        self._copy_shallow()

    def _copy_shallow(self) -> None:
        """A copy and not a link, because `git prune` rewrites it."""
        theirs, ours = read_text(self._common_dir / "shallow"), self.cache.path / "shallow"
        if not theirs:
            ours.unlink(missing_ok=True)
        elif theirs != read_text(ours):
            temporary = ours.with_name(f"shallow_{os.urandom(8).hex()}")
            temporary.write_text(theirs + "\n")
            temporary.replace(ours)

    def _once_held(self, ref: str, commit: str) -> bool:
        """Whether the branch has moved away from the commit, as when a person drops it before we record it."""
        log = is_loose(self._common_dir, commit) and read_text(self._common_dir / "logs" / ref)
        return f"\n{commit} " in f"\n{log or ''}"

    def _holders(self, branch: str) -> list[WorkTree]:
        trees = [self._main_tree, *worktrees.linked_work_trees(self._common_dir)]
        return [tree for tree in trees if tree and tree.holds(self.refs, branch)]

    def _weigh(self, failure: GitFailed, ref: str, commit: str, deadline: float) -> Refused | None:
        """Git would not move a branch that is where it should be. Returns None if another try may do."""
        if IMPOSSIBLE_NAME.search(failure.detail) or "Permission denied" in failure.detail:
            return Refused(failure.detail)
        if "user" in self._account and "not a git repository" in failure.detail:
            return Refused(f"uid {self._account['user']} owns {self.address}, but may not enter the folders above it")
        clear_stale_locks(self._common_dir)
        for lock in ref_locks(self._common_dir, ref):
            with suppress(FileNotFoundError):
                # A lock that holds this very commit may yet land it.
                if time.time() > lock.stat().st_mtime + LOCK_ABANDONED and read_text(lock) != commit:
                    return Refused(f"{lock} locks the branch. If no git command is running there, remove that file.")
        if time.monotonic() > deadline:
            raise failure
        time.sleep(0.05)
        return None

    def _move(self, branch: str, old: str | None, commit: str) -> Landed | Refused:
        ref = HEADS + branch
        holders = self._holders(branch)
        if holders and not (self._owns_work_tree and old and len(holders) == 1 and self._can_move(holders[0], ref)):
            return Refused(f"{branch} is checked out in {holders[0].folder or holders[0].git_dir}")

        copied: list[str] = []
        write_loose(self._common_dir, self._unpublished(old, commit, copied), durable=True)
        update = os.fsencode(f"start\nupdate {ref} {commit} {old or '0' * len(commit)}\n")
        with noted(self._common_dir, ref, commit):
            if not holders or not old:
                self._updater.ask(update + b"commit\n", _two_lines)
            elif problem := self._move_with_files(holders[0], update, old, commit):
                return Refused(f"{branch} is checked out in {holders[0].folder}, which cannot follow it: {problem}")

        # Git syncs the ref's contents, but not the rename that makes it count.
        with suppress(FileNotFoundError, NotADirectoryError):
            sync(self._common_dir / "reftable" if self.refs.reftable else (self._common_dir / ref).parent)
        remove_loose(self.cache.path, copied)
        return Landed()

    def _can_move(self, tree: WorkTree, ref: str) -> bool:
        return bool(tree.folder and tree.folder.is_dir()) and self.refs.follow("HEAD", tree.git_dir)[0] == ref

    def _move_with_files(self, tree: WorkTree, update: bytes, old: str, commit: str) -> str | None:
        """A fast-forward merge, but with the ref locked first, so that files move only if the branch will."""
        git = tree.git(self._account)
        files = compare(self.objects, self.objects.commit(old).tree, self.objects.commit(commit).tree)
        with closing(Coprocess(git, *UPDATE_REF, lifetime=None)) as transaction:
            transaction.ask(update + b"prepare\n", _two_lines)
            problem = worktrees.obstacle(git, tree, old, commit, files) or worktrees.switch(
                git, tree, old, commit, files
            )
            transaction.ask(b"abort\n" if problem else b"commit\n", read_line)
        return problem

    def _unpublished(self, old: str | None, commit: str, copied: list[str]) -> Iterator[GitObject]:
        """What the repository needs in order to hold `commit`, each object after those that it names."""
        wanted: list[tuple[str, str]] = []
        while commit != old and is_loose(self.cache.path, commit):
            wanted.append(("commit", commit))
            tree, (commit,) = self.objects.commit(commit)
            for _, _, entry in differences(self.objects, self.objects.commit(commit).tree, tree):
                if entry and entry.mode != SUBMODULE:
                    wanted.append(("tree" if is_folder(entry) else "blob", entry.oid))
        if commit != old:
            self.objects.require_commit(commit)  # it is in the repository, and not just gone from the cache
        for kind, oid in reversed(wanted):
            copied.append(oid)
            yield GitObject(kind, self.objects.read(kind, oid), oid)


def _two_lines(answer: IO[bytes]) -> None:
    """`update-ref` acknowledges a transaction's start, and then its last step."""
    read_line(answer)
    read_line(answer)


def _describe(git_dir: Path) -> tuple[Path, Path, str, bool]:
    facts = ("--git-dir", "--git-common-dir", "--show-object-format", "--is-bare-repository")
    own, common, object_format, bare, _ = Git(git_dir)("rev-parse", "--path-format=absolute", *facts).split(b"\n")
    return Path(os.fsdecode(own)), Path(os.fsdecode(common)), object_format.decode(), bare == b"true"


def _account_for(git_dir: Path) -> dict[str, Any]:
    """How to run git in someone else's repository so that it stays theirs: as them, or else sharing as they do."""
    status = git_dir.stat()
    if status.st_uid == os.geteuid():
        return {}
    if os.geteuid() == 0:
        return {"user": status.st_uid, "group": status.st_gid, "extra_groups": []}
    return {"umask": ~status.st_mode & 0o077}
