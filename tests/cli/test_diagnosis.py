"""What `patchkiln doctor` says of Redis."""

from itertools import takewhile

import pytest

from patchkiln.cli.diagnosis import diagnose
from patchkiln.config.operator import OperatorConfig
from tests.support import free_port


def redis_findings(url, tmp_path, **settings):
    operator = OperatorConfig(redis_url=url, data_dir=tmp_path, repos={"shop": {"url": str(tmp_path)}}, **settings)
    findings = takewhile(lambda finding: finding[0].startswith("Redis"), diagnose(operator, []))
    return {what: (ok, detail) for what, ok, detail in findings}


def test_a_setting_that_can_lose_jobs_is_named(redis_server, tmp_path):
    redis_server.client.config_set("maxmemory-policy", "allkeys-lru")
    found = redis_findings(redis_server.url, tmp_path)
    ok, detail = found["Redis maxmemory-policy"]
    assert (found["Redis"][0], ok, "set `maxmemory-policy noeviction`" in detail) == (True, False, True)


@pytest.mark.parametrize("denied", [["-config"], ["-config", "-info"]])
def test_a_setting_that_is_not_reported_is_named_and_is_no_failure(redis_server, tmp_path, denied):
    redis_server.client.execute_command("ACL", "SETUSER", "default", *denied)
    found = redis_findings(redis_server.url, tmp_path)
    assert all(ok for ok, _ in found.values()), found
    assert found["Redis appendfsync"][1] == "not reported; make sure that it is `always`"


def test_a_redis_that_refuses_config_still_tells_of_its_append_only_file(redis_server, tmp_path):
    redis_server.client.config_set("appendonly", "no")
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-config")
    assert redis_findings(redis_server.url, tmp_path)["Redis appendonly"][0] is False
    assert all(ok for ok, _ in redis_findings(redis_server.url, tmp_path, redis_durable=True).values())


def test_a_redis_that_is_not_running(tmp_path):
    [(ok, detail)] = redis_findings(f"redis://127.0.0.1:{free_port()}", tmp_path).values()
    assert (ok, "Start it" in detail) == (False, True)
