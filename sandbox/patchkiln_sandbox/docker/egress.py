"""The setup network: a way out for one sandbox, through squid alone.

    sandbox -> relay (loopback) -> unix socket in a volume -> squid -> the outside

The sandbox joins the relay's network namespace, which has loopback and nothing else. So there is no gateway, neighbour
or name server to keep it from, and the upstream proxy's password stays in squid's container.
"""

import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple

from docker import APIClient
from docker.errors import ImageNotFound
from docker.types import Mount

from patchkiln_sandbox.api import Egress, SandboxError, SandboxUnavailable
from patchkiln_sandbox.docker.egress_rules import CA_BUNDLE, SHARED, lists_loopback, needs_host_loopback, squid_config
from patchkiln_sandbox.docker.engine import Engine, Volume, engine_errors
from patchkiln_sandbox.docker.stream import AttachedShell
from patchkiln_sandbox.supervised.layout import archive

IMAGE = "patchkiln/proxy"
PORT = 31280
_MAX_REFUSALS = 64 << 20  # bytes in their log, which a sandbox could otherwise grow without end
# Ends the container with its command, or when our end of stdin closes, so that no proxy outlives a killed owner.
_LEASH = ["sh", "-c", 'trap exit TERM; ("$@"; kill 1) & read -r _', "sh"]

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "YARN_HTTP_PROXY", "YARN_HTTPS_PROXY")
_CA_VARIABLES = (
    "SSL_CERT_FILE",  # OpenSSL, uv and Go
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


class Route(NamedTuple):
    """What to add to a sandbox's container. Its host name and /etc/hosts come with the network."""

    network_mode: str
    env: dict[str, str]
    mounts: list[Mount]


@contextmanager
def open_egress(engine: Engine, egress: Egress) -> Iterator[Route]:
    """Run a proxy for as long as the block lasts. Remove the containers that use the route before it ends."""
    # An address of its own lets many proxies share the host's network.
    listen = f"{IPv4Address('127.1.0.0') + secrets.randbelow(1 << 23)}:{PORT}"
    files = {"squid.conf": squid_config(egress, listen).encode(), "private-ca.pem": _certificates(egress.ca_file)}
    outside = "host" if needs_host_loopback(egress) else "bridge"

    with ExitStack() as cleanup:
        with engine_errors("start the setup network"):
            volume = engine.create_volume("egress")
            cleanup.callback(engine.remove_volume, volume.name)
            proxy = _create(engine, ["patchkiln-proxy", listen], outside, volume, cleanup)
            engine.api.put_archive(proxy, "/etc/squid", archive(files={name: (0o644, files[name]) for name in files}))
            engine.api.start(proxy)
            relay = _create(engine, ["patchkiln-relay", str(PORT)], "none", volume, cleanup)
            engine.api.start(relay)
            _await_ready(engine.api, proxy)
            _await_ready(engine.api, relay)
        yield Route(f"container:{relay}", _environment(egress), [engine.mount(volume, SHARED)])


def _environment(egress: Egress) -> dict[str, str]:
    env = dict.fromkeys(_PROXY_VARIABLES, f"http://127.0.0.1:{PORT}")
    env |= dict.fromkeys(("no_proxy", "NO_PROXY"), "" if lists_loopback(egress) else "localhost,127.0.0.1,::1")
    if egress.ca_file:
        env |= dict.fromkeys(_CA_VARIABLES, CA_BUNDLE)
    return env


def _certificates(ca_file: str | None) -> bytes:
    """The certificates alone: a PEM file may hold its private key too."""
    if ca_file is None:
        return b""
    try:
        found = _CERTIFICATE.findall(Path(ca_file).read_bytes())
    except OSError as error:
        raise SandboxUnavailable(f"network.ca_file: cannot read {ca_file}: {error.strerror}") from error
    if not found:
        raise SandboxUnavailable(f"network.ca_file: {ca_file} holds no PEM certificate")
    return b"\n".join([*found, b""])


def _create(engine: Engine, command: list[str], network: str, volume: Volume, cleanup: ExitStack) -> str:
    host = {
        "NetworkMode": network,
        "Mounts": [engine.mount(volume, SHARED, writable=True, fill=True)],
        "ReadonlyRootfs": False,  # or the engine would not put squid's settings in
        "Memory": 512 << 20,
        "PidsLimit": 512,
        "Ulimits": [{"Name": "fsize", "Soft": _MAX_REFUSALS, "Hard": _MAX_REFUSALS}],
        "LogConfig": {"Type": "json-file", "Config": {"max-size": "1m"}},
    }
    try:
        container = engine.create_container("egress", IMAGE, [*_LEASH, *command], host)
    except ImageNotFound as error:
        raise SandboxUnavailable(f"`setup` needs the image {IMAGE}. Build it with `make images`.") from error
    cleanup.callback(engine.remove_container, container)
    cleanup.callback(AttachedShell(engine.api.attach_socket(container, {"stdin": 1, "stream": 1})).close)
    return container


def _await_ready(api: APIClient, container: str) -> None:
    """The image's scripts say that they are ready or exit, within a minute."""
    log = api.logs(container, stderr=False, stream=True, follow=True)
    try:
        if not any(b"ready" in chunk for chunk in log):
            # squid's own words are left out: it quotes the lines that it dislikes, password and all.
            raise SandboxError("The setup network's proxy ended as it started. Check the `network` settings.")
    finally:
        log.close()
