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
        checks["tests"] = Check(run=f"python -m pytest -q {options}--junitxml={REPORT}", report="junit")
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
    install = _gently(f"uv pip install --no-deps --no-build-isolation --reinstall {targets}", project, pyproject)
    policy.prepare.append(install)
    # An optional extension that fails to compile would leave the old library in use, so that goes first.
    remove_old = r"find . \( -name '*.cpython-*.so' -o -name '*.abi3.so' \) -delete"
    if re.search(r"ext_modules", project.text("setup.py")) and project.find("*.c", "*.cc", "*.cpp", "*.pyx"):
        policy.build = [
            remove_old,
            _gently("python -W ignore setup.py -q build_ext --inplace --force", project, pyproject)
            + " && find . -name '*.so' -not -path './build/*' | grep .",
        ]
    elif backend in ("mesonpy", "scikit_build_core", "maturin") or dig(pyproject, "tool", "setuptools", "ext-modules"):
        policy.build = [remove_old, install]


def _gently(command: str, project: Project, pyproject: dict[str, Any]) -> str:
    """A build command that leaves committed files as they were, as in a repository made from an sdist."""
    tools = pyproject.get("tool", {})
    version = re.search(r"^Version: (\S+)", project.text("PKG-INFO"), re.M)
    if version and re.search(r"setuptools[-_]scm|hatch-vcs", project.text("pyproject.toml") + project.text("setup.py")):
        command = f"SETUPTOOLS_SCM_PRETEND_VERSION={shlex.quote(version[1])} {command}"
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
