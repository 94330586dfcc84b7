"""Scenarios that time one job at a time."""

import itertools
import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

from benchmarks.inputs import image
from benchmarks.kiln import TIMEOUT
from benchmarks.lab import Lab, time_job
from benchmarks.report import OURS, since
from benchmarks.work import Edit, expect
from patchkiln.workspace.backends import make_backend
from tests.cluster import PATCHKILN, toml
from tests.server.support import Server, reach
from tests.support import commit_files, git


def small(lab: Lab) -> None:
    """A warm job on itsdangerous, against the peers."""
    lab.report.finish(lab.ours("small"), lab.peers("small"))


def django(lab: Lab) -> None:
    """A warm job on Django, against the peers."""
    lab.report.finish(lab.ours("django"), lab.peers("django"))


def large(lab: Lab) -> None:
    """A warm job on 70,000 files."""
    lab.report.finish(lab.ours("large"))


def moving(lab: Lab) -> None:
    """A branch of Django that someone else moves after each job's base was read."""
    work, numbers = lab.warmed("django-moving"), itertools.count()
    files = work.files

    def once() -> float:
        nonlocal files
        base, edit = git(work.repo, "rev-parse", "main"), work.edit(files, "main")
        theirs = commit_files(work.repo, {f"docs/note-{next(numbers)}.txt": "A note.\n"})
        elapsed, files = time_job(work, partial(lab.kiln.job, work, base=base), edit), edit.files
        expect(git(work.repo, "rev-parse", "main^") == theirs, "the job did not land on the other commit")
        return elapsed

    lab.report.finish(lab.our_series(work.name, once))


def remote(lab: Lab) -> None:
    """The same jobs against a git remote over HTTPS on loopback, and the script."""
    for name in "small-remote", "django-remote":
        lab.report.finish(lab.ours(name), lab.peers(name, ["script"]))


def miss(lab: Lab) -> None:
    """A batch whose last call does not apply."""
    work = lab.warmed("small")

    def once() -> float:
        edit = work.edit()
        edit.calls[-1]["diff"] += "-    a line that the file does not have\n"
        started = time.perf_counter()
        result = lab.kiln.submit(work, edit).result(TIMEOUT)
        elapsed = since(started)
        expect(result.reason == "patch_failed", result.summary)
        expect(not git(work.repo, "for-each-ref", f"refs/heads/{edit.branch}"), "a rejected batch made a branch")
        lab.kiln.results.append(result)
        return elapsed

    lab.report.finish(lab.our_series("small-miss", once))


def run(lab: Lab) -> None:
    """`patchkiln run` on Django with its snapshot cached, from start to exit, against the script."""
    work, config, data_dir = lab.works["django"], lab.folder / "run.toml", lab.folder / "run"
    config.write_text(toml({"data_dir": data_dir}))
    command = [*PATCHKILN, "run", work.repo, "--check", work.check, "--image", image(), "--config", config, "--json"]

    @contextmanager
    def job(edit: Edit) -> Iterator[None]:
        batch = json.dumps(edit.calls)
        done = subprocess.run([*command, "--branch", edit.branch], input=batch, capture_output=True, text=True)
        expect(done.returncode == 0, done.stdout + done.stderr)
        yield
        result = json.loads(done.stdout)
        expect((result["status"], result["sandbox"]) == ("committed", "docker"), result["summary"])

    once = partial(time_job, work, job)
    try:
        ours = lab.series("django, patchkiln run", OURS, once, first=once())
    finally:
        with closing(make_backend("docker", data_dir)) as backend:
            backend.sweep(0)
    lab.report.finish(ours, lab.peers("django", ["script"]))


def http(lab: Lab) -> None:
    """The small job through `patchkiln serve`, alone and beside 200 open event streams."""
    work, kiln, streams = lab.warmed("small"), lab.kiln, lab.count(200)
    server = Server(lab.folder, kiln.redis.url).start()
    try:
        token = server.token(repos=["unchecked"])
        with server.client(repos=[work.name]) as client:
            once = partial(time_job, work, partial(kiln.job, work, client=client))
            lab.report.finish(lab.our_series("small, HTTP", once, first=once()))
            with _open_streams(lab, int(server.port), token, streams):
                lab.report.finish(lab.our_series(f"small, HTTP, {streams} streams", once))
    finally:
        server.stop()


@contextmanager
def _open_streams(lab: Lab, port: int, token: str, count: int) -> Iterator[None]:
    """Each follows a job of its own, which waits for approval."""
    work, streams = lab.works["unchecked"], []
    for job in [lab.kiln.client.submit(work.name, work.edit().calls, require_approval=True) for _ in range(count)]:
        reach(job, "awaiting_approval")
        connection = HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
        connection.request("GET", f"/v1/jobs/{job.id}/events", headers={"Authorization": f"Bearer {token}"})
        streams.append((job, connection, connection.getresponse()))
    yield
    for job, connection, response in streams:
        with closing(connection):
            job.cancel()
            expect(b"cancelled" in response.read(), f"a stream did not stay open: HTTP {response.status}")
