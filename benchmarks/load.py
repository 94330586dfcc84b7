"""Scenarios with many jobs, and with jobs that are disturbed."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import docker
import psutil

from benchmarks.kiln import TIMEOUT, Kiln
from benchmarks.lab import PEER_SECONDS, Lab, time_job
from benchmarks.peers import PEERS
from benchmarks.report import OURS, Series, since
from benchmarks.work import Contender, Edit, Work, expect
from patchkiln import Job
from tests.cluster import Worker
from tests.support import until


def burst(lab: Lab) -> None:
    """100 jobs back to back, teardown included. Peers run two at a time, and a slow one stops early."""
    count = lab.count(100)
    for name in "small", "django":
        work = lab.warmed(name)
        ours = count / lab.kiln.burst(work, count)
        lab.report.add(f"{name} burst: {OURS}, {count} jobs", ours, "jobs/s")
        for who in lab.peer_names:
            with lab.report.noting_failure(f"{who} on {name} burst"), PEERS[who](work) as job:
                done, seconds = _two_at_a_time(work, job, count)
                lab.report.add(f"{name} burst: {who}, {done} jobs", done / seconds, "jobs/s")


def memory(lab: Lab) -> None:
    """A two-slot worker's memory before and after 1,000 jobs, and what each job costs."""
    work, count, add = lab.works["small"], lab.count(1000), lab.report.add
    with lab.new_kiln() as kiln:
        kiln.start_worker(work)
        kiln.warm_up(work)
        edits = [work.edit() for _ in range(count)]
        idle, before = kiln.memory(), _costs(kiln)
        for job in [kiln.submit(work, edit) for edit in edits]:
            kiln.landed(job)
        kiln.last_container_change()
        used, after = kiln.memory(), _costs(kiln)
    for edit in edits:
        work.verify(edit)
    for when, (pss, rss) in ("warm and idle", idle), (f"after {count:,} jobs", used):
        add(f"worker {when}: PSS", pss, "MB")
        add(f"worker {when}: summed RSS", rss, "MB")
    for (name, unit), total in after.items():
        add(f"each job: {name}", (total - before[name, unit]) / count, unit)


def queue(lab: Lab) -> None:
    """10,000 queued jobs: the time to submit, and the client's and the worker's memory."""
    work, count, sample, add = lab.works["small"], lab.count(10_000), lab.count(200), lab.report.add
    with lab.new_kiln() as kiln:
        worker = kiln.start_worker(work)
        kiln.burst(work, 20)
        usual = kiln.memory()[0]
        worker.stop()  # so that the queue grows, and the cores are as free for the last submit as for the first

        times, client_before = [], psutil.Process().memory_info().rss
        first = [_timed_submit(kiln, work, times) for _ in range(20)]
        while len(times) < count:
            _timed_submit(kiln, work, times)
        client_growth = (psutil.Process().memory_info().rss - client_before) / 1e6

        worker.start()
        for edit, job in first:
            kiln.landed(job)
            work.verify(edit)
        loaded = kiln.memory()[0]
    lab.report.finish(Series("submit, empty queue", OURS, times[:sample]))
    lab.report.finish(Series(f"submit behind {count:,} jobs", OURS, times[-sample:]))
    add(f"client's growth in RSS over {count:,} submits", client_growth, "MB")
    add(f"worker PSS at work on {count:,} queued jobs / on 20", loaded / usual, "x")


def recovery(lab: Lab) -> None:
    """From a cancel to a dead container, and from a worker's SIGKILL to its job's check running on another."""
    work = Work("held", lab.folder, "small", "echo started && sleep 3")
    with lab.new_kiln() as kiln, ThreadPoolExecutor(1) as watcher:
        for _ in range(2):
            kiln.start_worker(work)

        def cancel() -> float:
            job = kiln.submit(work, work.edit())
            _, container, _ = _running(kiln, job)
            death, started = watcher.submit(_death, kiln, container), time.perf_counter()
            expect(job.cancel().status == "cancelled", "the job was not cancelled")
            return (death.result() - started) * 1000

        lab.report.finish(lab.series("cancel to dead container", OURS, cancel))

        restarts = Series("SIGKILL to restarted check", OURS)
        for _ in range(lab.count(2)):
            job = kiln.submit(work, edit := work.edit())
            worker, _, seen = _running(kiln, job)
            started = time.perf_counter()
            worker.kill()
            _check_started(job, seen)
            restarts.samples.append(since(started))
            expect(kiln.landed(job).attempts == 2, "the job did not run twice")
            work.verify(edit)
            worker.start()
    lab.report.finish(restarts)


def _two_at_a_time(work: Work, job: Contender, count: int) -> tuple[int, float]:
    def run(edit: Edit) -> Edit | None:
        if time.perf_counter() - started > PEER_SECONDS:
            return None
        with job(edit):
            return edit

    time_job(work, job)  # warms it up
    edits, started = [work.edit() for _ in range(count)], time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        done = [edit for edit in pool.map(run, edits) if edit]
    seconds = time.perf_counter() - started
    for edit in done:
        work.verify(edit)
    return len(done), seconds


def _costs(kiln: Kiln) -> dict[tuple[str, str], float]:
    machine, redis = psutil.cpu_times(), kiln.redis.client.info()
    return {
        ("CPU of the worker's processes", "s"): kiln.cpu_seconds(),
        ("CPU of the whole machine, with Docker", "s"): machine.user + machine.system + machine.softirq,
        ("Redis memory", "bytes"): redis["used_memory"],
        ("Redis traffic", "bytes"): redis["total_net_input_bytes"] + redis["total_net_output_bytes"],
    }


def _timed_submit(kiln: Kiln, work: Work, times: list[float]) -> tuple[Edit, Job]:
    edit, started = work.edit(), time.perf_counter()
    job = kiln.submit(work, edit)
    times.append(since(started))
    return edit, job


def _check_started(job: Job, after: str = "0") -> str:
    return next(event.id for event in job.events(after, TIMEOUT) if event.type == "log")


def _running(kiln: Kiln, job: Job) -> tuple[Worker, str, str]:
    """The worker and the container that run the job's check, and the id of the event that told of its start."""
    seen = _check_started(job)

    def find() -> tuple[Worker, str, str] | None:
        for worker in kiln.workers:
            for container in worker.things()[0]:
                with suppress(docker.errors.APIError):  # it is not running
                    if any(row[-1] == "sleep 3" for row in kiln.api.top(container)["Processes"] or ()):
                        return worker, container, seen
        return None

    return until(find, timeout=5)


def _death(kiln: Kiln, container: str) -> float:
    with suppress(docker.errors.NotFound):
        kiln.api.wait(container)
    return time.perf_counter()
