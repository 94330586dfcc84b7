"""Git's pack and index files, as gitformat-pack(5) and gitformat-index(5) define them.

Git would write a pack only in a process of its own, and an index only from files on its own disk.
"""

import hashlib
import os
import struct
import zlib
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

from patchkiln.tree import Entry

KINDS = {"commit": 1, "tree": 2, "blob": 3, "tag": 4}


class Packed(NamedTuple):
    """One object as a pack holds it."""

    data: bytes
    crc: int


def object_format(oid: str) -> str:
    return "sha1" if len(oid) == 40 else "sha256"


def packed(kind: str, content: bytes) -> Packed:
    header = bytearray([KINDS[kind] << 4 | len(content) & 15])
    size = len(content) >> 4
    while size:
        header[-1] |= 128
        header.append(size & 127)
        size >>= 7
    # Stored, not compressed: the pack lives for one job and seldom is read.
    data = bytes(header) + zlib.compress(content, 0)
    return Packed(data, zlib.crc32(data))


def pack_files(objects: Mapping[str, Packed], algorithm: str) -> dict[str, bytes]:
    """A pack and its index, by file name."""
    oids = sorted(objects)
    header = struct.pack(">4sII", b"PACK", 2, len(oids))
    pack = _sealed([header, *(objects[oid].data for oid in oids)], algorithm)
    checksum = pack[-hashlib.new(algorithm).digest_size :]

    by_first_byte = [0] * 256
    for oid in oids:
        by_first_byte[int(oid[:2], 16)] += 1
    offsets = list(accumulate((len(objects[oid].data) for oid in oids), initial=len(header)))[:-1]
    index = [
        struct.pack(">4sI256I", b"\xfftOc", 2, *accumulate(by_first_byte)),
        bytes.fromhex("".join(oids)),
        struct.pack(f">{2 * len(oids)}I", *(objects[oid].crc for oid in oids), *offsets),
        checksum,
    ]
    return {f"pack-{checksum.hex()}.pack": pack, f"pack-{checksum.hex()}.idx": _sealed(index, algorithm)}


def index_file(files: list[tuple[str, Entry, int]], mtime: int, algorithm: str) -> bytes:
    """An index of (path, entry, size in the work tree), in tree order, so that git need not read those files."""
    parts = [struct.pack(">4sII", b"DIRC", 2, len(files))]
    for path, entry, size in files:
        name = os.fsencode(path)
        status = struct.pack(">8xI12xI8xI", mtime, entry.mode, size & 0xFFFFFFFF)
        record = status + bytes.fromhex(entry.oid) + struct.pack(">H", min(len(name), 0xFFF)) + name
        parts.append(record + bytes(8 - len(record) % 8))
    return _sealed(parts, algorithm)


def _sealed(parts: Iterable[bytes], algorithm: str) -> bytes:
    body = b"".join(parts)
    return body + hashlib.new(algorithm, body).digest()
