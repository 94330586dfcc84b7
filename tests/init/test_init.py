import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from patchkiln.config.policy import parse_policy
from patchkiln.errors import BadRequest
from patchkiln.init import propose, write_policy
from patchkiln.init.probe import COPY, find_code, import_probe

PACKAGE = {"src/shop/__init__.py": "", "tests/test_shop.py": ""}
PYPROJECT = """
[build-system]
requires = ["hatchling", "hatch-vcs"]
build-backend = "hatchling.build"
[project]
name = "shop"
dependencies = ["left==1"]
optional-dependencies = { test = ["pytest"], docs = ["sphinx"] }
[dependency-groups]
dev = ["ruff", "mypy", "tox"]
lint = ["ruff"]
"""


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def proposed(folder, files):
    return parse_policy(propose(write(folder, files)).encode())


def shell(script, folder, **env):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return subprocess.run(["sh", "-c", script], cwd=folder, env={"PATH": path, **env}, capture_output=True, text=True)


def asked_for(command, folder):
    """What a command that reads a manifest would hand to the installer."""
    return shell(command.partition(" >/tmp/wanted.txt")[0], folder).stdout.split()


def test_a_pyproject_is_read_when_setup_runs(tmp_path):
    policy = proposed(tmp_path, PACKAGE | {"pyproject.toml": PYPROJECT})
    assert policy.setup_files == ["/pyproject.toml"]
    assert policy.setup[0] == "uv pip install -r pyproject.toml --extra test --group lint"
    assert list(policy.checks) == ["lint", "tests"]  # mypy is installed but not configured
    assert policy.prepare[-1] == import_probe(["shop"], "src")
    write(tmp_path, {"pyproject.toml": PYPROJECT.replace("hatch-vcs", "hatch-vcs==9")})
    assert asked_for(policy.setup[1], tmp_path) == ["hatchling", "hatch-vcs==9"]


def test_a_uv_project_keeps_its_lock_file_in_step(tmp_path):
    policy = proposed(tmp_path, PACKAGE | {"pyproject.toml": PYPROJECT, "uv.lock": ""})
    assert "uv sync" in policy.setup[0]
    assert (policy.setup_files, policy.lock) == (["/pyproject.toml", "/uv.lock"], ["uv lock"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("setup.py", "import gone\nNEEDS = ['left==1']\nsetup(install_requires=NEEDS, extras_require={'test': ['b']})"),
        ("setup.cfg", "[options]\ninstall_requires =\n  left==1  # why\n[options.extras_require]\ntest = b\ndocs = c"),
    ],
)
def test_a_bump_in_a_setuptools_file_changes_what_setup_installs(tmp_path, name, text):
    policy = proposed(tmp_path, PACKAGE | {"setup.py": "", name: text})
    write(tmp_path, {name: text.replace("==1", "==2")})
    assert asked_for(policy.setup[0], tmp_path) == ["left==2", "b"]


def test_an_old_setuptools_gets_the_wheel_package_that_it_asks_for_late(tmp_path):
    policy = proposed(tmp_path, PACKAGE | {"pyproject.toml": 'build-system.requires = ["setuptools<69"]'})
    assert "uv pip install wheel" in policy.setup


def test_computed_dependencies_are_pointed_out(tmp_path):
    assert "TODO: this project computes" in propose(write(tmp_path, {"setup.py": "setup(install_requires=f())"}))


def test_requirements_files_bring_their_includes(tmp_path):
    files = {"requirements.txt": "-r deps/a.txt", "deps/a.txt": "-c pins.txt", "deps/pins.txt": ""}
    files |= {"requirements-dev.txt": "pytest", "requirements-docs.txt": "sphinx"}
    policy = proposed(tmp_path, PACKAGE | files)
    assert policy.setup == ["uv pip install -r requirements.txt -r requirements-dev.txt"]
    assert policy.setup_files == ["/requirements.txt", "/deps/a.txt", "/deps/pins.txt", "/requirements-dev.txt"]
    assert policy.env == {"PYTHONPATH": f"{COPY}/src"}


def test_an_extension_that_stops_compiling_fails_the_build_even_if_it_is_optional(tmp_path):
    policy = proposed(tmp_path, PACKAGE | {"setup.py": "ext_modules = []", "src/shop/fast.c": ""})
    old = write(tmp_path, {"src/shop/fast.cpython-311-x86_64-linux-gnu.so": ""})
    assert [shell(command, old).returncode for command in policy.build] == [0, 1]
    assert not list(old.rglob("*.so"))


def test_file_names_stay_text_in_the_policy_and_its_commands(tmp_path):
    name = "a'''b\" $(c) requirements-test.txt"
    policy = proposed(tmp_path, PACKAGE | {name: "pytest"})
    assert shlex.split(policy.setup[0]) == ["uv", "pip", "install", "-r", name]


