"""The setup network, on real containers. Every address that is asked for belongs to this machine."""

import base64
import json
from contextlib import ExitStack, contextmanager

import docker
import pytest

from patchkiln_sandbox.api import REFUSALS, Egress, SandboxUnavailable
from patchkiln_sandbox.docker.egress import open_egress
from tests.sandbox.egress_support import PUBLIC, leftovers, make_pem, own_address, own_label, serve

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
def api():
    return docker.from_env().api


@pytest.fixture(scope="module")
def public(api):
    with own_address(api, PUBLIC) as address:
        yield address


class Guest:
    def __init__(self, container):
        self.container = container

    def run(self, *command):
        status, output = self.container.exec_run(command)
        return status, output.decode()

    def expect(self, statuses):
        status, output = self.run("python", "-c", ASK, *statuses)
        assert status == 0, output
        assert json.loads(output) == statuses


@contextmanager
def guest(api, **settings):
    labels = own_label()
    with open_egress(api, Egress(**settings), labels) as route:
        container = docker.from_env().containers.run(
            "patchkiln/python",
            ["sleep", "300"],
            detach=True,
            user="1000",
            read_only=True,
            tmpfs={"/tmp": ""},
            labels=labels,
            network_mode=route.network_mode,
            environment=route.env,
            mounts=route.mounts,
        )
        try:
            yield Guest(container)
        finally:
            container.remove(force=True)
    assert leftovers(api, labels) == []


def both_ways(status, *targets):
    return {request: status for at in targets for request in (f"GET http://{at}/", f"CONNECT {at}")}


def test_the_proxy_is_the_only_way_out(api, public):
    with serve(public) as server, guest(api, domains=(public,)) as box:
        assert box.run("python", "-c", "import socket; print(socket.if_nameindex())") == (0, "[(1, 'lo')]\n")
        direct = f"import socket; socket.create_connection({server.server_address})"
        assert "Network is unreachable" in box.run("python", "-c", direct)[1]
        assert server.seen == []
        assert box.run("python", "-c", f"import urllib.request as r; r.urlopen('http://{server.at}/')") == (0, "")
        assert server.seen == [("GET", "/", None)]


def test_a_refusal_names_the_host_and_the_setting_that_allows_it(api, public):
    with serve(public) as server, guest(api, domains=("localhost", public)) as box:
        box.expect(both_ways(200, server.at) | both_ways(403, "unlisted.invalid:443", "localhost:443"))
        assert set(box.run("cat", REFUSALS)[1].splitlines()) == {
            "The setup network refused unlisted.invalid. The operator can allow it in [network] domains.",
            "The setup network refused localhost. The operator can allow it in [network] private.",
        }


def test_addresses_that_are_not_public_are_refused_unless_listed(api):
    with ExitStack() as stack:
        ranges = ["10.231.7.0/24", "100.99.7.0/24", "169.254.77.0/24", "192.168.231.0/24"]
        addresses = [stack.enter_context(own_address(api, within)) for within in ranges]
        servers = [stack.enter_context(serve(address)) for address in addresses]
        with guest(api, domains=tuple(addresses)) as box:  # named, so that the rule on ports is not what refuses
            box.expect(both_ways(403, *(server.at for server in servers)))
        assert [server.seen for server in servers] == [[]] * 4
        with guest(api, private=tuple(addresses)) as box:
            box.expect(both_ways(200, *(server.at for server in servers)))


def test_loopback_is_refused_however_it_is_spelled(api):
    spellings = ["127.0.0.1", "localhost", "LOCALHOST.", "[::ffff:127.0.0.1]", "[::ffff:7f00:1]", "[::1]", "0.0.0.0"]
    everywhere = ("0.0.0.0/1", "::/1", "localhost")
    with (
        serve("127.0.0.1") as hidden,
        serve("127.0.0.2") as listed,
        guest(api, private=("127.0.0.2",), domains=everywhere) as box,
    ):
        refused = both_ways(403, *(f"{host}:{hidden.server_port}" for host in spellings))
        box.expect(refused | both_ways(200, listed.at))
        assert hidden.seen == []


def test_domains_narrow_what_may_be_reached(api, public):
    with (
        serve("127.0.0.1") as local,
        serve(public) as other,
        guest(api, private=("127.0.0.0/8", "::1"), domains=("ocalhost", "*.localhost", "l.calhost")) as box,
    ):
        box.expect(both_ways(403, f"localhost:{local.server_port}", other.at) | both_ways(200, local.at))
        assert other.seen == []


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_upstream_proxy_gets_its_password_and_the_sandbox_does_not(api, public, tmp_path, scheme):
    pem = make_pem(tmp_path / "ca.pem")
    with serve("127.0.0.1", pem=pem if scheme == "https" else None) as upstream, serve("127.0.0.2") as listed:
        url = f"{scheme}://kiln:hunter2%20%40%25%23@localhost:{upstream.server_port}"
        with guest(api, upstream=url, ca_file=str(pem), private=("127.0.0.2",)) as box:
            box.expect(
                {f"GET http://{public}/a": 200, f"CONNECT {public}:443": 200, f"GET http://{listed.at}/": 200}
                | {f"TRACE http://{public}/": 403, f"CONNECT {public}:25": 403}
                | both_ways(403, upstream.at, "localhost:80", "127.0.0.1:80", "127.1:80", "2130706433:80", "0x7f.1:80")
            )
            _, visible = box.run("sh", "-c", "cat /proc/*/environ /proc/*/cmdline /run/patchkiln-egress/*")
    login = "Basic " + base64.b64encode(b"kiln:hunter2 @%#").decode()
    assert upstream.seen == [("GET", f"http://{public}/a", login), ("CONNECT", f"{public}:443", login)]
    assert listed.seen == [("GET", "/", None)]
    assert "BEGIN CERTIFICATE" in visible
    assert "hunter2" not in visible
    assert "PRIVATE KEY" not in visible


def test_tools_trust_the_private_ca_and_no_other(api, tmp_path):
    pem, saved = make_pem(tmp_path / "ca.pem"), tmp_path / "saved.pem"
    saved.write_bytes(b"\xef\xbb\xbf" + pem.read_bytes().replace(b"\n", b"\r\n"))
    with (
        serve("127.0.0.1", pem=pem) as trusted,
        serve("127.0.0.1", pem=make_pem(tmp_path / "other.pem")) as stranger,
        guest(api, ca_file=str(saved), private=("localhost",)) as box,
    ):
        for server in (trusted, stranger):
            url = f"https://localhost:{server.server_port}"
            box.run("git", "ls-remote", f"{url}/git")
            box.run("pip", "download", "--retries=0", "--dest=/tmp", f"--index-url={url}/pip", "anything")
    assert {path.split("/")[1] for _, path, _ in trusted.seen} == {"git", "pip"}
    assert stranger.seen == []


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), ("text", "no PEM certificate")])
def test_a_bad_ca_file_is_named(api, tmp_path, content, message):
    if content:
        (tmp_path / "ca.pem").write_text(content)
    with pytest.raises(SandboxUnavailable, match=message), guest(api, ca_file=str(tmp_path / "ca.pem")):
        pass


def test_a_missing_image_says_how_to_build_it_and_leaves_nothing(api, monkeypatch):
    monkeypatch.setattr("patchkiln_sandbox.docker.egress.IMAGE", "patchkiln/absent")
    labels = own_label()
    with pytest.raises(SandboxUnavailable, match="make images"), open_egress(api, Egress(), labels):
        pass
    assert leftovers(api, labels) == []
