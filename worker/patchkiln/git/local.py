"""A repository on this machine, and its work trees.

Our cache borrows its objects, and nothing is written to it before a landing. A branch that is checked out moves only
for `patchkiln run`, which moves the work tree's files along with it.
"""

import errno
import os
import signal
import threading
import time
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from patchkiln.errors import BadRequest
from patchkiln.git.cache import LOOSE_LIMIT, GitCache, run_maintenance
from patchkiln.git.formats import GitObject
from patchkiln.git.objects import (
    Objects,
    has_promisor_packs,
    is_loose,
    remove_loose,
    remove_unfinished,
    sync,
    write_loose,
)
from patchkiln.git.process import Coprocess, Git, GitFailed, as_lines, read_line
from patchkiln.git.refs import (
    HEADS,
    IMPOSSIBLE_NAME,
    Landed,
    LandResult,
    Moved,
    Refs,
    RefUpdate,
    Refused,
    Tags,
    clear_stale_locks,
    landed_or_moved,
    noted,
    read_text,
    ref_locks,
)
from patchkiln.git.trees import Differences, added_objects, compare, is_storable

UPDATE_REF = ("update-ref", "--no-deref", "--create-reflog", "-m", "patchkiln: land", "--stdin")
LOCK_WAIT = 3.0  # seconds that one attempt waits for a ref lock
LOCK_ABANDONED = 120.0  # seconds after which someone else's ref lock refuses the landing
# These name the branch that a rebase or a bisection will come back to.
RETURNS_TO = ("rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START")
UNFINISHED = (*RETURNS_TO, "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-apply")
PATHS_AT_ONCE = 200
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class WorkTree(NamedTuple):
    git_dir: Path
    folder: Path | None  # None when git keeps no record of it

    def git(self, account: dict[str, Any]) -> Git:
        """With the user's own configuration, which says how line ends and filters shape their files."""
        env = {"GIT_WORK_TREE": str(self.folder), "GIT_LITERAL_PATHSPECS": "1"}
        return Git(self.git_dir, env=env, user_config="user" not in account, cwd=self.folder, **account)

    def holds(self, refs: Refs, branch: str) -> bool:
        """Whether the branch is checked out here, or is being rebased or bisected.

        On some disks, names that differ only in case are one file, so they count as one branch.
        """
        names = [refs.follow("HEAD", self.git_dir)[0], *(read_text(self.git_dir / file) for file in RETURNS_TO)]
        return any(name and _folded(name.removeprefix(HEADS)) == _folded(branch) for name in names)


