import json
import os
import re
import subprocess
from subprocess import PIPE
from unittest.mock import ANY

import pytest
from click.testing import CliRunner

from patchkiln import Client, StillOpen
from patchkiln.cli import main
from patchkiln.queue.store import key
from tests.cluster import PATCHKILN, Worker, create
from tests.rig import rig
from tests.support import RedisServer, free_port, make_repo

__all__ = ["rig"]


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


def test_jobs_shows_messages_as_text_and_ids_that_other_commands_take(patchkiln, url):
    kiln = Client(url)
    draft = kiln.draft("shop")
    draft.apply([create("x")])
    job = kiln.submit("shop", [create("y")], message="\x1b[2JAdd\u202e y\n\nWhy.", branch="patchkiln/listed")
    job.result(60)
    shown = patchkiln("jobs", "--repo", "shop", "--since", "1 hour ago", "-n", "2").stdout.splitlines()
    assert [re.split("  +", line)[1:] for line in shown] == [
        ["STATUS", "REPOSITORY", "BRANCH", "SENT", "MESSAGE"],
        ["committed", "shop", "patchkiln/listed", ANY, "Add\u27e8U+202E\u27e9 y"],
        ["staged", "shop", ANY, f"[draft {draft.id[:8]}, 2 steps: apply] Update x"],
    ]
    assert json.loads(patchkiln("status", shown[1].split()[0], "--json").stdout)["job_id"] == job.id
    steps = json.loads(patchkiln("jobs", "--draft", draft.id[:8], "--json").stdout)
    assert [one["step"] for one in steps] == ["apply", "open"]
    assert patchkiln("jobs", "--until", "2001-01-01").stderr == "No job matches.\n"
    refused = patchkiln("jobs", "--since", "soon")
    assert (refused.exit_code, "'soon' is not a date" in refused.stderr) == (2, True)


def test_workers_shows_a_running_job(patchkiln, url):
    job = Client(url).submit("shop", [create("slow")])
    next(event for event in job.events(timeout=60) if event.type == "log")
    assert re.search(rf"working +[12] of 2 +shop +{job.id[:8]}\n", patchkiln("workers").stdout)
    assert patchkiln("cancel", job.id[:8]).exit_code == 1


def test_a_command_that_waits_says_that_there_is_no_worker(patchkiln, rig):
    rig.redis.delete(key("workers"))
    assert "No worker is running" in patchkiln("workers", url=rig.store.url).stderr
    command, env = [*PATCHKILN, "submit", "shop", "--wait"], os.environ | {"PATCHKILN_REDIS_URL": rig.store.url}
    with subprocess.Popen(command, env=env, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True) as waiting:
        waiting.stdin.write(json.dumps([create("x")]))
        waiting.stdin.close()
        assert "worker" in waiting.stderr.readline()
        assert "queued (waits for worker)" in patchkiln("jobs", url=rig.store.url).stdout
        rig.drain()
        assert "committed" in waiting.stdout.read()
        assert waiting.wait() == 0, waiting.stderr.read()


def test_a_wait_for_a_result_says_so_too(rig, caplog):
    rig.redis.delete(key("workers"))
    with pytest.raises(StillOpen, match="worker"):
        rig.client.draft("shop", timeout=0)
    assert "worker" in caplog.text
