"""What `patchkiln doctor` says of Redis."""

from itertools import takewhile

from patchkiln.cli.diagnosis import diagnose
from patchkiln.config.operator import OperatorConfig
from tests.support import free_port


def redis_findings(url, tmp_path):
    operator = OperatorConfig(redis_url=url, data_dir=tmp_path, repos={"shop": {"url": str(tmp_path)}})
    findings = takewhile(lambda finding: finding[0].startswith("Redis"), diagnose(operator, []))
    return {what: (ok, detail) for what, ok, detail in findings}


def test_a_setting_that_can_lose_jobs_is_named(redis_server, tmp_path):
    redis_server.client.config_set("maxmemory-policy", "allkeys-lru")
    found = redis_findings(redis_server.url, tmp_path)
    ok, detail = found["Redis maxmemory-policy"]
    assert (found["Redis"][0], ok, "set `maxmemory-policy noeviction`" in detail) == (True, False, True)


def test_settings_that_cannot_be_read_are_listed(redis_server, tmp_path):
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-config")
    found = redis_findings(redis_server.url, tmp_path)
    ok, detail = found["Redis durability"]
    assert (found["Redis"][0], ok, "appendfsync always" in detail) == (True, False, True)


def test_a_redis_that_is_not_running(tmp_path):
    [(ok, detail)] = redis_findings(f"redis://127.0.0.1:{free_port()}", tmp_path).values()
    assert (ok, "Start it" in detail) == (False, True)
