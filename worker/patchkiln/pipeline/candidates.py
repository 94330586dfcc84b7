"""Make candidates, and rebuild the ones that other jobs and other workers made."""

import re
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
from patchkiln.git.formats import new_object, object_format
from patchkiln.git.repository import Repository
from patchkiln.intake import MAX_REQUEST_BYTES
from patchkiln.jobs.job import Change, JobRecord
from patchkiln.patch.errors import PatchError, quote
from patchkiln.patch.paths import clean_path
from patchkiln.pipeline.state import JobStore
from patchkiln.tree import OBJECT_ID, SUBMODULE, Changes

# As GitHub, Gitea and Forgejo name it, and as GitLab does.
PULL_REQUEST_REF = re.compile(r"(?:refs/)?((?:pull|merge-requests)/[0-9]{1,18})/(head|merge)")
MAX_BUNDLE_BYTES = 256 << 20
# In a commit's message, a forge would act on a file's name such as "fixes #1", "GH-1", "@ada" or "[skip ci]".
_FORGE_SYNTAX = re.compile(r"[#@!:]|\[[^]]*(?i:skip|no.ci|no.actions)|((?i:G[HL])|[A-Z][A-Z0-9_]+)-\d")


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
        self._store.add_candidate(commit, candidate, self._repository.tree(parent))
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
        if (found := PULL_REQUEST_REF.fullmatch(revision)) and (
            revision.startswith("refs/") or not self._repository.tip(revision)
        ):
            return self._locate_pull_request(f"refs/{found[1]}/head", wants_merge=found[2] == "merge")
        if OBJECT_ID.fullmatch(revision):
            self.fetch(revision)
        if (named := self._repository.resolve(revision)) and self._repository.is_published(named, only_followed=True):
            return Change(named, named)
        self._repository.refresh_all_branches()
        named = parent = self._repository.resolve(revision)
        if named is None or parent is None:
            raise BadRequest(f"The repository has no branch, tag, commit or candidate named {revision!r}.")
        # Whatever is on no branch has not been through the gate, so it counts as part of this job's change.
        while not self._repository.is_published(parent):
            candidate = self._store.candidate(parent)
            if candidate is None and self._repository.is_on_failed_branch(parent):
                return Change(self._fork_point(parent, revision), named)
            if candidate is None:
                raise BadRequest(f"{revision!r} is on no branch or tag, and is not a candidate that is still kept.")
            parent = candidate.parent
        return Change(parent, named)

    def bundle(self, commit: str) -> bytes:
        """The commit as a git bundle, with the candidates below it that a clone cannot fetch.

        Those that are on no branch lose their signatures, and so their ids. Otherwise any caller could have any change
        signed, and push it to a branch that trusts the key.
        """
        repository, objects = self._repository, self._repository.objects
        if (data := objects.read("commit", commit)) != without_signature(data):
            repository.refresh_all_branches()  # another worker may have landed it
        sent, below = [commit], objects.parents(commit)
        while len(below) == 1 and not repository.is_published(below[0]) and self._store.candidate(below[0]):
            sent, below = [below[0], *sent], objects.parents(below[0])
        old = new = ""
        for one in sent:
            data = objects.read("commit", one)
            if not (repository.is_published(one) or repository.is_on_failed_branch(one)):
                data = without_signature(data).replace(f"\nparent {old}\n".encode(), f"\nparent {new}\n".encode(), 1)
            copy = new_object("commit", data, like=one)
            objects.write([copy])
            old, new = one, copy.oid
        return repository.bundle(new, below, MAX_BUNDLE_BYTES)

    def _locate_pull_request(self, ref: str, *, wants_merge: bool) -> Change:
        """Anyone may open a pull request from a fork, so its commits are judged as part of this job's change.

        They become one candidate, which other workers can rebuild even after the fork has been pushed to again.
        """
        repository = self._repository
        if wants_merge:
            raise BadRequest(f"A pull request's trial merge is on no branch, and cannot be a base. Use {ref}.")
        head = repository.fetch_ref(ref)
        if head is None:
            raise BadRequest(f"The repository has no {ref}. Is that the number of a pull request there?")
        repository.refresh_all_branches()  # its branch may be any of them, and may have been pushed to just now
        if repository.is_published(head):
            return Change(head, head)
        parent = self._fork_point(head, ref)
        return Change(parent, self.replay(Change(parent, head), onto=parent))

    def _fork_point(self, commit: str, name: str) -> str:
        """The published commit below commits that Patchkiln may not have made, if a batch could have made them."""
        parent = self._repository.fork_point(commit)
        if parent is None:
            raise BadRequest(f"{name} shares no history with any branch or tag.")
        if problem := _unfit_for_a_batch(self._repository, parent, commit):
            raise BadRequest(f"The changes of {name} would land too, so they are held to a batch's limits. {problem}")
        return parent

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
            repository.refresh_all_branches()
        if not repository.has(commit):
            return False
    for candidate in reversed(missing):
        repository.write(candidate.unpack(repository.tree(candidate.parent)))
    return True


def _unfit_for_a_batch(repository: Repository, old: str, new: str) -> str | None:
    """What the patch engine would refuse of the change. The later stages count on never meeting it."""
    for path, entries in repository.compare(old, new).items():
        try:
            clean_path(path)
        except PatchError as error:
            return str(error)
        if any(entry and entry.mode == SUBMODULE for entry in entries):
            return f"It changes the submodule {quote(path)}."
    if repository.changed_bytes(old, new) > MAX_REQUEST_BYTES:
        return f"It changes more than {MAX_REQUEST_BYTES >> 20} MiB of files."
    return None


def _message(job: JobRecord, changes: Changes) -> str:
    text = (job.request.message or "").replace("\r\n", "\n").strip()
    if not text:
        names = ", ".join(changes) if len(changes) <= 3 and not any(map(_FORGE_SYNTAX.search, changes)) else ""
        text = f"Update {names}" if 0 < len(names) <= 64 else f"Update {len(changes)} file{'s' * (len(changes) > 1)}"
    return with_trailer(text, job.id)
