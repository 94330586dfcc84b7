"""Writing a tar that GNU and busybox tar both unpack, whatever the names."""

from collections.abc import Iterable
from typing import IO

from patchkiln.errors import Fault
from patchkiln.git.trees import is_storable

CHUNK = 1 << 20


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
