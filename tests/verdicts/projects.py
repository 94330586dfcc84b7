"""The four projects, and the few files that are added to each so that every kind of edit has something to act on."""

import posixpath
from dataclasses import dataclass

from tests.projects.sources import sdist


@dataclass(frozen=True)
class Project:
    name: str
    releases: tuple[str, ...]
    code: str  # the folder of its modules
    tests: str  # the folder of its tests
    packaging: str  # the file that describes the package
    readme: str
    licence: str | None  # a file that the packaging names
    install: str  # the arguments of `uv pip install` with which a developer would install it
    wheels: tuple[str, ...]  # all that it needs from the registry, apart from its requirements files
    linters: tuple[str, ...] = ()
    pytest_arguments: str = ""
    test_prefix: str = "test"
    requirements: str | None = None  # a requirements file that `install` reads
    version_file: str | None = None  # without one, the version comes from git tags
    generated: tuple[str, ...] = ()  # files of the sdist that the build wrote
    red: bool = False  # whether it starts with failing tests

    def module_path(self, name):
        return posixpath.join(self.code, f"{name}.py")

    def module_name(self, name):
        return f"{self.name}.{name}" if self.code else name

    def test_path(self, name):
        return posixpath.join(self.tests, f"{self.test_prefix}_added_{name}.py")


PROJECTS = [
    Project(
        "blinker",  # flit, with pinned requirements files
        ("1.8.2", "1.9.0"),
        code="src/blinker",
        tests="tests",
        packaging="pyproject.toml",
        readme="README.md",
        licence="LICENSE.txt",
        install="-e . -r requirements/tests.txt -r requirements/typing.txt",
        wheels=("flit_core<4",),
        linters=("ruff", "mypy"),
        requirements="requirements/tests.txt",
        version_file="pyproject.toml",
    ),
    Project(
        "jsonpatch",  # setuptools, with a setup.py that reads the module and the readme
        ("1.31", "1.32", "1.33"),
        code="",
        tests="",
        packaging="setup.py",
        readme="README.md",
        licence=None,
        install="-e . -r requirements.txt pytest",
        wheels=("setuptools", "wheel", "pytest"),
        pytest_arguments="-o 'python_files=test*.py'",
        # Its own file is tests.py. Beside a test_*.py, `init` would keep pytest's default names, which leave it out.
        test_prefix="tests",
        requirements="requirements.txt",
        version_file="jsonpatch.py",
        red=True,
    ),
    Project(
        "termcolor",  # hatchling, with a version from git tags
        ("2.5.0", "3.0.1", "3.1.0", "3.2.0"),
        code="src/termcolor",
        tests="tests",
        packaging="pyproject.toml",
        readme="README.md",
        licence="COPYING.txt",
        install="-e '.[tests]'",
        wheels=("hatchling", "hatch-vcs", "editables", "pytest", "pytest-cov"),
        linters=("ruff",),
    ),
    Project(
        "isodate",  # setuptools-scm, which generates a module from git tags
        ("0.7.0", "0.7.2"),
        code="src/isodate",
        tests="tests",
        packaging="pyproject.toml",
        readme="README.rst",
        licence="LICENSE",
        install="-e . pytest",
        wheels=("setuptools", "setuptools_scm[toml]", "wheel", "pytest"),
        generated=("src/isodate/version.py",),
    ),
]

# The package that batches add as a new dependency.
DEPENDENCY = "mdurl==0.1.2"

# Added files follow the strictest of the projects' lint rules, which is why they have this import and annotations.
HEADER = "from __future__ import annotations\n\n"

UNITS = """\
from pathlib import Path


def seconds_in(unit: str) -> int:
    lines = Path(__file__).with_name("units.txt").read_text().splitlines()
    return int(dict(line.split() for line in lines)[unit])


def double(number: int) -> int:
    return number * 2


def halve(number: int) -> int:
    return number // 2
"""
UNITS_TESTS = """\
import {module} as units


def test_seconds_in() -> None:
    assert units.seconds_in("minute") == 60
    assert units.seconds_in("hour") == 3600


def test_double() -> None:
    assert units.double(0) == 0
    assert units.double(21) == 42


def test_halve() -> None:
    assert units.halve(8) == 4
    assert units.halve(9) == 4
"""
OLD_FINDINGS = """
def first() -> object:
    return first_missing


def second() -> object:
    found = [second_missing]
    return found


def third() -> object:
    return 3
"""
CALENDAR = """\
def is_leap(year):
    return year % 4 == 0


def days_in(month):
    return 30 if month in (4, 6, 9) else 31


def weeks_in(days):
    return days // 7
"""
CALENDAR_TESTS = """\
import unittest

import {module} as calendar


class CalendarTests(unittest.TestCase):
    def test_century(self):
        self.assertFalse(calendar.is_leap(1900))

    def test_months(self):
        for month, days in [(1, 31), (4, 30), (6, 30), (9, 30), (11, 30)]:
            with self.subTest(month=month):
                self.assertEqual(calendar.days_in(month), days)

    def test_weeks(self):
        self.assertEqual(calendar.weeks_in(15), 2)
"""


def release_files(project, version, downloads):
    """A release's files as its repository has them: without what building the sdist added."""
    folder = sdist(downloads, project.name, version)
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    # A change to a CI workflow waits for a person whatever the checks say, so those are left out too.
    dropped = ("PKG-INFO", ".github/", *project.generated)
    return {path: files[path] for path in sorted(files) if not path.startswith(dropped) and ".egg-info/" not in path}


def added_files(project):
    files = {
        project.module_path("_units"): HEADER + UNITS,
        posixpath.join(project.code, "units.txt"): "minute 60\nhour 3600\n",
        project.test_path("units"): HEADER + UNITS_TESTS.format(module=project.module_name("_units")),
        project.module_path("_unused"): HEADER + "UNUSED = 1\n",
    }
    if project.linters:
        files[project.module_path("_findings")] = HEADER + OLD_FINDINGS
    if project.red:
        files[project.module_path("_calendar")] = CALENDAR
        files[project.test_path("calendar")] = CALENDAR_TESTS.format(module=project.module_name("_calendar"))
    return {path: text.encode() for path, text in files.items()}
