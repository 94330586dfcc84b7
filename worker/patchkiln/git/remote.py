"""A repository on a server, seen through a mirror.

The mirror starts as a copy of all branches. After that a refresh asks only for the refs that it is given, so the other
branches in the mirror may be out of date.
"""

import os
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from subprocess import CompletedProcess

import structlog

from patchkiln.errors import BadRequest, Fault, Unavailable
from patchkiln.git.cache import CANDIDATE_LIFE, LOOSE_LIMIT, Busy, GitCache, locked, run_maintenance
from patchkiln.git.commit import parse_message
from patchkiln.git.failures import needs_a_person
from patchkiln.git.formats import object_format
from patchkiln.git.objects import Objects
from patchkiln.git.process import Git, GitFailed, GitTimedOut, as_lines
from patchkiln.git.protocol import Listing
from patchkiln.git.receipts import LOOSE, PACKED, RECEIPTS
from patchkiln.git.refs import (
    HEADS,
    IMPOSSIBLE_NAME,
    SYMBOLIC,
    TAGS,
    Landed,
    LandResult,
    Moved,
    Refs,
    RefUpdate,
    Refused,
    Tags,
    landed_or_moved,
    list_refs,
)
from patchkiln.git.transport import GitTransport, Source

LIST_TIMEOUT = 60.0
PUSH_TIMEOUT = 600.0
FETCH_TIMEOUT = 3600.0
MAX_REMOVAL_PUSHES = 20
MIRRORED = (HEADS, TAGS, RECEIPTS)
REFUSAL_REMEMBERED = 3600.0  # seconds for which a server that has refused a receipt is offered no other
NOT_ATOMIC = "does not support --atomic"
NOT_THERE = re.compile(r"repository .*not found|does not appear to be a git repository", re.I)
# A server may turn a push away before it hears which branch is meant.
NO_WRITE_ACCESS = re.compile(r"denied|read.only|not allowed")
# Someone else is moving the branch just now, perhaps to this same commit.
CONTENDED = re.compile(r"cannot lock ref|failed to lock")
# How forges say that they, and not the push, are at fault. A hook may quote a commit's message, so these are anchored.
SERVER_FAILED = re.compile(
    r"""^(\[remote\ rejected\]\ \( | remote:\ ((GitLab|Gitea|Forgejo|error|fatal):\ )?)
    (failure\) | timeout\) | internal\ (server|API)\  | service\ unavailable | bad\ gateway | gateway\ time
    | fatal\ error\ in\ commit_refs | unable\ to\ contact\ gitea)""",
    re.VERBOSE | re.MULTILINE | re.IGNORECASE,
)

log = structlog.get_logger()


