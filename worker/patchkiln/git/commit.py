"""A candidate as a value, from which any machine rebuilds the same commit id, and the text of a commit object."""

import json
import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from patchkiln.errors import Fault
from patchkiln.tree import Changes, File

COMMITTER = ("Patchkiln", "patchkiln@localhost")
TRAILER = "Patchkiln-Job"
FORMAT = 1  # of a stored candidate

_TRAILER_LINE = re.compile(r"[A-Za-z0-9-]+[ \t]*:")
_GIT_OWN_TRAILERS = ("Signed-off-by: ", "(cherry picked from commit ")


class Signature(NamedTuple):
    name: str
    email: str
    time: int  # seconds since the epoch, UTC


@dataclass(frozen=True)
class Candidate:
    parent: str
    changes: Changes
    message: str
    author: Signature
    committer: Signature

    def to_bytes(self) -> bytes:
        """One line of JSON, then the files' contents end to end."""
        head = {
            "format": FORMAT,
            "parent": self.parent,
            "message": self.message,
            "author": self.author,
            "committer": self.committer,
            "files": {path: file and (file.mode, len(file.data)) for path, file in self.changes.items()},
        }
        return b"".join([json.dumps(head).encode(), b"\n", *(file.data for file in self.changes.values() if file)])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        start = data.index(b"\n") + 1
        head = json.loads(data[:start])
        if head["format"] != FORMAT:
            raise Fault(f"this worker reads candidates of format {FORMAT}, not {head['format']}")
        changes: Changes = dict.fromkeys(head["files"])
        for path, file in head["files"].items():
            if file:
                mode, size = file
                changes[path] = File(mode, data[start : start + size])
                start += size
        return cls(head["parent"], changes, head["message"], Signature(*head["author"]), Signature(*head["committer"]))


def with_trailer(message: str, job_id: str) -> str:
    """Git reads trailers from the last paragraph alone, so ours joins any that the caller wrote there."""
    lines = message.rstrip().split("\n")
    blank = max((number for number, line in enumerate(lines) if not line.strip()), default=len(lines))
    trailers = others = 0
    in_trailer = False
    last_paragraph = [line for line in lines[blank + 1 :] if not line.startswith("#")]
    for line in last_paragraph:
        if not (in_trailer and line[0].isspace()):  # an indented line goes on with the trailer above it
            in_trailer = line.startswith(_GIT_OWN_TRAILERS) or bool(_TRAILER_LINE.match(line))
            trailers, others = trailers + in_trailer, others + (not in_trailer)
    # Git's rule: the paragraph is all trailers, or a quarter of it is and one of them is of a kind that git writes.
    has_gits_own = any(line.startswith(_GIT_OWN_TRAILERS) for line in last_paragraph)
    joins = trailers and (not others or (has_gits_own and 3 * trailers >= others))
    return "\n".join([*lines, *([] if joins else [""]), f"{TRAILER}: {job_id}", ""])


def format_commit(tree: str, parent: str | None, author: Signature, committer: Signature, message: str) -> bytes:
    """These bytes decide a candidate's id, which stored jobs and drafts name, so they must never change.

    `git commit-tree` would tidy names and messages by rules that differ between versions of git.
    """
    head = [f"tree {tree}", *([f"parent {parent}"] if parent else [])]
    head += [f"author {_identity(author)}", f"committer {_identity(committer)}"]
    body = message.replace("\0", "").removesuffix("\n")
    return "\n".join([*head, "", body, ""]).encode(errors="replace")


def _identity(who: Signature) -> str:
    """Drops the characters that would end the field or begin another header."""
    name, email = (re.sub(r"[<>\x00-\x1f]", "", text).strip() for text in (who.name, who.email))
    return f"{name or COMMITTER[0]} <{email}> {max(who.time, 0)} +0000"


class Commit(NamedTuple):
    tree: str
    parents: tuple[str, ...]


def parse_commit(data: bytes) -> Commit:
    tree, *parents = data[: data.find(b"\nauthor ")].decode(errors="replace").split()[1::2]
    return Commit(tree, tuple(parents))


def commit_time(data: bytes) -> int:
    stamp = re.search(rb"^committer .*> (\d{1,18})", data, re.M)
    return int(stamp[1]) if stamp else 0


def is_by_patchkiln(data: bytes) -> bool:
    head, _, message = data.decode(errors="replace").partition("\n\n")
    return "\ncommitter {} <{}> ".format(*COMMITTER) in head and f"\n{TRAILER}: " in f"\n{message}"
