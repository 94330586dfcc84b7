from pathlib import Path

from patchkiln.git.commit import COMMITTER, TRAILER, Candidate, Signature
from patchkiln.tree import REGULAR, File
from tests.support import git

POEM = "".join(f"line {number}\n" for number in range(1, 41))
FILES = {"README.md": "hello\n", "lib/a.py": "a = 1\n", "lib/b.py": "b = 2\n", "docs/poem.txt": POEM}
AUTHOR = Signature("Ada", "ada@example.com", 1_700_000_100)


def candidate(parent, files, message=f"Edit\n\n{TRAILER}: job1\n", author=AUTHOR):
    changes = {path: File(REGULAR, data.encode()) if isinstance(data, str) else data for path, data in files.items()}
    return Candidate(parent, changes, message, author, Signature(*COMMITTER, 1_700_000_200))


def propose(repository, files=None, parent=None):
    """Write a candidate on main, and return its parent and its id."""
    parent = parent or repository.tip("main")
    return parent, repository.write(candidate(parent, files or {"lib/a.py": "a = 2\n"}))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_sound(repo):
    git(repo, "fsck", "--strict", "--full")
    litter = [path for pattern in ("*.lock", "tmp_obj_*", "patchkiln-landing-*") for path in repo.rglob(pattern)]
    assert litter == []


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path
