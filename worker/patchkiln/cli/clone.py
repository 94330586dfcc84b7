"""The person's own clone, for `checkout` and `shell`.

Git runs here with their configuration, for their credentials, line ends and filters. Only hooks are off: a project may
keep them in its tree, where a candidate can change them.
"""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple, Self

from patchkiln.errors import BadRequest, Fault

_NO_HOOKS = ("-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=")


class Bundle(NamedTuple):
    """The parts of a git bundle. Before 2.40, git's own commands refuse one whose prerequisites no ref reaches."""

    head: str
    prerequisites: list[str]  # the commits that it builds on
    pack: bytes

    @classmethod
    def parse(cls, data: bytes) -> Self:
        header, _, pack = data.partition(b"\n\n")
        *others, head = (line.split()[0].decode() for line in header.split(b"\n"))
        return cls(head, [word[1:] for word in others if word.startswith("-")], pack)


class Clone:
    def __init__(self, repo: str) -> None:
        """The clone that holds the current folder. `repo` is the job's name for the repository."""
        self._repo = repo
        found = _run("rev-parse", "--show-toplevel")
        if found.returncode:
            raise BadRequest(f"run this in a clone of {repo}: {_said(found)}")
        self.top = Path(os.fsdecode(found.stdout[:-1]))

    def fetch(self, commits: list[str]) -> None:
        """Get the commits that are missing from any remote that has them. This moves no ref."""
        options = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-auto-gc")
        for commit in commits:
            problems = []
            for remote in sorted(os.fsdecode(_git("remote")).split(), key=lambda name: name != "origin"):
                if not _has(commit):
                    problems.append(f"\n{remote}: {_said(_run('fetch', *options, '--', remote, commit))}")
            if not _has(commit):
                raise BadRequest(
                    f"the candidate builds on {commit[:12]}, which neither {self.top} nor its remotes have. "
                    f"Is it a clone of {self._repo}?{''.join(problems)}"
                )

    def unpack(self, bundle: Bundle) -> None:
        _git("unpack-objects", "-q", input=bundle.pack)

    def make_branch(self, branch: str, commit: str) -> bool:
        """Make it, unless it has the commit already. Returns whether it is at the commit, and not beyond."""
        tip = _run("rev-parse", "--verify", "--quiet", f"refs/heads/{branch}").stdout.decode().strip()
        if not tip:
            _git("branch", "--no-track", "--", branch, commit)
        elif _run("merge-base", "--is-ancestor", commit, tip).returncode:
            raise BadRequest(f"the branch {branch} exists, and lacks the candidate. Name another with --branch.")
        return tip in ("", commit)

    def switch(self, branch: str) -> str | None:
        """Why the work tree cannot go to the branch without losing something, or None once it has."""
        is_detached = _run("symbolic-ref", "--quiet", "HEAD").returncode
        if is_detached and _git("rev-list", "-1", "HEAD", "--not", "--branches", "--tags", "--remotes"):
            return "HEAD has commits that are on no branch, and they would be left behind."
        done = _run("switch", "--quiet", "--no-guess", "--no-overwrite-ignore", "--no-recurse-submodules", branch)
        return _said(done) if done.returncode else None


def _has(commit: str) -> bool:
    return _run("cat-file", "-e", f"{commit}^{{commit}}").returncode == 0


def _git(*args: str, input: bytes = b"") -> bytes:
    done = _run(*args, input=input)
    if done.returncode:
        raise BadRequest(f"git {args[0]} failed: {_said(done)}")
    return done.stdout


def _run(*args: str, input: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["git", *_NO_HOOKS, *args], input=input, capture_output=True)
    except OSError as error:
        raise Fault(f"git cannot be started: {error}") from error


def _said(done: subprocess.CompletedProcess[bytes]) -> str:
    return done.stderr.decode(errors="replace").strip()
