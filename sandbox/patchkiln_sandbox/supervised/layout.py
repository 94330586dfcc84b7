"""What the supervisor expects to find in a sandbox, and where."""

import io
import tarfile
from importlib import resources

from patchkiln_sandbox.api import UID

KIT = "/.patchkiln/kit"  # the supervisor and its programs; its `upper` is the lowest layer
LAYERS = "/.patchkiln/layers"  # numbered from the highest down
SCRATCH = "/.patchkiln/scratch"  # holds the overlay's `upper` and `work`
SUPERVISOR = resources.files(__package__).joinpath("supervisor.sh").read_bytes()
HOSTNAME = "kiln"
HOSTS = f"127.0.0.1 localhost {HOSTNAME}\n::1 ip6-localhost ip6-loopback\n".encode()


def room_for_copy(size: int) -> int:
    """A tmpfs rounds each file up to a page, which about doubles a tree of small files."""
    return 2 * size


def archive(folders: tuple[str, ...] = (), files: dict[str, tuple[int, bytes]] | None = None) -> bytes:
    """The folders belong to the sandbox's user, and the files to root."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        for name in folders:
            member = tarfile.TarInfo(name)
            member.type, member.mode, member.uid, member.gid = tarfile.DIRTYPE, 0o755, UID, UID
            tar.addfile(member)
        for name, (mode, content) in (files or {}).items():
            member = tarfile.TarInfo(name)
            member.mode, member.size = mode, len(content)
            tar.addfile(member, io.BytesIO(content))
    return out.getvalue()
