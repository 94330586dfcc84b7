"""Writing a tar that GNU and busybox tar both unpack, whatever the names."""

import io
import os
import stat
import tarfile
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import IO, Self

from patchkiln_sandbox.api import UID

END = bytes(2 * tarfile.BLOCKSIZE)
EMPTY_FOLDER = (stat.S_IFDIR, b"")


@dataclass(frozen=True)
class Archive:
    """Writes tar members below `root`. `TarFile` is not used because it keeps every member in memory.

    A mode is an `st_mode`, as git's modes are too. The content of a link is its target.
    """

    out: IO[bytes]
    mtime: int
    root: str = ""
    owner: int = UID

    def inside(self, folder: str) -> Self:
        return replace(self, root=self._name(folder))

    def folder(self, path: str = "") -> None:
        self.stream(path, stat.S_IFDIR, 0, [])

    def file(self, path: str, data: bytes, mode: int = stat.S_IFREG | 0o644) -> None:
        self.stream(path, mode, len(data), [data])

    def stream(self, path: str, mode: int, size: int, chunks: Iterable[bytes]) -> None:
        member = tarfile.TarInfo(self._name(path))
        member.mode, member.mtime = stat.S_IMODE(mode) or 0o755, self.mtime
        member.uid = member.gid = self.owner
        if stat.S_ISDIR(mode):
            member.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(b"".join(chunks))
        else:
            member.size = size
        self.out.write(member.tobuf(tarfile.GNU_FORMAT))
        if member.isfile():
            self.out.writelines(chunks)
            self.out.write(bytes(-size % tarfile.BLOCKSIZE))

    def finish(self) -> None:
        self.out.write(END)

    def _name(self, path: str) -> str:
        return f"{self.root}/{path}" if self.root else path


def archive(
    files: Mapping[str, tuple[int, bytes]], then: bytes = END, mtime: float | None = None, owner: int = UID
) -> io.BytesIO:
    """A small tar of `files`, each a mode and a content, followed by the members of the tar `then`."""
    out = io.BytesIO()
    writer = Archive(out, int(time.time() if mtime is None else mtime), owner=owner)
    for path, (mode, content) in files.items():
        writer.file(path, content, mode)
    out.write(then or END)
    out.seek(0)
    return out
