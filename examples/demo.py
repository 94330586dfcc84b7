"""Land one batch and roll back another, through a real queue and a real sandbox. `make demo` runs this.

It starts its own Redis and worker in a temporary folder, and removes all that it made.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal

import docker
from rich.console import Console
from rich.padding import Padding
from rich.syntax import Syntax
from rich.table import Table

from patchkiln import Client, Fault, JobResult, UnknownRepository
from patchkiln.workspace.backends import make_backend

Sandbox = Literal["docker", "bubblewrap"]

FILES = {
    "patchkiln.toml": '[checks.tests]\nrun = "python3 -m unittest"\n',
    "sequences.py": "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\n",
    "report.py": "from sequences import fib\n\n\ndef first(count):\n    return [fib(n) for n in range(count)]\n",
    "test_report.py": """\
import unittest

from report import first


class ReportTest(unittest.TestCase):
    def test_first(self):
        self.assertEqual(first(6), [0, 1, 1, 2, 3, 5])
""",
}

RENAME = {
    "sequences.py": """\
@@
-def fib(n):
-    return n if n < 2 else fib(n - 1) + fib(n - 2)
+def fibonacci(n):
+    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
""",
    "report.py": """\
@@
-from sequences import fib
+from sequences import fibonacci
@@ def first(count):
-    return [fib(n) for n in range(count)]
+    return [fibonacci(n) for n in range(count)]
""",
}

BREAKAGE = {
    "report.py": """\
@@
 def first(count):
+    # A harmless comment, which goes down with the rest of its batch.
""",
    "sequences.py": """\
@@ def fibonacci(n):
-    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
+    return 1 if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
""",
}

console = Console(markup=False, highlight=False)


def demonstrate(kiln: Client, repo: Path, sandbox: Sandbox) -> None:
    start = git(repo, "rev-parse", "main")

    console.rule("1. A model renames fib to fibonacci in two files")
    renamed = submit(kiln, RENAME, "Rename fib to fibonacci")
    confirm(renamed.status == "committed", "The batch was committed.")
    confirm([check.status for check in renamed.checks] == ["passed"], "The tests passed first.")
    confirm(renamed.sandbox == sandbox, f"They ran in a throwaway {sandbox} sandbox.")
    confirm(git(repo, "rev-list", f"{start}..main") == renamed.commit, "main gained exactly one commit.")
    confirm(git(repo, "grep", "-lw", "fibonacci", "main").count("main:") == 2, "Both files hold the new name.")

    console.rule("2. Its next batch breaks a test")
    broken = submit(kiln, BREAKAGE, "Start the sequence at 1")
    confirm(broken.reason == "checks_failed", "The batch was rejected.")
    confirm([call.state for call in broken.calls] == ["rolled_back"] * 2, "Both calls were rolled back.")
    confirm("test_first" in broken.outputs[0]["output"], "The model is told which test failed.")
    confirm(git(repo, "rev-parse", "main") == renamed.commit, "main did not move.")

    console.rule("git log main")
    console.print(git(repo, "log", "--format=%h %s", "main"))


def submit(kiln: Client, diffs: dict[str, str], message: str) -> JobResult:
    """Send the calls as the Responses API gives them, and show what comes back."""
    calls: list[dict[str, Any]] = []
    for number, (path, diff) in enumerate(diffs.items(), 1):
        operation = {"type": "update_file", "path": path, "diff": diff}
        calls.append({"type": "apply_patch_call", "call_id": f"call_{number}", "operation": operation})
        console.print(f"call_{number}: update_file {path}", style="bold")
        console.print(Padding(Syntax(diff.rstrip(), "diff", theme="ansi_dark"), (0, 0, 1, 2), expand=False))

    with console.status("Waiting for the worker"):
        result = kiln.submit("demo", calls, branch="main", message=message).result(timeout=300)

    table = Table("Call", "Status", "What the model is told", show_lines=True)
    for output in result.outputs:
        table.add_row(output["call_id"], output["status"], output["output"])
    console.print(table)
    return result


def confirm(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"The demo failed. This is not so: {claim}")
    console.print(f"ok  {claim}", style="green")


def git(repo: Path, *args: str) -> str:
    identity = ["-c", "user.name=Demo", "-c", "user.email=demo@example.com"]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}  # none of the user's hooks or signing
    return subprocess.check_output(["git", *identity, *args], cwd=repo, env=env, text=True).strip()


def make_repository(folder: Path) -> Path:
    work = folder / "work"
    work.mkdir()
    for name, text in FILES.items():
        (work / name).write_text(text)
    git(work, "init", "--quiet", "--initial-branch=main")
    git(work, "add", ".")
    git(work, "commit", "--quiet", "--message=Add the Fibonacci report")
    git(folder, "clone", "--quiet", "--bare", "work", "demo.git")
    return folder / "demo.git"


def choose_sandbox() -> Sandbox:
    try:
        docker.from_env().ping()
    except (docker.errors.DockerException, OSError):
        return "bubblewrap"
    return "docker"


@contextmanager
def running(log: Path, *command: str | Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("a") as out, subprocess.Popen(command, stdout=out, stderr=out, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def service(folder: Path, repo: Path, sandbox: Sandbox) -> Iterator[Client]:
    """A Redis, a worker that serves the repository as "demo", and a client."""
    socket, config, log = folder / "redis.sock", folder / "worker.toml", folder / "log"
    url = f"unix://{socket}"
    options = ["--port", "0", "--unixsocket", socket, "--appendonly", "yes", "--save", "", "--dir", folder]
    config.write_text(
        f'redis_url = {json.dumps(url)}\ndata_dir = "data"\nsandbox = "{sandbox}"\nconcurrency = 1\n'
        f'[repos.demo]\nurl = "{repo.name}"\nbranches = ["main"]\n'
    )
    try:
        with (
            running(log, "redis-server", *options) as redis,
            running(log, sys.executable, "-m", "patchkiln", "worker", "--config", config) as worker,
            Client(url) as kiln,
        ):
            deadline = time.monotonic() + 60
            while not is_served(kiln):
                if redis.poll() is not None or worker.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"Redis or the worker did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield kiln
    finally:
        with closing(make_backend(sandbox, folder / "data")) as backend:
            backend.sweep(0)  # a worker keeps its snapshots for its next start


def is_served(kiln: Client) -> bool:
    try:
        kiln.draft("demo")
    except (Fault, UnknownRepository):
        return False
    return True


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up, as on Ctrl-C
    sandbox = choose_sandbox()
    console.print(f"Starting Redis and a worker, with checks in {sandbox}.")
    with tempfile.TemporaryDirectory(prefix="patchkiln-demo-") as name:
        folder = Path(name)
        repo = make_repository(folder)
        with service(folder, repo, sandbox) as kiln:
            demonstrate(kiln, repo, sandbox)


if __name__ == "__main__":
    main()
