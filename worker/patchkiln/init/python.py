"""A policy for a Python project."""

import re
import shlex
from typing import Any

from patchkiln.config.policy import Check
from patchkiln.init.probe import COPY, find_code, import_probe, top_level_modules
from patchkiln.init.project import Project, dig
from patchkiln.init.proposal import IN_A_COPY, REPORT, Proposal
from patchkiln.init.requirements import (
    DependencyList,
    choose,
    find_sources,
    install_printed,
    script_installs,
    with_includes,
)
from patchkiln.workspace.version import VARIABLE as VERSION

MARKERS = ("/pyproject.toml", "/setup.py", "/setup.cfg", "/*requirements*.txt", "/requirements/*.txt")

_PRINT_BUILD_REQUIREMENTS = (
    'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\\n")'
)
# What a backend asks for only once it is running, when there is no network.
_LATE_REQUIREMENTS = {
    "hatchling": "editables",
    "setuptools": "wheel",
    "mesonpy": "ninja",
    "scikit_build_core": "cmake ninja",
}
# Runs a script that starts Django's test runner, which has no option to write a report.
_REPORTING = """python -c '
import os, runpy, sys, xmlrunner
from django.test.runner import DiscoverRunner
report = open(os.environ["PATCHKILN_REPORT"], "wb", buffering=0)
DiscoverRunner.test_runner = lambda _, **options: xmlrunner.XMLTestRunner(report, **options)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
'"""
# How to tell each tool that takes a version from git tags which one to use.
_VERSION_VARIABLES = {
    r"setuptools[-_]scm|hatch-vcs|flit[-_]scm": "SETUPTOOLS_SCM_PRETEND_VERSION",
    r"source *= *.scm": "PDM_BUILD_SCM_VERSION",
    r"poetry-dynamic-versioning": "POETRY_DYNAMIC_VERSIONING_BYPASS",
    r"uv-dynamic-versioning": "UV_DYNAMIC_VERSIONING_BYPASS",
}
_OWN_TAGS = r"tag[-_](regex|pattern|filter)|describe_command|\bpattern(-prefix)? *="
_WITHOUT_GIT = "mkdir -p /tmp/no-git && ln -sf /bin/false /tmp/no-git/git && PATH=/tmp/no-git:$PATH"
_OWN_PATH = r"^(-e *|--editable[ =]*)?\."


def propose(project: Project) -> Proposal:
    pyproject = project.toml("pyproject.toml")
    sources = find_sources(project, pyproject)
    policy = Proposal("patchkiln/python", checks=_checks(project, pyproject, sources))
    commands = " ".join(check.run for check in policy.checks.values())
    _add_setup(policy, project, pyproject, choose(sources, re.findall(r"\b(?:pytest|ruff|mypy)\b", commands)))
    if script := next(iter(project.find("/run*tests.py", "/test*/run*tests.py")), None):
        policy.todo.append(f"{script} looks like the project's own test runner. If it is, run it in [checks.tests].")
    if _REPORTING in commands:
        policy.setup.append("uv pip install unittest-xml-reporting")
    folder, modules = find_code(project.folder)
    if "build-system" in pyproject or project.has("setup.py"):
        _add_install(policy, project, pyproject)
    elif modules:
        policy.env["PYTHONPATH"] = f"{COPY}/{folder}".rstrip("/")
    if modules:
        policy.prepare.append(import_probe(modules, folder))
    return policy


