"""What a short command leaves unloaded, and where a command's log goes."""

import json
import subprocess
import sys


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def loaded_by(code):
    return set(python(f"import sys; {code}; print(*sys.modules, file=sys.stderr)").stderr.split())


def test_run_starts_without_the_slow_libraries():
    loaded = loaded_by("import patchkiln.cli.local, patchkiln.pipeline.embedded")
    assert not {"pathspec", "docker", "redis", "celery"} & loaded


def test_help_loads_no_service():
    loaded = loaded_by("from patchkiln.cli import main; main(['--help'], standalone_mode=False)")
    assert "patchkiln.cli.services" in loaded
    assert not {"structlog", "docker", "redis", "celery", "fastapi", "httpx", "mcp"} & loaded


def test_our_warnings_and_a_librarys_are_json_lines_on_standard_error():
    done = python(
        "import logging, structlog, patchkiln.logs\n"
        "patchkiln.logs.configure_logging(logging.WARNING)\n"
        "structlog.get_logger().info('routine')\n"
        "structlog.get_logger().warning('slow', repo='shop')\n"
        "logging.warning('theirs', extra={'data': 'the arguments of a task'})"
    )
    lines = [json.loads(line) for line in done.stderr.splitlines()]
    assert all(line.pop("timestamp") for line in lines)
    assert done.stdout == ""
    assert lines == [{"event": "slow", "level": "warning", "repo": "shop"}, {"event": "theirs", "level": "warning"}]
