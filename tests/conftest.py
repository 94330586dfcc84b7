import functools
import os

import docker
import pytest
import structlog
from hypothesis import settings

from tests.gitea import gitea  # noqa: F401 (here, so that all folders share one server)
from tests.support import RedisServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@functools.cache
def engine_answers():
    try:
        return docker.from_env().ping()
    except docker.errors.DockerException:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("docker") and not engine_answers():
        if os.environ.get("CI"):
            pytest.fail("CI needs a Docker engine")
        pytest.skip(f"no Docker engine answers, for {item.location[0]}")


@pytest.fixture(autouse=True)
def default_logging():
    """A command that runs in this process sets a level of logging, which would hide lines from later tests."""
    yield
    structlog.reset_defaults()


@pytest.fixture
def redis_server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis")).start()
    yield server
    server.kill()
