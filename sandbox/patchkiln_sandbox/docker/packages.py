"""Images with Debian packages added, built once through the setup network and kept by the engine."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from docker import APIClient
from docker.errors import ImageNotFound

from patchkiln_sandbox.api import REFUSALS, Egress, SandboxError, SandboxUnavailable, UnknownPackage
from patchkiln_sandbox.docker.egress import Route, open_egress, remove_container
from patchkiln_sandbox.docker.engine import engine_errors
from patchkiln_sandbox.owner import digest, locked

REPOSITORY = "patchkiln/packages"
LABEL = "patchkiln.packages"
BUILD_SECONDS = 1800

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


def with_packages(
    api: APIClient, image_id: str, packages: Sequence[str], egress: Egress, labels: dict[str, str]
) -> str:
    """The id of an image that is `image_id` with these packages.

    Raises UnknownPackage when the list is at fault, and SandboxError when the registry or the engine is.
    """
    names = sorted(set(packages))
    if not names:
        return image_id
    for name in names:
        if not _PACKAGE.fullmatch(name):
            raise UnknownPackage(f"system_packages: {name!r} is not the name of a Debian package")

    tag = digest(image_id, names)
    with engine_errors("add system packages"):
        if built := _find(api, tag):
            return built
        with locked(Path(tempfile.gettempdir(), f"patchkiln-packages-{os.getuid()}-{tag}")):
            if built := _find(api, tag):
                return built
            with open_egress(api, egress, labels) as route:
                return _build(api, image_id, names, tag, route, labels)


def _find(api: APIClient, tag: str) -> str | None:
    try:
        return str(api.inspect_image(f"{REPOSITORY}:{tag}")["Id"])  # type: ignore[no-untyped-call]
    except ImageNotFound:
        return None


def _build(api: APIClient, image_id: str, names: list[str], tag: str, route: Route, labels: dict[str, str]) -> str:
    host_config = api.create_host_config(
        network_mode=route.network_mode,
        mounts=route.mounts,
        cap_drop=["ALL"],
        cap_add=_CAPABILITIES,
        security_opt=["no-new-privileges"],
        mem_limit="2g",
        pids_limit=1024,
    )
    # A commit keeps the container's environment, so apt gets the proxy's in an exec. The sleep is its time limit.
    container = api.create_container(
        image_id,
        entrypoint=["sh", "-c", f"sleep {BUILD_SECONDS}"],
        user="0",
        labels=labels,
        host_config=host_config,
        use_config_proxy=False,
    )["Id"]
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

        parent = api.inspect_image(image_id)["Config"]  # type: ignore[no-untyped-call]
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
        return str(reply.json()["Id"])
    finally:
        remove_container(api, container)
