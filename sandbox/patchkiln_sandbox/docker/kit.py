"""The kit: a read-only volume with what sandboxes on one image need besides the image."""

import io
import posixpath
import tarfile
from collections.abc import Callable

from docker.errors import NotFound
from docker.types import Mount

from patchkiln_sandbox.api import ENV, HOME, REPO, UID, SandboxUnavailable
from patchkiln_sandbox.docker.engine import Engine, Volume
from patchkiln_sandbox.docker.store import Entry, Store
from patchkiln_sandbox.storage import digest
from patchkiln_sandbox.supervised.layout import HOSTS, KIT, SUPERVISOR, archive

BLANK_UPPER = archive(("upper", "work"))


def ensure_kit(engine: Engine, store: Store, image: str) -> Entry:
    def fill(entry: Entry, new_volume: Callable[[], Volume]) -> None:
        config = engine.image(image)["Config"] or {}
        entry.volumes[""] = new_volume()
        with engine.holding(image, entry.volume, KIT) as container:
            files = _files(engine, container, config.get("Env") or [])
            engine.api.put_archive(container, KIT, archive(("upper", f"upper/{REPO}", f"upper/{ENV}"), files))
        entry.size = sum(len(content) for _, content in files.values())
        # Each VOLUME of the image would be a writable folder with no limit. Ours hold the same files, read-only.
        for path in config.get("Volumes") or ():
            entry.volumes[posixpath.normpath(posixpath.join("/", path))] = new_volume()

    return store.ensure(digest("kit", image, SUPERVISOR), "kit", fill)


def kit_mounts(engine: Engine, kit: Entry, taken: set[str]) -> list[Mount]:
    """`taken` are the container's other mount points."""
    files = [
        Mount(f"/etc/{name}", f"{kit.volume.path}/{name}", "bind", read_only=True)
        for name in ("passwd", "group", "hosts")
    ]
    covers = [engine.mount(volume, path, fill=True) for path, volume in kit.volumes.items() if path not in {"", *taken}]
    return [engine.mount(kit.volume, KIT), *files, *covers]


def _files(engine: Engine, container: str, env: list[str]) -> dict[str, tuple[int, bytes]]:
    def read(path: str) -> bytes:
        try:
            chunks, about = engine.api.get_archive(container, path)
        except NotFound:
            return b""
        data = b"".join(chunks)
        if about and about["linkTarget"]:
            return read(about["linkTarget"])
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            content = tar.extractfile(tar.getmembers()[0])
            return content.read() if content else b""

    path = next((setting[5:] for setting in env if setting.startswith("PATH=")), "")
    folders = dict.fromkeys(["/bin", "/usr/bin", *path.split(":")])
    programs = {
        name: next(filter(None, (read(f"{folder}/{name}") for folder in folders)), b"")
        for name in ("sh", "tar", "head")
    }
    if missing := [name for name in ("sh", "tar") if not programs[name]]:
        raise SandboxUnavailable(f"The image has no {' or '.join(missing)}. A sandbox's image needs `sh` and `tar`.")
    return {
        **{f"bin/{name}": (0o111, content) for name, content in programs.items()},
        "supervisor.sh": (0o444, SUPERVISOR),
        "blank.tar": (0o444, BLANK_UPPER),
        "hosts": (0o444, HOSTS),
        "passwd": (0o444, _with_entry(read("/etc/passwd"), f"kiln:x:{UID}:{UID}::{HOME}:/bin/sh")),
        "group": (0o444, _with_entry(read("/etc/group"), f"kiln:x:{UID}:")),
    }


def _with_entry(table: bytes, entry: str) -> bytes:
    """Ours takes the place of any with the same name or number."""
    others = [
        line for line in table.splitlines() if not line.startswith(b"kiln:") and line.split(b":")[2:3] != [b"%d" % UID]
    ]
    return b"\n".join([*others, entry.encode(), b""])
