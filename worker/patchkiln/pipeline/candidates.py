"""Make candidates, and rebuild the ones that other jobs and other workers made."""

from patchkiln.errors import BadRequest, Fault
from patchkiln.git.commit import COMMITTER, Candidate, Signature, with_trailer
from patchkiln.git.repository import Repository
from patchkiln.jobs.job import Change, JobRecord
from patchkiln.pipeline.state import JobStore
from patchkiln.tree import OBJECT_ID, Changes


class Candidates:
    def __init__(self, job: JobRecord, repository: Repository, store: JobStore) -> None:
        self._job, self._repository, self._store = job, repository, store

    def make(self, parent: str, changes: Changes) -> str:
        """The job's commit on `parent`. It depends on no clock, so every attempt makes the same one."""
        author, time = self._job.request.author, int(self._job.submitted_at)
        candidate = Candidate(
            parent=parent,
            changes=changes,
            message=_message(self._job, changes),
            author=Signature(author.name, author.email, time) if author else Signature(*COMMITTER, time),
            # Git's walks stop early at a commit that is older than its parent.
            committer=Signature(*COMMITTER, max(time, self._repository.time(parent))),
        )
        commit = self._repository.write(candidate)
        self._store.add_candidate(commit, candidate)
        return commit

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
