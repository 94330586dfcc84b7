"""The text of a commit object."""

import re
from typing import NamedTuple

from patchkiln.git.candidate import COMMITTER, TRAILER, Signature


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


def format_commit(tree: str, parent: str | None, author: Signature, committer: Signature, message: str) -> bytes:
    head = [f"tree {tree}", *([f"parent {parent}"] if parent else [])]
    head += [f"author {_identity(author)}", f"committer {_identity(committer)}"]
    body = message.replace("\0", "").removesuffix("\n")
    return "\n".join([*head, "", body, ""]).encode(errors="replace")


def _identity(who: Signature) -> str:
    """Drop what would end a field or begin another header."""
    name, email = (re.sub(r"[<>\x00-\x1f]", "", text).strip() for text in (who.name, who.email))
    return f"{name or COMMITTER[0]} <{email}> {max(who.time, 0)} +0000"
