"""Scenarios that time one job at a time."""

import itertools
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

from benchmarks.kiln import TIMEOUT
from benchmarks.lab import Lab, time_job
from benchmarks.report import since
from benchmarks.work import expect
from tests.server.support import Server, reach
from tests.support import commit_files, git


def small(lab: Lab) -> None:
    """A warm job on itsdangerous, against the peers."""
    lab.report.finish(lab.ours("small"), lab.peers("small"))


def django(lab: Lab) -> None:
    """A warm job on Django, against the peers."""
    lab.report.finish(lab.ours("django"), lab.peers("django"))


def tags(lab: Lab) -> None:
    """The small job in a repository with 2,000 loose tags."""
    updates = "".join(f"create refs/tags/v{number} main\n" for number in range(2000))
    git(lab.works["small-tags"].repo, "update-ref", "--stdin", data=updates.encode())
    lab.report.finish(lab.ours("small-tags"))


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
    """The same jobs against git remotes on loopback, and the script over HTTPS."""
    for name in "small-https", "django-https":
        lab.report.finish(lab.ours(name), lab.peers(name, ["script"]))
    lab.report.finish(lab.ours("small-ssh"))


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


def streams(lab: Lab) -> None:
    """The small job through `patchkiln serve`, alone and beside 200 open event streams."""
    work, kiln, count = lab.warmed("small"), lab.kiln, lab.count(200)
    server = Server(lab.folder, kiln.redis.url).start()
    try:
        token = server.token(repos=["unchecked"])
        with server.client(repos=[work.name]) as client:
            once = partial(time_job, work, partial(kiln.job, work, client=client))
            lab.report.finish(lab.our_series("small, HTTP", once, first=once()))
            with _open_streams(lab, int(server.port), token, count):
                lab.report.finish(lab.our_series(f"small, HTTP, {count} streams", once))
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
