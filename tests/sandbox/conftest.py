"""`backend` runs a test on every kind of backend. `docker_backend` makes Docker ones for a single test."""

import functools
import io
import os
import re
import secrets
import subprocess
import tarfile
from contextlib import ExitStack, closing

import docker
import pytest

from patchkiln_sandbox.api import Limits, SandboxUnavailable, Spec
from patchkiln_sandbox.bubblewrap.backend import BubblewrapBackend
from patchkiln_sandbox.docker.engine import Engine
from patchkiln_sandbox.owner import Owner
from tests.sandbox.support import BASE_FILES, KINDS, made, tar, temporary_docker


def temporary_bubblewrap(data_dir, **options):
    try:
        return closing(BubblewrapBackend(data_dir, **options))
    except SandboxUnavailable as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


# What a host may be unable to give bubblewrap, as its diagnosis words it, by the test that needs it.
HOST_NEEDS = {
    "test_memory_is_limited": ("Memory limit", ["by cgroup"]),
    "test_processes_are_limited": ("Process limit", ["by cgroup", "by rlimit"]),
    "test_changes_are_told_exactly_with_copy_on_write": ("Copy-on-write", ["in use"]),
}


@pytest.fixture(scope="session")
def session_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def backends(session_stack, tmp_path_factory):
    """Makes each kind once, with a layer "base" that holds BASE_FILES."""
    data_dir = tmp_path_factory.mktemp("data")

    @functools.cache
    def backends(kind):
        if kind == "bubblewrap":
            backend = session_stack.enter_context(temporary_bubblewrap(data_dir))
        else:
            backend = session_stack.enter_context(temporary_docker(data_dir, copy_on_write=kind == "docker"))
        backend.build_layer("base", Spec(backend.pin(None)), lambda sandbox: sandbox.write(tar(BASE_FILES)))
        return backend

    return backends


@pytest.fixture(params=KINDS)
def backend_kind(request):
    return request.param


@pytest.fixture
def backend(backends, backend_kind):
    return backends(backend_kind)


@pytest.fixture
def image(backend):
    return backend.pin(None)


@pytest.fixture
def open_sandbox(backend, image, request):
    if backend.name == "bubblewrap" and request.node.originalname in HOST_NEEDS:
        what, ways = HOST_NEEDS[request.node.originalname]
        if not any((what, True, way) in backend.diagnose() for way in ways):
            pytest.skip(f"not on this host: {what} {' or '.join(ways)}")
    with ExitStack() as stack:

        def open_sandbox(layers=("base",), **limits):
            return stack.enter_context(closing(backend.open(Spec(image, layers, Limits(**limits)))))

        yield open_sandbox


@pytest.fixture
def fresh(open_sandbox):
    return open_sandbox()


@pytest.fixture(scope="session")
def shared_sandbox(session_stack):
    @functools.cache
    def shared_sandbox(backend):
        return session_stack.enter_context(closing(backend.open(Spec(backend.pin(None), ("base",)))))

    return shared_sandbox


@pytest.fixture
def sandbox(backend, shared_sandbox):
    """Other tests use it too. One that changes BASE_FILES, or ends the sandbox, asks for `fresh`."""
    return shared_sandbox(backend)


@pytest.fixture
def docker_backend(tmp_path):
    with ExitStack() as stack:
        yield lambda data_dir=tmp_path / "data", **options: stack.enter_context(temporary_docker(data_dir, **options))


@pytest.fixture(scope="session")
def engine():
    with closing(docker.from_env()) as client:
        yield client.api


@pytest.fixture
def make_image(engine):
    """An image of these host programs and their libraries, and of nothing else."""
    images = []

    def make_image(programs, *changes):
        libraries = subprocess.run(["ldd", *programs.values()], capture_output=True, text=True).stdout
        files = programs | {path[1:]: path for path in re.findall(r"(/\S+) \(0x", libraries)}
        out = io.BytesIO()
        with tarfile.open(fileobj=out, mode="w", dereference=True) as archive:
            for name, source in files.items():
                archive.add(source, name)
        engine.import_image_from_data(
            out.getvalue(), name := f"127.0.0.1:1/test-{secrets.token_hex(4)}", changes=changes
        )
        images.append(name)
        return name

    yield make_image
    for image in images:
        engine.remove_image(image)


@pytest.fixture
def own_engine(engine, tmp_path):
    """Fails a test that leaves a container or a volume behind."""
    with closing(Owner(tmp_path)) as owner:
        yield Engine(engine, owner)
    assert made(engine, tmp_path) == []