@pytest.mark.parametrize(
    ("files", "image", "runner", "report"),
    [
        ({"go.mod": "", "a_test.go": "", "requirements.txt": ""}, "go", "gotestsum", "junit"),
        ({"Cargo.toml": "", "src/lib.rs": ""}, "rust", "cargo nextest", "junit"),
        ({"package.json": "{}", "test/a.js": ""}, "node", "--test-reporter=junit", "junit"),
        ({"package.json": '{"scripts": {"test": "vitest"}}'}, "node", "--run", "junit"),
        ({"package.json": '{"scripts": {"test": "tsc && tape"}}'}, "node", "npm test", None),
        ({"package.json": "{}", "manage.py": "", "requirements.txt": ""}, "python", "manage.py test", "junit"),
        ({"shop/__init__.py": "", "shop/tests.py": ""}, "python", "python_files=test*.py", "junit"),
        ({"tests.py": "class A(TestCase): pass", "test_b.py": ""}, "python", "python_files=test*.py", "junit"),
        ({"shop/tests.py": "def test_odd(value): pass", "test_b.py": ""}, "python", "-q --junitxml", "junit"),
        ({"package.json": '{"scripts": {"test": "mocha --reporter spec"}}'}, "node", "--reporter xunit", "junit"),
        ({"fib.py": "", "test_fib.py": ""}, "python", "pytest", "junit"),
    ],
)
def test_the_language_is_the_one_that_has_tests(tmp_path, files, image, runner, report):
    policy = proposed(tmp_path, files)
    assert (policy.image, policy.checks["tests"].report) == (f"patchkiln/{image}", report)
    assert runner in policy.checks["tests"].run


def test_jest_without_a_reporter_is_told_how_to_get_one(tmp_path):
    policy = proposed(tmp_path, {"package.json": '{"scripts": {"test": "jest"}}'})
    assert policy.checks["tests"].report is None
    assert "TODO: add jest-junit" in propose(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [({}, "found no Python"), ({"package.json": "{"}, "package.json is not"), ({"pyproject.toml": "["}, "pyproject")],
)
def test_a_folder_that_cannot_be_read_is_refused(tmp_path, files, message):
    with pytest.raises(BadRequest, match=message):
        write_policy(write(tmp_path, files))
    assert not (tmp_path / "patchkiln.toml").exists()


def test_a_policy_is_replaced_only_by_force(tmp_path):
    write(tmp_path, PACKAGE | {"patchkiln.toml": "# mine"})
    with pytest.raises(BadRequest, match="exists already"):
        write_policy(tmp_path)
    assert (tmp_path / "patchkiln.toml").read_text() == "# mine"
    assert write_policy(tmp_path, force=True).read_text() == propose(tmp_path)


@pytest.mark.parametrize(
    ("paths", "modules"),
    [
        ("src/a/__init__.py src/b/__init__.py other/__init__.py", ["a", "b"]),
        ("a/__init__.py tests/__init__.py docs/conf.py release.py", ["a"]),
        ("six.py setup.py test_six.py", ["six"]),
        ("src/__init__.py src/a.py", ["src"]),
        ("lib/yaml/__init__.py release.py", ["yaml"]),
        ("src/main.rs", []),
    ],
)
def test_top_level_modules(tmp_path, paths, modules):
    assert find_code(write(tmp_path, dict.fromkeys(paths.split(), "")))[1] == modules


def test_the_probe_fails_when_an_installed_package_would_win(tmp_path):
    write(tmp_path, {"copy/shop/__init__.py": "raise SystemExit(9)", "installed/shop/__init__.py": ""})
    probe = import_probe(["shop", "removed"], "").replace(COPY, f"{tmp_path}/copy")
    assert shell(probe, tmp_path / "copy").returncode == 0
    shadowed = shell(probe, tmp_path / "copy", PYTHONPATH=f"{tmp_path}/installed")
    assert (shadowed.returncode, f"shop from {tmp_path}/installed" in shadowed.stderr) == (1, True)
    assert "from nowhere" in shell(import_probe(["shop"], "copy"), tmp_path).stderr


def test_a_first_dependency_is_installed(tmp_path):
    policy = proposed(tmp_path, PACKAGE | {"setup.py": "setup(name='shop')"})
    assert asked_for(policy.setup[0], tmp_path) == []

    write(tmp_path, {"setup.py": "setup(name='shop', install_requires=['six'])"})
    assert asked_for(policy.setup[0], tmp_path) == ["six"]


def test_checks_run_side_by_side_unless_a_script_may_build_what_another_reads(tmp_path):
    assert proposed(tmp_path, {"package.json": '{"scripts": {"test": "vitest", "lint": "eslint ."}}'}).parallel
    assert not proposed(tmp_path, {"package.json": '{"scripts": {"test": "tsc && tape"}}'}).parallel


@pytest.mark.parametrize(("needs", "shards"), [("pytest", 1), ("pytest_xdist[psutil]>=3", "auto")])
def test_a_suite_that_uses_xdist_is_split(tmp_path, needs, shards):
    assert proposed(tmp_path, PACKAGE | {"requirements-test.txt": needs}).checks["tests"].shards == shards


@pytest.mark.parametrize(("build", "checks"), [("vite build", ["types"]), ("tsc", [])])
def test_typescript_is_checked_unless_a_script_does_that(tmp_path, build, checks):
    manifest = f'{{"scripts": {{"build": "{build}"}}, "devDependencies": {{"typescript": "5"}}}}'
    assert list(proposed(tmp_path, {"package.json": manifest, "tsconfig.json": "{}"}).checks) == checks


@pytest.mark.parametrize(("settings", "is_told"), [("", True), ('raw-options.tag_regex = "shop-(.*)"', False)])
def test_a_version_from_tags_is_given_to_the_installer_unless_the_tags_have_a_form_of_their_own(
    tmp_path, settings, is_told
):
    policy = proposed(tmp_path, PACKAGE | {"pyproject.toml": f"{PYPROJECT}[tool.hatch.version]\n{settings}"})
    assert ("PRETEND_VERSION=$PATCHKILN_VERSION" in policy.prepare[0]) == is_told
