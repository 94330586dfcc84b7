"""The examples and the code in docs/agents.md, run as they are."""

import gc
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.scripted_model import DEFINITION, USE, patch
from tests.shops import Shop
from tests.support import git

ROOT = Path(__file__).parents[2]


def run(name, *args, status=0, cwd=None):
    done = subprocess.run([sys.executable, ROOT / "examples" / name, *args], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def test_agent_loop(shop, model):
    run("agent_loop.py", shop.name, "agent/rename", "Rename fib to fibonacci")
    model.assert_told_of_the_rename()
    shop.assert_renamed("agent/rename")


@pytest.mark.extended
def test_a_background_run_is_resumed_after_a_crash(shop, model, monkeypatch):
    monkeypatch.setenv("POLL_EVERY", "0")
    model.refuse_turn = 2  # just after the first edit was applied
    printed = run("background_run.py", "start", shop.name, "main", "Rename fib to fibonacci", status=1)
    run("background_run.py", "resume", printed.split()[-1])
    model.assert_told_of_the_rename()
    shop.assert_renamed()


@pytest.mark.extended
def test_best_of_n(shop, model):
    model.answers += [[DEFINITION], [DEFINITION, USE, patch("notes", "+more\n", "create_file")], [DEFINITION, USE]]
    printed = run("best_of_n.py", shop.name, "main", "Rename fib to fibonacci", "maths.py", "report.py")
    assert (printed.count("verified"), printed.count("checks_failed")) == (2, 1)
    assert printed.endswith("not run again: tests\n")
    shop.assert_renamed()
    assert "notes" not in git(shop.path, "ls-tree", "main")


def test_the_manuals_code(worker, kiln, model):
    shop = Shop("shop", worker.config.parent / "shop.git")
    model.answers.append([DEFINITION, USE])
    page, names = ROOT / "docs" / "agents.md", {}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), names)
    names.clear()
    gc.collect()  # a Celery result talks to Redis as it is freed, so that must be before Redis stops
    for branch in ("batch", "draft", "loop", "claude", "gemini", "chat", "sdk", "celery"):
        shop.assert_renamed(f"agent/{branch}")
    assert [len(shop.commits(branch)) for branch in ("agent/ci", "bot/notes", "main")] == [1, 1, 0]


@pytest.mark.extended
def test_the_demo_leaves_nothing_behind(tmp_path_factory, monkeypatch):
    scratch = tmp_path_factory.mktemp("d")  # a short name, since a socket's path is limited
    monkeypatch.setenv("TMPDIR", str(scratch))
    assert "ok  main did not move." in run("demo.py")
    assert list(scratch.iterdir()) == []
