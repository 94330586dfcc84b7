"""The command that runs a Python project's tests."""

import json
import posixpath
import re
import shlex
from typing import NamedTuple

from patchkiln.config.policy import Check
from patchkiln.helpers.python.manifest import MANIFESTS, Manifest
from patchkiln.init.probe import COPY
from patchkiln.init.project import Project
from patchkiln.init.proposal import REPORT
from patchkiln.init.python.habits import Habits
from patchkiln.init.python.imports import imported, packages_for

DJANGO = "patchkiln-django"
SETTINGS = "DJANGO_SETTINGS_MODULE"

_USUAL = ("test_*.py", "*_test.py")
_NOT_THE_SUITE = re.compile(
    r"bench\w*|perf\w*|docs?|examples?|samples?|demos?|scripts|tools|templates|e2e|vendor|third.party"
)
# What pytest's settings hold that only a plugin understands.
_PLUGINS = {
    r"--cov\b": "pytest-cov",
    r"""["'\s=]-n\b|--numprocesses|--dist\b""": "pytest-xdist",
    r"asyncio[-_]mode": "pytest-asyncio",
    r"--benchmark": "pytest-benchmark",
    r"""--timeout|\btimeout["']? *[=:]""": "pytest-timeout",
    r"--(disable|allow-unix)-socket": "pytest-socket",
    rf"{SETTINGS}|--ds\b|--reuse-db": "pytest-django",
}
_DJANGO_TEST = re.compile(r"(?:([\w./-]*manage\.py)|django-admin(?:\.py)?|-m django) +test\b([^\n&;|]*)")
_MIGRATES = re.compile(
    r"\b(?:alembic(?: -c [\w./-]+)? upgrade heads?|flask(?: --app [\w.:]+)? db upgrade|aerich upgrade)\b"
)
_NAMES_SETTINGS = re.compile(rf"""(?:{SETTINGS}["'\]]*\s*[=:,]\s*|--(?:settings|ds)[ =])["']?(\w[\w.]*)""")


class Suite(NamedTuple):
    check: Check
    wanted: list[set[str]]  # packages that it cannot run without, each by the names that it may have
    plugins: list[str]  # those of them that may be installed even if the project declares them nowhere
    settings: str  # Django's module, if there is one
    imports: list[str]  # the modules from outside the project that it loads


def find_suite(project: Project, manifest: Manifest, habits: Habits, declared: set[str]) -> Suite | None:
    settings = _pytest_settings(project, manifest)
    plugins = [name for pattern, name in _PLUGINS.items() if re.search(pattern, settings)]
    managers = find_managers(project)
    named = _NAMES_SETTINGS.search(settings) or _NAMES_SETTINGS.search(
        "\n".join([*(job.text for job in habits.test_jobs), *re.findall(rf".*(?:test|{SETTINGS}).*", habits.commands)])
    )
    default = _NAMES_SETTINGS.search("".join(map(project.text, [*managers[:1], "runtests.py"])))
    module = named[1] if named else default[1] if default else ""

    uses_plugin = "pytest-django" in {*declared, *plugins}
    check = None if uses_plugin else _django_runner(project, habits, managers)
    if check:
        plugins = ["unittest-xml-reporting"]
        env = {SETTINGS: module} if named else {}
    elif check := _pytest(project, habits, settings, declared):
        plugins += ["pytest-django"] * uses_plugin
        sets_its_own = _NAMES_SETTINGS.search(settings) or re.search(
            rf"settings\.configure|{SETTINGS}", "".join(map(project.text, project.find("conftest.py")))
        )
        env = {SETTINGS: module} if module and not sets_its_own else {}
        if managers and (folder := posixpath.dirname(managers[0])) not in ("", "src"):
            env["PYTHONPATH"] = f"{COPY}/{project.from_root(folder)}"
    else:
        return None
    check = Check.model_validate(check.given() | ({"env": env} if env else {}))

    ignored = tuple(f"{word.partition('=')[2]}/" for word in shlex.split(check.run) if word.startswith("--ignore="))
    files = [path for path in project.find(*_USUAL, "tests.py", "conftest.py") if not path.startswith(ignored)]
    wanted = [{"django" if DJANGO in check.run else "pytest"}, *({name} for name in plugins)]
    imports = sorted(imported(project, files))
    return Suite(check, wanted + list(map(packages_for, imports)), plugins, module, imports)


def find_managers(project: Project) -> list[str]:
    """Django's manage.py scripts, the likeliest first."""
    managers = [path for path in project.find("/manage.py", "/*/manage.py") if "django" in project.text(path)]
    return sorted((path for path in managers if not _NOT_THE_SUITE.match(path)), key=len)


