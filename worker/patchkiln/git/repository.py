"""One repository, local or remote, as the rest of Patchkiln sees it.

Candidates are written to a private git dir, so the real repository changes only in `land`.
Threads may share an instance, and processes a data dir. Our own failures raise `Fault`.
"""

import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from patchkiln.errors import BadRequest
from patchkiln.git import authorship, diffs, merging, receipts, trees
from patchkiln.git.commit import Candidate, format_commit, parse_identity, with_signature
from patchkiln.git.formats import new_object, object_format
from patchkiln.git.local import Local
from patchkiln.git.objects import Objects
from patchkiln.git.process import as_lines, os_errors_as_faults, scratch_repository
from patchkiln.git.refs import HEADS, TAGS, LandResult, RefUpdate, Refused, list_refs, read_text
from patchkiln.git.remote import MIRRORED, Remote
from patchkiln.git.transport import Source
from patchkiln.results import DiffStat
from patchkiln.tree import FAILED_BRANCHES, OBJECT_ID, SUBMODULE, ChangedLines, Changes, Tree, is_branch_name

DETACHED = "HEAD"  # stands for the default branch of a checkout that is on none
MAX_REVISION_LENGTH = 1000
REMOVED_AT_ONCE = 500  # receipts' refs in one push
_ON_ORIGIN = re.compile(r"(?:(?:refs/)?remotes/)?origin/(.+)")
_PULL_REQUESTS_ON_ORIGIN = re.compile(r"^\+?refs/(?:pull|merge-requests)/\S*:refs/remotes/(origin/\S+)$", re.M)
_FAILED = (f"--branches={FAILED_BRANCHES}", f"--remotes=origin/{FAILED_BRANCHES}")