class Local:
    refuses_receipts = False

    def __init__(self, path: Path, data_dir: Path, *, owns_work_tree: bool) -> None:
        path = path.resolve()
        # Git must not search upwards: a plain folder inside some repository is not that repository.
        named = path / ".git" if (path / ".git").exists() else path
        try:
            self.git_dir, self._common_dir, self._object_format, bare = _describe(named)
        except GitFailed as error:
            raise BadRequest(f"{path} is not the top of a git repository: {error.detail}") from None
        self._owns_work_tree = owns_work_tree
        # `path` may be a linked work tree. Then the main work tree, if there is one, is somewhere else.
        self._named_tree = WorkTree(self.git_dir, path) if named != path and not bare else None
        self._main_tree = self._named_tree
        if self.git_dir != self._common_dir or not self._named_tree:
            folder = self._common_dir.parent if self._common_dir.name == ".git" else None
            bare = bare or _describe(self._common_dir)[3]
            self._main_tree = None if bare else WorkTree(self._common_dir, folder)

        self.address = str(path)
        self.refs = Refs(self._common_dir)
        self.git = Git(self.git_dir)
        self.tags = Tags(self.git, self._common_dir)
        self.cache = GitCache(data_dir, str(self._common_dir), self._fill, variant=self._object_format)
        self.objects = Objects(self.cache)
        self._account = _account_for(self._common_dir)
        self._writer = Git(self._common_dir, **self._account)
        self._updater = Coprocess(self._writer, *UPDATE_REF, max_requests=1000)

    def refresh(self, names: Collection[str] = (), prefixes: Collection[str] = ()) -> None:
        """Every ref is read as it is now, so none need be named."""
        self.cache.ready()
        self._copy_shallow()

    def checked_out(self, branch: str) -> bool:
        return bool(self._work_trees_on(self.refs.follow(HEADS + branch)[0].removeprefix(HEADS)))

    def uncommitted(self, paths: Sequence[str]) -> list[str]:
        return _uncommitted(self._named_tree.git(self._account), paths) if self._named_tree else []

    def fetch_ref(self, ref: str) -> str | None:
        return self.refs.follow(ref)[1]

    def land(
        self, branch: str, old: str | None, commit: str, receipt: RefUpdate | None, before_lone_push: Callable[[], None]
    ) -> LandResult:
        ref = HEADS + branch
        deadline = time.monotonic() + LOCK_WAIT
        failure: GitFailed | None = None
        while True:
            target, tip = self.refs.follow(ref)
            if target != ref:
                return Refused(f"{branch} is a symbolic ref to {target}; name that branch instead")
            if self._landed_before(ref, commit):
                if receipt and self.refs.read(receipt.ref) == receipt.old:  # git was killed between the two refs
                    self.update_refs([receipt])
                return Landed()
            if tip != old:
                result = landed_or_moved(self.objects, commit, tip)
                if result == Landed() and receipt and self.refs.read(receipt.ref) == receipt.old:
                    with suppress(GitFailed):  # the ref may still be locked, and the trailer shows the landing too
                        self.update_refs([receipt])
                return result
            if receipt and self.refs.read(receipt.ref) != receipt.old:
                return Moved(tip)
            refusal = self._refusal_for(failure, ref, commit, deadline) if failure else None
            if refusal:
                return refusal
            try:
                with _signals_held() if self._owns_work_tree else nullcontext():
                    return self._move(branch, old, commit, receipt)
            except GitFailed as error:
                failure = error
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                    return Refused(f"{self.address} cannot be written to: {error}")
                raise

    def may_have_dropped(self, branch: str, commit: str, *, may_lack_receipt: bool) -> bool:
        return False  # `land` finds that out from the reflog

    def update_refs(self, updates: Sequence[RefUpdate]) -> None:
        clear_stale_locks(self._common_dir)
        with self._transaction(updates) as commands:
            self._updater.ask(commands + b"commit\n", _two_lines)

    def remove_branches(self, tips: Mapping[str, str]) -> dict[str, str]:
        refusals = {}
        for branch, tip in tips.items():
            if self._work_trees_on(branch):
                refusals[branch] = "it is checked out"
            elif (done := self._writer.run("update-ref", "--no-deref", "-d", HEADS + branch, tip)).returncode:
                refusals[branch] = done.stderr.decode(errors="replace").strip()
        return refusals

    def maintain(self) -> None:
        clear_stale_locks(self._common_dir)
        remove_unfinished(self._common_dir)
        self._copy_shallow()
        loose_objects = 16 * len(list(self._common_dir.glob("objects/0?/*")))  # an estimate from 16 of 256 folders
        if loose_objects > LOOSE_LIMIT:
            # Unlike `git gc`, this drops no object and locks no ref, so it suits a repository that is not ours.
            # Git cannot join the packs of a partial clone in this way, so there it only adds one.
            joining = [] if has_promisor_packs(self._common_dir / "objects") else ["--geometric=2"]
            run_maintenance(self._writer, "repack", "-d", "-l", "-n", "-q", *joining, "--no-write-bitmap-index")

    def close(self) -> None:
        self._updater.close()
        self.cache.close()

    def _fill(self) -> None:
        self.cache.init(self._object_format)
        (self.cache.path / "objects/info/alternates").write_bytes(os.fsencode(self._common_dir / "objects") + b"\n")
        self._copy_shallow()

    def _copy_shallow(self) -> None:
        """The cache gets a copy of the repository's `shallow` file, not a link, because `git prune` rewrites it."""
        theirs, ours = read_text(self._common_dir / "shallow"), self.cache.path / "shallow"
        if not theirs:
            ours.unlink(missing_ok=True)
        elif theirs != read_text(ours):
            temporary = ours.with_name(f"shallow_{os.urandom(8).hex()}")
            temporary.write_text(theirs + "\n")
            temporary.replace(ours)

    def _landed_before(self, ref: str, commit: str) -> bool:
        """Whether the reflog shows that the branch was at the commit. A person may have dropped it since."""
        log = is_loose(self._common_dir, commit) and read_text(self._common_dir / "logs" / ref)
        return f"\n{commit} " in f"\n{log or ''}"

    def _work_trees_on(self, branch: str) -> list[WorkTree]:
        trees = [self._main_tree, *_linked_work_trees(self._common_dir)]
        return [tree for tree in trees if tree and tree.holds(self.refs, branch)]

    def _refusal_for(self, failure: GitFailed, ref: str, commit: str, deadline: float) -> Refused | None:
        """Why git failed although the branch is where we expected. None means that it is worth trying again."""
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

    def _move(self, branch: str, old: str | None, commit: str, receipt: RefUpdate | None) -> Landed | Refused:
        ref = HEADS + branch
        work_trees = self._work_trees_on(branch)
        can_follow = self._owns_work_tree and old and len(work_trees) == 1 and self._can_follow(work_trees[0], ref)
        if work_trees and not can_follow:
            return Refused(f"{branch} is checked out in {work_trees[0].folder or work_trees[0].git_dir}")

        # Git renames one ref's file after the other. A receipt must never be there without its commit, so it is last.
        with self._transaction([RefUpdate(ref, old, commit), *filter(None, [receipt])]) as commands:
            if not work_trees or not old:
                self._updater.ask(commands + b"commit\n", _two_lines)
            elif problem := self._move_with_files(work_trees[0], commands, old, commit):
                folder = work_trees[0].folder
                return Refused(f"{branch} is checked out in {folder}, which cannot follow it: {problem}")
        return Landed()

    @contextmanager
    def _transaction(self, updates: Sequence[RefUpdate]) -> Iterator[bytes]:
        """Gives the commands that start the updates. Objects are on disk before the block, and refs after it."""
        copied: list[str] = []
        objects = (item for _, old, new in updates if new for item in self._objects_to_copy(old, new, copied))
        write_loose(self._common_dir, objects, durable=True)
        with noted(self._common_dir, updates):
            # An empty value is git's word for a ref that does not exist.
            yield as_lines(["start", *(f"update {ref} {new or ''} {old or ''}" for ref, old, new in updates)])

        # Git does not sync the rename that makes a ref count, nor, before 2.36, the ref's contents.
        files = [update.ref for update in updates]
        for name in ["reftable"] if self.refs.reftable else [*files, *{file.rpartition("/")[0] for file in files}]:
            with suppress(FileNotFoundError, NotADirectoryError):
                sync(self._common_dir / name)
        remove_loose(self.cache.path, copied)

    def _can_follow(self, tree: WorkTree, ref: str) -> bool:
        return bool(tree.folder and tree.folder.is_dir()) and self.refs.follow("HEAD", tree.git_dir)[0] == ref

    def _move_with_files(self, tree: WorkTree, update: bytes, old: str, commit: str) -> str | None:
        """A fast-forward merge, but with the ref locked first, so that files move only if the branch will."""
        git = tree.git(self._account)
        files = compare(self.objects, self.objects.commit(old).tree, self.objects.commit(commit).tree)
        with closing(Coprocess(git, *UPDATE_REF, lifetime=None)) as transaction:
            transaction.ask(update + b"prepare\n", _two_lines)
            problem = _obstacle(git, tree, old, commit, files) or _switch(git, tree, old, commit, files)
            transaction.ask(b"abort\n" if problem else b"commit\n", read_line)
        return problem

    def _objects_to_copy(self, old: str | None, commit: str, copied: list[str]) -> Iterator[GitObject]:
        """What the repository needs in order to hold `commit`, each object after those that it names."""
        wanted: list[tuple[str, str]] = []
        while commit != old and is_loose(self.cache.path, commit):
            wanted.append(("commit", commit))
            tree, parents = self.objects.commit(commit)
            if not parents:  # a receipt, which has no files
                wanted.append(("tree", tree))
                break
            (commit,) = parents
            wanted += added_objects(self.objects, self.objects.commit(commit).tree, tree)
        if commit != old:
            self.objects.require_commit(commit)  # not loose in the cache, so the repository must have it
        for kind, oid in reversed(wanted):
            copied.append(oid)
            yield GitObject(kind, self.objects.read(kind, oid), oid)


