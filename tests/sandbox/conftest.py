"""`backend` runs a test on every kind of backend. `docker_backend` makes Docker ones for a single test."""

import os
from contextlib import ExitStack, closing, contextmanager

import docker
import pytest

from patchkiln_sandbox.api import Limits, SandboxUnavailable, Spec
from patchkiln_sandbox.bubblewrap.backend import BubblewrapBackend
from patchkiln_sandbox.docker.backend import DockerBackend
from tests.sandbox.support import BASE_FILES, tar


@contextmanager
def temporary_docker(data_dir, **options):
    try:
        with closing(DockerBackend(data_dir, **options)) as backend:
            yield backend
    finally:
        with closing(DockerBackend(data_dir)) as janitor:
            janitor.sweep(0)


def temporary_bubblewrap(data_dir, **options):
    try:
        return closing(BubblewrapBackend(data_dir, **options))
    except SandboxUnavailable as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


# What a host may be unable to give bubblewrap, as its diagnosis words it, by the test that needs it.
HOST_NEEDS = {
    "test_memory_is_limited": ("Memory limit", True, "by cgroup"),
    "test_changes_are_told_exactly_with_copy_on_write": ("Copy-on-write", True, "in use"),
}
BACKENDS = {
    "docker": lambda data_dir: temporary_docker(data_dir, pool_size=1, copy_on_write=True),
    "docker-plain": lambda data_dir: temporary_docker(data_dir, pool_size=1, copy_on_write=False),
    "bubblewrap": temporary_bubblewrap,
}


@pytest.fixture(
    scope="session",
    params=[pytest.param(kind, marks=[pytest.mark.docker] if "docker" in kind else []) for kind in BACKENDS],
)
def backend_kind(request):
    return request.param


@pytest.fixture(scope="session")
def backend(backend_kind, tmp_path_factory):
    with BACKENDS[backend_kind](tmp_path_factory.mktemp("data")) as backend:
        yield backend


@pytest.fixture(scope="session")
def image(backend):
    """Has a layer "base" with BASE_FILES."""
    image = backend.pin(None)
    backend.build_layer("base", Spec(image), lambda sandbox: sandbox.write(tar(BASE_FILES)))
    return image


@pytest.fixture
def open_sandbox(backend, image, request):
    need = HOST_NEEDS.get(request.node.originalname)
    if need and backend.name == "bubblewrap" and need not in backend.diagnose():
        pytest.skip(f"not on this host: {need[0]} {need[2]}")
    with ExitStack() as stack:

        def open_sandbox(layers=("base",), **limits):
            return stack.enter_context(closing(backend.open(Spec(image, layers, Limits(**limits)))))

        yield open_sandbox


@pytest.fixture
def sandbox(open_sandbox):
    return open_sandbox()


@pytest.fixture
def docker_backend(tmp_path):
    with ExitStack() as stack:
        yield lambda data_dir=tmp_path / "data", **options: stack.enter_context(temporary_docker(data_dir, **options))


@pytest.fixture(scope="session")
def engine():
    with closing(docker.from_env()) as client:
        yield client.api
