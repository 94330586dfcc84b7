"""A local repository's work trees: which branches they hold, and moving one along with its branch."""

import os
import signal
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from patchkiln.git.process import Git, GitFailed
from patchkiln.git.refs import HEADS, Refs, read_text
from patchkiln.git.trees import Differences, is_storable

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
        """On some disks, names that differ only in case are one file, so they count as one branch."""
        names = [refs.follow("HEAD", self.git_dir)[0], *(read_text(self.git_dir / file) for file in RETURNS_TO)]
        return any(name and _folded(name.removeprefix(HEADS)) == _folded(branch) for name in names)


def linked_work_trees(common_dir: Path) -> Iterator[WorkTree]:
    with suppress(FileNotFoundError):
        for git_dir in (common_dir / "worktrees").iterdir():
            if link := read_text(git_dir / "gitdir"):
                yield WorkTree(git_dir, (git_dir / link).parent)


def uncommitted(git: Git, paths: Sequence[str]) -> list[str]:
    paths = [path for path in paths if is_storable(path)]
    status = ("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignored", "--")
    changed: set[str] = set()
    for start in range(0, len(paths), PATHS_AT_ONCE):
        lines = git(*status, *paths[start : start + PATHS_AT_ONCE]).split(b"\0")
        changed.update(os.fsdecode(line[3:]) for line in lines)
    return [path for path in paths if path in changed]


def obstacle(git: Git, tree: WorkTree, old: str, new: str, files: Differences) -> str | None:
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
    trial = git.run("read-tree", "--dry-run", "-m", "-u", old, new)
    return trial.stderr.decode(errors="replace").strip() if trial.returncode else None


def switch(git: Git, tree: WorkTree, old: str, new: str, files: Differences) -> str | None:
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
def signals_held() -> Iterator[None]:
    """Put off the signals that end a program. A mask would not do: another thread would take them."""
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