def _checks(project: Project, pyproject: dict[str, Any], sources: list[DependencyList]) -> dict[str, Check]:
    declared = {package for source in sources for package in source.packages}
    tools = pyproject.get("tool", {})
    checks = {}
    if "ruff" in tools or "ruff" in declared or project.find("/ruff.toml", "/.ruff.toml"):
        checks["lint"] = Check(run=f"ruff check --no-fix --output-format sarif -o {REPORT} .", report="sarif")
    mypy_ini = "".join(map(project.text, ("mypy.ini", ".mypy.ini", "setup.cfg"))).partition("[mypy]")[2]
    if "mypy" in declared and ("mypy" in tools or mypy_ini):
        has_targets = re.search(r"^(files|packages|modules) *=", mypy_ini.split("\n[")[0], re.M) or any(
            dig(tools, "mypy", key) for key in ("files", "packages", "modules")
        )
        targets = [] if has_targets else [f"-p {name}" for name in top_level_modules(project.folder)] or ["."]
        checks["types"] = Check(run=" ".join(["mypy --no-pretty", *targets]), report="log")
    if project.has("manage.py") and "pytest-django" not in declared:
        checks["tests"] = Check(run=f"{_REPORTING} manage.py test", report="junit")
    elif (options := _pytest_options(project, tools)) is not None:
        # A suite that is written for xdist does not depend on the order of its tests.
        shards = {"shards": "auto"} if "pytest-xdist" in declared else {}
        run = f"python -m pytest -q {options}--junitxml={REPORT}"
        checks["tests"] = Check.model_validate({"run": run, "report": "junit", **shards})
    return checks


def _pytest_options(project: Project, tools: dict[str, Any]) -> str | None:
    """What pytest needs in order to find all the project's tests. None if it seems to have none."""
    settings = project.text("setup.cfg") + project.text("tox.ini")
    if "pytest" in tools or project.has("pytest.ini") or re.search(r"^\[(tool:)?pytest\]", settings, re.M):
        return ""
    usual = project.find("test_*.py", "*_test.py")
    # unittest, which writes no report itself, also runs files such as tests.py.
    others = project.find("tests.py", "/test*.py", "/test*/test*.py", "!test_*.py")
    if any(not usual or "TestCase" in project.text(path) for path in others):
        return "-o 'python_files=test*.py *_test.py' "
    return "" if usual else None


def _add_setup(policy: Proposal, project: Project, pyproject: dict[str, Any], chosen: list[DependencyList]) -> None:
    files = [name for name in ("pyproject.toml", "setup.py", "setup.cfg") if project.has(name)]
    options = [f"--{s.kind} {shlex.quote(s.name)}" for s in chosen if s.kind in ("extra", "group")]
    if project.has("uv.lock") and any(source.kind == "pyproject" for source in chosen):
        files += ["uv.lock", *(f"{member}/pyproject.toml" for member in _members(project, pyproject))]
        # Neither --frozen nor --locked: a batch that bumps a dependency is tested against the new one.
        options += ["--all-packages"] if _members(project, pyproject) else []
        policy.setup.append(" ".join([f"{IN_A_COPY} && uv sync --no-install-workspace --no-default-groups", *options]))
        policy.lock, policy.lock_paths = ["uv lock"], ["/uv.lock"]
        options, chosen = [], []
    elif dig(pyproject, "tool", "poetry", "dependencies"):
        files += project.find("/poetry.lock")
        poetry = "VIRTUAL_ENV=$PATCHKILN_ENV uv tool run poetry"
        policy.setup.append(f"{IN_A_COPY} && {poetry} lock && {poetry} install --no-root")
        options, chosen = [], []
    elif any(source.kind == "pyproject" for source in chosen):
        options.insert(0, "-r pyproject.toml")
    elif not any(source.main and source.declared for source in chosen) and re.search(
        r'install_requires|dynamic.*["\']dependencies', "".join(map(project.text, files))
    ):
        policy.todo.append("this project computes its dependencies. Add a command that installs them to `setup`.")
    listed = [source.name for source in chosen if source.kind == "file"]
    included = [file for name in listed for file in with_includes(project, name)]
    options += [f"-r {shlex.quote(name)}" for name in listed]
    if options:
        # A line such as `-e .` needs the source. `prepare` installs the project itself.
        own = [file for file in included if re.search(_OWN_PATH, project.text(file), re.M)]
        without_own = f"{IN_A_COPY} && sed -Ei '/{_OWN_PATH}/d' {shlex.join(own)} && " if own else ""
        policy.setup.append(f"{without_own}uv pip install {' '.join(options)}")
    policy.setup += script_installs(chosen)
    policy.setup_files = [f"/{name}" for name in dict.fromkeys(files + included)]


