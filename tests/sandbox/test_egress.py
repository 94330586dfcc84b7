"""The setup network, on real containers. Every address that is asked for belongs to this machine."""

import base64
import json
import shlex
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from patchkiln_sandbox.api import REFUSALS, Egress, Limits, SandboxError, SandboxUnavailable, Spec
from patchkiln_sandbox.docker.egress import open_egress
from tests.sandbox.egress_support import PUBLIC, make_pem, own_address, serve
from tests.sandbox.support import MIB, made, run, sh

pytestmark = pytest.mark.docker

ASK = """
import json, os, socket, sys
proxy = os.environ["https_proxy"].removeprefix("http://").split(":")
statuses = {}
for request in sys.argv[1:]:
    with socket.create_connection(proxy, 20) as connection:
        connection.sendall(f"{request} HTTP/1.0\\r\\n\\r\\n".encode())
        statuses[request] = int(connection.makefile().readline().split()[1])
print(json.dumps(statuses))
"""


@pytest.fixture(scope="module")
def public(engine):
    with own_address(engine, PUBLIC) as address:
        yield address


@pytest.fixture
def guest(backends):
    """A sandbox with these network settings."""
    backend = backends("docker")
    spec = Spec(backend.pin(None), limits=Limits(output_bytes=4 * MIB))
    return lambda **settings: closing(backend.open(replace(spec, egress=Egress(**settings))))


def python(box, code, *args):
    return run(box, shlex.join(["python", "-c", code, *args]))


def expect(box, statuses):
    outcome = python(box, ASK, *statuses)
    assert outcome.ok, outcome.log
    assert json.loads(outcome.log) == statuses


def both_ways(status, *targets):
    return {request: status for at in targets for request in (f"GET http://{at}/", f"CONNECT {at}")}


def test_the_proxy_is_the_only_way_out_and_says_what_it_refused(guest, public):
    with serve(public) as server, guest(domains=("localhost", public)) as box:
        assert python(box, "import socket; print(socket.if_nameindex())").log == "[(1, 'lo')]\n"
        direct = f"import socket; socket.create_connection({server.server_address})"
        assert "Network is unreachable" in python(box, direct).log
        assert server.seen == []
        assert python(box, f"import urllib.request as r; r.urlopen('http://{server.at}/')").ok
        assert server.seen == [("GET", "/", None)]

        expect(box, both_ways(200, server.at) | both_ways(403, "unlisted.invalid:443", "localhost:443"))
        assert set(box.read([REFUSALS], 1000)[REFUSALS][1].decode().splitlines()) == {
            "The setup network refused unlisted.invalid. The operator can allow it in [network] domains.",
            "The setup network refused localhost. The operator can allow it in [network] private.",
        }


def test_addresses_that_are_not_public_are_refused_unless_listed(engine, guest):
    with ExitStack() as stack:
        ranges = ["10.231.7.0/24", "100.99.7.0/24", "169.254.77.0/24", "192.168.231.0/24"]
        addresses = [stack.enter_context(own_address(engine, within)) for within in ranges]
        servers = [stack.enter_context(serve(address)) for address in addresses]
        with guest(domains=tuple(addresses)) as box:  # named, so that the rule on ports is not what refuses
            expect(box, both_ways(403, *(server.at for server in servers)))
        assert [server.seen for server in servers] == [[]] * 4
        with guest(private=tuple(addresses)) as box:
            expect(box, both_ways(200, *(server.at for server in servers)))


def test_loopback_is_refused_however_it_is_spelled(guest):
    spellings = ["127.0.0.1", "localhost", "LOCALHOST.", "[::ffff:127.0.0.1]", "[::ffff:7f00:1]", "[::1]", "0.0.0.0"]
    everywhere = ("0.0.0.0/1", "::/1", "localhost")
    with (
        serve("127.0.0.1") as hidden,
        serve("127.0.0.2") as listed,
        guest(private=("127.0.0.2",), domains=everywhere) as box,
    ):
        refused = both_ways(403, *(f"{host}:{hidden.server_port}" for host in spellings))
        expect(box, refused | both_ways(200, listed.at))
        assert hidden.seen == []


