"""Patchkiln as an operator runs it: an fsynced Redis and `patchkiln worker`, with every setting at its default."""

import os
import shutil
import statistics
import time
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import docker
import psutil

from benchmarks.inputs import image
from benchmarks.work import Edit, Work, expect
from patchkiln import Client, Job, JobResult
from tests.cluster import Worker
from tests.support import RedisServer, until

TIMEOUT = 1800
QUIET = 0.7  # seconds without work, after which a worker counts as idle


class Kiln:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self.stack, self.api = folder, stack, docker.from_env().api
        shutil.rmtree(folder / "redis", ignore_errors=True)  # a kept folder has that of the last invocation
        self.redis = RedisServer(folder / "redis").start()
        stack.callback(self.redis.kill)
        self.client = stack.enter_context(Client(self.redis.url))
        self.workers: list[Worker] = []
        self.results: list[JobResult] = []

    def start(self, repos: dict[str, dict], keep: bool = False, **settings: object) -> Worker:
        """With `keep`, its cached layers outlast it."""
        folder = self.folder / f"worker-{len(self.workers)}"
        worker = Worker(folder, self.redis.url, repos, sandbox="docker", network=_network(), **settings)
        if keep:
            self.stack.callback(worker.start().stop)
        else:
            self.stack.enter_context(worker)
        self.workers.append(worker)
        return worker

    def start_worker(self, *works: Work) -> Worker:
        return self.start({work.name: work.entry for work in works}, defaults={"image": image()})

    def submit(self, work: Work, edit: Edit, client: Client | None = None, base: str | None = None) -> Job:
        return (client or self.client).submit(work.name, edit.calls, branch=edit.branch, base=base)

    def landed(self, job: Job) -> JobResult:
        result = job.result(TIMEOUT)
        expect(result.status == "committed", f"{result.status}: {result.summary}")
        expect([(one.status, one.reused) for one in result.checks] == [("passed", False)], "the check did not run")
        return result

    @contextmanager
    def job(self, work: Work, edit: Edit, client: Client | None = None, base: str | None = None) -> Iterator[None]:
        self.results.append(self.landed(self.submit(work, edit, client, base)))
        yield

    def burst(self, work: Work, count: int) -> float:
        """Queue that many jobs at once. Gives the seconds until the last has landed and its container is gone."""
        edits, started = [work.edit() for _ in range(count)], time.perf_counter()
        for job in [self.submit(work, edit) for edit in edits]:
            self.landed(job)
        seconds = self.last_container_change() - started
        for edit in edits:
            work.verify(edit)
        return seconds

    def warm_up(self, work: Work) -> None:
        """Give both slots the work twice: once to start their background warming, and once to fill their pools."""
        for _ in range(2):
            self.burst(work, 4)
            until(self._is_idle, TIMEOUT)

    def containers(self) -> set[str]:
        return {container for worker in self.workers for container in worker.things()[0]}

    def last_container_change(self) -> float:
        """Wait until containers no longer come and go, and give the time when one last did."""
        changed, seen = time.perf_counter(), self.containers()
        while time.perf_counter() - changed < QUIET:
            time.sleep(0.05)
            if (now := self.containers()) != seen:
                changed, seen = time.perf_counter(), now
        return changed

    def processes(self) -> list[psutil.Process]:
        return [process for worker in self.workers for process in worker.family()]

    def cpu_seconds(self) -> float:
        """Of the workers' process trees, with the children that have ended."""
        return _cpu_seconds(self.processes())

    def memory(self) -> tuple[float, float]:
        """The PSS and the summed RSS of the workers' process trees, in MB."""
        sizes = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                sizes.append(process.memory_full_info())
        return sum(size.pss for size in sizes) / 1e6, sum(size.rss for size in sizes) / 1e6

    def _is_idle(self) -> bool:
        containers, processes = self.containers(), self.processes()
        for container in containers:
            with suppress(docker.errors.NotFound, psutil.NoSuchProcess):
                if pid := self.api.inspect_container(container)["State"]["Pid"]:
                    processes += [init := psutil.Process(pid), *init.children(recursive=True)]
        before = _cpu_seconds(processes)
        time.sleep(QUIET)
        return abs(_cpu_seconds(processes) - before) < 0.04 and containers == self.containers()


def stage_medians(results: list[JobResult]) -> dict[str, float]:
    names = dict.fromkeys(name for result in results for name in result.timings)
    return {name: statistics.median(result.timings.get(name, 0) for result in results) for name in names}


def _network() -> dict[str, object]:
    path = os.environ.get("PATCHKILN_TEST_CONFIG")
    return tomllib.loads(Path(path).read_text()).get("network", {}) if path else {}


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    seconds = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds
