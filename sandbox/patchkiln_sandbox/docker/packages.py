"""Images with Debian packages added, built once through the setup network and kept by the engine."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from docker.errors import APIError, ImageNotFound, NotFound
from filelock import Timeout

from patchkiln_sandbox.api import REFUSALS, Egress, SandboxError, SandboxUnavailable, UnknownPackage
from patchkiln_sandbox.docker.egress import Route, open_egress
from patchkiln_sandbox.docker.engine import Engine, engine_errors
from patchkiln_sandbox.storage import digest, locked, write_atomically

REPOSITORY = "patchkiln/packages"
LABEL = "patchkiln.packages"
BUILD_SECONDS = 1800
UNUSED_SECONDS = 14 * 86400  # after which a sweep removes an image

# NAME[:ARCHITECTURE][=VERSION]. To apt, a last "-" would mean "remove".
_PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]+(:[a-z0-9-]+)?(=[A-Za-z0-9.+:~-]+)?(?<!-)")
_CAPABILITIES = ["AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETFCAP", "SETGID", "SETUID"]

_NO_APT, _UNKNOWN = 70, 71
# Pattern-Only stops apt from taking an unknown name with a dot in it for a regular expression.
_INSTALL = f"""
command -v apt-get > /dev/null || exit {_NO_APT}
export DEBIAN_FRONTEND=noninteractive
apt() {{
    apt-get -qq -o APT::Cmd::Pattern-Only=true -o APT::Update::Error-Mode=any -o Acquire::Retries=2 \\
        ${{SSL_CERT_FILE:+-o "Acquire::https::CAInfo=$SSL_CERT_FILE"}} --no-install-recommends "$@"
}}
run() {{
    apt update || exit 1
    apt install --simulate "$@" > /dev/null || exit {_UNKNOWN}
    apt install "$@" || exit 1
    apt clean && rm -rf /var/lib/apt/lists/*
}}
log=$(run "$@" 2>&1)
status=$?
printf '%s\\n' "$log" | tail -n 20
[ $status = 0 ] || sort -u {REFUSALS} | head -n 5
exit $status
"""


class PackageImages:
    """Each image has a marker file in `folder`, whose modification time is the image's last use."""

    def __init__(self, engine: Engine, folder: Path) -> None:
        self._engine = engine
        self._markers, self._locks = folder / "packages", folder / "locks"

    def ensure(self, image_id: str, packages: Sequence[str], egress: Egress) -> str:
        """The id of an image that is `image_id` with these packages.

        Raises UnknownPackage when the list is at fault, and SandboxError when the registry or the engine is.
        """
        names = sorted(set(packages))
        for name in names:
            if not _PACKAGE.fullmatch(name):
                raise UnknownPackage(f"system_packages: {name!r} is not the name of a Debian package")

        tag = digest(image_id, names)
        with engine_errors("add system packages"), locked(self._locks / tag):
            write_atomically(self._markers / tag, " ".join(names))
            with suppress(ImageNotFound):
                return str(self._engine.image(f"{REPOSITORY}:{tag}")["Id"])
            with open_egress(self._engine, egress) as route:
                return _build(self._engine, image_id, names, tag, route)

    def remove_unused(self) -> None:
        """The engine refuses to remove an image that a container has, so that one waits for a later sweep."""
        for marker in self._markers.glob("[!.]*"):
            with suppress(APIError, Timeout, FileNotFoundError), locked(self._locks / marker.name, wait=False):
                if time.time() - marker.stat().st_mtime > UNUSED_SECONDS:
                    with suppress(NotFound):
                        self._engine.api.remove_image(f"{REPOSITORY}:{marker.name}")
                    marker.unlink()


def _build(engine: Engine, image_id: str, names: list[str], tag: str, route: Route) -> str:
    api = engine.api
    host = {
        "NetworkMode": route.network_mode,
        "Mounts": route.mounts,
        "CapAdd": _CAPABILITIES,
        "ReadonlyRootfs": False,
        "Memory": 2 << 30,
        "PidsLimit": 1024,
    }
    # A commit keeps the container's environment, so apt gets the proxy's in an exec. The sleep is its time limit.
    sleep = ["sh", "-c", f"sleep {BUILD_SECONDS}"]
    container = engine.create_container("packages", image_id, sleep, host, User="0", WorkingDir="")
    try:
        api.start(container)
        install = api.exec_create(container, ["sh", "-c", _INSTALL, "sh", *names], environment=route.env)
        log = api.exec_start(install["Id"]).decode(errors="replace").strip()
        status = api.exec_inspect(install["Id"])["ExitCode"]
        if status == _NO_APT:
            raise SandboxUnavailable("system_packages needs an image that has apt-get, such as patchkiln/base")
        if status == _UNKNOWN:
            raise UnknownPackage(f"system_packages cannot be installed:\n{log}")
        if status != 0:
            raise SandboxError(f"system_packages could not be fetched and installed:\n{log or 'apt was stopped'}")

        parent = engine.image(image_id)["Config"]
        config = {
            "Entrypoint": parent.get("Entrypoint") or [],
            "User": parent.get("User"),
            "Cmd": parent.get("Cmd") or [],
            "Labels": {LABEL: " ".join(names)},
        }
        # Not api.commit(), whose time-out is the client's: a large layer takes minutes.
        target = {"container": container, "repo": REPOSITORY, "tag": tag}
        reply = api.post(f"{api.base_url}/v{api.api_version}/commit", params=target, json=config, timeout=BUILD_SECONDS)
        reply.raise_for_status()
        return str(engine.image(reply.json()["Id"])["Id"])  # Podman's reply lacks the "sha256:"
    finally:
        engine.remove_container(container)
