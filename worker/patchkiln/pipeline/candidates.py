"""Make candidates, and rebuild the ones that other jobs and other workers made."""

from collections.abc import Callable
from functools import cached_property

from patchkiln.config.operator import RepoConfig
from patchkiln.errors import BadRequest, Fault
from patchkiln.git.commit import (
    COMMITTER,
    Candidate,
    Signature,
    parse_identity,
    with_signature,
    with_trailer,
    without_signature,
)
from patchkiln.git.formats import object_format
from patchkiln.git.repository import Repository
from patchkiln.jobs.job import Change, JobRecord
from patchkiln.pipeline.state import JobStore
from patchkiln.tree import OBJECT_ID, Changes


class Candidates:
    def __init__(self, job: JobRecord, config: RepoConfig, repository: Repository, store: JobStore) -> None:
        self._job, self._config, self._repository, self._store = job, config, repository, store
        self._committer = config.committer or COMMITTER

    def make(self, parent: str, changes: Changes) -> str:
        """The job's commit on `parent`. It depends on no clock, so every attempt makes the same one."""
        author, time = self._job.request.author, int(self._job.submitted_at)
        candidate = Candidate(
            parent=parent,
            changes=changes,
            message=_message(self._job, changes),
            author=Signature(author.name, author.email, time) if author else Signature(*self._committer, time),
            # Git's walks stop early at a commit that is older than its parent.
            committer=Signature(*self._committer, max(time, self._repository.time(parent))),
        )
        commit, candidate = self._repository.write_new(candidate, self._sign)
        self._store.add_candidate(commit, candidate)
        return commit

    def put_on(self, change: Change, parent: str) -> str:
        """Like `replay`, but keeps a candidate that is on `parent` already, unless it is outdated."""
        if parent == change.parent and (change.candidate == parent or not self._is_outdated(change.candidate)):
            return change.candidate
        return self.replay(change, parent)

    def replay(self, change: Change, onto: str) -> str:
        """The change as one commit on `onto`, or `onto` itself if it already holds it. Raises MergeConflict."""
        changes = self._repository.merge(change.parent, change.candidate, onto)
        return self.make(onto, changes) if changes else onto

    def fetch(self, commit: str) -> bool:
        return rebuild(self._repository, self._store, commit)

    def need(self, commit: str) -> None:
        if not self.fetch(commit):
            raise Fault(f"Commit {commit[:12]} is gone: it has expired, or the history below it was rewritten.", True)

    def locate(self, revision: str) -> Change:
        """The commit that a caller names, and the nearest commit below it that is on a branch or tag. Often itself."""
        if OBJECT_ID.fullmatch(revision):
            self.fetch(revision)
        named = parent = self._repository.resolve(revision)
        if named is None or parent is None:
            raise BadRequest(f"The repository has no branch, tag, commit or candidate named {revision!r}.")
        # Whatever is on no branch has not been through the gate, so it counts as part of this job's change.
        while not self._repository.is_published(parent):
            candidate = self._store.candidate(parent)
            if candidate is None:
                raise BadRequest(f"{revision!r} is on no branch or tag, and is not a candidate that is still kept.")
            parent = candidate.parent
        return Change(parent, named)

    @cached_property
    def _sign(self) -> Callable[[bytes], str] | None:
        if self._config.signing_key is None:
            return None
        from patchkiln.git.signing import load_signing_key  # slow to import, and most entries have no key

        return load_signing_key(self._config.signing_key).sign

    def _is_outdated(self, commit: str) -> bool:
        """Whether it lacks the entry's committer or signature. The operator may set them while a job waits."""
        if not (self._config.committer or self._sign):
            return False
        data = self._repository.objects.read("commit", commit)
        if parse_identity(data, "committer")[:2] != self._committer:
            return True
        text = without_signature(data)
        return self._sign is not None and data != with_signature(text, self._sign(text), object_format(commit))


def rebuild(repository: Repository, store: JobStore, commit: str) -> bool:
    """Whether the commit is here, after rebuilding it and the candidates below it."""
    missing = []
    while not repository.has(commit):
        if candidate := store.candidate(commit):
            missing.append(candidate)
            commit = candidate.parent
            continue
        repository.refresh()
        if not repository.has(commit):
            return False
    for candidate in reversed(missing):
        repository.write(candidate)
    return True


def _message(job: JobRecord, changes: Changes) -> str:
    text = (job.request.message or "").replace("\r\n", "\n").strip()
    if not text:
        names = ", ".join(changes) if len(changes) <= 3 else ""
        text = f"Update {names}" if 0 < len(names) <= 64 else f"Update {len(changes)} file{'s' * (len(changes) > 1)}"
    return with_trailer(text, job.id)
