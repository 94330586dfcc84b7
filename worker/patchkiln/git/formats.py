"""The git file formats that we write ourselves, because git's own commands cost too much for them.

- Trees. `git mktree` parses and looks up every entry of a folder. To change one file among 5,000 it takes 60 ms,
  where editing the stored records takes 1 ms.
- A job's pack. `git pack-objects` needs a new process and files on disk: 3 to 8 ms, against 1 ms at most.
- A snapshot's index. Git records sizes and times only from files on its own disk, and we stream the files into a tar.
  Without them, git would read every file of the repository again in each sandbox.
"""

import hashlib
import os
import re
import struct
import zlib
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple, Self

from patchkiln.tree import EXECUTABLE, FOLDER, REGULAR, Entry

# A tree's record is "MODE NAME\0" and the raw id. The key is the length of an id in hex.
RECORD = {length: re.compile(rb"[^\0]+\0.{%d}" % (length // 2), re.DOTALL) for length in (40, 64)}
REMEMBERED_LOOKUPS = 24  # for each folder: every stage of a job asks for the same few names
PACK_KINDS = {"commit": 1, "tree": 2, "blob": 3, "tag": 4}


class GitObject(NamedTuple):
    kind: str
    data: bytes
    oid: str


def object_format(oid: str) -> str:
    """The name of the hash function that made this id."""
    return "sha1" if len(oid) == 40 else "sha256"


def object_header(kind: str, data: bytes) -> bytes:
    return f"{kind} {len(data)}\0".encode()


def new_object(kind: str, data: bytes, *, like: str) -> GitObject:
    """Name an object with the hash function that made the id `like`."""
    digest = hashlib.new(object_format(like), object_header(kind, data))
    digest.update(data)
    return GitObject(kind, data, digest.hexdigest())


class Folder(Mapping[str, Entry]):
    """One tree object. Its records stay as git stores them, so a lookup or an edit does not parse every entry."""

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
            if len(self._looked_up) < REMEMBERED_LOOKUPS:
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


EMPTY = Folder([])


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and entry.mode == FOLDER


def pack_files(objects: Iterable[GitObject], algorithm: str) -> dict[str, bytes]:
    """A pack and its index, by file name, as gitformat-pack(5) defines them."""
    records = {item.oid: _pack_record(item) for item in objects}
    oids = sorted(records)
    header = struct.pack(">4sII", b"PACK", 2, len(oids))
    pack = _with_checksum([header, *(records[oid] for oid in oids)], algorithm)
    checksum = pack[-hashlib.new(algorithm).digest_size :]

    by_first_byte = [0] * 256
    for oid in oids:
        by_first_byte[int(oid[:2], 16)] += 1
    offsets = list(accumulate((len(records[oid]) for oid in oids), initial=len(header)))[:-1]
    index = [
        struct.pack(">4sI256I", b"\xfftOc", 2, *accumulate(by_first_byte)),
        bytes.fromhex("".join(oids)),
        struct.pack(f">{2 * len(oids)}I", *(zlib.crc32(records[oid]) for oid in oids), *offsets),
        checksum,
    ]
    return {f"pack-{checksum.hex()}.pack": pack, f"pack-{checksum.hex()}.idx": _with_checksum(index, algorithm)}


def _pack_record(item: GitObject) -> bytes:
    header = bytearray([PACK_KINDS[item.kind] << 4 | len(item.data) & 15])
    size = len(item.data) >> 4
    while size:
        header[-1] |= 128
        header.append(size & 127)
        size >>= 7
    # Not compressed, because the pack lives for one job and is seldom read.
    return bytes(header) + zlib.compress(item.data, 0)


def index_file(files: list[tuple[str, Entry, int]], mtime: int, algorithm: str) -> bytes:
    """An index as gitformat-index(5) defines it. `files` are (path, entry, size in the work tree), in tree order."""
    parts = [struct.pack(">4sII", b"DIRC", 2, len(files))]
    for path, entry, size in files:
        name = os.fsencode(path)
        status = struct.pack(">8xI12xI8xI", mtime, entry.mode, size & 0xFFFFFFFF)
        record = status + bytes.fromhex(entry.oid) + struct.pack(">H", min(len(name), 0xFFF)) + name
        parts.append(record + bytes(8 - len(record) % 8))
    return _with_checksum(parts, algorithm)


def _with_checksum(parts: Iterable[bytes], algorithm: str) -> bytes:
    body = b"".join(parts)
    return body + hashlib.new(algorithm, body).digest()
