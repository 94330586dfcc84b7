"""The peers: three ways to run a policy's commands in a container, with none of Patchkiln's code but the helpers.

Each has the policy's image, and the project installed by the policy's own commands. That lies in a folder of the
host's, so a slow storage driver does not count against them. They run the checks in order, and stop at the first
failing check or test. They are given the edited files ready made, do not commit, and are not timed for their teardown.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import docker

from benchmarks.inputs import CACHE
from benchmarks.peers import LABEL, RUN_ID, used_once_pool
from benchmarks.suites.projects import Project, digest
from benchmarks.work import expect
from patchkiln import helpers
from patchkiln.checks.plan import changed_list
from patchkiln.config.policy import Check, holds_tests
from patchkiln_sandbox.docker.images import host_arguments, host_files

Texts = dict[str, str]  # the files that differ from the project's, by path
USER = os.getuid() or 1000  # some tests fail for root
TIMED = "benchmark-check-time"  # in the output, before a check's name, start and end
TIMED_OUT = 124  # the exit status of `timeout`


@dataclass
class Run:
    status: int
    output: str

    @property
    def stages(self) -> dict[str, float]:
        """How long each check took, in milliseconds. No harness that runs them all can beat the slowest."""
        found = re.findall(rf"{TIMED} (\S+) ([\d.]+) ([\d.]+)\n", self.output)
        return {name: (float(ended) - float(began)) * 1000 for name, began, ended in found}


@dataclass
class Baseline:
    """What the checks say of the project as it is. A peer has no gate, so it is told to pass over these."""

    failing_tests: list[str]
    failing_linters: dict[str, int]  # with the number of lines that each wrote
    seconds: float


class Installed:
    """A project with its dependencies, kept between invocations. `cold` has no check's caches, and `warm` has all."""

    def __init__(self, project: Project) -> None:
        self.project, self.policy = project, project.policy
        expect(not self.policy.services and not self.policy.system_packages, "peers run no services or system_packages")
        commands = [(name, check.run, check.env, check.cwd) for name, check in self.policy.checks.items()]
        inputs = self.policy.model_dump(include={"setup", "prepare", "build", "env"}), commands, helpers.fingerprint()
        key = digest(project.digest, docker.from_env().images.get(self.policy.image).id, inputs)
        self.folder = CACHE / "installed" / f"{project.name}-{key}"
        self.baseline, stored = Baseline([], {}, 0), self.folder / "baseline.json"
        if not stored.exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            self._install()
            self.baseline = self._find_baseline()
            if self.baseline.failing_tests:
                done = self.run_once(self.folder / "warm", self.checks(), "--network=none")
                expect(done.status == 0, f"its checks fail even without the tests that fail already: {done.output}")
            stored.write_text(json.dumps(asdict(self.baseline)))
        self.baseline = Baseline(**json.loads(stored.read_text()))

    def copy(self, folder: Path, caches: str) -> None:
        """Fill the folder anew. Caches that tools keep beside the dependencies, as Go does, are there for everyone."""
        for part in "env", "repo", helpers.FOLDER:
            shutil.rmtree(folder / part, ignore_errors=True)
        subprocess.run(
            ["cp", "-al", self.folder / "warm/env", self.folder / "warm" / helpers.FOLDER, folder], check=True
        )
        subprocess.run(["cp", "-a", self.folder / caches / "repo", folder], check=True)

    def options(self, folder: Path) -> list[str]:
        return [f"--user={USER}", f"--volume={folder}:/kiln", "--tmpfs=/tmp:exec", f"--label={LABEL}={RUN_ID}"]

    def shell(self, *steps: str) -> list[str]:
        """The command that runs the steps in the copy, for as long as they succeed."""
        variables = self.policy.env | self.project.env
        variables |= {"HOME": "/tmp", "PATCHKILN_ENV": "/kiln/env", "PATCHKILN_CPUS": str(os.cpu_count())}
        variables |= {"PATCHKILN_VERSION": self.project.tag.removeprefix("v")}
        variables |= {"PATCHKILN_REPORT": "/tmp/report", "PATCHKILN_CHANGED": os.devnull}
        start = f"cd /kiln/repo && export PATH=/kiln/env/bin:/kiln/{helpers.FOLDER}/bin:$PATH {_assign(variables)}"
        return ["sh", "-c", " && ".join([start, *(f"({step}\n)" for step in steps)])]

    def checks(self, changed: Iterable[str] = ()) -> list[str]:
        """The command for a whole job."""
        steps = [
            _timing(name)
            + self.step(check, changed=changed)
            + (" || true" if name in self.baseline.failing_linters else "")
            for name, check in self.policy.checks.items()
        ]
        return self.shell(*self.fix(changed), *self.policy.build, *steps)

    def fix(self, changed: Iterable[str]) -> list[str]:
        """The steps that format the changed files."""
        listing = _listing(changed, self.policy.fix_when)
        return [_timing("fix") + listing + step for step in self.policy.fix if listing]

    def step(self, check: Check, *test_files: str, changed: Iterable[str] = (), timeout: float | None = None) -> str:
        """A check that stops at its first failure."""
        options = [f"--deselect={test}" if "::" in test else f"--ignore={test}" for test in self.baseline.failing_tests]
        variables = check.env | {"PYTEST_ADDOPTS": shlex.join(["-x", *options, *test_files])}
        script = f'export GOFLAGS="$GOFLAGS -failfast"; {check.run.replace("--no-fail-fast", "--fail-fast")}'
        limit = f"timeout --kill-after=1 {timeout:.0f} " if timeout else ""
        start = f"{_listing(changed, check.paths, check.cwd)}cd {shlex.quote(check.cwd)}"
        return f"{start} && {_assign(variables)} {limit}sh -c {shlex.quote(script)}"

    def _install(self) -> None:
        warm = self.folder / "warm"
        (warm / "env").mkdir(parents=True)
        self.project.make_repo(warm / "repo", bare=False)
        for path, (mode, content) in helpers.files().items():
            (warm / path).parent.mkdir(parents=True, exist_ok=True)
            (warm / path).write_bytes(content)
            (warm / path).chmod(mode)
        (self.folder / "host").mkdir()
        for path, content in host_files().items():
            (self.folder / path).write_bytes(content)
        subprocess.run(["chown", "-R", str(USER), warm], check=True)
        online = '. /host/env; export CARGO_HTTP_CAINFO="$SSL_CERT_FILE"; '
        steps = ["! command -v patchkiln-env-init || patchkiln-env-init", *(online + one for one in self.policy.setup)]
        options = ["--network=host", f"--volume={self.folder / 'host'}:/host:ro"]
        options += [f"--env={name}={value}" for name, value in host_arguments().items()]
        done = self.run_once(warm, self.shell(*steps, *self.policy.prepare), *options)
        expect(done.status == 0, f"it does not install: {done.output}")
        (self.folder / "cold").mkdir()
        subprocess.run(["cp", "-a", warm / "repo", self.folder / "cold"], check=True)

    def _find_baseline(self) -> Baseline:
        found, warm, started = Baseline([], {}, 0), self.folder / "warm", time.monotonic()
        for name, check in self.policy.checks.items():
            whole = f"cd {shlex.quote(check.cwd)} && {_assign(check.env)} sh -c {shlex.quote(check.run)}"
            done = self.run_once(warm, self.shell(*self.policy.build, with_report(whole)), "--network=none")
            if done.status and not holds_tests(check.report):
                found.failing_linters[name] = done.output.count("\n")
            elif done.status:
                failed = warm / "repo" / check.cwd / ".pytest_cache/v/cache/lastfailed"
                expect(failed.exists(), f"{name} fails as it is: {done.output}")
                found.failing_tests += json.loads(failed.read_text())
        found.seconds = time.monotonic() - started
        return found

    def run_once(self, folder: Path, command: list[str], *options: str) -> Run:
        return _docker("run", "--rm", *self.options(folder), *options, self.policy.image, *command)