def _pytest_settings(project: Project, manifest: Manifest) -> str:
    files = "".join(map(project.text, ("pytest.ini", ".pytest.ini", "pytest.toml", "tox.ini", "setup.cfg")))
    sections = re.findall(r"^\[(?:tool:)?pytest\].*?(?=^\[|\Z)", re.sub(r"(?m)^\s*[#;].*", "", files), re.M | re.S)
    in_pyproject = manifest.tool("pytest")
    return "\n".join(sections) + (json.dumps(in_pyproject, default=str) if in_pyproject else "")


def _django_runner(project: Project, habits: Habits, managers: list[str]) -> Check | None:
    for script, rest in _DJANGO_TEST.findall(habits.commands):
        script = script and posixpath.normpath(script)
        if not script or project.has(script):
            words = re.sub(r"--?[\w-]+[ =](?!-)\S+|\{.*\}", "", rest).split()
            labels = [word for word in words if re.fullmatch(r"[A-Za-z_][\w./]*", word)]
            if not script or posixpath.dirname(script) == "" or labels or script.startswith("test"):
                start = shlex.quote(script) if script else "-m django"
                return Check(run=" ".join([DJANGO, start, "test", *labels]), report="junit")
    if re.search(r"get_runner|DiscoverRunner|django\.core\.management", project.text("runtests.py")):
        return Check(run=f"{DJANGO} runtests.py", report="junit")
    if not managers:
        return None
    folder = posixpath.dirname(managers[0])
    if folder and not folder.startswith("test"):  # Django looks for tests below the working folder
        return Check(run=f"{DJANGO} manage.py test", report="junit", cwd=folder)
    return Check(run=f"{DJANGO} {shlex.quote(managers[0])} test", report="junit")


def _pytest(project: Project, habits: Habits, settings: str, declared: set[str]) -> Check | None:
    # Examples and templates that are projects of their own have tests of their own.
    tops = {path.partition("/")[0] for path in project.find(*(f"/*/**/{name}" for name in MANIFESTS))}
    apart = sorted(filter(_NOT_THE_SUITE.fullmatch, tops))
    but = [f"!/{folder}/" for folder in apart]
    usual, options = project.find(*_USUAL, *but), []
    # unittest, which writes no report itself, also runs files such as tests.py.
    others = project.find("tests.py", "/test*.py", "/test*/test*.py", "!test_*.py", *but)
    is_left_out = any(not usual or (not settings and "TestCase" in project.text(path)) for path in others)
    if is_left_out and "python_files" not in settings:
        options += ["-o", "python_files=test*.py *_test.py"]
    elif not usual and not (re.search(r"python_files|doctest", settings) and project.find("*.py")):
        return None
    if "testpaths" not in settings:
        options += [f"--ignore={folder}" for folder in _other_folders(habits, usual + others)]
    options += [f"--ignore={folder}" for folder in project.nested + apart]
    if re.search(r"""["'\s=]-[a-z]*x[a-z]*\b|--exitfirst|--maxfail""", re.sub(r"-r ?\w+", "", settings)):
        options.append("--maxfail=0")  # the gate needs the whole suite's results
    run = " ".join(["python -m pytest -q", *map(shlex.quote, dict.fromkeys(options)), f"--junitxml={REPORT}"])
    # Without the tables, every test that uses the database would fail on the parent too, and so be excused.
    if migration := _MIGRATES.search("".join(job.commands for job in habits.test_jobs[:1])):
        run = f"{migration[0]} && {run}"
    # A suite that is written for xdist does not depend on the order of its tests.
    return Check.model_validate(
        {"run": run, "report": "junit"} | ({"shards": "auto"} if "pytest-xdist" in declared else {})
    )


def _other_folders(habits: Habits, files: list[str]) -> list[str]:
    """The top folders whose tests are not part of the suite."""
    tops = {path.partition("/")[0] for path in files if "/" in path}
    runs = [
        rest
        for job in habits.test_jobs[:1]
        for rest in re.findall(r"(?m)^(?!.*install).*?\bpytest\b(.*)", job.commands)
    ]
    named = [
        tops & {posixpath.normpath(word).partition("/")[0] for word in re.sub(r"--(cov|ignore) \S+", "", rest).split()}
        for rest in runs
    ]
    if named and all(named):
        return sorted(tops.difference(*named))
    others = sorted(filter(_NOT_THE_SUITE.fullmatch, tops))
    return others if any(path.partition("/")[0] not in others for path in files) else []
