"""The hooks. checks/pytest/orders.py describes the orders that come in and the messages that go out."""

from __future__ import annotations

import base64
import json
import os
import time
import zlib
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

MOST_FAILURES = 200  # that are told one by one
FIRST_FAILURES = 3  # after which a scout skips the other cases of a function that has failed; each costs a traceback
LONGEST_PAUSE = 2.0  # seconds, in all
PAUSING_TESTS = 2000  # after which a run no longer looks for a pause, since that slows a suite of very short tests
LONGEST_TEXT = 4000
PIECE = 3000  # characters, so that a pipe takes the message in one piece
POLL = 0.01  # seconds


def register(plugins: pytest.PytestPluginManager, orders_file: str) -> None:
    orders = json.loads(Path(orders_file).read_bytes())
    channel = Channel(orders["mark"])
    if orders["sample"] is not None:
        plugins.register(Sample(channel, orders["sample"]))
    if orders["shard"]:
        plugins.register(Shard(channel, **orders["shard"]))
        plugins.register(ShardCoverage(channel, orders["shard"]["index"], orders["shard"]["count"], orders["inbox"]))
    if orders["map_file"]:
        from .mapping import Mapper

        plugins.register(Mapper(orders["map_file"], orders["unhurried"]))
        if orders["unhurried"]:
            plugins.register(InOneProcess())
    if orders["inbox"]:
        plugins.register(Pausing(orders["inbox"] + "/pause", plugins))
    plugins.register(Failures(channel, plugins))


def function_of(node_id: str) -> str:
    file, separator, name = node_id.partition("::")
    return file + separator + name.partition("[")[0]


def file_of(node_id: str) -> str:
    return node_id.partition("::")[0]


class Channel:
    """Messages travel in the command's output, and the worker takes them out of the log."""

    def __init__(self, mark: str) -> None:
        # pytest is about to capture the descriptor, and a test may replace these functions.
        self._mark, self._descriptor, self._write, self._dumps = mark, os.dup(1), os.write, json.dumps

    def send(self, **message: object) -> None:
        with suppress(OSError):
            self._write(self._descriptor, f"{self._mark}{self._dumps(message)}\n".encode())


class Failures:
    def __init__(self, channel: Channel, plugins: pytest.PytestPluginManager) -> None:
        self._channel, self._plugins = channel, plugins
        self._told = 0
        self._last_tests: dict[str, str] = {}  # each with the file that it ends

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        last = {file_of(item.nodeid): item.nodeid for item in session.items}
        self._last_tests = {test: file for file, test in last.items()}

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if nodeid in self._last_tests:
            self._channel.send(kind="file_done", id=self._last_tests[nodeid])

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and self._told < MOST_FAILURES:
            if hasattr(report, "context") and self._plugins.has_plugin("rerunfailures"):
                return  # that plugin logs a subtest's failure before it knows whether the test will pass another try
            self._told += 1
            crash = getattr(report.longrepr, "reprcrash", None)
            parts = [
                report.longreprtext[-LONGEST_TEXT:],
                *(f"{name}\n{text[-1000:]}" for name, text in report.sections[:3]),
            ]
            message = crash.message if crash else report.longreprtext
            self._channel.send(kind="failed", id=report.nodeid, message=message[:1000], text="\n".join(parts))


class Pausing:
    """Leaves the CPU to others while a file exists. It waits only between files and tests, where no timer runs."""

    def __init__(self, path: str, plugins: pytest.PytestPluginManager) -> None:
        self._path, self._plugins = path, plugins
        self._access, self._sleep = os.access, time.sleep  # a fixture may replace these functions
        self._left, self._tests = LONGEST_PAUSE, 0

    def pytest_collectstart(self) -> None:
        while self._left > 0 and self._access(self._path, os.F_OK):
            self._sleep(POLL)
            self._left -= POLL

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Iterator[None]:
        self.pytest_collectstart()
        self._tests += 1
        if self._tests == PAUSING_TESTS:
            self._plugins.unregister(self)
        yield