def with_report(step: str) -> str:
    """The step, followed by the report that it wrote."""
    return f"rm -f $PATCHKILN_REPORT; {step}; status=$?; cat $PATCHKILN_REPORT 2>/dev/null; exit $status"


class Peer:
    """Use it as a context manager. `ready` is not timed; `job` is, until it yields."""

    def __init__(self, installed: Installed) -> None:
        self.installed, self.stack, self.edited = installed, ExitStack(), {}
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="peer-", dir=CACHE)))
        self.folder.chmod(0o755)

    def __enter__(self) -> "Peer":
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def ready(self, parent: Texts) -> None:
        self.installed.copy(self.folder, "cold")
        self.edited = {}
        self.write(parent)

    @contextmanager
    def job(self, candidate: Texts) -> Iterator[Run]:
        self.write(candidate)
        yield self.run(self.installed.checks(candidate))

    def run(self, command: list[str]) -> Run:
        raise NotImplementedError

    def write(self, wanted: Texts) -> None:
        """Only the files that differ get a new date, as in an editor."""
        for path in self.edited.keys() | wanted.keys():
            if self.edited.get(path) != wanted.get(path):
                (self.folder / "repo" / path).write_text(wanted.get(path) or self.installed.project.text(path))
        self.edited = wanted


class Fresh(Peer):
    """`docker run --rm` on a clean checkout."""

    def run(self, command: list[str]) -> Run:
        return self.installed.run_once(self.folder, command, "--network=none")


