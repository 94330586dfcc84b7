"""What the supervisor's survey of an upper layer says has changed."""

import os
import posixpath

INODE = (1 << 48) - 1  # the overlay puts a lower layer's number in the bits above


def changed_paths(survey: bytes) -> set[str]:
    """Every name in the upper layer, less the folders through which the same lower folder still shows.

    A replaced or renamed folder is marked only by attributes that need privileges to read. Its inode gives it away:
    a folder that was merely written in keeps that of the lower layer. With no inodes to go by, it is in doubt.
    """
    changed: set[str] = set()
    merged = {"."}
    for record in os.fsdecode(survey).split("\0")[:-1]:
        if not record.startswith("/"):
            changed.add(record)
            continue
        _, inodes, folder = record.split("/", 2)
        if posixpath.dirname(folder) in merged and _is_merged([int(inode) for inode in inodes.split()]):
            changed.discard(folder)
            merged.add(folder)
    return {path.removeprefix("./") for path in changed}


def _is_merged(inodes: list[int]) -> bool:
    return len(inodes) == 2 and inodes[0] > INODE and inodes[0] & INODE == inodes[1]
