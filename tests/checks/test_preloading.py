"""A waiting sandbox has pytest loaded, and a test cannot tell."""

import json
from contextlib import closing

import pytest

from patchkiln.workspace.commands import preloadable, recognise
from tests.checked_projects import Project

pytestmark = pytest.mark.docker

# The process that waited shows in its command line alone.
PROBE = """\
import gc, json, os, signal, sys

def test_probe():
    seen = {
        "path": sys.path, "argv": sys.argv, "cwd": os.getcwd(), "modules": sorted(sys.modules), "flags": str(sys.flags),
        "main": [getattr(sys.modules["__main__"], name, None) for name in ("__file__", "__package__")],
        "env": dict(os.environ, PATCHKILN_REPORT=""), "interrupt": str(signal.getsignal(signal.SIGINT)),
        "finders": [getattr(finder, "__name__", type(finder).__name__) for finder in sys.meta_path],
        "gc": [any(one is sys.modules for one in gc.get_referrers(json)), gc.get_freeze_count() > 1000],
        "ran": os.path.exists("/tmp/ran-early"),
    }
    print("SEEN", json.dumps(seen))
    print("PRELOADED", b"Guard" in open("/proc/self/cmdline", "rb").read())
"""


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    from patchkiln_sandbox.docker.backend import DockerBackend

    data_dir = tmp_path_factory.mktemp("pooled")
    with closing(DockerBackend(data_dir, pool_size=1)) as real:
        yield real
    with closing(DockerBackend(data_dir)) as janitor:
        janitor.sweep(0)


@pytest.fixture
def waiting(tmp_path, pooled):
    """Makes a project, and gives what runs a batch in a sandbox that is waiting for it."""
    made = []

    def make(files=None, command="python -m pytest -qs", **policy):
        made.append(
            Project(
                tmp_path, pooled, {"test_probe.py": PROBE} | (files or {}), checks={"t": {"run": command}}, **policy
            )
        )
        first = made[0].run({"README": ""})

        def run(batch, **options):
            spec = made[0].backend.opened[-1]
            pooled.start_ahead(spec)
            return made[0].run(batch, **options)

        run.project = made[0]
        return first, run

    yield make
    made[0].close()


def seen(verdict):
    lines = dict(
        line.split(" ", 1) for line in verdict.checks[0].log.split("\n") if line.startswith(("SEEN", "PRELOADED"))
    )
    return json.loads(lines["SEEN"]), lines["PRELOADED"] == "True"


@pytest.mark.parametrize("command", ["python -m pytest -qs", "pytest -qs"])
def test_a_preloaded_run_is_like_a_fresh_one(waiting, command):
    first, run = waiting({"lib/x.py": ""}, command, env={"PYTHONPATH": "lib"})
    (fresh, was_preloaded), (warm, is_preloaded) = seen(first), seen(run({"README": ""}))

    assert (was_preloaded, is_preloaded) == (False, True)
    assert warm == fresh
    assert fresh["env"]["PYTHONPATH"] == "lib"
    assert not {"PYTEST_PLUGINS", "PATCHKILN_PYTEST"} & fresh["env"].keys()


@pytest.mark.extended
def test_its_failures_crashes_and_time_outs_are_told_as_usual(waiting):
    _, run = waiting()
    crash = "import os\ndef test_it():\n    os.kill(os.getpid(), 9)\n"
    endless = "import time\ndef test_it():\n    time.sleep(600)\n"
    results = [run({"test_z.py": text}).checks[0] for text in ("def test_it(): assert 0\n", crash)]
    results += run({"test_z.py": endless}, checks={"t": {"run": "python -m pytest -qs", "timeout": 2}}).checks

    assert [(one.status, one.exit_code) for one in results] == [("failed", 1), ("failed", 137), ("timed_out", None)]
    assert all("PRELOADED True" in one.log for one in results[:2])


def test_a_module_that_the_batch_puts_in_the_place_of_a_loaded_one_is_used(waiting):
    _, run = waiting()
    verdict = run({"pluggy.py": "raise SystemExit('my own pluggy')\n"})
    assert (verdict.passed, verdict.checks[0].log) == (False, "my own pluggy\n")


