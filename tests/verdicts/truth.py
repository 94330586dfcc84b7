"""What a new machine says of a tree, and whether one tree is worse than another. No code of Patchkiln's is used.

Each tree gets a new container with no network. It installs the project from a folder of downloaded wheels, and runs
the project's own commands. What they printed is kept on disk, keyed by the tree, the commands and the tools' versions.
"""

import functools
import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.verdicts.projects import DEPENDENCY

# Only its Python, git, uv and ruff are used. A virtual environment does not load the image's import hook.
IMAGE = "patchkiln/python"
RECORDER = Path(__file__).with_name("recorder.py")

SCRIPT = """\
set -e
cd /tmp && tar x && mkdir out && cd project
git init -q && git config user.name Test && git config user.email test@example.com
git commit -q --allow-empty -m Release && git tag {tag} && git add --force . && git commit -q -m Work
uv venv -q /tmp/venv && . /tmp/venv/bin/activate
set +e
run() {{ name=$1; shift; timeout 120 "$@" > /tmp/out/$name.log 2> /tmp/out/$name.err; \
echo $? > /tmp/out/$name.status; }}
run install uv pip install --no-index --find-links /wheels {install}
if [ "$(cat /tmp/out/install.status)" = 0 ]; then
{checks}
fi
tar c -C /tmp/out .
"""
LINTERS = {"ruff": "ruff check --no-fix --output-format concise .", "mypy": "mypy --no-pretty"}
FINDING = re.compile(r"^(\S+?):(\d+):(?:\d+:)? (?!note:)(.+)$", re.M)


@dataclass
class Outcome:
    broken: str | None  # why the project could not be installed, or a tool could not finish
    tests: list[tuple[str, str, str]]  # the id, the subtest or "", and passed, failed, skipped or xfailed
    findings: Counter  # of (linter, message, line of code), so that a finding stays the same when its code moves

    def having(self, *outcomes):
        return {(test, subtest) for test, subtest, outcome in self.tests if outcome in outcomes}


def regressions(parent, candidate, renamed):
    """How the candidate is worse, apart from lost tests. `renamed` maps old parts of test ids to new ones."""
    if candidate.broken:
        return [candidate.broken]
    failing = {(_rename(test, renamed), subtest) for test, subtest in parent.having("failed", "xfailed")}
    found = [f"{test}{subtest} fails" for test, subtest in candidate.having("failed", "xfailed") - failing]
    found += [f"{linter} finds {message}" for linter, message, _ in candidate.findings - parent.findings]
    return sorted(found)


def lost_tests(parent, candidate, renamed):
    """The test functions of which fewer cases run than on the parent."""

    def functions(outcome, names):
        ran = {test for test, _ in outcome.having("passed", "failed", "xfailed")}
        return Counter(_rename(test, names).partition("[")[0] for test in ran)

    return sorted(functions(parent, renamed) - functions(candidate, {}))


def _rename(test, renamed):
    for old, new in renamed.items():
        test = re.sub(rf"^{re.escape(old)}(?=$|::|\[)", new, test)
    return test


class Truth:
    def __init__(self, project, releases, cache):
        self.project, self.folder = project, cache / "truth"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.wheels = _download_wheels(project, releases, cache / "wheels")
        self.containers_run = 0

    def of(self, files, tag):
        checks = [f"run {linter} {LINTERS[linter]}" for linter in self.project.linters]
        checks.append(
            f"run pytest env PYTHONPATH=/tmp/plugin python -m pytest -q -p recorder {self.project.pytest_arguments}"
        )
        script = SCRIPT.format(tag=tag, install=self.project.install, checks="\n".join(checks))
        sent = {f"project/{path}": data for path, data in files.items()} | {"plugin/recorder.py": RECORDER.read_bytes()}
        inputs = (sorted(sent.items()), script, _tool_versions(), sorted(path.name for path in self.wheels.iterdir()))
        stored = self.folder / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()}.json"
        if not stored.exists():
            outputs = self._run(sent, script)
            with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as file:
                json.dump(outputs, file)
            Path(file.name).replace(stored)
        return self._read(json.loads(stored.read_text()), files)

    def _run(self, sent, script):
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path, data in sent.items():
                member = tarfile.TarInfo(path)
                member.size, member.mtime = len(data), 1700000000
                tar.addfile(member, io.BytesIO(data))
        # The image has uv compile all that it installs, which only costs time in a container that is used once.
        options = ["--interactive", f"--volume={self.wheels}:/wheels:ro", "--env=UV_COMPILE_BYTECODE=0"]
        answer = _docker_run(script, *options, data=archive.getvalue())
        self.containers_run += 1
        with tarfile.open(fileobj=io.BytesIO(answer)) as tar:
            return {Path(one.name).name: tar.extractfile(one).read().decode() for one in tar if one.isfile()}

    def _read(self, outputs, files):
        if int(outputs["install.status"]):
            return Outcome(f"it does not install: {' '.join(outputs['install.err'].split())[-200:]}", [], Counter())
        tests = [tuple(json.loads(line)) for line in outputs.get("tests", "").splitlines()]
        outcome = Outcome(None, tests, Counter())
        found = {"pytest": outcome.having("failed")}
        for linter in self.project.linters:
            found[linter] = FINDING.findall(outputs[f"{linter}.log"])
            for path, line, message in found[linter]:
                outcome.findings[linter, message, files[path].split(b"\n")[int(line) - 1].strip()] += 1
        for tool, faults in found.items():
            # A tool that ran to the end exits with 1 if it found something, and otherwise with 0.
            if (status := int(outputs[f"{tool}.status"])) != bool(faults):
                outcome.broken = f"{tool} stops with status {status}"
        return outcome


def _docker_run(script, *options, data=b""):
    command = ["docker", "run", "--rm", "--network=none", "--memory=2g", *options, IMAGE, "sh", "-c", script]
    done = subprocess.run(command, input=data, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@functools.cache
def _tool_versions():
    """Those of Python, uv, ruff and pytest in the image. They outlast the image's id, which every rebuild changes."""
    printed = _docker_run("python --version && uv --version && ruff --version && pytest --version 2>&1").decode()
    return dict(line.lower().split()[:2] for line in printed.splitlines())


def _download_wheels(project, releases, parent):
    """A folder with every wheel that any of the project's trees may need."""
    versions = _tool_versions()
    # A project that does not name pytest is run with the image's.
    common = [f"pytest=={versions['pytest']}" if name == "pytest" else name for name in project.wheels]
    wanted = [[*common, DEPENDENCY]]
    for files in releases:
        texts = [files[path].decode() for path in re.findall(r"-r (\S+)", project.install)]
        wanted.append([line for text in texts for line in text.splitlines() if line[:1].isalpha()])
    folder = parent / f"{project.name}-{hashlib.sha256(repr((wanted, versions['python'])).encode()).hexdigest()[:12]}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", f"--python-version={versions['python']}"]
        for requirements in filter(None, wanted):
            done = subprocess.run([*pip, "--dest", partial, *requirements], capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
        partial.rename(folder)
    return folder
