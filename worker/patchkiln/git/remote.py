"""A repository on a server, seen through a mirror."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from subprocess import CompletedProcess

from patchkiln.errors import BadRequest, Fault, Unavailable
from patchkiln.git.cache import CANDIDATE_LIFE, LOOSE_LIMIT, Busy, GitCache, locked, run_maintenance
from patchkiln.git.connections import Listing
from patchkiln.git.formats import object_format
from patchkiln.git.objects import Objects
from patchkiln.git.process import Git, GitFailed
from patchkiln.git.refs import (
    HEADS,
    IMPOSSIBLE_NAME,
    SYMBOLIC,
    Landed,
    LandResult,
    Refs,
    Refused,
    Tags,
    landed_or_moved,
)
from patchkiln.git.transport import GitTransport, Source

LIST_TIMEOUT = 60.0
PUSH_TIMEOUT = 600.0
FETCH_TIMEOUT = 3600.0
MAX_REMOVAL_PUSHES = 20
MIRRORED = (HEADS, "refs/tags/")
NOT_THERE = re.compile(r"repository .*not found|does not appear to be a git repository", re.I)
# A server may turn a push away before it hears which branch is meant.
NO_WRITE_ACCESS = re.compile(r"error: 4(0[13]|13)|HTTP 4(0[13]|13)|Authentication failed|denied|read.only|not allowed")
# Someone else is moving the branch just now, perhaps to this same commit.
CONTENDED = re.compile(r"cannot lock ref|failed to lock")
# How forges say that they, and not the push, are at fault. A hook may quote a commit's message, so these are anchored.
SERVER_FAILED = re.compile(
    r"""^(\[remote\ rejected\]\ \( | remote:\ ((GitLab|Gitea|Forgejo|error|fatal):\ )?)
    (failure\) | timeout\) | internal\ (server|API)\  | service\ unavailable | bad\ gateway | gateway\ time
    | fatal\ error\ in\ commit_refs | unable\ to\ contact\ gitea)""",
    re.VERBOSE | re.MULTILINE | re.IGNORECASE,
)


class PushFailed(Unavailable):
    """The server failed while it took the push, and the branch is as it was."""


class Remote:
    def __init__(self, source: Source, data_dir: Path) -> None:
        self.address = source.public_url
        self.cache = GitCache(data_dir, self.address, self._fill)
        self.objects = Objects(self.cache)
        self.git_dir = self.cache.path
        self.git = Git(self.git_dir)
        self.refs = Refs(self.git_dir)
        self.tags = Tags(self.git, self.git_dir)
        self._transport = GitTransport(source, self.git_dir)
        self._connections = self._transport.connections

    def refresh(self) -> None:
        self.cache.ready()
        self._connections.prepare_to_push()
        self._sync()

    def checked_out(self, branch: str) -> bool:
        return False

    def uncommitted(self, paths: Sequence[str]) -> list[str]:
        return []

    def fetch_ref(self, ref: str) -> str | None:
        """Fetch a ref that is not mirrored, and give its id. It gets no name here, so it is pruned like a candidate."""
        self.cache.ready()
        options = ("--quiet", "--no-tags", "--write-fetch-head", "--no-auto-gc")
        with self.cache.watching(), locked(self.git_dir):
            try:
                self._run_remote("fetch", *options, "--", self.address, ref, timeout=FETCH_TIMEOUT)
            except GitFailed as error:
                if "couldn't find remote ref" in error.detail:
                    return None
                raise
            return (self.git_dir / "FETCH_HEAD").read_bytes().split()[0].decode()

    def land(self, branch: str, old: str | None, commit: str) -> LandResult:
        ref = HEADS + branch
        try:
            done = None if self._connections.push(ref, old, commit, PUSH_TIMEOUT) else self._push(ref, old, commit)
        except Fault as error:
            failure, rejected = error, False
        else:
            if done is None or done.returncode == 0:
                self._record(ref, old, commit)
                self._connections.prepare_to_push()
                return Landed()
            reasons = re.findall(rb"^!\t\S+\t(.*)$", done.stdout, re.M)
            failure = GitFailed("push", b"\n".join([*reasons, re.sub(rb" +\n", b"\n", done.stderr)]))
            rejected = b"[remote rejected]" in done.stdout

        # The push may have worked although its reply was lost, so look at the branch itself.
        tip = self._sync().get(ref)
        if tip != old:
            return landed_or_moved(self.objects, commit, tip)
        if isinstance(failure, GitFailed):
            text = failure.detail
            if SERVER_FAILED.search(text):
                raise PushFailed(str(failure))
            is_final = not CONTENDED.search(text) if rejected else NO_WRITE_ACCESS.search(text)
            if is_final or IMPOSSIBLE_NAME.search(text):
                return Refused(text)
        raise failure

    def remove_branches(self, tips: Mapping[str, str]) -> dict[str, str]:
        """A hook that protects one branch declines the whole push, as on Gitea. So such a push is tried in halves."""
        refusals = dict.fromkeys(tips, "")
        groups = [list(tips)]
        for group in islice(groups, MAX_REMOVAL_PUSHES):
            leases = [f"--force-with-lease={HEADS}{branch}:{tips[branch]}" for branch in group]
            command = ["push", "--porcelain", *leases, "--", self.address, *(f":{HEADS}{branch}" for branch in group)]
            done = self._transport.run(*command, timeout=PUSH_TIMEOUT)
            found = re.findall(rf"^([-!])\t[^:]*:{HEADS}([^\t]+)\t(.*)$", os.fsdecode(done.stdout), re.M)
            if not found:
                raise GitFailed("push", done.stderr)
            for flag, branch, reason in found:
                refusals[branch] = reason
                if flag == "-":
                    del refusals[branch]
            declined = [branch for _, branch, reason in found if "hook declined" in reason]
            groups += [declined[::2], declined[1::2]] if len(declined) > 1 else []
        return refusals

    def maintain(self) -> None:
        settings = {
            "gc.auto": str(LOOSE_LIMIT),
            "gc.cruftPacks": "true",
            "gc.pruneExpire": f"{CANDIDATE_LIFE}.seconds.ago",
            # Refs are written only under the cache's lock, which a long collection must not hold.
            "gc.packRefs": "false",
            "repack.writeBitmaps": "false",
        }
        run_maintenance(Git(self.git_dir, settings=settings), "gc", "--auto", "--quiet")
        with suppress(Busy), locked(self.git_dir, timeout=0):
            self._remove_ref_locks()
            self.git("pack-refs", "--all")

    def close(self) -> None:
        self._connections.close()
        self.cache.close()

    def _push(self, ref: str, old: str | None, commit: str) -> CompletedProcess[bytes]:
        options = ("--porcelain", "--no-follow-tags", f"--force-with-lease={ref}:{old or ''}")
        return self._transport.run("push", *options, "--", self.address, f"{commit}:{ref}", timeout=PUSH_TIMEOUT)

    def _fill(self) -> None:
        try:
            head, refs = self._list()
        except GitFailed as error:
            if NOT_THERE.search(error.detail):
                raise BadRequest(f"{self.address} is not a git repository: {error.detail}") from None
            raise
        if not refs:
            raise BadRequest(f"{self.address} has no commits")
        self.cache.init(object_format(next(iter(refs.values()))))
        self._fetch(head)
        self.git("pack-refs", "--all")

    def _sync(self) -> dict[str, str]:
        """Bring the mirror up to date, and return the refs that the remote listed."""
        self.cache.ready()
        with self.cache.watching():
            head, refs = self._connections.list_refs(MIRRORED) or self._list()
            if not self._matches(head, refs):
                with locked(self.git_dir):
                    if not self._matches(head, refs):
                        self._remove_ref_locks()
                        self._fetch(head)
        return refs

    def _list(self) -> Listing:
        """The branch that the remote's HEAD names, and its branches and tags."""
        head, refs = None, {}
        for line in self._run_remote("ls-remote", "--symref", "--", self.address, timeout=LIST_TIMEOUT).splitlines():
            value, name = os.fsdecode(line).split("\t")
            if value.startswith(SYMBOLIC):
                head = value.removeprefix(SYMBOLIC) if name == "HEAD" else head
            elif name.startswith(MIRRORED) and not name.endswith("^{}"):
                refs[name] = value
        return head, refs

    def _matches(self, head: str | None, refs: dict[str, str]) -> bool:
        lines = self.git("for-each-ref", "--format=%(refname) %(objectname)").splitlines()
        mirrored = dict(os.fsdecode(line).split(" ") for line in lines)
        return mirrored == refs and head in (None, self.refs.follow("HEAD")[0])

    def _fetch(self, head: str | None) -> None:
        options = ("--quiet", "--prune", "--no-tags", "--no-write-fetch-head", "--no-auto-gc", "--update-shallow")
        refspecs = (f"+{prefix}*:{prefix}*" for prefix in MIRRORED)
        self._run_remote("fetch", *options, "--", self.address, *refspecs, timeout=FETCH_TIMEOUT)
        if head and head != self.refs.follow("HEAD")[0]:
            self.git("symbolic-ref", "--", "HEAD", head)

    def _record(self, ref: str, old: str | None, commit: str) -> None:
        """Move the mirror's branch too, so that the next refresh need not fetch. A failure here does no harm."""
        with suppress(Fault, OSError), locked(self.git_dir, timeout=5):
            self.git("update-ref", ref, commit, old or "")

    def _remove_ref_locks(self) -> None:
        """Call with the cache's lock held. Nobody else writes refs then, so any lock of git's is a dead process's."""
        for pattern in ("*.lock", "packed-refs.new", "refs/**/*.lock"):
            for lock in self.git_dir.glob(pattern):
                lock.unlink(missing_ok=True)

    def _run_remote(self, *args: str, timeout: float) -> bytes:
        done = self._transport.run(*args, timeout=timeout)
        if done.returncode:
            raise GitFailed(args[0], done.stderr)
        return done.stdout
