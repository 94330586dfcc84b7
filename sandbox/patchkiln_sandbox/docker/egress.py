"""The setup network: one sandbox's only way out, which is through a squid proxy.

    sandbox -> relay (loopback) -> unix socket in a volume -> squid -> the outside

The sandbox joins the relay's network namespace, which has only loopback. So it can reach no gateway, other container
or name server, and the upstream proxy's password stays in squid's container.

The first half of this file runs the proxy. The second turns the operator's settings into squid's configuration.
"""

import posixpath
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from docker import APIClient
from docker.types import Mount

from patchkiln_sandbox.api import REFUSALS, Egress, SandboxError, SandboxUnavailable
from patchkiln_sandbox.archive import archive
from patchkiln_sandbox.cache import Volume
from patchkiln_sandbox.docker.engine import AttachedShell, Engine, engine_errors
from patchkiln_sandbox.docker.images import CERTIFICATE, Images

PORT = 31280
_MAX_REFUSALS = 64 << 20  # bytes in their log, which a sandbox could otherwise grow without end
# Ends the container with its command, or when our end of stdin closes, so that no proxy outlives a killed owner.
_WATCHDOG = ["sh", "-c", 'trap exit TERM; ("$@"; kill 1) & read -r _', "sh"]
# squid keeps only a name's last address in a hosts file. For `localhost` that is often ::1, where few servers listen.
_START_PROXY = r'''sed -E '/^::1\s/s/\slocalhost(\s|$)/ /' /etc/hosts >/tmp/hosts && exec patchkiln-proxy "$0"'''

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
    files = {
        "squid.conf": (0o644, squid_config(egress, listen).encode()),
        "private-ca.pem": (0o644, _certificates(egress.ca_file)),
    }
    outside = "host" if needs_host_loopback(egress) else "bridge"
    image = Images(engine.api, engine.owner.data_dir).ensure("proxy")

    with ExitStack() as cleanup:
        with engine_errors("start the setup network"):
            volume = engine.create_volume("egress")
            cleanup.callback(engine.remove_volume, volume.name)
            proxy = _create(engine, image, ["sh", "-c", _START_PROXY, listen], outside, volume, cleanup)
            engine.api.put_archive(proxy, "/etc/squid", archive(files, owner=0))
            engine.api.start(proxy)
            relay = _create(engine, image, ["patchkiln-relay", str(PORT)], "none", volume, cleanup)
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
    """Only the certificates, since a PEM file may hold a private key too."""
    if ca_file is None:
        return b""
    try:
        found = CERTIFICATE.findall(Path(ca_file).read_bytes())
    except OSError as error:
        raise SandboxUnavailable(f"network.ca_file: cannot read {ca_file}: {error.strerror}") from error
    if not found:
        raise SandboxUnavailable(f"network.ca_file: {ca_file} holds no PEM certificate")
    return b"\n".join([*found, b""])


def _create(engine: Engine, image: str, command: list[str], network: str, volume: Volume, cleanup: ExitStack) -> str:
    host = {
        "NetworkMode": network,
        "Mounts": [engine.mount(volume, SHARED, writable=True, fill=True)],
        "ReadonlyRootfs": False,  # or the engine would not put squid's settings in
        "Memory": 512 << 20,
        "PidsLimit": 512,
        "Ulimits": [{"Name": "fsize", "Soft": _MAX_REFUSALS, "Hard": _MAX_REFUSALS}],
        "LogConfig": {"Type": "json-file", "Config": {"max-size": "1m"}},
    }
    container = engine.create_container("egress", image, [*_WATCHDOG, *command], host)
    cleanup.callback(engine.remove_container, container)
    cleanup.callback(AttachedShell(engine.api.attach_socket(container, {"stdin": 1, "stream": 1})).close)
    return container


def _await_ready(api: APIClient, container: str) -> None:
    """Within a minute, each of the image's scripts either prints `ready` or exits."""
    log = api.logs(container, stderr=False, stream=True, follow=True)
    try:
        if not any(b"ready" in chunk for chunk in log):
            # Leave out squid's message. It quotes the bad line of its configuration, which may hold a password.
            raise SandboxError("The setup network's proxy ended as it started. Check the `network` settings.")
    finally:
        log.close()


Network = IPv4Network | IPv6Network

SHARED = posixpath.dirname(REFUSALS)
CA_BUNDLE = f"{SHARED}/ca.pem"

_LOOPBACK = [ip_network("127.0.0.0/8"), ip_network("::1")]
_NOT_PUBLIC_V4 = [
    IPv4Network(text)
    for text in (
        "0.0.0.0/8",  # "this host"
        "10.0.0.0/8",
        "100.64.0.0/10",  # carrier-grade NAT, and many VPNs
        "127.0.0.0/8",
        "168.63.129.16/32",  # Azure's host services
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "224.0.0.0/3",  # multicast and reserved
    )
]
# squid reads ::ffff:a.b.c.d as a.b.c.d, so mapped addresses need no rules of their own.
NOT_PUBLIC: list[Network] = [
    *_NOT_PUBLIC_V4,
    *(IPv6Network(f"64:ff9b::{net.network_address}/{96 + net.prefixlen}") for net in _NOT_PUBLIC_V4),  # NAT64
    *map(IPv6Network, ("::/96", "64:ff9b:1::/48", "2001::/32", "2002::/16")),  # loopback, and embedded IPv4
    *map(IPv6Network, ("fc00::/7", "fe80::/10", "fec0::/10", "ff00::/8")),
]

_HOST = re.compile(r"(\*?\.)?([a-z0-9_-]+(?:\.[a-z0-9_-]+)*)\.?", re.IGNORECASE | re.ASCII)

