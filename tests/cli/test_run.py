import json
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import docker
import psutil
import pytest

from patchkiln.config.operator import OperatorConfig, local_repo
from patchkiln.intake import read_batch
from patchkiln.interrupt import Interrupt
from patchkiln.jobs.request import JobRequest
from patchkiln.pipeline.embedded import run_embedded
from patchkiln.workspace.backends import make_backend
from patchkiln_sandbox.docker.engine import INSTALLATION
from patchkiln_sandbox.owner import installation_id
from tests.cluster import PATCHKILN, create, sandbox_kind, toml, update
from tests.support import git, make_repo, until


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield
    make_backend(sandbox_kind(), folder / "patchkiln").sweep(0)


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "shop", {"a.txt": "one\n"}, bare=False)


def patchkiln(*args, batch=(), **options):
    data = batch if isinstance(batch, str) else json.dumps(batch)
    command = [*PATCHKILN, *args]
    return subprocess.run(command, input=data, capture_output=True, text=True, start_new_session=True, **options)


def test_it_moves_a_checked_out_branch_with_its_files(repo):
    done = patchkiln(
        "run", repo, "--branch", "main", "--check", "grep uno a.txt", batch=[update("a.txt", "one", "uno")]
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert ((repo / "a.txt").read_text(), git(repo, "status", "--porcelain")) == ("uno\n", "")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["call_a.txt", "applied", "a.txt"] in rows
    assert ["check-1", "passed"] in [row[:2] for row in rows]


def test_absolute_paths_below_any_root(repo):
    roots = "/home/dev/shop", "/kiln/repo", repo
    batch = [create(f"{root}/{number}", call_id=str(number)) for number, root in enumerate(roots)]
    done = patchkiln("run", repo, "--branch", "main", "--no-checks", "--root", roots[0], batch=batch)
    assert git(repo, "ls-files").split() == ["0", "1", "2", "a.txt"], done.stdout + done.stderr


def test_a_failed_checks_output_cannot_drive_the_terminal(repo):
    check = r"printf '\033]0;title\007\033[2Jboom\233\n'; exit 4"
    done = patchkiln("run", repo, "--check", check, batch=[create("x")])
    assert (done.returncode, git(repo, "branch", "--format=%(refname:short)")) == (1, "main")
    assert "boom" in done.stdout
    assert done.stdout.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("args", "batch", "status", "cause"),
    [
        ([], [create("x")], 1, "has no checks"),
        (["--no-checks"], [], 2, "empty"),
        (["--no-checks"], "{not json", 2, "JSON"),
        (["--no-checks", "--branch", "a..b"], [create("x")], 2, "branch"),
        (["--no-checks", "--base", "nowhere"], [create("x")], 2, "nowhere"),
        (["--no-checks"], [create("patchkiln.toml", "# rules")], 1, "--approve"),
        (["--no-checks", "--approve"], [create("patchkiln.toml", "not toml")], 1, "patchkiln.toml"),
        (["--no-checks", "--approve"], [create("patchkiln.toml", "# rules")], 0, "Committed"),
        (["--check", "true", "--image", "patchkiln/no-such-image"], [create("x")], 3, "no-such-image"),
    ],
)
def test_exit_statuses(repo, args, batch, status, cause):
    done = patchkiln("run", repo, *args, batch=batch)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)
    assert cause in done.stdout + done.stderr