class Pooled(Peer):
    """llm-sandbox's pool of containers that are started ahead and used once, on a clean checkout."""

    def __enter__(self) -> Peer:
        mounts = {"volumes": [f"{self.folder}:/kiln"], "tmpfs": {"/tmp": "exec"}}
        options = {"user": str(USER), "network_mode": "none", **mounts}
        self.pool = self.stack.enter_context(used_once_pool(self.installed.policy.image, options))
        return self

    @contextmanager
    def job(self, candidate: Texts) -> Iterator[Run]:
        from llm_sandbox.pool.session import PooledSandboxSession

        self.write(candidate)
        with PooledSandboxSession(self.pool, workdir="/tmp") as session:
            done = session.execute_command(self.installed.checks(candidate))
            yield Run(done.exit_code, done.stdout + done.stderr)


class Kept(Peer):
    """`docker exec` in one container that is never thrown away, with every cache warm."""

    def __enter__(self) -> "Kept":
        self.installed.copy(self.folder, "warm")
        options = ["--detach", "--init", "--network=none", *self.installed.options(self.folder)]
        started = _docker("run", *options, self.installed.policy.image, "sleep", "infinity")
        expect(started.status == 0, started.output)
        self.container, self.written = started.output.strip(), 0.0
        self.stack.callback(_docker, "rm", "--force", self.container)
        return self

    def ready(self, parent: Texts) -> None:
        # Python and mypy tell a file's versions apart by size and by whole seconds.
        time.sleep(max(self.written + 1 - time.time(), 0))

    def write(self, wanted: Texts) -> None:
        super().write(wanted)
        self.written = time.time()

    def run(self, command: list[str]) -> Run:
        return _docker("exec", self.container, *command)


PEERS = {"fresh": Fresh, "llm-sandbox": Pooled, "kept": Kept}


def _timing(name: str) -> str:
    """Shell that prints when its subshell began and ended. It starts no program, so it costs the peer nothing."""
    at_exit = f"read ended _ < /proc/uptime; echo {TIMED} {shlex.quote(name)} $began $ended"
    return f"read began _ < /proc/uptime; trap {shlex.quote(at_exit)} EXIT; "


def _listing(changed: Iterable[str], patterns: list[str], cwd: str = ".") -> str:
    """Shell that lists the changed files in $PATCHKILN_CHANGED. It is empty if the patterns name none of them."""
    text = changed_list(changed, patterns, cwd).file.data.decode()
    return text and f"printf %s {shlex.quote(text)} > /tmp/changed; export PATCHKILN_CHANGED=/tmp/changed; "


def _assign(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def _docker(*arguments: str) -> Run:
    done = subprocess.run(["docker", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return Run(done.returncode, done.stdout.decode(errors="replace"))