_SETTINGS = f"""\
visible_hostname patchkiln-proxy
pid_filename none
hosts_file /tmp/hosts
umask 022
acl needs_domains annotate_transaction setting=domains
acl needs_private annotate_transaction setting=private
acl needs_setting note setting
logformat refusal The setup network refused %.255>rd. The operator can allow it in [network] %{{setting}}note.
access_log stdio:{REFUSALS} logformat=refusal needs_setting
cache_log /dev/null
netdb_filename none
pinger_enable off
digest_generation off
cache deny all
cache_mem 0
max_filedescriptors 1024
connect_timeout 20 seconds
forwarded_for delete
httpd_suppress_version_string on
email_err_data off
acl web_port port 80 443
acl web_protocol proto HTTP HTTPS
acl echo method TRACE
http_access deny manager
http_access deny echo
http_access deny !CONNECT !web_protocol
"""  # TRACE is refused because its reply would quote the upstream proxy's password.


@dataclass(frozen=True)
class Hosts:
    """One of the operator's lists, split by kind."""

    patterns: list[str]  # regular expressions for names
    networks: list[Network]

    @classmethod
    def parse(cls, setting: str, entries: Iterable[str]) -> "Hosts":
        hosts = cls([], [])
        for entry in entries:
            if network := _network(entry):
                hosts.networks.append(network)
            elif name := _HOST.fullmatch(entry):
                hosts.patterns.append((r"\." if name[1] else "^") + name[2].replace(".", r"\.") + "$")
            else:
                raise SandboxUnavailable(f"network.{setting}: {entry!r} is not a host name, an address or a network")
        return hosts


def _network(text: str) -> Network | None:
    with suppress(ValueError):
        if "%" not in text:  # an IPv6 scope may hold any text
            return ip_network(text, strict=False)
    return None


def _is_loopback(host: str) -> bool:
    network = _network(host)
    return host.lower() == "localhost" or (network is not None and any(map(network.overlaps, _LOOPBACK)))


def lists_loopback(egress: Egress) -> bool:
    return any(map(_is_loopback, egress.private))


def needs_host_loopback(egress: Egress) -> bool:
    return lists_loopback(egress) or (
        egress.upstream is not None and _is_loopback(Upstream.parse(egress.upstream).host)
    )


@dataclass(frozen=True, repr=False)
class Upstream:
    host: str
    port: int
    options: list[str]

    @classmethod
    def parse(cls, text: str) -> "Upstream":
        with suppress(ValueError):
            url = urlsplit(text)
            host = url.hostname or ""
            if url.scheme in ("http", "https") and url.path in ("", "/") and (_HOST.fullmatch(host) or _network(host)):
                options = ["tls", f"tls-cafile={CA_BUNDLE}"] if url.scheme == "https" else []
                if url.username:
                    user, password = (quote(unquote(part), safe="") for part in (url.username, url.password or ""))
                    options.append(f"login={user}:{password}")
                return cls(host, url.port or (443 if url.scheme == "https" else 80), options)
        # The value is not quoted, since it may hold a password.
        raise SandboxUnavailable("network.upstream_proxy should be http[s]://[USER:PASSWORD@]HOST[:PORT], URL-encoded")


def refused_networks(allowed: Iterable[Network]) -> list[Network]:
    """What is not public, less what is allowed.

    squid matches a name if any one of its addresses matches. With a rule that allowed the listed networks, a name with
    one listed address could be reached at its other addresses too. So squid is only told what to refuse.
    """
    refused = NOT_PUBLIC
    for hole in allowed:
        refused = [part for network in refused for part in _without(network, hole)]
    return refused


def _without(network: Network, hole: Network) -> list[Network]:
    if not network.overlaps(hole):
        return [network]
    if hole.prefixlen <= network.prefixlen:
        return []
    return [part for half in network.subnets() for part in _without(half, hole)]


def _rules(action: str, name: str, kind: str, values: Iterable[object]) -> list[str]:
    """A rule for each value. In one list, squid drops or rejects values that overlap."""
    return [
        line
        for index, value in enumerate(values)
        for line in (f"acl {name}{index} {kind} {value}", f"{action} {name}{index}")
    ]


def squid_config(egress: Egress, listen: str) -> str:
    """The first rule that matches a request decides it. `-n` matches the host as it is written, with no lookup."""
    domains, private = Hosts.parse("domains", egress.domains), Hosts.parse("private", egress.private)
    named: list[tuple[str, Iterable[object]]] = [
        ("dstdom_regex -n -i", domains.patterns),
        ("dst -n", domains.networks),
        ("dst -n", private.networks),
    ]
    lines = [f"http_port {listen}", _SETTINGS, "acl named any-of !all", "acl refused any-of !all"]
    for index, (kind, values) in enumerate(named):
        lines += _rules("acl named any-of", f"named{index}_", kind, values)

    lines += _rules("http_access allow", "private_name", "dstdom_regex -n -i", private.patterns)
    if egress.domains:  # before any lookup, so that a refused name carries nothing out by DNS
        lines.append("http_access deny !named needs_domains")
    lines += _rules("acl refused any-of", "refused", "dst", refused_networks(private.networks))
    lines.append("http_access deny refused needs_private")
    lines += _rules("http_access allow", "private_network", "dst", private.networks)
    lines += ["http_access allow named", "http_access allow web_port", "http_access deny needs_private"]

    if egress.upstream is not None:
        peer = Upstream.parse(egress.upstream)
        lines.append(f"cache_peer {peer.host} parent {peer.port} 0 no-query no-digest default {' '.join(peer.options)}")
        lines += [f"always_direct allow private_name{index}" for index in range(len(private.patterns))]
        lines += [f"always_direct allow private_network{index}" for index in range(len(private.networks))]
        lines.append("never_direct allow all")
    return "\n".join(lines) + "\n"
