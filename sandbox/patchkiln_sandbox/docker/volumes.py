"""The volumes that outlive the process that made them: cached layers, and those that go with an image."""

import io
import posixpath
import tarfile
from typing import Any

from docker.errors import NotFound
from docker.types import Mount

from patchkiln_sandbox.api import ENV, HOME, REPO, UID, SandboxUnavailable
from patchkiln_sandbox.archive import EMPTY_FOLDER, archive
from patchkiln_sandbox.cache import MAIN, CacheEntry, LayerCache
from patchkiln_sandbox.docker.engine import INSTALLATION, Engine, engine_errors
from patchkiln_sandbox.storage import digest
from patchkiln_sandbox.supervised.shell import GITCONFIG, HOSTS, SUPERVISOR, TOOLS

ENTRY = "patchkiln.entry"  # the label that names a volume's cache entry
PROGRAM_FOLDERS = ("/usr", "/opt")
LARGEST_COPY = 2 << 30  # bytes of an image; the engine has to copy it within one request's time


class DockerVolumes:
    """The layer cache's VolumeDriver. The engine itself refuses to remove a volume that a container has."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def exists(self, volume: str) -> bool:
        with engine_errors("look for a layer"):
            try:
                labels = self._engine.api.inspect_volume(volume)["Labels"] or ()
            except NotFound:
                return False
        return ENTRY in labels  # mounting a removed volume makes an empty one of that name, without this label

    def remove(self, volume: str) -> bool:
        with engine_errors("remove a layer"):
            return self._engine.remove_volume(volume)

    def entries_by_volume(self) -> dict[str, str]:
        # One label only, since Podman lists the volumes that have any of several.
        label = f"{INSTALLATION}={self._engine.owner.installation}"
        with engine_errors("list its layers"):
            volumes = self._engine.api.volumes(filters={"label": label})["Volumes"] or []
        return {volume["Name"]: volume["Labels"][ENTRY] for volume in volumes if ENTRY in volume["Labels"]}


BLANK_UPPER = archive({"upper": EMPTY_FOLDER, "work": EMPTY_FOLDER}, mtime=0).getvalue()  # what an overlay needs


def ensure_tools_volume(engine: Engine, cache: LayerCache, image: str) -> CacheEntry:
    """The read-only volume that every sandbox on this image mounts at TOOLS.

    It holds the supervisor, execute-only copies of the image's `sh`, `tar` and `head`, four files for /etc, and an
    empty lowest layer.
    """

    def fill(entry: CacheEntry, _: list[CacheEntry]) -> None:
        about = engine.image(image)
        entry.volumes[MAIN] = engine.create_volume("tools", {ENTRY: entry.name})
        with engine.holding(image, entry.volume, TOOLS) as container:
            files = _files(engine, container, (about["Config"] or {}).get("Env") or [])
            folders = dict.fromkeys(("upper", f"upper/{REPO}", f"upper/{ENV}"), EMPTY_FOLDER)
            owned_by_root = archive(files, mtime=0, owner=0).getvalue()
            engine.api.put_archive(container, TOOLS, archive(folders, then=owned_by_root, mtime=0))
        entry.size = sum(len(content) for _, content in files.values())
        # Docker would make each VOLUME of the image a writable folder with no size limit. We mount a read-only volume
        # with the same files in its place.
        for mount_point in _mount_points(about):
            entry.volumes[mount_point] = engine.create_volume("tools", {ENTRY: entry.name})

    return cache.ensure(digest("tools", image, SUPERVISOR, GITCONFIG), (), fill)


def tools_mounts(engine: Engine, tools: CacheEntry, taken: set[str]) -> list[Mount]:
    """`taken` are the container's other mount points."""
    files = [
        Mount(f"/etc/{name}", f"{tools.volume.path}/{name}", "bind", read_only=True)
        for name in ("passwd", "group", "hosts", "gitconfig")
    ]
    image_volumes = [
        engine.mount(volume, path, fill=True) for path, volume in tools.volumes.items() if path not in {MAIN, *taken}
    ]
    return [engine.mount(tools.volume, TOOLS), *files, *image_volumes]


def ensure_image_copy(engine: Engine, cache: LayerCache, image: str) -> None:
    """Copy the image's programs into volumes, if the engine serves its images through FUSE.

    There every container reads each file anew, through a helper process. All share a volume's page cache.
    """

    def fill(entry: CacheEntry, _: list[CacheEntry]) -> None:
        for folder in PROGRAM_FOLDERS:
            entry.volumes[folder] = engine.create_volume("image", {ENTRY: entry.name})
        entry.volumes[MAIN], entry.size = entry.volumes.pop(PROGRAM_FOLDERS[0]), about["Size"]
        # The engine fills them as it creates the container.
        engine.remove_container(engine.create_container("loader", image, ["sh"], {"Mounts": _mounts(engine, entry)}))

    about = engine.image(image)
    # An image's own volume could not be mounted inside a read-only one.
    has_volume_there = any(path.startswith(PROGRAM_FOLDERS) for path in _mount_points(about))
    if engine.api.info()["Driver"] == "fuse-overlayfs" and about["Size"] <= LARGEST_COPY and not has_volume_there:
        cache.ensure(digest("image", image), (), fill)


def image_copy_mounts(engine: Engine, cache: LayerCache, image: str) -> list[Mount]:
    entry = cache.find(digest("image", image))
    return _mounts(engine, entry) if entry else []


def _mounts(engine: Engine, copy: CacheEntry) -> list[Mount]:
    return [engine.mount(volume, folder or PROGRAM_FOLDERS[0], fill=True) for folder, volume in copy.volumes.items()]


def _mount_points(about: dict[str, Any]) -> list[str]:
    """Of the image's own volumes."""
    return [posixpath.normpath(posixpath.join("/", path)) for path in (about["Config"] or {}).get("Volumes") or ()]


def _files(engine: Engine, container: str, env: list[str]) -> dict[str, tuple[int, bytes]]:
    def read(path: str) -> bytes:
        try:
            chunks, about = engine.api.get_archive(container, path)
        except NotFound:
            return b""
        with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as tar:
            member = tar.getmembers()[0]
            if about and member.issym():  # Podman gives every file a `linkTarget`
                return read(about["linkTarget"])
            content = tar.extractfile(member)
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
        "gitconfig": (0o444, GITCONFIG + read("/etc/gitconfig")),
        "passwd": (0o444, _with_entry(read("/etc/passwd"), f"kiln:x:{UID}:{UID}::{HOME}:/bin/sh")),
        "group": (0o444, _with_entry(read("/etc/group"), f"kiln:x:{UID}:")),
    }


def _with_entry(table: bytes, entry: str) -> bytes:
    """Add a line to /etc/passwd or /etc/group, in place of any line with the same name or id."""
    others = [
        line for line in table.splitlines() if not line.startswith(b"kiln:") and line.split(b":")[2:3] != [b"%d" % UID]
    ]
    return b"\n".join([*others, entry.encode(), b""])
