"""A candidate as Redis keeps it: as a delta against its parent, so that its size follows the edits and not the files.

The first line is JSON. The rest is the whole candidate as a Zstandard frame, whose prefix is the parent's version of
the files that the first line names. Whoever rebuilds a candidate needs its parent anyway.
"""

import json
from functools import cached_property
from typing import Any, Self

from patchkiln.errors import Fault
from patchkiln.git.commit import Candidate
from patchkiln.tree import EXECUTABLE, REGULAR, Tree

DELTA = 3  # formats 1 and 2 hold whole files, and are what `Candidate.to_bytes` writes
_WINDOW_LOG = 30  # a match may lie up to 1 GiB back. Zstandard narrows this to the size of its input.


class StoredCandidate:
    def __init__(self, data: bytes) -> None:
        self._data = data

    @classmethod
    def pack(cls, candidate: Candidate, parent: Tree) -> Self:
        import pyzstd  # callers and `patchkiln run` store no candidate, and do not pay for this

        changes = candidate.changes
        old = [path for path in changes if (entry := parent.entry(path)) and entry.mode in (REGULAR, EXECUTABLE)]
        kept = [path for path in old if changes[path]]
        # A deleted file is of use only if it may have moved to a new path.
        bases = old if len(kept) < sum(map(bool, changes.values())) else kept
        head = {"format": DELTA, "parent": candidate.parent, "message": candidate.message, "bases": bases}
        line = json.dumps(head).encode() + b"\n"
        options: dict[Any, int] = {
            pyzstd.CParameter.windowLog: _WINDOW_LOG,
            pyzstd.CParameter.enableLongDistanceMatching: 1,
            pyzstd.CParameter.checksumFlag: 1,
        }
        return cls(line + pyzstd.compress(candidate.to_bytes(), options, _prefix(line, bases, parent)))

    def unpack(self, parent: Tree) -> Candidate:
        if self._head["format"] < DELTA:
            return Candidate.from_bytes(self._data)
        import pyzstd

        prefix = _prefix(self._line, self._head["bases"], parent)
        options: dict[Any, int] = {pyzstd.DParameter.windowLogMax: _WINDOW_LOG}
        return Candidate.from_bytes(pyzstd.decompress(self._data[len(self._line) :], prefix, options))

    def to_bytes(self) -> bytes:
        return self._data

    @property
    def parent(self) -> str:
        return str(self._head["parent"])

    @property
    def message(self) -> str:
        return str(self._head["message"])

    @property
    def _line(self) -> bytes:
        return self._data[: self._data.index(b"\n") + 1]

    @cached_property
    def _head(self) -> dict[str, Any]:
        head: dict[str, Any] = json.loads(self._line)
        if head["format"] > DELTA:
            raise Fault(f"this worker reads candidates up to format {DELTA}, not {head['format']}")
        return head


def _prefix(line: bytes, bases: list[str], parent: Tree) -> Any:
    import pyzstd

    return pyzstd.ZstdDict(b"".join([line, *map(parent.read, bases)]), is_raw=True).as_prefix
