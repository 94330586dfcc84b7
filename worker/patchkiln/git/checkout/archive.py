"""Writing a tar that GNU and busybox tar both unpack, whatever the names."""

import os
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import IO, Self

from patchkiln.errors import Fault
from patchkiln.git.trees import is_storable
from patchkiln.tree import EXECUTABLE, LINK, REGULAR
from patchkiln_sandbox.api import UID

CHUNK = 1 << 20


@dataclass(frozen=True)
class Archive:
    """One folder of a tar under way. `TarFile` is not used because it remembers every member."""

    out: IO[bytes]
    mtime: int
    root: str

    def inside(self, folder: str) -> Self:
        return replace(self, root=f"{self.root}/{folder}")

    def folder(self, path: str = "") -> None:
        self._header(path, tarfile.DIRTYPE, 0o755)

    def file(self, path: str, data: bytes, mode: int = REGULAR) -> None:
        self.stream(path, mode, len(data), [data])

    def stream(self, path: str, mode: int, size: int, chunks: Iterable[bytes]) -> None:
        """Add a file or link, given its git mode."""
        if mode == LINK:
            self._header(path, tarfile.SYMTYPE, 0o777, target=os.fsdecode(b"".join(chunks)))
            return
        self._header(path, tarfile.REGTYPE, 0o755 if mode == EXECUTABLE else 0o644, size)
        for chunk in chunks:
            self.out.write(chunk)
        self.out.write(bytes(-size % tarfile.BLOCKSIZE))

    def finish(self) -> None:
        self.out.write(bytes(2 * tarfile.BLOCKSIZE))

    def _header(self, path: str, kind: bytes, mode: int, size: int = 0, target: str = "") -> None:
        member = tarfile.TarInfo(f"{self.root}/{path}")
        member.type, member.mode, member.size, member.linkname = kind, mode, size, target
        member.mtime, member.uid, member.gid = self.mtime, UID, UID
        self.out.write(member.tobuf(tarfile.GNU_FORMAT))


def chunks(stream: IO[bytes], size: int) -> Iterable[bytes]:
    """Exactly the next `size` bytes."""
    while size:
        chunk = stream.read(min(size, CHUNK))
        if not chunk:
            raise Fault("A file ended early while the repository was being copied.")
        size -= len(chunk)
        yield chunk


def check_path(path: str) -> None:
    """Refuse what git refuses to check out. Anyone who can push can put such a name in a tree."""
    if not is_storable(path):
        raise Fault(f"The commit holds {path!r}, which git does not allow in a checkout.", lasting=True)