def _add_install(policy: Proposal, project: Project, pyproject: dict[str, Any]) -> None:
    """Install the copy in editable form, and rebuild what is compiled for every batch."""
    backend = (dig(pyproject, "build-system", "build-backend") or "setuptools").split(".")[0]
    has_requirements = dig(pyproject, "build-system", "requires")
    policy.setup.append(install_printed(_PRINT_BUILD_REQUIREMENTS) if has_requirements else "uv pip install setuptools")
    if backend in _LATE_REQUIREMENTS:
        policy.setup.append(f"uv pip install {_LATE_REQUIREMENTS[backend]}")
    targets = " ".join(f"-e {shlex.quote(folder)}" for folder in (".", *_members(project, pyproject)))
    install = f"uv pip install --no-deps --no-build-isolation --reinstall {targets}"
    # An optional extension that fails to compile would leave the old library in use, so that goes first.
    remove_old = r"find . \( -name '*.cpython-*.so' -o -name '*.abi3.so' \) -delete"
    if re.search(r"ext_modules", project.text("setup.py")) and project.find("*.c", "*.cc", "*.cpp", "*.pyx"):
        policy.build = [
            remove_old,
            _gently("python -W ignore setup.py -q build_ext --inplace --force", project, pyproject)
            + " && find . -name '*.so' -not -path './build/*' | grep .",
        ]
    elif backend in ("mesonpy", "scikit_build_core", "maturin") or dig(pyproject, "tool", "setuptools", "ext-modules"):
        policy.build = [remove_old, _gently(install, project, pyproject)]
    policy.prepare.append(_gently(install, project, pyproject, hide_git=not policy.build))


def _with_version(command: str, project: Project, *, hide_git: bool) -> str:
    """Tell the installer its version. One that asks git, which differs for every batch, has to run for every batch."""
    packaging = "".join(map(project.text, ("pyproject.toml", "setup.py", "setup.cfg")))
    variable = next((name for tool, name in _VERSION_VARIABLES.items() if re.search(tool, packaging)), None)
    if variable and (released := re.search(r"^Version: (\S+)", project.text("PKG-INFO"), re.M)):
        command = f"{variable}={shlex.quote(released[1])} {command}"
    elif variable and hide_git and not re.search(_OWN_TAGS, packaging):
        command = f"{variable}=${VERSION} {command}"
    elif variable or "poetry.core" not in packaging:  # Poetry asks git only which files are ignored
        return command
    return f"{_WITHOUT_GIT} {command}" if hide_git else command


def _gently(command: str, project: Project, pyproject: dict[str, Any], *, hide_git: bool = False) -> str:
    """A build command that leaves committed files as they were, as in a repository made from an sdist."""
    tools, command = pyproject.get("tool", {}), _with_version(command, project, hide_git=hide_git)
    version_files = [dig(tools, "setuptools_scm", key) for key in ("version_file", "write_to")]
    version_files.append(dig(tools, "hatch", "build", "hooks", "vcs", "version-file"))
    generated = [path for path in version_files if path in project.files]
    generated += [
        path.removesuffix("/PKG-INFO") for path in project.find("/*.egg-info/PKG-INFO", "/*/*.egg-info/PKG-INFO")
    ]
    if not generated:
        return command
    return f"tar cf /tmp/committed.tar {shlex.join(generated)} && {command} && tar xf /tmp/committed.tar"


def _members(project: Project, pyproject: dict[str, Any]) -> list[str]:
    """The other packages of a uv workspace."""
    patterns = dig(pyproject, "tool", "uv", "workspace", "members") or []
    return [path.rpartition("/")[0] for path in project.find(*(f"/{glob}/pyproject.toml" for glob in patterns))]
