"""What a sandbox sees of the host, in place of an image."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from patchkiln_sandbox.api import HOME, UID, SandboxUnavailable
from patchkiln_sandbox.storage import digest
from patchkiln_sandbox.supervised.layout import HOSTS, KIT, SUPERVISOR

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32")
# Of /etc, only what programs need in order to run. The rest may hold secrets.
ETC = (
    *("alternatives", "ld.so.cache", "ld-musl-*", "localtime", "os-release", "debian_version"),
    *("protocols", "services", "mime.types", "fonts", "terminfo", "ssl/certs", "java-*", "python3*", "perl"),
)
PRIVATE = ("/usr/src", "/usr/local/src", "/usr/local/etc")  # where people keep checkouts and settings
INSTALLED = ("/usr/bin", "/usr/local/bin", "/etc/ld.so.cache", "/var/lib/dpkg/status")  # an install dates one of these
PACKAGES = {"bwrap": "bubblewrap", "tar": "tar"} | dict.fromkeys(
    ("nsenter", "prlimit", "setpriv", "setsid", "unshare"), "util-linux"
)


def program(name: str) -> str:
    """Only bwrap may come from the caller's PATH. The others run where that is out of sight."""
    found = shutil.which(name, path=None if name == "bwrap" else PATH)
    if found is None:
        package = PACKAGES.get(name, "coreutils")
        raise SandboxUnavailable(f"There is no {name}. Install it, on Debian with `sudo apt-get install {package}`.")
    return found


def identity() -> str:
    times = []
    for path in INSTALLED:
        with suppress(OSError):
            times.append(Path(path).stat().st_mtime_ns)
    return f"host:{digest(os.uname().machine, times)}"


def mounts(data_dir: Path) -> list[str]:
    """Options for bwrap."""
    options = ["--perms", "0755", "--dir", "/etc", "--perms", "0755", "--dir", "/etc/ssl"]
    for path in (Path("/", name) for name in SYSTEM):
        if path.is_symlink():
            options += ["--symlink", str(path.readlink()), str(path)]
        elif path.is_dir():
            options += ["--ro-bind", str(path), str(path)]
    for path in (path for pattern in ETC for path in Path("/etc").glob(pattern)):
        options += ["--ro-bind-try", str(path), str(path)]
    private = {Path(path).resolve() for path in (*PRIVATE, os.environ.get("HOME", "/home"), data_dir)}
    private -= {Path(path) for path in ("/", "/usr", *PATH.split(":"))}  # the homes of some system accounts
    for path in sorted(private):
        if path.is_relative_to("/usr") and path.is_dir() and private.isdisjoint(path.parents):
            options += ["--tmpfs", str(path), "--remount-ro", str(path)]
    return options


def files() -> dict[str, tuple[int, bytes]]:
    """The mode and content of each file that is made for a sandbox."""
    return {
        **{f"{KIT}/bin/{name}": (0o111, Path(program(name)).read_bytes()) for name in ("sh", "tar", "head")},
        f"{KIT}/supervisor.sh": (0o444, SUPERVISOR),
        "/etc/hosts": (0o444, HOSTS),
        "/etc/nsswitch.conf": (0o444, b"hosts: files\n"),
        "/etc/passwd": (0o444, f"root:x:0:0::/:/bin/sh\nkiln:x:{UID}:{UID}::{HOME}:/bin/sh\n".encode()),
        "/etc/group": (0o444, f"root:x:0:\nkiln:x:{UID}:\n".encode()),
    }
