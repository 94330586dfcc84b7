"""The client, the worker and Celery all reach the Redis that the URL names, and on the URL's terms."""

import asyncio
import gc
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
import redis
import trustme
from celery import Celery
from kombu.exceptions import OperationalError

from patchkiln import AsyncClient, BadRequest, Client, Fault
from patchkiln.queue.broker import CeleryOnRedis
from patchkiln.queue.store import Store
from patchkiln.queue.transport import RedisTransport
from tests.cluster import Worker, create, toml
from tests.server.support import patchkiln
from tests.support import free_port, git, make_repo, until

PASSWORD = "p@ss/w;rd"
# They suit redis-py. Each one stopped Celery's broker from starting, or broke the reading of our replies.
OPTIONS = "db=3&protocol=3&health_check_interval=5&decode_responses=True&socket_timeout=0.01&max_connections=1"


class TlsRedis:
    """It wants a password and a client's certificate. Its own certificate names 127.0.0.1, but not 127.0.0.2."""

    def __init__(self, folder):
        self.folder, self.port, self.socket = folder, free_port(), folder / "s"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        trustme.CA().cert_pem.write_to_path(folder / "other-ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "own.pem")
        (folder / "redis.conf").write_text(
            f"bind 127.0.0.1 127.0.0.2\nport 0\ntls-port {self.port}\nunixsocket {self.socket}\nappendonly yes\n"
            f"tls-cert-file own.pem\ntls-key-file own.pem\ntls-ca-cert-file ca.pem\nrequirepass {PASSWORD}\n"
        )
        self.process = subprocess.Popen(["redis-server", "redis.conf"], cwd=folder, stdout=subprocess.DEVNULL)
        until(self.socket.exists)

    def url(self, host="127.0.0.1", ca="ca.pem", password="p%40ss%2Fw%3Brd", **options):
        options |= {"ssl_certfile": self.folder / "own.pem"} | ({"ssl_ca_certs": self.folder / ca} if ca else {})
        return f"rediss://:{password}@{host}:{self.port}/3?{urlencode(options)}"


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    server = TlsRedis(tmp_path_factory.mktemp("tls"))
    yield server
    server.process.kill()
    server.process.wait()


@contextmanager
def backend_on(url):
    with Celery("backend", broker=url, backend=url, set_as_current=False) as app:
        yield app
        gc.collect()  # a Celery result talks to Redis as it is freed


def test_jobs_land_over_tls_with_any_options_and_beside_another_celery_app(tls, tmp_path, monkeypatch):
    repo, url = make_repo(tmp_path / "shop.git", {"a": "a\n"}), f"{tls.url()}&{OPTIONS}"
    repos = {"shop": {"url": repo, "branches": ["main"], "allow_no_checks": True}}
    elsewhere = f"redis://127.0.0.1:{free_port()}/5"
    worker = Worker(tmp_path / "worker", url, repos, concurrency=1, pool_size=0)
    for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"):
        monkeypatch.setenv(f"CELERY_{name}", elsewhere)
    for name in ("CONFIG_MODULE", "LOADER"):
        monkeypatch.setenv(f"CELERY_{name}", "the_other_apps.module")

    async def land_async():
        async with AsyncClient(url) as kiln:
            return await (await kiln.submit("shop", create("async"), branch="main")).result(120)

    with worker, Client(url) as kiln:
        monkeypatch.undo()
        assert kiln.submit("shop", create("sync"), branch="main").result(120).status == "committed"
        assert asyncio.run(land_async()).status == "committed"
        with backend_on(tls.url(ssl_cert_reqs="required")) as app:
            task = app.signature("patchkiln.submit", ("shop", create("celery")), {"branch": "main"}, queue="patchkiln")
            result = task.set(link=app.signature("audit", queue="audits")).delay().get(120)
            with app.connection_for_read() as connection, connection.SimpleQueue("audits", no_ack=True) as audits:
                assert audits.get(timeout=60).payload[0] == [result]
    assert result["commit"] == git(repo, "rev-parse", "main")
    assert git(repo, "ls-tree", "--name-only", "main").split() == ["a", "async", "celery", "sync"]
    assert "p%40ss" not in worker.log.read_text()


DISTRUSTED = {
    "no private CA": ({"ca": None}, "certificate verify failed"),
    "another CA": ({"ca": "other-ca.pem"}, "certificate verify failed"),
    "another host": ({"host": "127.0.0.2"}, "IP address mismatch"),
}


@pytest.mark.parametrize(("change", "cause"), DISTRUSTED.values(), ids=DISTRUSTED)
def test_every_connection_refuses_a_certificate_that_is_not_trusted(tls, change, cause):
    url = tls.url(**change)
    with pytest.raises(Fault, match=cause), Client(url) as kiln:
        kiln.submit("shop", create("x"))
    with pytest.raises(Fault, match=cause):
        asyncio.run(RedisTransport(url).events_async("job", "0", 0))
    workers_app = CeleryOnRedis("worker", url)
    with backend_on(tls.url(**change, ssl_cert_reqs="required")) as callers_app:
        for app in (workers_app, callers_app):
            with pytest.raises(OperationalError, match=cause), app.connection_for_write() as connection:
                connection.ensure_connection(max_retries=0)
            with pytest.raises(redis.ConnectionError, match=cause):
                app.backend.client.ping()


@pytest.mark.parametrize(
    ("change", "cause"), [*list(DISTRUSTED.values())[1:], ({"password": "wrong"}, "invalid username-password")]
)
def test_a_worker_does_not_start_with_a_wrong_certificate_or_password(tls, tmp_path, change, cause):
    (tmp_path / "worker.toml").write_text(toml({"redis_url": tls.url(**change), "repos": {"shop": {"url": "."}}}))
    refused = patchkiln("worker", "--config", tmp_path / "worker.toml")
    assert (refused.returncode, cause in refused.stderr) == (2, True), refused.stderr


def test_the_broker_and_the_backend_use_the_stores_database(tls):
    urls = [
        f"unix://:p%40ss%2Fw%3Brd@{tls.socket}?client_name=kiln&db=3",
        f"unix://{tls.socket}?{OPTIONS}&{urlencode({'password': PASSWORD})}",
        tls.url(ssl_cert_reqs="CERT_REQUIRED", protocol=2),
        tls.url(ca=None, ssl_cert_reqs="none"),
    ]
    for url in urls:
        Store(url).redis.set("seen", url)
        app = CeleryOnRedis("worker", url)
        with app.connection_for_read() as connection:
            assert connection.default_channel.client.get("seen") == app.backend.get("seen") == url.encode()
        assert Store(tls.url()).redis.get("seen") == url.encode()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://127.0.0.1?helth_check_interval=5", "unexpected option 'helth_check_interval'"),
        ("redis://127.0.0.1?db=first", "Invalid value for 'db'"),
        ("redis://127.0.0.1?ssl_cert_reqs=required", "ssl_cert_reqs needs a rediss:// URL"),
        ("rediss://127.0.0.1?ssl_cert_reqs=maybe", "maybe"),
        ("rediss://127.0.0.1?ssl_ca_certs=/absent.pem", "/absent.pem, which does not exist"),
        ("redis://:hunter2/x@127.0.0.1", "password is not URL-encoded"),
        ("redis://:[hunter2]@127.0.0.1", "password is not URL-encoded"),
        ("redis://:hunter2\u2100@127.0.0.1", "password is not URL-encoded"),
        ("reddis://:hunter2@127.0.0.1", "one of the following schemes"),
    ],
)
def test_a_url_that_cannot_work_is_refused_by_its_cause(url, cause):
    with pytest.raises(BadRequest, match=cause) as refused:
        Client(url)
    assert "hunter2" not in str(refused.value)
