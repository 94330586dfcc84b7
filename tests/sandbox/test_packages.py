"""System packages, from a Debian repository that the tests serve on loopback."""

import functools
import hashlib
import os
import secrets
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler

import docker
import pytest

from patchkiln_sandbox.api import Egress, SandboxError, UnknownPackage
from patchkiln_sandbox.docker.packages import LABEL, UNUSED_SECONDS, PackageImages
from tests.sandbox.egress_support import serve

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
    made = container.commit(
        f"patchkiln/test-{secrets.token_hex(4)}", changes=["USER 1000", 'CMD ["cat", "/opt/hello"]']
    )
    container.remove()
    yield made
    client.images.remove(made.id)


@pytest.fixture
def images(own_engine, tmp_path):
    return PackageImages(own_engine, tmp_path)


@pytest.mark.docker
@pytest.mark.extended
def test_callers_share_one_build_which_keeps_the_images_settings_and_expires(client, registry, image, images, tmp_path):
    add = functools.partial(images.ensure, image.id, egress=LOOPBACK)
    with ThreadPoolExecutor() as threads:
        (built,) = set(threads.map(add, [["kiln-hello"], ["kiln-hello"], ["kiln-hello", "kiln-hello"]]))
    try:
        assert add(["kiln-hello"]) == built
        assert registry.seen.count("/a.deb") == 1
        assert client.containers.run(built, network_mode="none", remove=True) == b"hello\n"
        config = client.api.inspect_image(built)["Config"]
        assert (config["Env"], config["User"]) == (image.attrs["Config"]["Env"], "1000")
        assert config["Labels"][LABEL] == "kiln-hello"
    finally:
        images.remove_unused()
        assert client.images.get(built)
        [note] = (tmp_path / "packages").iterdir()
        os.utime(note, (0, time.time() - UNUSED_SECONDS - 1))
        images.remove_unused()
    with pytest.raises(docker.errors.ImageNotFound):
        client.images.get(built)


@pytest.mark.docker
def test_an_unknown_package_is_the_lists_fault(images, image):
    with pytest.raises(UnknownPackage, match=r"Unable to locate package kiln\.hello"):  # as a pattern it would match
        images.ensure(image.id, ["kiln.hello"], LOOPBACK)


@pytest.mark.docker
def test_an_unreachable_registry_is_our_fault(images, image):
    with pytest.raises(SandboxError, match="403"):
        images.ensure(image.id, ["kiln-hello=1"], Egress(private=("127.0.0.2",)))


@pytest.mark.parametrize("name", ["", "-oA=b", "git-", "a b", "git;id", "$(id)", "git\n", "./a.deb", "lib*", "~i"])
def test_text_that_is_no_package_name_never_reaches_the_engine(name, tmp_path):
    with pytest.raises(UnknownPackage, match="not the name of a Debian package"):
        PackageImages(None, tmp_path).ensure("image", [name], Egress())
