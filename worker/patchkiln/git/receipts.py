"""The repository's own record of which jobs have landed, which outlives a restored Redis and a rewound branch.

A landing creates the ref `refs/patchkiln/receipt/JOB` in the same atomic update that moves the branch. It names a
commit with no parent and no files, whose message is the receipt. So it keeps alive nothing that a person has dropped.

Every push over ssh, a person's too, is sent the names of all refs. So these are moved, in batches, into the files of
the one ref `refs/patchkiln/receipts`, where they stay for good.
"""

import json
import math
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from patchkiln.git.commit import TRAILER, Signature, format_commit, parse_identity, parse_message
from patchkiln.git.formats import new_object
from patchkiln.git.objects import Objects
from patchkiln.git.refs import Refs, RefUpdate
from patchkiln.git.trees import CommitTree, edit_tree
from patchkiln.tree import REGULAR, Changes, File

RECEIPTS = "refs/patchkiln/"
LOOSE = f"{RECEIPTS}receipt/"
PACKED = f"{RECEIPTS}receipts"
PACK_AT = 64  # loose receipts
LATE_PUSH = 24 * 3600  # seconds for which a frozen worker may yet send its push, which only a loose receipt stops
MISDATED = 20  # a search of a branch goes past this many commits in a row that are too old, as a clock may be wrong
SEARCHES = 8  # branches whose last search is remembered
SEARCH_LIFE = 3600  # seconds for which it is, and by which it goes further back to serve jobs that have waited

_JOB_TRAILER = re.compile(rf"\n{TRAILER}: (\S+)\n\Z")


class Receipt(NamedTuple):
    commit: str
    time: float  # of the landing, in seconds since the epoch
    expires: float = math.inf  # a job that is submitted after this is another one


class _Search(NamedTuple):
    tip: str | None
    since: float
    expires: float  # by the monotonic clock
    landings: dict[str, Receipt]  # by job id


def refs_for(job_id: str) -> tuple[str, str]:
    """The refs that may hold the job's receipt."""
    return LOOSE + job_id, PACKED


class Receipts:
    """A key may be used again once its result has expired, and gives the same job id. So a receipt expires too."""

    def __init__(self, objects: Objects, refs: Refs) -> None:
        self._objects, self._refs = objects, refs
        self._searches: dict[str, _Search] = {}  # by branch, least recently used first

    def exist(self) -> bool:
        """Whether the repository is known to take receipts. The first one is packed at once, to show that."""
        return self._refs.read(PACKED) is not None

    def find(self, job_id: str, submitted_at: float) -> Receipt | None:
        receipt = self.latest(job_id)
        return receipt if receipt and submitted_at <= receipt.expires else None

    def latest(self, job_id: str) -> Receipt | None:
        """The last receipt with this job id, even if it has expired."""
        # In this order, since a receipt is packed before its ref is removed.
        if loose := self._refs.read(LOOSE + job_id):
            text = self._message(loose)
        elif (packed := self._refs.read(PACKED)) and (tree := CommitTree(self._objects, packed)).entry(_path(job_id)):
            text = tree.read(_path(job_id))
        else:
            return None
        fields = json.loads(text)
        return Receipt(fields["commit"], fields["time"], fields["expires"])

    def find_on_branch(self, job_id: str, since: float, branch: str, tip: str) -> Receipt | None:
        """Look for the job's trailer instead, in the commits that were made since then.

        Every job on a branch may have to look, so each reads only the commits that came after the last one's search.
        """
        known = self._searches.pop(branch, None)
        if not known or since < known.since or time.monotonic() > known.expires:
            known = _Search(None, since - SEARCH_LIFE, time.monotonic() + SEARCH_LIFE, {})
        search = self._searches[branch] = self._search(tip, known)
        if len(self._searches) > SEARCHES:
            del self._searches[next(iter(self._searches))]
        receipt = search.landings.get(job_id)
        return receipt if receipt and receipt.time >= int(since) else None

    def _search(self, tip: str, known: _Search) -> _Search:
        landings: dict[str, Receipt] = {}
        waiting, seen = [(tip, 0)], {tip}
        for commit, too_old in waiting:
            if commit == known.tip:
                continue
            data = self._objects.read("commit", commit)
            made = parse_identity(data, "committer").time
            if trailer := _JOB_TRAILER.search(parse_message(data)):
                landings.setdefault(trailer[1], Receipt(commit, made))
            too_old = too_old + 1 if made < int(known.since) else 0
            parents = set(self._objects.parents(commit)) - seen if too_old < MISDATED else set()
            waiting += [(parent, too_old) for parent in parents]
            seen |= parents
        if known.tip not in seen:  # the branch was rewritten, so it has been searched anew
            known.landings.clear()
        known.landings.update(landings)
        return known._replace(tip=tip)

    def write(self, job_id: str, submitted_at: float, receipt: Receipt, *, has_rival: bool) -> RefUpdate:
        """The update that goes with a landing. It fails if another attempt has landed the job.

        `has_rival` says that an earlier attempt began to push, and may still be alive.
        """
        commit = receipt.commit
        text = json.dumps({"job": job_id, **receipt._asdict(), "pack_after": receipt.time + LATE_PUSH * has_rival})
        tree = new_object("tree", b"", like=commit)
        who = self._signature(commit)
        made = new_object("commit", format_commit(tree.oid, None, who, who, text), like=commit)
        self._objects.write([tree, made])
        present = self._refs.read(LOOSE + job_id)
        return RefUpdate(LOOSE + job_id, None if self.find(job_id, submitted_at) else present, made.oid)

    def due(self, loose: Mapping[str, str]) -> dict[str, str]:
        """Those of the loose receipts that are to be packed now."""
        due = {ref: oid for ref, oid in loose.items() if json.loads(self._message(oid))["pack_after"] <= time.time()}
        return due if len(due) >= PACK_AT or not self.exist() else {}

    def pack(self, loose: Mapping[str, str]) -> RefUpdate:
        """The update that adds these refs' receipts to the packed ones."""
        old = self._refs.read(PACKED)
        files: Changes = {_path(ref.removeprefix(LOOSE)): File(REGULAR, self._message(loose[ref])) for ref in loose}
        # A parent lets a fetch send only what is new. A receipt serves as the first.
        parent = old or min(loose.values())
        made = edit_tree(self._objects, self._objects.commit(parent).tree, files)
        who = self._signature(max(loose.values()))
        commit = new_object("commit", format_commit(made[-1].oid, parent, who, who, "Pack receipts"), like=parent)
        self._objects.write([*made, commit])
        return RefUpdate(PACKED, old, commit.oid)

    def _message(self, commit: str) -> bytes:
        return parse_message(self._objects.read("commit", commit)).encode()

    def _signature(self, like: str) -> Signature:
        """A server may take commits only from the account that pushes them."""
        return parse_identity(self._objects.read("commit", like), "committer")._replace(time=int(time.time()))


def _path(job_id: str) -> str:
    return f"{job_id[:2]}/{job_id[2:4]}/{job_id[4:]}"
