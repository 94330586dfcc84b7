import subprocess
import sys

import pytest

CLI = "from patchkiln.cli import main; main()"


def without(modules, code, *args):
    hide = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))"
    return subprocess.run([sys.executable, "-c", f"{hide}; {code}", *args], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("module", "extra", "status", "command"),
    [
        ("fastapi", "serve", 2, [CLI, "up"]),
        ("uvloop", "serve", 2, [CLI, "serve"]),
        ("mcp", "mcp", 2, [CLI, "mcp", "shop"]),
        ("agents", "agents", 1, ["import patchkiln.adapters.agents"]),
    ],
)
def test_a_missing_extra_is_named(module, extra, status, command):
    done = without([module], *command)
    assert (done.returncode, f"pip install 'patchkiln[{extra}]'" in done.stderr) == (status, True), done.stderr


def test_help_needs_no_extra():
    done = without(["agents", "fastapi", "jinja2", "mcp", "openai", "prometheus_client", "uvicorn"], CLI, "--help")
    assert (done.returncode, "Commands:" in done.stdout) == (0, True), done.stderr
