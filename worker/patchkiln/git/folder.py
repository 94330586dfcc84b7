"""One tree object. Its records stay as git stores them, so a lookup or an edit does not pay for every entry."""

import os
import re
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from typing import Self

from patchkiln.tree import EXECUTABLE, FOLDER, REGULAR, Entry

# By the length of an id in hex. A record is "MODE NAME\0" and the raw id.
RECORD = {length: re.compile(rb"[^\0]+\0.{%d}" % (length // 2), re.DOTALL) for length in (40, 64)}
RUN = 32  # equal records are passed over this many at a time
REMEMBERED = 24  # lookups in each folder: every stage of a job asks for the same few names


class Folder(Mapping[str, Entry]):
    def __init__(self, records: list[bytes]) -> None:
        self._records = records
        self._looked_up: dict[str, Entry | None] = {}

    @classmethod
    def parse(cls, data: bytes, oid: str) -> Self:
        return cls(RECORD[len(oid)].findall(data))

    def to_bytes(self) -> bytes:
        return b"".join(self._records)

    def __getitem__(self, name: str) -> Entry:
        try:
            entry = self._looked_up[name]
        except KeyError:
            index = self._find(name)
            entry = None if index is None else _entry(self._records[index])
            if len(self._looked_up) < REMEMBERED:
                self._looked_up[name] = entry
        if entry is None:
            raise KeyError(name)
        return entry

    def __iter__(self) -> Iterator[str]:
        return map(_name, self._records)

    def __len__(self) -> int:
        return len(self._records)

    def edited(self, edits: Mapping[str, Entry | None]) -> "Folder":
        folder = Folder(self._records.copy())
        for name, entry in edits.items():
            if (index := folder._find(name)) is not None:
                del folder._records[index]
            if entry:
                record = b"%o %s\0%s" % (entry.mode, os.fsencode(name), bytes.fromhex(entry.oid))
                insort(folder._records, record, key=_order)
        return folder

    def compare(self, other: "Folder") -> tuple[dict[str, Entry], dict[str, Entry]]:
        """The entries that only this folder has, and those that only the other has."""
        ours, theirs = self._records, other._records
        gone, come = [], []
        i = j = 0
        while i < len(ours) and j < len(theirs):
            if ours[i] == theirs[j]:
                run = RUN if ours[i : i + RUN] == theirs[j : j + RUN] else 1
                i, j = i + run, j + run
            elif _order(ours[i]) <= _order(theirs[j]):
                gone.append(ours[i])
                i += 1
            else:
                come.append(theirs[j])
                j += 1
        return _entries(gone + ours[i:]), _entries(come + theirs[j:])

    def _find(self, name: str) -> int | None:
        raw = os.fsencode(name)
        for key in (raw, raw + b"/"):
            index = bisect_left(self._records, key, key=_order)
            if index < len(self._records) and _order(self._records[index]) == key:
                return index
        return None


def _name(record: bytes) -> str:
    return _order(record).removesuffix(b"/").decode(errors="surrogateescape")


def _order(record: bytes) -> bytes:
    """Git sorts a folder as if its name ended in a slash."""
    name = record[record.index(32) + 1 : record.index(0)]
    return name + b"/" if record.startswith((b"4", b"04")) else name


def _entry(record: bytes) -> Entry:
    mode = int(record[: record.index(32)], 8)
    if mode & 0o170000 == 0o100000:  # early versions of git stored other permissions too
        mode = EXECUTABLE if mode & 0o100 else REGULAR
    return Entry(mode, record[record.index(0) + 1 :].hex())


def _entries(records: list[bytes]) -> dict[str, Entry]:
    return {_name(record): _entry(record) for record in records}


EMPTY = Folder([])


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and entry.mode == FOLDER
