"""A candidate as a value, from which any machine rebuilds the same commit id, and the text of a commit object."""

import json
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from patchkiln.errors import Fault
from patchkiln.tree import Changes, File

COMMITTER = ("Patchkiln", "patchkiln@localhost")
TRAILER = "Patchkiln-Job"
# The formats of a candidate with whole files. A release that knows no signatures must refuse a signed one.
UNSIGNED, SIGNED = 1, 2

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
    ssh_signature: str | None = None  # kept, so that rebuilding the commit needs no key

    def to_bytes(self) -> bytes:
        """One line of JSON, then the files' contents end to end."""
        head = {
            "format": SIGNED if self.ssh_signature else UNSIGNED,
            "parent": self.parent,
            "message": self.message,
            "author": self.author,
            "committer": self.committer,
            "files": {path: file and (file.mode, len(file.data)) for path, file in self.changes.items()},
        }
        if self.ssh_signature:
            head["ssh_signature"] = self.ssh_signature
        return b"".join([json.dumps(head).encode(), b"\n", *(file.data for file in self.changes.values() if file)])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        start = data.index(b"\n") + 1
        head = json.loads(data[:start])
        if head["format"] not in (UNSIGNED, SIGNED):
            raise Fault(f"this worker reads candidates up to format {SIGNED}, not {head['format']}")
        changes: Changes = dict.fromkeys(head["files"])
        for path, file in head["files"].items():
            if file:
                mode, size = file
                changes[path] = File(mode, data[start : start + size])
                start += size
        author, committer = Signature(*head["author"]), Signature(*head["committer"])
        return cls(head["parent"], changes, head["message"], author, committer, head.get("ssh_signature"))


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


def with_signature(data: bytes, signature: str, object_format: str) -> bytes:
    """The commit with the signature as its last header, where `git commit -S` puts it."""
    head, _, message = data.partition(b"\n\n")
    name = "gpgsig" if object_format == "sha1" else f"gpgsig-{object_format}"
    return b"%s\n%s\n\n%s" % (head, f"{name} {signature.strip()}".replace("\n", "\n ").encode(), message)


def without_signature(data: bytes) -> bytes:
    """The bytes that a commit's signature covers."""
    head, _, message = data.partition(b"\n\n")
    return re.sub(rb"\ngpgsig(-sha256)? .*(\n .*)*", b"", head) + b"\n\n" + message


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


def parse_identity(data: bytes, role: Literal["author", "committer"]) -> Signature:
    found = re.search(rb"^%s (.*?) ?<([^<\n]*)> (\d{1,18})" % role.encode(), data, re.M)
    if not found:
        return Signature("", "", 0)
    return Signature(found[1].decode(errors="replace"), found[2].decode(errors="replace"), int(found[3]))


def parse_message(data: bytes) -> str:
    return data.partition(b"\n\n")[2].decode(errors="replace")