def _two_lines(answer: IO[bytes]) -> None:
    """`update-ref` acknowledges a transaction's start, and then its last step."""
    read_line(answer)
    read_line(answer)


def _describe(git_dir: Path) -> tuple[Path, Path, str, bool]:
    """The git dir, the dir that its work trees share, the object format, and whether it is bare."""
    facts = ("--git-dir", "--git-common-dir", "--show-object-format", "--is-bare-repository")
    own, common, object_format, bare, _ = Git(git_dir)("rev-parse", "--path-format=absolute", *facts).split(b"\n")
    return Path(os.fsdecode(own)), Path(os.fsdecode(common)), object_format.decode(), bare == b"true"


def _account_for(git_dir: Path) -> dict[str, Any]:
    """Popen options that keep someone else's repository theirs: run git as them, or else with their permissions."""
    status = git_dir.stat()
    if status.st_uid == os.geteuid():
        return {}
    if os.geteuid() == 0:
        return {"user": status.st_uid, "group": status.st_gid, "extra_groups": []}
    return {"umask": ~status.st_mode & 0o077}


def _linked_work_trees(common_dir: Path) -> Iterator[WorkTree]:
    with suppress(FileNotFoundError):
        for git_dir in (common_dir / "worktrees").iterdir():
            if link := read_text(git_dir / "gitdir"):
                yield WorkTree(git_dir, (git_dir / link).parent)


