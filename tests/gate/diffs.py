"""Diffs between two sets of files, made by real git."""

import functools
import tempfile
from pathlib import Path

from patchkiln.gate.diff import BatchDiff
from patchkiln.git.commit import COMMITTER, Candidate, Signature
from patchkiln.git.repository import Repository
from patchkiln.git.transport import Source
from patchkiln.tree import REGULAR, File
from tests.support import make_repo

_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def _repository():
    folder = Path(_FOLDER.name)
    return Repository(Source(str(make_repo(folder / "repo.git", {"README": ""}))), folder / "data")


def diff_of(files, changes):
    """The parent has `files`. In `changes`, None deletes."""
    repository, signature = _repository(), Signature(*COMMITTER, 0)

    def commit(parent, texts):
        made = {path: None if text is None else File(REGULAR, text.encode()) for path, text in texts.items()}
        return repository.write(Candidate(parent, made, "Change\n", signature, signature))

    parent = commit(repository.tip("main"), files)
    candidate = commit(parent, changes)
    paths = repository.compare(parent, candidate)
    return BatchDiff(repository.tree(parent), repository.tree(candidate), paths, repository.hunks)
