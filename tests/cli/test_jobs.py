import json

import pytest
from click.testing import CliRunner

from patchkiln import Client
from patchkiln.cli import main
from tests.cluster import Worker, create
from tests.support import RedisServer, free_port, make_repo


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    redis = RedisServer(folder / "redis").start()
    policy = '[checks.tests]\nrun = "echo said; if [ -f slow ]; then sleep 600; fi"\n'
    with Worker(folder, redis.url, {"shop": {"url": make_repo(folder / "shop.git", {"patchkiln.toml": policy})}}):
        yield redis.url
    redis.kill()


@pytest.fixture
def patchkiln(url):
    def call(*args, batch=None, typed=None, url=url):
        data = json.dumps(batch) if batch else typed
        return CliRunner().invoke(main, args, input=data, env={"PATCHKILN_REDIS_URL": url}, catch_exceptions=False)

    return call


def test_submit_status_and_logs(patchkiln):
    job_id = patchkiln("submit", "shop", "--key", "k", batch=[create("x")]).stdout.strip()
    waited = patchkiln("submit", "shop", "--key", "k", "--wait", "--json", batch=[create("x")])
    assert (waited.exit_code, json.loads(waited.stdout)["job_id"]) == (0, job_id)
    assert "+++ b/x" in patchkiln("status", job_id, "--diff").stdout
    assert patchkiln("logs", job_id).stdout.startswith("==> tests: passed\nsaid\n")


def test_live_logs_and_cancel(patchkiln, url):
    job = Client(url).submit("shop", [create("slow")])
    next(event for event in job.events(timeout=60) if event.type == "log")
    assert patchkiln("logs", job.id).stdout == "==> tests\nsaid\n"
    assert patchkiln("cancel", job.id).exit_code == 1
    assert job.status().status == "cancelled"


def test_approve_and_deny(patchkiln, url):
    good, bad = (Client(url).submit("shop", [create(name)], require_approval=True) for name in "xy")
    for job in (good, bad):
        next(event for event in job.events(timeout=60) if event.data.get("status") == "awaiting_approval")
    assert patchkiln("approve", good.id, "--candidate", "0" * 12).exit_code == 2
    approved = patchkiln("approve", good.id, "--wait", typed="y\n")
    assert (approved.exit_code, "+++ b/x" in approved.stderr, good.status().status) == (0, True, "committed")
    assert "too soon" in patchkiln("deny", bad.id, "--note", "too soon").stdout


def test_errors_name_their_cause(patchkiln):
    unknown = patchkiln("submit", "nowhere", batch=[create("x")])
    assert (unknown.exit_code, "nowhere" in unknown.stderr) == (2, True)
    assert patchkiln("status", "missing").exit_code == 2
    away = patchkiln("status", "any", url=f"redis://:hunter2@127.0.0.1:{free_port()}/0")
    assert (away.exit_code, "Redis" in away.stderr, "hunter2" in away.stderr) == (3, True, False)
