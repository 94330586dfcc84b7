"""Small tars to write into a sandbox."""

import io
import os
import tarfile
import time
from collections.abc import Mapping

from patchkiln.tree import FOLDER, LINK, File
from patchkiln_sandbox.api import UID

END = bytes(2 * tarfile.BLOCKSIZE)
EMPTY_FOLDER = File(FOLDER, b"")


def archive(files: Mapping[str, File], then: bytes = END, mtime: float | None = None) -> io.BytesIO:
    """A tar of `files`, named from the sandbox's root, and after them the members of the tar `then`."""
    blocks = []
    for name, file in files.items():
        member = tarfile.TarInfo(name)
        member.uid = member.gid = UID
        member.mtime = int(mtime or time.time())
        member.mode = file.mode & 0o777 or 0o755
        content = b""
        if file.mode == FOLDER:
            member.type = tarfile.DIRTYPE
        elif file.mode == LINK:
            member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(file.data)
        else:
            member.size, content = len(file.data), file.data
        blocks += [member.tobuf(tarfile.GNU_FORMAT), content, bytes(-len(content) % tarfile.BLOCKSIZE)]
    return io.BytesIO(b"".join([*blocks, then or END]))
