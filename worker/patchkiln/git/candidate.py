"""A commit as a value, from which any machine rebuilds the same commit id."""

import json
from dataclasses import dataclass
from typing import NamedTuple, Self

from patchkiln.errors import Fault
from patchkiln.tree import Changes, File

COMMITTER = ("Patchkiln", "patchkiln@localhost")
TRAILER = "Patchkiln-Job"
FORMAT = 1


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
