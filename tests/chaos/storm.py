"""Two workers with separate data folders, two remotes and one Redis, and callers who keep them busy."""

import itertools
import json
import os
import random
import signal
import subprocess
import threading
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from patchkiln import Client, Fault
from patchkiln.queue import registry
from patchkiln.queue.store import key
from tests.cluster import Worker, create, send
from tests.git_servers import HttpsRemote
from tests.support import RedisServer, make_repo, until

LEASE = 4
OPEN_JOBS = 8
BRANCHES = ["main", "main", "busy/1", "busy/2", "busy/3", None]
NAP = ["sleep", "0.15"]
# The check says which files it saw. It is not due for a note, since making containers is most of a storm's work.
POLICY = f"""
    [checks.tests]
    run = "{" ".join(NAP)}; LC_ALL=C ls | md5sum; ! ls bad-* 2> /dev/null"
    paths = ["good-*", "bad-*"]
"""
NOTES = 0.6  # of the shop's batches
SUITE = {
    "patchkiln.toml": """
        [checks.tests]
        run = "python -m pytest -q --junitxml=$PATCHKILN_REPORT"
        report = "junit"
        shards = 3
    """,
    **{
        f"test_{digit}.py": "import glob, time\n"
        f"def test_{digit}():\n    time.sleep(0.1)\n    assert not glob.glob('bad-*{digit}')\n"
        for digit in range(10)
    },
}
TESTS = [f"test_{digit}.py::test_{digit}" for digit in range(10)]