def _uncommitted(git: Git, paths: Sequence[str]) -> list[str]:
    paths = [path for path in paths if is_storable(path)]
    status = ("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignored", "--")
    changed: set[str] = set()
    for start in range(0, len(paths), PATHS_AT_ONCE):
        lines = git(*status, *paths[start : start + PATHS_AT_ONCE]).split(b"\0")
        changed.update(os.fsdecode(line[3:]) for line in lines)
    return [path for path in paths if path in changed]


def _obstacle(git: Git, tree: WorkTree, old: str, new: str, files: Differences) -> str | None:
    """Why the work tree cannot go from `old` to `new` without losing something, if it cannot."""
    assert tree.folder
    if any((tree.git_dir / name).exists() for name in UNFINISHED):
        return "a merge, rebase or the like is unfinished there"
    # `read-tree` guards untracked files, but not ignored ones.
    for path in (path for path, (before, _) in files.items() if before is None):
        for found in _in_the_way(tree.folder, path):
            if found not in files or files[found][0] is None:
                return f"{found} is not tracked and would be overwritten"
    git.run("update-index", "-q", "--refresh")
    dry_run = git.run("read-tree", "--dry-run", "-m", "-u", old, new)
    return dry_run.stderr.decode(errors="replace").strip() if dry_run.returncode else None


def _switch(git: Git, tree: WorkTree, old: str, new: str, files: Differences) -> str | None:
    """Change the index and the files. If that fails part of the way, put them back and say why."""
    assert tree.folder
    try:
        git("read-tree", "-m", "-u", old, new)
    except GitFailed as error:
        for path in (path for path, (before, _) in files.items() if before is None):
            with suppress(OSError):
                (tree.folder / path).unlink()
                os.removedirs((tree.folder / path).parent)
        tracked = b"\0".join(os.fsencode(path) for path, (before, _) in files.items() if before)
        git.run("checkout-index", "--force", "-u", "-z", "--stdin", input=tracked)
        return error.detail
    return None


@contextmanager
def _signals_held() -> Iterator[None]:
    """Delay the signals that end a program. Masking them would not do, since another thread would receive them."""
    held: list[int] = []
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda number, _: held.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in held:
            signal.raise_signal(caught)


def _in_the_way(folder: Path, path: str) -> Iterator[str]:
    """The files that a new file at `path` would replace: at it, under it, or where its folders must go."""
    for part in map(str, [*reversed(PurePosixPath(path).parents[:-1]), path]):
        if (folder / part).is_symlink() or not (folder / part).is_dir():
            if os.path.lexists(folder / part):
                yield part
            return
    for inner in (folder / path).rglob("*"):
        if inner.is_symlink() or not inner.is_dir():
            yield inner.relative_to(folder).as_posix()


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()
