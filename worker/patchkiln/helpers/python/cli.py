"""Set up, install, build or lock the Python project in this folder."""

import argparse
import re
import sys
from functools import partial

from .environment import FROM_PINS, Environment
from .files import ProjectError
from .needs import Source


def _python(version: str) -> str:
    if not re.fullmatch(rf"3\.\d+|{FROM_PINS}", version):
        raise argparse.ArgumentTypeError(f"should be like 3.12, or {FROM_PINS}")
    return version


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("patchkiln-python", description=__doc__)
    steps = top.add_subparsers(dest="step", required=True)
    setup = steps.add_parser("setup", help="install a Python, the project's dependencies and its tools")
    setup.add_argument("--python", type=_python, help="the version to prefer")
    for kind, *flags in ("extra",), ("group",), ("requirement", "-r"), ("tox",), ("hatch",), ("package",):
        options = {"dest": "sources", "action": "append", "default": [], "metavar": "NAME"}
        setup.add_argument(*flags, f"--{kind}", type=partial(Source, kind), **options)  # type: ignore[arg-type]
    setup.add_argument("--all-extras", dest="sources", action="append_const", const=Source("all-extras"))
    setup.add_argument("--tool", action="append", default=[], help="a linter or a formatter, at the project's version")
    setup.add_argument("--versions", action="append", default=[], help="a requirements file that pins such tools")
    install = steps.add_parser("install", help="make the copy importable")
    install.add_argument("--version", help="for a project that would take its version from git")
    for step in setup, install:
        step.add_argument(
            "--no-build", dest="build", action="store_false", help="only put the project on Python's path"
        )
    steps.add_parser("build", help="compile extension modules again")
    steps.add_parser("lock", help="bring the lock file into step with the manifest")
    return top


def main() -> None:
    given = parser().parse_args()
    try:
        environment = Environment()
        if given.step in ("install", "build"):
            from . import install

            if given.step == "install":
                install.install(environment, given.version, build=given.build)
            else:
                install.rebuild(environment)
        else:
            from . import dependencies  # slow to import, and `build` runs for every batch

            if given.step == "setup":
                needs = dependencies.set_up(environment, given.sources, given.python, build=given.build)
                dependencies.install_tools(environment, needs, given.tool, given.versions)
            else:
                dependencies.lock(environment)
    except ProjectError as error:
        sys.exit(f"patchkiln-python: {error}")
