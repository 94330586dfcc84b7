"""`backend` runs a test on every kind of backend. `docker_backend` makes Docker ones for a single test."""

from contextlib import ExitStack, closing, contextmanager

import docker
import pytest

from patchkiln_sandbox.api import Limits, Spec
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


BACKENDS = {
    "docker": lambda data_dir: temporary_docker(data_dir, pool_size=1, copy_on_write=True),
    "docker-plain": lambda data_dir: temporary_docker(data_dir, pool_size=1, copy_on_write=False),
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
def open_sandbox(backend, image):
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
