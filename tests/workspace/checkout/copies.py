"""Unpacking copies on this machine, and comparing them with what git itself checks out."""

import io
import os
import shutil
import stat
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from patchkiln.git.commit import Candidate, Signature
from patchkiln.git.repository import Repository
from patchkiln.tree import REGULAR, File
from patchkiln.workspace.checkout import GIT_SHIM_DIR, delta, write_snapshot
from patchkiln_sandbox.api import ROOT
from tests.support import git

SOMEONE = Signature("Test", "test@example.com", 1700000001)


def candidate(repository, parent, files):
    """A value is bytes, a File, or None to delete."""
    changes = {path: File(REGULAR, value) if isinstance(value, bytes) else value for path, value in files.items()}
    return repository.write(Candidate(parent, changes, "Change", SOMEONE, SOMEONE))


def contents(folder):
    """Every path outside .git, with its kind, whether it may be run, and its content."""
    found = {}
    for path in folder.rglob("*"):
        name, mode = path.relative_to(folder), path.lstat().st_mode
        if ".git" not in name.parts:
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()  # noqa: PTH115
            found[str(name)] = (stat.S_IFMT(mode), mode & stat.S_IXUSR, content)
    return found


def real_checkout(repository, commit, folder):
    shutil.rmtree(folder, ignore_errors=True)
    git(folder.parent, "init", "-q", f"--object-format={'sha1' if len(commit) == 40 else 'sha256'}", folder)
    (folder / ".git/objects/info/alternates").write_text(f"{repository.git_dir}/objects\n")
    git(folder, "checkout", "-q", commit)
    return contents(folder)


@dataclass
class Copy:
    """A sandbox's copy, made with a real tar in a folder of the test's."""

    repository: Repository
    snapshot: str
    root: Path
    tar: tuple = ("tar",)

    def __post_init__(self):
        self.repo = self.root / "repo"
        self.root.mkdir()
        out = io.BytesIO()
        write_snapshot(self.repository, self.snapshot, out)
        self._unpack(out.getvalue())

    def advance(self, parent, commit, branch=None):
        change = delta(self.repository, self.snapshot, parent, commit, newer_than=time.time() - 2, branch=branch)
        subprocess.run(["rm", "-rf", "--", *change.delete], cwd=self.root, check=True)
        self._unpack(change.tar)
        return change

    def start(self, script):
        path = f"{GIT_SHIM_DIR.replace(ROOT, str(self.root), 1)}:{os.environ['PATH']}"
        env = {"PATH": path, "GIT_CONFIG_NOSYSTEM": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(["sh", "-ec", script], cwd=self.repo, env=env, text=True, **pipes)

    def sh(self, script):
        process = self.start(script)
        output, errors = process.communicate()
        assert (process.returncode, errors) == (0, "")
        return output.rstrip()

    def _unpack(self, tar):
        done = subprocess.run([*self.tar, "-xof", "-"], input=tar, cwd=self.root, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
