"""System packages, from a Debian repository that the tests serve on loopback."""

import functools
import hashlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler

import docker
import pytest

from patchkiln_sandbox.api import Egress, SandboxError, UnknownPackage
from patchkiln_sandbox.docker.packages import LABEL, with_packages
from tests.sandbox.egress_support import leftovers, own_label, serve

CONTROL = "Package: kiln-hello\nVersion: 1\nArchitecture: all\nMaintainer: Test\nDescription: greets\n"
LOOPBACK = Egress(private=("127.0.0.1",))


class Registry(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        self.server.seen.append(self.path)


@pytest.fixture(scope="module")
def client():
    return docker.from_env()


@pytest.fixture(scope="module")
def registry(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    script = (
        "mkdir -p p/DEBIAN p/opt; echo hello > p/opt/hello; cat > p/DEBIAN/control; dpkg-deb -b p a.deb >&2; cat a.deb"
    )
    command = ["docker", "run", "--rm", "-i", "--network=none", "patchkiln/base", "sh", "-ec", script]
    deb = subprocess.run(command, input=CONTROL.encode(), stdout=subprocess.PIPE, check=True).stdout
    (folder / "a.deb").write_bytes(deb)
    index = f"{CONTROL}Filename: a.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    (folder / "Packages").write_text(index)
    with serve("127.0.0.1", functools.partial(Registry, directory=folder)) as server:
        yield server


@pytest.fixture(scope="module")
def image(client, registry):
    """An image of a user's own, which knows only our registry."""
    source = f"deb [trusted=yes] http://{registry.at}/ ./"
    script = f"rm -f /etc/apt/sources.list.d/*; echo '{source}' > /etc/apt/sources.list"
    container = client.containers.run("patchkiln/base", ["sh", "-c", script], network_mode="none", detach=True)
    container.wait()
    made = container.commit(changes=["USER 1000", 'CMD ["cat", "/opt/hello"]'])
    container.remove()
    yield made
    client.images.remove(made.id)


@pytest.mark.docker
def test_callers_share_one_build_which_keeps_the_images_settings(client, registry, image):
    labels = own_label()
    add = functools.partial(with_packages, client.api, image.id, egress=LOOPBACK, labels=labels)
    with ThreadPoolExecutor() as threads:
        (built,) = set(threads.map(add, [["kiln-hello"], ["kiln-hello"], ["kiln-hello", "kiln-hello"]]))
    try:
        assert add(["kiln-hello"]) == built
        assert registry.seen.count("/a.deb") == 1
        assert client.containers.run(built, network_mode="none", remove=True) == b"hello\n"
        config = client.api.inspect_image(built)["Config"]
        assert (config["Env"], config["User"]) == (image.attrs["Config"]["Env"], "1000")
        assert config["Labels"][LABEL] == "kiln-hello"
        assert leftovers(client.api, labels) == []
    finally:
        client.images.remove(built, noprune=True)


@pytest.mark.docker
def test_an_unknown_package_is_the_lists_fault(client, image):
    with pytest.raises(UnknownPackage, match=r"Unable to locate package kiln\.hello"):  # as a pattern it would match
        with_packages(client.api, image.id, ["kiln.hello"], LOOPBACK, own_label())


@pytest.mark.docker
def test_an_unreachable_registry_is_our_fault(client, image):
    labels = own_label()
    with pytest.raises(SandboxError, match="403"):
        with_packages(client.api, image.id, ["kiln-hello=1"], Egress(private=("127.0.0.2",)), labels)
    assert leftovers(client.api, labels) == []


@pytest.mark.parametrize("name", ["", "-oA=b", "git-", "a b", "git;id", "$(id)", "git\n", "./a.deb", "lib*", "~i"])
def test_text_that_is_no_package_name_never_reaches_the_engine(name):
    with pytest.raises(UnknownPackage, match="not the name of a Debian package"):
        with_packages(None, "image", [name], Egress(), {})
