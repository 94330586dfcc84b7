"""Learns which of the repository's functions each test function enters, and how long it takes."""

from __future__ import annotations

import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from types import CodeType
from typing import Any

import pytest

from .hooks import file_of, function_of

COPY = "/kiln/repo/"


class Monitor:
    """Costs almost nothing, since each function reports once for a test. It needs Python 3.12."""

    def __init__(self, monitoring: Any, discovery: int, watch: int) -> None:
        self._monitoring, self._watch, self._start = monitoring, watch, monitoring.events.PY_START
        self._entered: list[CodeType] = []
        # One tool sees every function once, to find the repository's. The other watches those alone.
        for tool, callback in ((discovery, self._discover), (watch, self._enter)):
            monitoring.use_tool_id(tool, "patchkiln")
            monitoring.register_callback(tool, self._start, callback)
        monitoring.set_events(discovery, self._start)

    def take(self) -> list[CodeType]:
        entered, self._entered = self._entered, []
        for code in entered:
            self._monitoring.set_local_events(self._watch, code, self._start)
        return entered

    def _discover(self, code: CodeType, _offset: int) -> object:
        if code.co_filename.startswith(COPY):
            self._entered.append(code)
        return self._monitoring.DISABLE

    def _enter(self, code: CodeType, _offset: int) -> None:
        self._entered.append(code)
        self._monitoring.set_local_events(self._watch, code, 0)


class Profiler:
    """For older Pythons. It can double a run's time."""

    def __init__(self) -> None:
        import cProfile

        self._profile: Any = cProfile.Profile(subcalls=False, builtins=False)
        self._profile.enable()

    def take(self) -> list[CodeType]:
        self._profile.disable()
        entered = [entry.code for entry in self._profile.getstats()]
        self._profile.clear()
        self._profile.enable()
        return [code for code in entered if getattr(code, "co_filename", "").startswith(COPY)]


def busy_clock() -> Callable[[], float]:
    """A clock that stands still while this thread waits for a CPU. Other work often runs beside a part of the suite."""
    read = os.pread  # a test may replace it
    try:
        statistics = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        return perf_counter

    def now() -> float:
        try:
            return perf_counter() - int(read(statistics, 100, 0).split()[1]) / 1e9
        except (OSError, ValueError, IndexError):  # a test has closed the descriptor
            return perf_counter()

    return now


class Mapper:
    def __init__(self, path: str, may_profile: bool) -> None:
        self._path, self._may_profile = Path(path), may_profile
        self._recorder: Monitor | Profiler | None = None
        self._tests: dict[str, list[Any]] = {}  # for each test function: its number, seconds and cases
        self._collecting: dict[str, float] = defaultdict(float)
        self._entered_by: dict[tuple[str, str], int] = defaultdict(int)  # a bit for each test function
        self._current: str | None = None
        self._now, self._since = busy_clock(), 0.0

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Iterator[None]:
        started = self._now()
        yield
        self._collecting[file_of(collector.nodeid)] += max(self._now() - started, 0)

    def pytest_collection_finish(self) -> None:
        if monitoring := getattr(sys, "monitoring", None):
            free = [tool for tool in (4, 5) if monitoring.get_tool(tool) is None]  # Hypothesis wants 3
            self._recorder = Monitor(monitoring, *free) if len(free) == 2 else None
        elif self._may_profile:
            self._recorder = Profiler()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        function = function_of(nodeid)
        if function != self._current:
            self._turn_to(function)
        self._tests[function][2] += 1

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._turn_to(None)
        if not (self._recorder and self._tests):
            return
        functions: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for (file, name), tests in self._entered_by.items():
            functions[file][name] |= tests
        found = {
            "root": os.path.relpath(session.config.rootpath, COPY),
            "tests": [[name, round(seconds, 5), cases] for name, (_, seconds, cases) in self._tests.items()],
            "collecting": {file: round(self._collecting[file], 4) for file in set(map(file_of, self._tests))},
            "functions": {
                file: {name: f"{bits:x}" for name, bits in names.items()} for file, names in functions.items()
            },
        }
        self._path.write_bytes(json.dumps(found).encode())

    def _turn_to(self, function: str | None) -> None:
        spent = max(self._now() - self._since, 0)
        entered = self._recorder.take() if self._recorder else []
        if self._current:
            test = self._tests[self._current]
            test[1] += spent
            for code in entered:
                # An inner function counts as the one around it.
                name = getattr(code, "co_qualname", code.co_name).partition(".<")[0]
                self._entered_by[code.co_filename[len(COPY) :], name] |= 1 << test[0]
        if function:
            self._tests.setdefault(function, [len(self._tests), 0.0, 0])
        self._current, self._since = function, self._now()
