import pytest

from patchkiln.queue import registry
from tests.cluster import Worker
from tests.server.support import Server
from tests.support import RedisServer, make_repo

FILES = {"a.txt": "one\ntwo\nthree\n"}


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    """`checked` and `late` have no repository until a test makes one. Jobs for `missing` end in errors."""
    folder = tmp_path_factory.mktemp("service")
    redis = RedisServer(folder / "redis").start()
    server = Server(folder, redis.url)
    server.repos = {name: make_repo(folder / f"{name}.git", FILES) for name in ("shop", "vault")}
    server.repos |= {name: folder / f"{name}.git" for name in ("checked", "late", "missing")}
    entries = {name: {"url": path, "branches": ["*"], "allow_no_checks": True} for name, path in server.repos.items()}
    try:
        with Worker(folder / "worker", redis.url, entries):
            yield server.start()
            server.stop()
        assert "request crashed" not in server.log.read_text()
    finally:
        redis.kill()


@pytest.fixture
def lone_server(tmp_path, redis_server):
    """A server with no worker, whose queue for `shop` has room for one job."""
    server = Server(tmp_path, redis_server.url)
    terms = registry.Terms(max_queued=1, patience=600_000, ttl=600_000, approval_ttl=600_000)
    registry.publish(server.store, registry.WorkerInfo(name="gone", slots=1, entries=["shop"]), terms)
    yield server.start()
    server.stop()