class PushFailed(Unavailable):
    """The push was neither taken nor refused, and a look after it found the branch as it was."""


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
        self._is_atomic = True
        self._no_receipts_until = 0.0

    @property
    def refuses_receipts(self) -> bool:
        """Whether a branch may have moved without one."""
        return not self._is_atomic or time.monotonic() < self._no_receipts_until

    def refresh(self, names: Collection[str] = (), prefixes: Collection[str] = MIRRORED) -> None:
        """Learn the default branch, these refs, and all below these prefixes."""
        self.cache.ready()
        self._connections.prepare_to_push()
        self._sync(names, prefixes)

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

    def land(
        self, branch: str, old: str | None, commit: str, receipt: RefUpdate | None, before_lone_push: Callable[[], None]
    ) -> LandResult:
        move = RefUpdate(HEADS + branch, old, commit)
        if receipt and not self.refuses_receipts:
            result = self._move(move, receipt)
            if not isinstance(result, Refused):
                return result
        if receipt:
            before_lone_push()
        # A hook declines the whole push, so only the branch alone shows which of the two refs was refused.
        result = self._move(move)
        if receipt and result == Landed() and time.monotonic() > self._no_receipts_until:
            with suppress(Fault):
                if b"[remote rejected]" in (done := self._push([receipt])).stdout:
                    self._no_receipts_until = time.monotonic() + REFUSAL_REMEMBERED
                    log.warning("the remote refuses receipts", url=self.address, error=_push_error(done).detail)
        return result

    def may_have_dropped(self, branch: str, commit: str, *, may_lack_receipt: bool) -> bool:
        """Whether the server has the commit off the branch, where it may have been without leaving a receipt."""
        refs = self._sync([HEADS + branch], [RECEIPTS])
        if not (may_lack_receipt or self.refuses_receipts) and any(ref.startswith(RECEIPTS) for ref in refs):
            return False
        if landed_or_moved(self.objects, commit, refs.get(HEADS + branch)) == Landed():
            return False
        command = ("fetch", "--negotiate-only", f"--negotiation-tip={commit}", "--", self.address)
        done = self._transport.run(*command, timeout=LIST_TIMEOUT)
        if done.returncode and not re.search(rb"wait-for-done|requires protocol v2", done.stderr):
            raise GitFailed("fetch", done.stderr)
        return commit.encode() in done.stdout

    def update_refs(self, updates: Sequence[RefUpdate]) -> None:
        if not self._connections.push(updates, PUSH_TIMEOUT) and (done := self._push(updates)).returncode:
            raise _push_error(done)
        self._record(updates)

    def remove_branches(self, tips: Mapping[str, str]) -> dict[str, str]:
        """A hook that protects one branch declines the whole push, as on Gitea. So such a push is tried in halves."""
        refusals = dict.fromkeys(tips, "")
        groups = [list(tips)]
        for group in islice(groups, MAX_REMOVAL_PUSHES):
            done = self._push([RefUpdate(HEADS + branch, tips[branch], None) for branch in group])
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

    def _move(self, move: RefUpdate, receipt: RefUpdate | None = None) -> LandResult:
        updates = [move, receipt] if receipt else [move]
        done: CompletedProcess[bytes] | None = None
        try:
            worked = self._connections.push(updates, PUSH_TIMEOUT, atomic=bool(receipt))
            if worked is False and (result := self._look(move, receipt)):
                return result
            done = None if worked else self._push(updates, atomic=bool(receipt))
        except Fault as error:
            failure = error
        else:
            if done is None or done.returncode == 0:
                if done:
                    self._connections.use_git_again()
                self._record([move])
                self._connections.prepare_to_push()
                return Landed()
            failure = _push_error(done)

        if result := self._look(move, receipt):
            return result
        if isinstance(failure, GitFailed):
            text, rejected = failure.detail, done and b"[remote rejected]" in done.stdout
            if SERVER_FAILED.search(self._without_message(text, move)):
                raise PushFailed(str(failure), service="remote")
            if receipt and NOT_ATOMIC in text and not rejected:
                self._is_atomic = False
                return Refused(text)
            is_final = not CONTENDED.search(text) if rejected else needs_a_person(text) or NO_WRITE_ACCESS.search(text)
            if is_final or IMPOSSIBLE_NAME.search(text):
                return Refused(text)
        if isinstance(failure, GitFailed | GitTimedOut):
            raise PushFailed(str(failure), service="remote")
        raise failure

    def _without_message(self, text: str, move: RefUpdate) -> str:
        """A hook may print the commit's message, whose words are the batch's and not the server's."""
        assert move.new
        message = set(map(str.strip, parse_message(self.objects.read("commit", move.new)).splitlines()))
        return "\n".join(line for line in text.splitlines() if line.removeprefix("remote:").strip() not in message)

    def _look(self, move: RefUpdate, receipt: RefUpdate | None) -> LandResult | None:
        """A push may have worked although its reply was lost, so look at the refs. None if they are as they were."""
        assert move.new
        refs = self._sync([move.ref, receipt.ref] if receipt else [move.ref], ())
        tip = refs.get(move.ref)
        if tip != move.old:
            return landed_or_moved(self.objects, move.new, tip)
        return Moved(tip) if receipt and refs.get(receipt.ref) != receipt.old else None

    def _push(self, updates: Sequence[RefUpdate], *, atomic: bool = False) -> CompletedProcess[bytes]:
        options = ["--porcelain", "--no-follow-tags", *["--atomic"] * atomic]
        options += [f"--force-with-lease={ref}:{old or ''}" for ref, old, _ in updates]
        refspecs = (f"{new or ''}:{ref}" for ref, _, new in updates)
        return self._transport.run("push", *options, "--", self.address, *refspecs, timeout=PUSH_TIMEOUT)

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
        self._fetch(head, MIRRORED)
        self.git("pack-refs", "--all")

    def _sync(self, names: Collection[str], prefixes: Collection[str]) -> dict[str, str]:
        """Bring those refs of the mirror up to date, and return the refs that the remote listed."""
        self.cache.ready()
        with self.cache.watching():
            head, refs = self._list_only([*names, *prefixes]) or self._list()
            if head is None and HEADS not in prefixes:  # the default branch is then chosen among all of them
                return self._sync(names, [*prefixes, HEADS])
            names = [*names, head] if head else names
            if self._outdated(head, refs, names, prefixes):
                with locked(self.git_dir):
                    if outdated := self._outdated(head, refs, names, prefixes):
                        self._remove_ref_locks()
                        self._fetch(head, outdated, known=() if HEADS in outdated else ["HEAD", *names])
        return refs

    def _list_only(self, prefixes: Sequence[str]) -> Listing | None:
        """Only version 2 of git's protocol can leave refs out."""
        like = self.refs.follow("HEAD")[1]
        return self._connections.list_refs(prefixes) or (
            self._transport.list_over_ssh(prefixes, object_format(like), LIST_TIMEOUT) if like else None
        )

    def _list(self) -> Listing:
        """The branch that the remote's HEAD names, and all the refs that are mirrored."""
        head, refs = None, {}
        for line in self._run_remote("ls-remote", "--symref", "--", self.address, timeout=LIST_TIMEOUT).splitlines():
            value, name = os.fsdecode(line).split("\t")
            if value.startswith(SYMBOLIC):
                head = value.removeprefix(SYMBOLIC) if name == "HEAD" else head
            elif name.startswith(MIRRORED) and not name.endswith("^{}"):
                refs[name] = value
        return head, refs

    def _outdated(
        self, head: str | None, refs: dict[str, str], names: Collection[str], prefixes: Collection[str]
    ) -> list[str]:
        """Those of the names and prefixes for which the mirror differs from the listing."""
        outdated = [name for name in names if self.refs.read(name) != refs.get(name)]
        if any(name.startswith(LOOSE) for name in outdated):
            outdated.append(PACKED)  # the receipt may be packed before it is fetched
        for prefix in prefixes:
            if prefix == TAGS:  # every job asks for these, and this takes no process
                mirrored = {TAGS + name: oid for name, oid in self.tags.read().items()}
            else:
                mirrored = list_refs(self.git, prefix)
            if mirrored != {name: oid for name, oid in refs.items() if name.startswith(prefix)}:
                outdated.append(prefix)
        return [*outdated, head] if head and head != self.refs.follow("HEAD")[0] else outdated

    def _fetch(self, head: str | None, prefixes: Collection[str], known: Collection[str] = ()) -> None:
        """A ref's name serves as a prefix too, since git removes a ref that is gone only if a pattern covers it.

        With `known`, the server is told of those refs' commits alone, and not of every branch in the mirror.
        """
        options = ["--quiet", "--prune", "--no-tags", "--no-write-fetch-head", "--no-auto-gc", "--update-shallow"]
        options += [f"--negotiation-tip={oid}" for name in known if (oid := self.refs.follow(name)[1])]
        refspecs = (f"+{prefix}*:{prefix}*" for prefix in dict.fromkeys(prefixes))
        try:
            self._run_remote("fetch", *options, "--", self.address, *refspecs, timeout=FETCH_TIMEOUT)
        except GitFailed as error:
            if HEADS in prefixes or not IMPOSSIBLE_NAME.search(error.detail):
                raise
            self._fetch(head, MIRRORED)  # the mirror still has a branch `a`, and the remote now has `a/b`
        if head and head != self.refs.follow("HEAD")[0]:
            self.git("symbolic-ref", "--", "HEAD", head)

    def _record(self, updates: Sequence[RefUpdate]) -> None:
        """Move the mirror's refs too, so that the next refresh need not fetch. A failure here does no harm."""
        commands = as_lines(f"update {ref} {new or ''} {old or ''}" for ref, old, new in updates)
        with suppress(Fault, OSError), locked(self.git_dir, timeout=5):
            self.git("update-ref", "--stdin", input=commands)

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


def _push_error(done: CompletedProcess[bytes]) -> GitFailed:
    reasons = dict.fromkeys(re.findall(rb"^!\t\S+\t(.*)$", done.stdout, re.M))
    return GitFailed("push", b"\n".join([*reasons, re.sub(rb" +\n", b"\n", done.stderr)]))
