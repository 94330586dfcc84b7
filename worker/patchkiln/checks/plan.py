"""What one check is given to run: its command, the list of changed files, and perhaps only some of its tests."""

import json
import os
import posixpath
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from patchkiln.checks.pytest.orders import Orders, plugin_files
from patchkiln.config.paths import matcher
from patchkiln.config.policy import Check, Policy, holds_tests
from patchkiln.gate.report import Report
from patchkiln.tree import REGULAR, File
from patchkiln.workspace.ahead import handing_over
from patchkiln.workspace.commands import recognise, watch_chain
from patchkiln.workspace.request import CheckRequest
from patchkiln_sandbox.api import ROOT
from patchkiln_sandbox.storage import digest

VARIABLE = "PATCHKILN_CHANGED"
_MAX_FLAGS = 50_000  # characters; the kernel limits the size of a variable


class ChangedList(NamedTuple):
    """The file that $PATCHKILN_CHANGED names. A variable alone could not hold ten thousand paths."""

    name: str  # under the sandbox's root; equal lists have equal names
    file: File

    @property
    def env(self) -> dict[str, str]:
        return {VARIABLE: f"{ROOT}/{self.name}"}


class Planned(NamedTuple):
    name: str
    check: Check
    changed: ChangedList
    orders: Orders | None = None  # for a pytest command
    args: Sequence[str] = ()  # added to the command
    prelude: str = ""  # shell lines before it
    extra: tuple[tuple[str, File], ...] = ()

    @property
    def files(self) -> list[tuple[str, File]]:
        """What the check needs beside the copy."""
        return [self.changed, *self.extra, *([self.orders.file, *plugin_files()] if self.orders else [])]

    def script(self, policy: Policy) -> str:
        watch, run = watch_chain(self.check.run) if self.check.report else ("", self.check.run)
        script = handing_over(self.name, policy, run.lstrip())
        if self.orders and (command := recognise(run)):
            script = command.before + self.orders.launcher + handing_over(self.name, policy, command.rest)
        return self.prelude + watch + (f"{script.rstrip()} {shlex.join(self.args)}" if self.args else script)


def plan(name: str, check: Check, changed: Iterable[str], args: Sequence[str] = ()) -> Planned:
    orders = Orders() if recognise(check.run) else None
    return Planned(name, check, changed_list(changed, check.paths, check.cwd), orders, args)


def given_arguments(request: CheckRequest, checks: Mapping[str, Check]) -> set[str]:
    """A caller's extra arguments are meant for the tests, unless it has named the checks or none seems to run tests."""
    tests = {name for name, check in checks.items() if holds_tests(check.report) or recognise(check.run)}
    return set(checks) if request.only or not tests else tests


def plan_all(request: CheckRequest, checks: Mapping[str, Check], changed: Collection[str]) -> list[Planned]:
    given = given_arguments(request, checks)
    return [plan(name, check, changed, request.extra_args if name in given else ()) for name, check in checks.items()]


def files_of(planned: Iterable[Planned]) -> list[tuple[str, File]]:
    return [file for one in planned for file in one.files]


def with_earlier(request: CheckRequest, planned: list[Planned], wanted: list[Planned]) -> list[Planned]:
    """The wanted checks and, unless checks run side by side, those before them, whose files they may use."""
    if request.policy.parallel:
        return wanted
    changed = {one.name: one for one in wanted}
    last = [one.name for one in planned].index(wanted[-1].name)
    return [changed.get(one.name, one) for one in planned[: last + 1]]


def changed_list(changed: Iterable[str], patterns: Sequence[str] = (), cwd: str = ".") -> ChangedList:
    """One path a line, as seen from `cwd`. A batch cannot name a path with a control character."""
    paths = sorted(filter(matcher(patterns), changed) if patterns else changed)
    if cwd != ".":
        paths = [posixpath.relpath(f"/{path}", f"/{cwd}") for path in paths]
    # A tool would take `-x` for an option and `@x` for a file of arguments.
    text = "".join(f"./{path}\n" if path[0] in "-@" else f"{path}\n" for path in paths)
    return ChangedList(f"changed-{digest(text)}", File(REGULAR, os.fsencode(text)))


def picking(planned: Planned, report: Report, tests: list[str]) -> Planned | None:
    """The check, narrowed to these tests of its `report`. None if its runner cannot pick tests.

    The runner is told through its variables, since it may be behind `make` or a script. A command that ignores them
    runs all its tests, which only costs time.
    """
    files = {}
    if report.runner == "pytest":
        # --last-failed takes any number of ids, and collects only their files.
        cache = f"picked-{digest(planned.name)}"
        files[f"{cache}/v/cache/lastfailed"] = File(REGULAR, json.dumps(dict.fromkeys(tests, True)).encode())
        variable, flags = "PYTEST_ADDOPTS", f"--last-failed -o cache_dir={ROOT}/{cache}"
    elif report.runner == "go":
        names = {re.split(r"\W", test.rpartition("::")[2])[0] for test in tests}
        variable, flags = "GOFLAGS", f"-run=^({'|'.join(sorted(names))})$"
    else:
        return None
    if len(flags) > _MAX_FLAGS:
        return None
    prelude = f'export {variable}="${variable} "{shlex.quote(flags)}\n'
    return planned._replace(prelude=prelude, extra=tuple(files.items()))
