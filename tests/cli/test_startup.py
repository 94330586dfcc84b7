"""What a short command leaves unloaded."""

import json
import subprocess
import sys


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_run_starts_without_the_slow_libraries():
    loaded = python("import sys, patchkiln.cli.run; print(*sys.modules)").stdout.split()
    assert not {"structlog", "rich", "pathspec", "docker", "redis", "celery", "asyncio"} & set(loaded)


def test_a_warning_is_a_json_line_with_only_our_fields():
    extra = {"repo": "shop", "data": "a task's arguments"}
    done = python(
        f"import logging, patchkiln.logs; patchkiln.logs.log_warnings(); logging.warning('slow', extra={extra})"
    )
    line = json.loads(done.stderr)
    assert line.pop("timestamp")
    assert (done.stdout, line) == ("", {"event": "slow", "level": "warning", "repo": "shop"})