class Repository:
    @os_errors_as_faults()
    def __init__(self, source: Source, data_dir: Path, *, owns_work_tree: bool = False) -> None:
        """`owns_work_tree` is for `patchkiln run`, which may move a checked-out branch along with its files."""
        self.source, self.owns_work_tree = source, owns_work_tree
        self._origin = (
            Local(source.path, data_dir, owns_work_tree=owns_work_tree) if source.path else Remote(source, data_dir)
        )
        self._cache = self._origin.cache
        self.objects: Objects = self._origin.objects
        self.receipts = receipts.Receipts(self.objects, self._origin.refs)
        self._followed: list[str] | None = None  # the refs that `refresh` asks for; None: all
        self._has_seen_all = False
        self._tags: dict[str, str] | None = None
        self._tags_lock = threading.Lock()
        self.default_branch()

    @property
    def git_dir(self) -> Path:
        """Our private git dir, which sees every object."""
        self._cache.ready()
        return self._cache.path

    def git(self, *args: str, input: bytes | None = None, env: Mapping[str, str] | None = None) -> bytes:
        return self._cache.git(*args, input=input, env=env)

    def git_process(self, *args: str, **popen: Any) -> subprocess.Popen[bytes]:
        return self._cache.ready().start(*args, **popen)

    def follow(self, revisions: Iterable[str | None], job_id: str | None = None) -> None:
        """From now on, `refresh` asks a remote only for the branches that these may name, and for the job's receipt."""
        names = [re.split(r"[~^]|@\{", revision)[0] for revision in revisions if revision]
        names = [name for name in names if not OBJECT_ID.fullmatch(name)]
        names += [name.removeprefix(start) for name in names for start in (HEADS, "heads/")]
        names += filter(None, map(self._as_named_here, list(names)))
        self._followed = [HEADS + name for name in dict.fromkeys(names) if is_branch_name(name)]
        self._followed += receipts.refs_for(job_id) if job_id else ()
        self._has_seen_all = False

    @os_errors_as_faults()
    def refresh(self) -> None:
        """Learn the tags, the default branch and the branches that are followed, as they are now."""
        self._origin.refresh(self._followed or (), MIRRORED if self._followed is None else [TAGS])
        self._cache.mark_used()
        self._has_seen_all = self._followed is None
        with self._tags_lock:
            self._tags = None

    @os_errors_as_faults()
    def refresh_all_branches(self) -> None:
        """For a commit that the followed branches lack. It costs more the more there are, so once for each refresh."""
        if not self._has_seen_all:
            self._origin.refresh((), [HEADS])
            self._has_seen_all = True

    def default_branch(self) -> str:
        """The branch that HEAD names. Failing that: main, master, a detached HEAD, or the first by name."""
        self._cache.ready()
        name, commit = self._origin.refs.follow("HEAD", self._origin.git_dir)
        if commit and (name.startswith(HEADS) or self.owns_work_tree):
            return name.removeprefix(HEADS)
        for branch in ("main", "master", DETACHED):
            if self.tip(branch):
                return branch
        first = self._origin.git("for-each-ref", "--count=1", "--format=%(refname:strip=2)", HEADS)
        if first:
            return os.fsdecode(first[:-1])
        raise BadRequest(f"{self._origin.address} has no commits on any branch")

    def tip(self, branch: str) -> str | None:
        """Live for a local repository; for a remote, as of the last landing or refresh that asked for it."""
        self._cache.ready()
        if branch == DETACHED:
            return self._origin.refs.follow("HEAD", self._origin.git_dir)[1]
        return self._origin.refs.follow(HEADS + branch)[1] if is_branch_name(branch) else None

    def branches(self) -> dict[str, str]:
        """Every branch's tip. No job calls this, since its cost grows with their number."""
        self._cache.ready()
        return {name.removeprefix(HEADS): tip for name, tip in list_refs(self._origin.git, HEADS).items()}

    def resolve(self, revision: str) -> str | None:
        """The commit that a branch, tag, id or expression such as `main~2` or `origin/main` names."""
        if OBJECT_ID.fullmatch(revision) and self.has(revision):
            return revision
        if not revision.isprintable() or len(revision) > MAX_REVISION_LENGTH:
            return None
        if tip := self.tip(revision):
            return tip
        done = self._origin.git.run("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        commit = done.stdout.decode(errors="replace").strip()
        if done.returncode == 0 and OBJECT_ID.fullmatch(commit):
            return commit
        if name := self._as_named_here(revision):
            return self.resolve(name if re.match(r"HEAD($|[~^])", name) else HEADS + name)
        return None

    def branch_named(self, revision: str) -> str | None:
        """The branch or remote-tracking branch that the revision is a name of, if it is one."""
        tracked = _ON_ORIGIN.fullmatch(revision)
        for name in (revision, revision.removeprefix(HEADS)):
            if self.tip(name):
                return name
        if tracked and is_branch_name(tracked[1]) and self._origin.refs.follow(f"refs/remotes/origin/{tracked[1]}")[1]:
            return revision
        here = self._as_named_here(revision)
        return here if here and self.tip(here) else None

    @os_errors_as_faults()
    def fetch_ref(self, ref: str) -> str | None:
        """The commit that a ref such as a pull request's is at now. Only branches and tags are known without this."""
        commit = self._origin.fetch_ref(ref)
        return commit if commit and self.has(commit) else None

    def fork_point(self, commit: str) -> str | None:
        """The newest published commit below one that is not published. None if they share no history."""
        listing = self._origin.git("rev-list", "--boundary", commit, "--not", *self._published(), "--").decode().split()
        below = [line.removeprefix("-") for line in listing if line.startswith("-")]
        return self.git("merge-base", "--independent", *below).decode().split()[0] if below else None

    def tags(self) -> dict[str, str]:
        """Each tag's id. They are read once after each refresh, so that one job sees one set of tags."""
        with self._tags_lock:
            if self._tags is None:
                self._cache.ready()
                self._tags = self._origin.tags.read()
            return self._tags

    def has(self, commit: str) -> bool:
        return self.objects.has_commit(commit)

    def is_published(self, commit: str, *, only_followed: bool = False) -> bool:
        """Whether a branch or tag of the real repository reaches it. A failed branch does not count."""
        if not self.has(commit):
            return False
        # Try the likeliest branches first, because asking about all of them costs more the more there are.
        names = [ref.removeprefix(HEADS) for ref in self._followed or () if ref.startswith(HEADS)]
        tips = {self.tip(name) for name in (*names, self.default_branch()) if not name.startswith(FAILED_BRANCHES)}
        if commit in tips or any(self.objects.is_ancestor(commit, tip) for tip in tips if tip):
            return True
        return self._is_reached(commit, ["--tags"] if only_followed else self._published())

    def is_on_failed_branch(self, commit: str) -> bool:
        return self._is_reached(commit, _FAILED)

    def is_ancestor(self, ancestor: str, commit: str) -> bool:
        return ancestor == commit or (self.has(ancestor) and self.objects.is_ancestor(ancestor, commit))

    def others_work(self, tip: str, keep: Sequence[str], committer: tuple[str, str] | None) -> str | None:
        """Describes a commit that is not Patchkiln's, among those that `tip` has and the commits `keep` lack."""
        return authorship.others_work(self.objects, tip, keep, committer)

    def holds_only_our_work(self, tip: str, keep: Iterable[str], committer: tuple[str, str] | None) -> bool:
        return authorship.holds_only_our_work(self.objects, tip, keep, committer)

    def tree(self, commit: str) -> Tree:
        return trees.CommitTree(self.objects, commit)

    def tree_id(self, commit: str) -> str:
        return self.objects.commit(commit).tree

    def parent(self, commit: str) -> str | None:
        return next(iter(self.objects.parents(commit)), None)

    def time(self, commit: str) -> int:
        """The committer's, in seconds since the epoch."""
        return parse_identity(self.objects.read("commit", commit), "committer").time

    def blob(self, oid: str) -> bytes:
        return self.objects.read("blob", oid)

    def write(self, candidate: Candidate) -> str:
        """Store a candidate privately. Its id is the same on any machine."""
        return self.write_new(candidate, sign=None)[0]

    def write_new(self, candidate: Candidate, sign: Callable[[bytes], str] | None) -> tuple[str, Candidate]:
        """Like `write`, but first has it signed. Gives its id, and the value from which `write` makes that id."""
        parent = candidate.parent
        self.objects.require_commit(parent)
        made = trees.edit_tree(self.objects, self.tree_id(parent), candidate.changes)
        text = format_commit(made[-1].oid, parent, candidate.author, candidate.committer, candidate.message)
        if sign:
            candidate = replace(candidate, ssh_signature=sign(text))
        if candidate.ssh_signature:
            text = with_signature(text, candidate.ssh_signature, object_format(parent))
        commit = new_object("commit", text, like=parent)
        self.objects.write([*made, commit])
        return commit.oid, candidate

    def compare(self, old: str, new: str) -> trees.Differences:
        """The files that differ between two commits, as they are in each."""
        return trees.compare(self.objects, self.tree_id(old), self.tree_id(new))

    def changes(self, old: str, new: str) -> Changes:
        return trees.as_changes(self.objects, self.compare(old, new))

    def changed_bytes(self, old: str, new: str) -> int:
        """The size of what `changes` would read, found without reading it."""
        blobs = [entry.oid for _, entry in self.compare(old, new).values() if entry and entry.mode != SUBMODULE]
        return sum(map(int, self.git("cat-file", "--batch-check=%(objectsize)", input=as_lines(blobs)).split()))

    def merge(self, base: str, commit: str, onto: str) -> Changes:
        """`base..commit` replayed three ways, as changes to `onto`. Raises `MergeConflict`."""
        return merging.merge(self.objects, base, commit, onto)

    def diffstat(self, old: str, new: str) -> DiffStat:
        """A move counts as a deletion and an addition."""
        return diffs.diffstat(self.objects, old, new)

    def hunks(self, old_blob: str, new_blob: str) -> list[ChangedLines]:
        """Where two texts differ in more than white space."""
        return diffs.hunks(self.objects, old_blob, new_blob)

    @os_errors_as_faults()
    def diff(self, old: str, new: str, *, paths: Sequence[str] = (), first: Sequence[str] = (), limit: int) -> str:
        return diffs.diff(self.objects, old, new, paths, limit, first)

    @os_errors_as_faults()
    def grep(
        self,
        commit: str,
        pattern: str,
        *,
        paths: Sequence[str] = (),
        fixed: bool = False,
        ignore_case: bool = False,
        limit: int,
        context: int = 0,
        files_only: bool = False,
    ) -> str:
        """Lines of `path:line:text` that match a Perl-style regular expression."""
        return diffs.grep(
            self.objects, commit, pattern, paths, fixed, ignore_case, limit, context=context, files_only=files_only
        )

    @os_errors_as_faults()
    def bundle(self, commit: str, without: Sequence[str], limit: int) -> bytes:
        """A git bundle whose HEAD is the commit, for a clone that has the commits `without`."""
        with scratch_repository(object_format(commit), objects_from=self.git_dir) as scratch:
            (scratch.git_dir / "HEAD").write_text(f"{commit}\n")
            if shallow := read_text(self.git_dir / "shallow"):
                (scratch.git_dir / "shallow").write_text(f"{shallow}\n")
            file = scratch.work_tree / "bundle"
            scratch.git("bundle", "create", "--quiet", str(file), "HEAD", *(f"^{one}" for one in without), "--")
            if file.stat().st_size > limit:
                raise BadRequest(f"Commit {commit[:12]} is larger than the {limit >> 20} MiB that can be sent.")
            return file.read_bytes()

    def uncommitted(self, paths: Iterable[str]) -> list[str]:
        """Those of `paths` that have uncommitted changes in the work tree, if there is one."""
        return self._origin.uncommitted(list(paths))

    @os_errors_as_faults()
    def checked_out(self, branch: str) -> bool:
        return is_branch_name(branch) and self._origin.checked_out(branch)

    @os_errors_as_faults()
    def land(
        self,
        branch: str,
        old: str | None,
        commit: str,
        *,
        parent_is_old: bool = True,
        receipt: RefUpdate | None = None,
        before_lone_push: Callable[[], None] = lambda: None,
    ) -> LandResult:
        """Move `branch` from `old` (None: create it) to `commit`, durably and with the receipt. Safe to repeat.

        `Landed` also when the commit is on the branch already. Raises `Fault` when the outcome is not known.
        `before_lone_push` is called if the branch is about to be pushed without the receipt.
        """
        if not is_branch_name(branch):
            return Refused(f"{branch!r} is not a valid branch name")
        self.objects.require_commit(commit)
        if parent_is_old and old and self.parent(commit) != old:
            return Refused(f"{commit} does not follow {old}, so landing it would drop commits")
        return self._origin.land(branch, old, commit, receipt, before_lone_push)

    @os_errors_as_faults()
    def find_landing(
        self, job_id: str, branch: str, submitted_at: float, since: float, *, may_lack_receipt: bool
    ) -> receipts.Receipt | None:
        """What the job has landed, as of the last refresh that followed it. A search goes back as far as `since`."""
        self._cache.ready()
        receipt = self.receipts.find(job_id, submitted_at)
        if receipt or (self.receipts.exist() and not (may_lack_receipt or self._origin.refuses_receipts)):
            return receipt
        tip = self.tip(branch)
        found = self.receipts.find_on_branch(job_id, since, branch, tip) if tip else None
        expired = self.receipts.latest(job_id)
        return None if found and expired and found.commit == expired.commit else found

    @os_errors_as_faults()
    def may_have_dropped(self, branch: str, commit: str, *, may_lack_receipt: bool) -> bool:
        """Whether the commit may have been on the branch once, although there is no receipt to say so."""
        return self._origin.may_have_dropped(branch, commit, may_lack_receipt=may_lack_receipt)

    @os_errors_as_faults()
    def pack_receipts(self) -> None:
        """If two workers do this at once, one of them fails, and no receipt is lost."""
        self._origin.refresh((), [receipts.RECEIPTS])
        if due := self.receipts.due(list_refs(self._origin.git, receipts.LOOSE)):
            self._origin.update_refs([self.receipts.pack(due)])
            removals = [RefUpdate(ref, oid, None) for ref, oid in due.items()]
            for start in range(0, len(removals), REMOVED_AT_ONCE):
                self._origin.update_refs(removals[start : start + REMOVED_AT_ONCE])

    @os_errors_as_faults()
    def remove_branches(self, tips: Mapping[str, str]) -> dict[str, str]:
        """Remove each branch that is still at that tip. Gives the others, each with the reason why it stays."""
        return self._origin.remove_branches(tips)

    @os_errors_as_faults()
    def maintain(self) -> None:
        """Drop old candidates and dead processes' locks, and pack what has piled up."""
        self._cache.prune_candidates()
        self._origin.maintain()

    def close(self) -> None:
        self._origin.close()

    def _published(self) -> list[str]:
        """All refs but these hold work that nobody with the right to push has accepted, such as a fork's pull request.

        The failed branches are left out because the gate has rejected what is on them. A clone may be set up to fetch
        pull requests as if they were branches, such as `origin/pr/7`.
        """
        unaccepted = [f"origin/{FAILED_BRANCHES}*"]
        if self.source.path:
            refspecs = self._origin.git.run("config", "--get-all", "remote.origin.fetch").stdout
            unaccepted += _PULL_REQUESTS_ON_ORIGIN.findall(os.fsdecode(refspecs))
        on_origin = [*(f"--exclude={names}" for names in unaccepted), "--remotes=origin"]
        return [f"--exclude={FAILED_BRANCHES}*", "--branches", "--tags", *on_origin]

    def _is_reached(self, commit: str, refs: Sequence[str]) -> bool:
        # This fails when only the cache has the commit.
        done = self._origin.git.run("rev-list", "--max-count=1", commit, "--not", *refs, "--")
        return done.returncode == 0 and not done.stdout

    def _as_named_here(self, revision: str) -> str | None:
        """A worker's repository is what its callers' clones call `origin`. That of `patchkiln run` is such a clone."""
        tracked = _ON_ORIGIN.fullmatch(revision)
        return tracked[1] if tracked and not self.owns_work_tree else None
