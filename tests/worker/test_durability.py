"""No job is accepted on a Redis that says that it may lose it."""

import subprocess
from contextlib import suppress

import pytest

from patchkiln import Client, Fault
from patchkiln.queue import durability
from patchkiln.queue.store import Store
from tests.cluster import Worker, create, toml
from tests.server.support import patchkiln
from tests.support import make_repo, until


@pytest.mark.parametrize(
    ("name", "value"), [("appendonly", "no"), ("maxmemory-policy", "allkeys-lru"), ("maxmemory-policy", "volatile-ttl")]
)
def test_a_setting_that_loses_jobs_is_seen_without_config_and_excused_without_info(redis_server, name, value):
    store = Store(redis_server.url)
    assert durability.refusal(store) is None
    redis_server.client.config_set(name, value)
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-config")
    assert f"{name} is {value}; set `{name} " in durability.refusal(store)
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-info")
    assert durability.refusal(store) is None


def test_a_redis_that_is_still_reading_its_append_only_file_is_not_refused(redis_server):
    redis_server.kill()
    [file] = redis_server.folder.glob("appendonlydir/*.incr.aof")
    file.write_bytes(b"*2\r\n$4\r\nINCR\r\n$1\r\nn\r\n" * 1_000_000)
    options = ["--bind", "127.0.0.1", "--port", str(redis_server.port), "--appendonly", "yes"]
    command = ["redis-server", *options, "--key-load-delay", "200"]  # microseconds for each write that it reads
    redis_server.process = subprocess.Popen(command, cwd=redis_server.folder, stdout=subprocess.DEVNULL)
    store = Store(redis_server.url, retries=1000)
    assert until(lambda: store.redis.info()["loading"])
    assert durability.refusal(store) is None


def test_a_worker_does_not_start_on_a_default_redis(redis_server, tmp_path):
    redis_server.client.config_set("appendonly", "no")
    (tmp_path / "worker.toml").write_text(toml({"redis_url": redis_server.url, "repos": {"shop": {"url": "."}}}))
    refused = patchkiln("worker", "--config", tmp_path / "worker.toml")
    assert (refused.returncode, redis_server.client.keys()) == (2, [])
    assert "set `appendonly yes`" in refused.stderr and "`redis_durable = true`" in refused.stderr


@pytest.mark.extended
def test_jobs_are_accepted_only_while_redis_or_the_operator_says_that_it_is_durable(redis_server, tmp_path):
    repos = {"shop": {"url": make_repo(tmp_path / "shop.git", {"a": "a\n"}), "allow_no_checks": True}}
    worker = Worker(tmp_path / "worker", redis_server.url, repos, concurrency=1, pool_size=0, redis_durable=True)

    def submit():
        with suppress(Fault):
            return kiln.submit("shop", create("x"), key="one")

    def refusal():
        try:
            kiln.submit("shop", create("y"), dry_run=True).cancel()
        except Fault as fault:
            return str(fault)

    redis_server.client.config_set("maxmemory-policy", "allkeys-lru")
    with worker, Client(redis_server.url) as kiln:
        waiting = kiln.submit("shop", create("z"), require_approval=True)
        worker.settings["redis_durable"] = False
        worker.configure(repos)
        assert "maxmemory-policy is allkeys-lru" in until(refusal)
        waiting.approve(until(lambda: waiting.status().approval).candidate, by="reviewer")
        assert waiting.result(120).status == "committed"

        redis_server.client.config_set("maxmemory-policy", "noeviction")
        assert until(submit).result(120).status == "committed"
    assert worker.log.read_text().count("refusing new jobs") == 1