def test_with_no_engine_and_no_bubblewrap_checks_never_run_bare(repo, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(shutil.which("git"))
    env = os.environ | {"PATH": str(tmp_path / "bin"), "DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    done = patchkiln("run", repo, "--check", f"echo > {tmp_path}/ran", batch=[create("x")], env=env)
    assert (done.returncode, (tmp_path / "ran").exists()) == (3, False)
    assert "only in a sandbox" in done.stdout


def test_with_no_engine_bubblewrap_runs_the_checks(repo, tmp_path):
    env = os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    result = json.loads(patchkiln("run", repo, "--check", "test -f x", "--json", batch=[create("x")], env=env).stdout)
    assert (result["status"], result["sandbox"]) == ("committed", "bubblewrap")


def test_paths_and_commands_are_utf8_in_any_locale(repo):
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = patchkiln("run", repo, "--check", "test -f café", "--branch", "thé", batch=[create("café")], env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert git(repo, "show", "thé:café") == "new"


class Terminal:
    """`patchkiln run` with a terminal of its own."""

    def __init__(self, tmp_path, batch, *args):
        (tmp_path / "batch.json").write_text(json.dumps(batch))
        self.screen, (self.fd, inner) = "", pty.openpty()
        command = ["setsid", "--ctty", *PATCHKILN, "run", *args, tmp_path / "batch.json"]
        self.process = subprocess.Popen(command, stdin=inner, stdout=inner, stderr=inner)
        os.close(inner)

    def expect(self, text):
        while text not in self.screen:
            self.screen += os.read(self.fd, 4096).decode()


@pytest.mark.parametrize(("answer", "status"), [(b"y\n", 0), (b"\n", 1)])
def test_the_user_at_the_terminal_approves(repo, tmp_path, answer, status):
    terminal = Terminal(tmp_path, [create(".github/workflows/ci.yml", "on: push")], "--no-checks", repo)
    terminal.expect("[y/N]")
    assert "+on: push" in terminal.screen
    os.write(terminal.fd, answer)
    assert terminal.process.wait(60) == status


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_the_question_cancels(repo, tmp_path, number):
    terminal = Terminal(tmp_path, [create(".github/workflows/ci.yml", "on: push")], "--no-checks", repo)
    terminal.expect("[y/N]")
    terminal.process.send_signal(number)
    try:
        assert terminal.process.wait(20) == 1
    finally:
        terminal.process.kill()
    terminal.expect("was cancelled")


@pytest.mark.extended
def test_progress_is_shown_and_ctrl_c_cancels(repo, tmp_path):
    terminal = Terminal(tmp_path, [create("x")], "--check", "echo working; sleep 600", repo)
    terminal.expect("check-1: working")
    children = psutil.Process(terminal.process.pid).children(recursive=True)
    os.write(terminal.fd, b"\x03")
    terminal.expect("was cancelled")
    assert (terminal.process.wait(60), git(repo, "rev-list", "--all", "--count")) == (1, "1")
    until(lambda: not any(process.is_running() and process.status() != "zombie" for process in children), timeout=5)
    if sandbox_kind() == "docker":
        label = f"{INSTALLATION}={installation_id(Path(os.environ['XDG_CACHE_HOME']) / 'patchkiln')}"
        assert docker.from_env().api.containers(all=True, filters={"label": label}) == []


@pytest.mark.extended
def test_doctor_notices_checks_that_would_not_load_the_copy(tmp_path):
    files = {"src/shop/__init__.py": "", "patchkiln.toml": '[checks.tests]\nrun = "true"\n'}
    astray = patchkiln("doctor", make_repo(tmp_path / "astray", files))
    assert (astray.returncode, "not from the copy" in astray.stdout) == (1, True), astray.stdout
    files["patchkiln.toml"] = 'env = {PYTHONPATH = "src"}\n' + files["patchkiln.toml"]
    assert "checks load shop from the copy" in patchkiln("doctor", make_repo(tmp_path / "mended", files)).stdout


@pytest.mark.extended
def test_doctor_notices_checks_that_would_reject_every_batch(tmp_path):
    files = {"patchkiln.toml": '[checks.tests]\nrun = "echo no runner; false"\n'}
    examined = patchkiln("doctor", make_repo(tmp_path / "red", files))
    assert examined.returncode == 1
    assert "reject every batch" in examined.stdout
    assert "no runner" in examined.stdout


def test_doctor_says_how_to_make_redis_durable(repo, tmp_path, redis_server):
    redis_server.client.config_set("appendfsync", "everysec")
    repos = {"gone": {"url": tmp_path / "gone"}}
    (tmp_path / "worker.toml").write_text(
        toml({"redis_url": redis_server.url, "sandbox": sandbox_kind(), "repos": repos})
    )
    failures = [
        line for line in patchkiln("doctor", "--config", tmp_path / "worker.toml").stdout.splitlines() if "FAIL" in line
    ]
    assert any("set `appendfsync always`" in line for line in failures)
    assert any("gone:" in line for line in failures)


def test_a_baseline_is_remembered_from_one_run_to_the_next(tmp_path):
    check = "printf '%s\\n' 'a.txt:1: error: old'; exit 1"
    policy = toml({"gate": "no_new_failures", "checks": {"lint": {"run": check, "report": "log"}}})
    repo = make_repo(tmp_path / "red", {"a.txt": "one\n", "patchkiln.toml": policy})
    operator, events = OperatorConfig(), []
    for name in "xy":
        request = JobRequest.of(repo="red", calls=read_batch([create(name)]))
        config = local_repo(repo, {}, operator)
        result = run_embedded(request, config, operator, on_event=events.append, decide=None, interrupt=Interrupt())
        assert result.status == "committed", result.summary
    assert [event.data.get("stage") for event in events].count("baseline") == 1


GREEN = '[checks.tests]\nrun = "grep one a.txt"'


def new_policy(text):
    return [{"type": "delete_file", "path": "patchkiln.toml"}, create("patchkiln.toml", text)["operation"]]


@pytest.mark.parametrize("broken", ["not toml", f'prepare = ["false"]\n{GREEN}', '[checks.tests]\nrun = "pytets"'])
@pytest.mark.extended
def test_a_batch_can_repair_a_broken_policy_with_approval(tmp_path, broken):
    repo, repair = make_repo(tmp_path / "shop", {"a.txt": "one\n", "patchkiln.toml": broken}), new_policy(GREEN)

    def run(batch, *options):
        return json.loads(patchkiln("run", repo, "--branch=main", "--json", *options, batch=batch).stdout)

    unasked = run(repair)
    assert (unasked["reason"], unasked["checks"]) == ("denied", [])
    assert "would be judged by its own patchkiln.toml" in unasked["summary"]
    assert run([*repair, update("a.txt", "one", "two")["operation"]], "--approve")["reason"] == "checks_failed"
    assert run(repair, "--approve")["status"] == "committed"


@pytest.mark.parametrize(
    ("policy", "cause"),
    [(GREEN, "Check tests failed"), ('allowed_paths = ["*.toml"]\n[checks.tests]\nrun = "pytets"', "allowed paths")],
)
def test_a_batch_escapes_neither_a_policy_that_works_nor_the_path_rules_of_a_broken_one(tmp_path, policy, cause):
    repo = make_repo(tmp_path / "shop", {"a.txt": "one\n", "patchkiln.toml": policy})
    batch = [*new_policy('[checks.tests]\nrun = "true"'), update("a.txt", "one", "two")["operation"]]
    done = patchkiln("run", repo, "--branch=main", "--approve", batch=batch)

    assert (done.returncode, cause in done.stdout) == (1, True)