@pytest.mark.parametrize("module", ["sitecustomize", "argparse"])
def test_no_code_of_the_repository_runs_while_it_waits(waiting, module):
    early = "import os\nif 'PATCHKILN_REPORT' not in os.environ:\n    open('/tmp/ran-early', 'w').close()\n"
    real = "import sysconfig\nexec(open(sysconfig.get_path('stdlib') + '/argparse.py').read())\n" * (
        module == "argparse"
    )
    _, run = waiting({f"lib/{module}.py": early + real}, env={"PYTHONPATH": "/kiln/repo/lib"})
    found, is_preloaded = seen(run({"README": ""}))
    assert (found["ran"], is_preloaded) == (False, False)


@pytest.mark.extended
def test_mypy_is_loaded_too(waiting):
    # The image has no mypy. This one tells whether it was imported before the job's variables were set.
    main = "import os\nearly = 'PATCHKILN_REPORT' not in os.environ\n"
    program = "import sys, mypy.main\nprint(mypy.main.early, sys.argv[1:])\nsys.exit(3)\n"
    install = "cp -R tool $(echo $PATCHKILN_ENV/lib/*/site-packages)/mypy"
    files = {"tool/__init__.py": "", "tool/main.py": main, "tool/__main__.py": program}
    first, run = waiting(files, "python -m mypy 'a b'", prepare=[install])

    assert first.checks[0].log == "False ['a b']\n"
    assert [(one.log, one.exit_code) for one in run({"README": ""}).checks] == [("True ['a b']\n", 3)]


@pytest.mark.parametrize(("tool", "module"), [("black", "black"), ("flake8", "flake8.main.cli")])
@pytest.mark.extended
def test_a_tool_in_its_own_environment_is_loaded_for_a_check_and_for_fix(waiting, pooled, tool, module):
    # The image has neither. This one prints whether it was imported early, and fails.
    script = f"#!/kiln/env/tools/{tool}/bin/python\nimport sys, {module} as tool\n"
    script += "sys.exit(f'{tool.early} {sys.argv[1:]}')\n"
    source = "import os\nearly = 'PATCHKILN_CHANGED' not in os.environ\n"
    own = f"$PATCHKILN_ENV/tools/{tool}"
    install = f"python -I -m venv --without-pip {own} && cp -R site/* {own}/lib/*/site-packages"
    files = {f"site/{module.replace('.', '/')}/__init__.py": source, "script": script}
    command, prepare = f"patchkiln-on-changed {tool} -q", [install, f"install script $PATCHKILN_ENV/bin/{tool}"]
    first, run = waiting(files, command, prepare=prepare, fix=[command])

    assert first.checks[0].log == "False ['-q', 'README']\n"
    assert run({"a b": ""}).checks[0].log == "True ['-q', 'a b']\n"
    run.project.fix({"a b": ""})
    pooled.start_ahead(run.project.backend.opened[-1])
    assert run.project.fix({"a b": ""}).summary == f"fix exited with status 123: {command}\nTrue ['-q', 'a b']"


@pytest.mark.extended
def test_what_build_installs_is_seen(waiting):
    install = 'echo \'import os; os.environ["FROM_PTH"] = "1"\' > $(echo $PATCHKILN_ENV/lib/*/site-packages)/new.pth'
    _, run = waiting(prepare=["true"], build=[f"! test -e marker || {install}"])
    assert "FROM_PTH" in seen(run({"marker": ""}))[0]["env"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python -m pytest -q --junitxml=$PATCHKILN_REPORT", ("", "python", True)),
        ("python3.12 -m pytest -k 'a or b; c' \\\n  -n $(nproc) 2>&1\n", ("", "python3.12", True)),
        ("pytest", ("", None, True)),
        ("cd api && A='b c' .venv/bin/pytest -q", ("cd api && A='b c' ", "no", True)),
        ("uv run --no-sync python -W error -m pytest", ("", "no", True)),
        ("coverage run -p -m pytest", None),
        ("./bin/pytest", None),
        ("pytest && coverage report", ("", None, False)),
        *((command, None) for command in ("pytest || true", "pytest; true", "pytest | tee log", "pytest\ntrue")),
        *(
            (command, None)
            for command in ("make pytest", "python -I -m pytest", "pytest-watch", "echo pytest", "! pytest")
        ),
        ("pytest " + "'a' " * 50_000 + ";", None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_which_commands_plainly_run_pytest(command, expected):
    found = recognise(command)
    assert (found and (found.before, getattr(preloadable(command), "python", "no"), found.can_split)) == expected