class InOneProcess:
    """Turns pytest-xdist off. Its workers would not have this plugin."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Iterator[None]:
        if hasattr(config.option, "numprocesses"):
            config.option.numprocesses, config.option.dist, config.option.tx = 0, "no", []
        yield


class Selection(InOneProcess):
    """Does not even import a test file of which nothing will run."""

    def wants_file(self, file: str) -> bool:
        raise NotImplementedError

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path, config: pytest.Config) -> bool | None:
        if collection_path.name == "__init__.py" or not collection_path.is_file():
            return None
        return None if self.wants_file(os.path.relpath(collection_path, config.rootpath)) else True


class Sample(Selection):
    """Runs every so many of the cases of some test functions, in their usual order."""

    def __init__(self, channel: Channel, strides: dict[str, int]) -> None:
        self._channel, self._strides = channel, strides
        self._files = set(map(file_of, strides))
        self._failed: list[str] = []  # the function of each failure
        self._passed: dict[str, bool] = {}

    def wants_file(self, file: str) -> bool:
        return file in self._files

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, name: str, obj: object) -> list[Any] | None:
        """Making a function's cases can take longer than running the rest."""
        return [] if type(obj) is type(function_of) and f"{collector.nodeid}::{name}" not in self._strides else None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Iterator[None]:
        early_config.known_args_namespace.cov_source = []  # nobody reads this run's coverage
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Iterator[None]:
        yield
        seen: Counter[str] = Counter()

        def is_wanted(item: pytest.Item) -> bool:
            function = function_of(item.nodeid)
            seen[function] += 1
            return function in self._strides and (seen[function] - 1) % self._strides[function] == 0

        items[:] = filter(is_wanted, items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if len(self._failed) >= FIRST_FAILURES and function_of(item.nodeid) in self._failed:
            pytest.skip("other cases have failed")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failed.append(function_of(report.nodeid))
        self._passed[report.nodeid] = self._passed.get(report.nodeid, True) and report.passed

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if self._passed.pop(nodeid, False):
            self._channel.send(kind="passed", id=nodeid)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Iterator[None]:
        loaded = not session.testsfailed
        yield
        if loaded:
            self._channel.send(kind="done")


class Shard(Selection):
    """Runs one shard. Every test belongs to exactly one, whether or not the worker has heard of it."""

    def __init__(
        self, channel: Channel, index: int, count: int, files: dict[str, list[int]], functions: dict[str, int]
    ) -> None:
        self._channel, self._index, self._count = channel, index, count
        self._files, self._functions = files, functions
        self._ran: set[str] = set()

    def wants_file(self, file: str) -> bool:
        return self._index in self._files.get(file, [self._index])

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Iterator[None]:
        """Other plugins first see every test of a file, or they would take the others' snapshots to be unused."""
        yield
        items[:] = [item for item in items if self._owner(item.nodeid) == self._index]

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._ran.add(nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        tests = [item.nodeid for item in getattr(session, "items", ())]
        self._channel.send(kind="shard", collected=len(tests), ran=sum(test in self._ran for test in tests))

    def _owner(self, test: str) -> int:
        file = file_of(test)
        of_file = self._files[file][0] if file in self._files else zlib.crc32(os.fsencode(file)) % self._count
        return self._functions.get(function_of(test), of_file)


class ShardCoverage:
    """No shard alone could reach a level of coverage that pytest-cov requires. So the first gets the others' data."""

    def __init__(self, channel: Channel, index: int, count: int, inbox: str | None) -> None:
        self._channel, self._index, self._count, self._inbox = channel, index, count, inbox
        self._data_file: Path | None = None
        self._sleep = time.sleep

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        plugin: Any = session.config.pluginmanager.get_plugin("_cov")
        if plugin and plugin.cov_controller and plugin.options.cov_fail_under:
            self._data_file = Path(plugin.cov_controller.cov.config.data_file).absolute()
            if self._index:
                plugin.options.cov_fail_under, plugin.options.cov_report = None, {}

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, Any, None]:
        """pytest-cov's own wrapper ends after this one, and combines the files beside its data file."""
        outcome = yield
        if self._data_file and not self._index and not outcome.excinfo:
            self._channel.send(kind="waiting")
            for index in range(1, self._count):
                while not Path(f"{self._inbox}/ended-{index}").exists():
                    self._sleep(POLL)
                if data := Path(f"{self._inbox}/coverage-{index}").read_bytes():
                    self._data_file.parent.mkdir(parents=True, exist_ok=True)
                    Path(f"{self._data_file}.shard{index}").write_bytes(zlib.decompress(base64.b64decode(data)))
            self._channel.send(kind="waited")

    def pytest_sessionfinish(self) -> None:
        if self._data_file and self._index and self._data_file.exists():
            text = base64.b64encode(zlib.compress(self._data_file.read_bytes())).decode()
            for start in range(0, len(text), PIECE):
                self._channel.send(kind="coverage", id=str(start // PIECE), text=text[start : start + PIECE])