def test_domains_narrow_what_may_be_reached(guest, public):
    with (
        serve("127.0.0.1") as local,
        serve(public) as other,
        guest(private=("127.0.0.0/8", "::1"), domains=("ocalhost", "*.localhost", "l.calhost")) as box,
    ):
        expect(box, both_ways(403, f"localhost:{local.server_port}", other.at) | both_ways(200, local.at))
        assert other.seen == []


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_upstream_proxy_gets_its_password_and_the_sandbox_does_not(guest, public, tmp_path, scheme):
    pem = make_pem(tmp_path / "ca.pem")
    with serve("127.0.0.1", pem=pem if scheme == "https" else None) as upstream, serve("127.0.0.2") as listed:
        url = f"{scheme}://kiln:hunter2%20%40%25%23@localhost:{upstream.server_port}"
        with guest(upstream=url, ca_file=str(pem), private=("127.0.0.2",)) as box:
            expect(
                box,
                {f"GET http://{public}/a": 200, f"CONNECT {public}:443": 200, f"GET http://{listed.at}/": 200}
                | {f"TRACE http://{public}/": 403, f"CONNECT {public}:25": 403}
                | both_ways(403, upstream.at, "localhost:80", "127.0.0.1:80", "127.1:80", "2130706433:80", "0x7f.1:80"),
            )
            visible = run(box, "cat /proc/*/environ /proc/*/cmdline /run/patchkiln-egress/*").log
    login = "Basic " + base64.b64encode(b"kiln:hunter2 @%#").decode()
    assert upstream.seen == [("GET", f"http://{public}/a", login), ("CONNECT", f"{public}:443", login)]
    assert listed.seen == [("GET", "/", None)]
    assert "BEGIN CERTIFICATE" in visible
    assert "hunter2" not in visible
    assert "PRIVATE KEY" not in visible


def test_tools_trust_the_private_ca_and_no_other(guest, tmp_path):
    pem, saved = make_pem(tmp_path / "ca.pem"), tmp_path / "saved.pem"
    saved.write_bytes(b"\xef\xbb\xbf" + pem.read_bytes().replace(b"\n", b"\r\n"))
    with (
        serve("127.0.0.1", pem=pem) as trusted,
        serve("127.0.0.1", pem=make_pem(tmp_path / "other.pem")) as stranger,
        guest(ca_file=str(saved), private=("localhost",)) as box,
    ):
        for server in (trusted, stranger):
            url = f"https://localhost:{server.server_port}"
            run(box, f"git ls-remote {url}/git")
            run(box, f"pip download --retries=0 --dest=/tmp --index-url={url}/pip anything")
    assert {path.split("/")[1] for _, path, _ in trusted.seen} == {"git", "pip"}
    assert stranger.seen == []


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), ("text", "no PEM certificate")])
def test_a_bad_ca_file_is_named(own_engine, tmp_path, content, message):
    if content:
        (tmp_path / "ca.pem").write_text(content)
    with (
        pytest.raises(SandboxUnavailable, match=message),
        open_egress(own_engine, Egress(ca_file=str(tmp_path / "ca.pem"))),
    ):
        pass


def test_a_layer_is_built_online_and_used_offline(docker_backend, engine, tmp_path):
    backend = docker_backend()
    image = backend.pin(None)
    with serve("127.0.0.1") as server:
        fetch = f"python -c \"import urllib.request as r; print(r.urlopen('http://{server.at}/').status)\""
        online = Spec(image, egress=Egress(private=("127.0.0.1",)))
        backend.build_layer("fetched", online, lambda box: sh(box, f"{fetch} >../env/status"))
        assert made(engine, tmp_path / "data", "patchkiln=egress") == []
        offline = backend.open(Spec(image, ("fetched",)))
        assert sh(offline, 'cat ../env/status; echo "$http_proxy"') == "200"
        assert "Connection refused" in run(offline, fetch).log
    assert server.seen == [("GET", "/", None)]


def test_a_proxy_that_ends_as_it_starts_is_a_fault(own_engine, monkeypatch):
    monkeypatch.setattr("patchkiln_sandbox.docker.egress.squid_config", lambda *_: "http_access nonsense\n")
    with pytest.raises(SandboxError, match="ended as it started"), open_egress(own_engine, Egress()):
        pass
