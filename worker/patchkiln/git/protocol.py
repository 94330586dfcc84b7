"""The two requests of git's wire protocol that we make ourselves, because git's commands get every ref with them.

`git ls-remote` filters on the client, and `git push` begins with a list of all refs. See gitprotocol-v2(5) and
gitprotocol-pack(5).
"""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from patchkiln.git.formats import object_format
from patchkiln.git.refs import RefUpdate

Listing = tuple[str | None, dict[str, str]]  # the branch that HEAD names, and each ref's id

# The packets that have no content.
FLUSH, DELIMITER, RESPONSE_END = b"0000", b"0001", b"0002"


def listing_request(prefixes: Sequence[str], hash_name: str) -> bytes:
    command = ["command=ls-refs", *_format_capability(hash_name)]
    arguments = ["symrefs", *(f"ref-prefix {prefix}" for prefix in ("HEAD", *prefixes))]
    return _framed(command) + DELIMITER + _framed(arguments) + FLUSH


def read_listing(stream: IO[bytes]) -> Listing:
    """Raises ValueError or EOFError if it is not a whole listing."""
    head = None
    refs: dict[str, str] = {}
    for packet in read_packets(stream):
        oid, name, *attributes = packet.split(" ")
        if oid == "ERR":
            raise ValueError("the server reports an error")
        if name == "HEAD":
            head = dict(attribute.split(":", 1) for attribute in attributes).get("symref-target")
            refs |= {head: oid} if head else {}
        else:
            refs[name] = oid
    return head, refs


def push_request(updates: Sequence[RefUpdate], pack: bytes, *, atomic: bool) -> bytes:
    """The server compares each ref with the old id, so this is a compare-and-swap."""
    like = updates[0].new
    assert like
    lines = [f"{old or '0' * len(like)} {new} {ref}" for ref, old, new in updates]
    lines[0] += "\0" + " ".join(["report-status", *["atomic"] * atomic, *_format_capability(object_format(like))])
    return _framed(lines) + FLUSH + pack


def was_accepted(report: bytes, updates: Sequence[RefUpdate]) -> bool:
    """Raises ValueError or EOFError if it is not a whole report."""
    return set(read_packets(io.BytesIO(report))) == {"unpack ok", *(f"ok {update.ref}" for update in updates)}


def read_packets(stream: IO[bytes]) -> Iterator[str]:
    """The lines up to the next flush. Raises ValueError or EOFError if they are cut short."""
    while (head := stream.read(4)) != FLUSH:
        size = int(head, 16) - 4
        if size < 0 or len(packet := stream.read(size)) != size:
            raise EOFError
        yield os.fsdecode(packet.removesuffix(b"\n"))


def _framed(lines: Iterable[str]) -> bytes:
    return b"".join(b"%04x%s\n" % (len(line) + 5, line) for line in map(os.fsencode, lines))


def _format_capability(hash_name: str) -> list[str]:
    """SHA-1 is the default, and an old server does not know the word."""
    return [] if hash_name == "sha1" else [f"object-format={hash_name}"]