class Storm(ExitStack):
    def __init__(self, folder, seed):
        super().__init__()
        self.folder, self.chance = folder, random.Random(seed)
        self.jobs, self.checks, self.drafts = {}, {}, {}  # each by the name of the file that it adds
        self.done, self._numbers = Counter(), itertools.count()
        self.sent = []  # functions that send a request again
        self.faults = []  # the start and end of each disturbance that may cost a job an attempt
        self.forgotten = defaultdict(list)  # by job, the results and progress that a restored Redis has lost
        self.footprints = []
        self._takes_drafts = True

    def __enter__(self):
        self.redis = RedisServer(self.folder / "redis").start()
        self.callback(self.redis.kill)
        self.client = Client(self.redis.url)
        files = {"shop": {"patchkiln.toml": POLICY}, "suite": SUITE}
        self.repos = {name: make_repo(self.folder / f"remote/{name}.git", files[name]) for name in files}
        self.suite_remote = self.enter_context(HttpsRemote(self.folder / "remote"))
        self.remotes = dict(self._add_worker(name) for name in ("victim", "survivor"))
        self.victim, self.survivor = self.remotes  # only the first is killed, so the other's memory can be watched
        return self

    def _add_worker(self, name):
        """Each worker has its own HTTPS server for the shop, so that a trap knows which worker it caught.

        They have one for the suite, since workers share shards only if they agree on the repository's URL.
        """
        remote = self.enter_context(HttpsRemote(self.folder / "remote"))
        entries = {
            repo: {
                "url": server.url(f"{repo}.git", server.PASSWORD),
                "ca_file": server.ca_file,
                "branches": ["main", "busy/*"],
            }
            for repo, server in [("shop", remote), ("suite", self.suite_remote)]
        }
        worker = Worker(self.folder / name, self.redis.url, entries, lease=LEASE)
        worker.data_dir.mkdir()
        if os.geteuid() == 0:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", worker.data_dir], check=True)
            self.callback(subprocess.run, ["umount", "--lazy", worker.data_dir], check=True)
        return self.enter_context(worker), remote

    def submit(self):
        """Mostly a batch. A draft is left for a while after its edit, as when a model thinks, and is then landed."""
        repo = "suite" if self.chance.random() < 0.01 else "shop"
        if self.drafts and self.chance.random() < 0.2:
            self.land_draft()
        elif self._takes_drafts and self.chance.random() < 0.08:
            self.edit_draft(repo)
        else:
            self.submit_batch(repo)

    @contextmanager
    def only_batches(self):
        """Opening a draft waits for the answer, and so for an outage to end."""
        self._takes_drafts = False
        yield
        self._takes_drafts = True

    def submit_batch(self, repo, name=None):
        name = name or self._new_name(may_be_note=repo == "shop")
        # The gate rejects a batch if one of these is in no shard's report.
        options = {"branch": self.chance.choice(BRANCHES), "key": name, "must_pass": TESTS if repo == "suite" else []}
        return self._send(self.jobs, name, lambda: self.client.submit(repo, [create(name)], **options))

    def edit_draft(self, repo):
        name, draft = self._new_name(), _accepted(lambda: self.client.draft(repo, base="main"))
        if _accepted(lambda: draft.apply([create(name)], key=name)).ok:
            self.drafts[name] = draft

    def land_draft(self, name=None):
        name, branch = name or next(iter(self.drafts)), self.chance.choice(BRANCHES)
        draft = self.drafts.pop(name)
        if self.chance.random() < 0.5:
            self._send(self.checks, name, lambda: draft.check(key=f"check {name}", wait=False))
        self._send(self.jobs, name, lambda: draft.land(branch=branch, key=f"land {name}", wait=False))

    def _send(self, jobs, name, request):
        def send_it():
            jobs[name] = _accepted(request)

        self.sent.append(send_it)
        send_it()
        if len(self.sent) % 5 == 0:
            self.footprints.append(self._footprint())
        return jobs[name]

    def _new_name(self, may_be_note=False):
        """A bad one fails the test of the suite whose number it ends in."""
        kind = "bad" if self.chance.random() < 0.1 else "good"
        return f"{'note' if may_be_note and self.chance.random() < NOTES else kind}-{next(self._numbers)}"

    def remember(self, lost):
        """Keep what another Redis knows of the jobs that this one has yet to finish."""
        for job in self.jobs.values():
            record = lost.hmget(key("job", job.id), "result", "progress")
            if record != self.redis.client.hmget(key("job", job.id), "result", "progress"):
                self.forgotten[job.id] += map(json.loads, filter(None, record))

    def victim_runs(self, kind):
        """Whether it runs such an idle task just now."""
        tasks = (key("task", task.decode()) for task in self.redis.client.hvals(key("working")))
        claims = (self.redis.client.hmget(task, "kind", "worker") for task in tasks)
        return any(found == kind.encode() and name.endswith(b":%d" % self.victim.process.pid) for found, name in claims)

    def calm_until_task(self, kind):
        """Idle tasks need idle slots. Returns once the victim runs one, with a job waiting for it."""

        def begun():
            if not self.open_jobs() and not self.redis.client.exists(key("working"), key("offered", "ahead")):
                self.submit_batch("suite") if kind == "shard" else self.edit_draft("suite")
            return self.victim_runs(kind)

        until(begun, timeout=300)
        if kind == "ahead" and self.drafts:
            self.land_draft(list(self.drafts)[-1])

    def open_jobs(self):
        return sum(backlog.jobs for backlog in registry.backlog(self.client.transport.store).values())

    def waits(self):
        """What the open jobs say that they wait for."""
        open_jobs = [job for status in ("queued", "running") for job in self.client.jobs(status=status)]
        return {job.waiting_for for job in open_jobs if not job.final}

    def busy_until(self, condition):
        """Keep the workers fed, so that a trap has something to catch."""

        def met():
            if self.open_jobs() < OPEN_JOBS:
                self.submit()
            return condition()

        return until(met, timeout=300)

    def _footprint(self):
        """The survivor's own processes: the MiB that they hold, and their open files and threads."""
        processes = [psutil.Process(self.survivor.process.pid)]
        processes += processes[0].children()
        memory = sum(process.memory_info().rss for process in processes) >> 20
        return memory, sum(process.num_fds() + process.num_threads() for process in processes)

    def trap(self, worker, moment, request, act):
        """Do `act` while the worker's next such request to the remote is held."""
        remote, armed, sprung = self.remotes[worker], threading.Lock(), threading.Event()

        def spring(path):
            if request in path and armed.acquire(blocking=False):
                act()
                sprung.set()

        setattr(remote, moment, spring)
        self.busy_until(sprung.is_set)

    def checks_of(self, worker):
        """The worker's containers that are running a check just now."""
        groups = ""
        for process in psutil.process_iter(["cmdline"]):
            with suppress(OSError):
                groups += Path(f"/proc/{process.pid}/cgroup").read_text() if process.info["cmdline"] == NAP else ""
        return groups and [container for container in worker.things()[0] if container in groups]

    def holders(self):
        return {job.decode() for job in self.redis.client.hvals(key("held"))}

    def freeze(self, worker, *, cancel):
        """Stop every process of the worker until the leases that it held have been taken from it."""
        family = worker.family()
        send(signal.SIGSTOP, family)
        try:
            tokens = self.redis.client.hkeys(key("held"))
            for job_id in self.holders() if cancel else ():
                if self.redis.client.hget(key("job", job_id), "state") == b"landing":
                    self.client.transport.cancel(job_id)
            until(lambda: set(tokens).isdisjoint(self.redis.client.hkeys(key("held"))))
        finally:
            send(signal.SIGCONT, family)


def _accepted(send):
    """As a careful caller would: again until it is accepted, which a key makes safe."""

    def attempt():
        with suppress(Fault):
            return send()

    return until(attempt)
