"""Two workers with separate data folders, two remotes and one Redis, and the ways to disturb them."""

import errno
import itertools
import os
import random
import signal
import subprocess
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import docker
import psutil
import pytest

from patchkiln import Client, Fault
from patchkiln.queue.store import key
from tests.cluster import Worker, create, send
from tests.git_servers import HttpsRemote
from tests.support import RedisServer, make_repo, until

LEASE = 2
BRANCHES = ["main", "main", "busy", None]
NAP = ["sleep", "0.25"]
POLICY = f'[checks.tests]\nrun = "{" ".join(NAP)}; ! ls bad-* 2> /dev/null"\n'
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
FETCH, PUSH = "git-upload-pack", "/git-receive-pack"


class Storm(ExitStack):
    def __init__(self, folder, seed):
        super().__init__()
        self.folder, self.chance = folder, random.Random(seed)
        self.jobs, self.checks, self.drafts = {}, {}, {}  # each by the name of the file that it adds
        self.done, self._numbers = Counter(), itertools.count()

    def __enter__(self):
        self.redis = RedisServer(self.folder / "redis").start()
        self.callback(self.redis.kill)
        self.client = Client(self.redis.url)
        files = {"shop": {"patchkiln.toml": POLICY}, "suite": SUITE}
        self.repos = {name: make_repo(self.folder / f"remote/{name}.git", files[name]) for name in files}
        self.suite_remote = self.enter_context(HttpsRemote(self.folder / "remote"))
        self.remotes = dict(self._add_worker(name) for name in ("one", "two"))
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
                "branches": ["main", "busy"],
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
        repo = "suite" if self.chance.random() < 0.1 else "shop"
        if self.drafts and self.chance.random() < 0.2:
            self.land_draft()
        elif self.chance.random() < 0.15:
            self.edit_draft(repo)
        else:
            self.submit_batch(repo)

    def submit_batch(self, repo, name=None):
        name, branch = name or self._new_name(), self.chance.choice(BRANCHES)
        # The gate rejects a batch if one of these is in no shard's report.
        options = {"branch": branch, "key": name, "must_pass": TESTS if repo == "suite" else []}
        self.jobs[name] = _accepted(lambda: self.client.submit(repo, [create(name)], **options))

    def edit_draft(self, repo):
        name, draft = self._new_name(), _accepted(lambda: self.client.draft(repo, base="main"))
        if _accepted(lambda: draft.apply([create(name)], key=name)).ok:
            self.drafts[name] = draft

    def land_draft(self, name=None):
        name, branch = name or next(iter(self.drafts)), self.chance.choice(BRANCHES)
        draft = self.drafts.pop(name)
        if self.chance.random() < 0.5:
            self.checks[name] = _accepted(lambda: draft.check(key=f"check {name}", wait=False))
        self.jobs[name] = _accepted(lambda: draft.land(branch=branch, key=f"land {name}", wait=False))

    def _new_name(self):
        """A bad one fails the test of the suite whose number it ends in."""
        return f"{'bad' if self.chance.random() < 0.15 else 'good'}-{next(self._numbers)}"

    def running_task(self, kind):
        """The worker that runs such an idle task just now."""
        for task in self.redis.client.hvals(key("working")):
            found, name = self.redis.client.hmget(key("task", task.decode()), "kind", "worker")
            for worker in self.remotes:
                if found == kind.encode() and name.decode().endswith(f":{worker.process.pid}"):
                    return worker
        return None

    def calm_until_task(self, kind):
        """Idle tasks need idle slots. Gives the worker that runs one, with a job waiting for it."""

        def begun():
            if not self.open_jobs() and not self.redis.client.exists(key("working"), key("offered", "ahead")):
                self.submit_batch("suite") if kind == "shard" else self.edit_draft("suite")
            return self.running_task(kind)

        worker = until(begun, timeout=300)
        if kind == "ahead" and self.drafts:
            self.land_draft(list(self.drafts)[-1])
        return worker

    def open_jobs(self):
        return sum(self.redis.client.zcard(key("list", "all", "", status)) for status in ("queued", "running"))

    def busy_until(self, condition):
        """Keep the workers fed, so that a trap has something to catch."""

        def met():
            if self.open_jobs() < 4:
                self.submit()
            return condition()

        return until(met, timeout=120)

    def disturb(self, name):
        worker = self.chance.choice(list(self.remotes))
        DISTURBANCES[name](self, worker)
        for worker in self.remotes:
            if worker.process.poll() is not None:
                worker.start()
        self.done[name] += 1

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


def _in_an_idle_task(kind, act):
    def disturb(storm, _):
        worker = storm.calm_until_task(kind)
        _IDLE_TASK_ACTS[act](storm, worker)

    return disturb


def _killing(victims, moment):
    def disturb(storm, worker):
        def kill():
            worker.kill() if victims == "worker" else send(signal.SIGKILL, worker.pool())

        if moment in _TRAPS:
            return storm.trap(worker, *_TRAPS[moment], kill)
        storm.busy_until(lambda: storm.checks_of(worker) if moment == "in the checks" else storm.chance.random() < 0.1)
        return kill()

    return disturb


def _freeze_anywhere(storm, worker):
    storm.busy_until(storm.holders)
    storm.freeze(worker, cancel=False)


def _freeze_before_push(storm, worker):
    storm.trap(worker, "on_request", "service=git-receive-pack", lambda: storm.freeze(worker, cancel=True))


def _restart_redis(storm, _):
    storm.busy_until(storm.holders)
    _kill_redis(storm, None)


def _kill_redis(storm, _):
    storm.redis.kill()
    restart = threading.Timer(storm.chance.uniform(0, 1.5 * LEASE), storm.redis.start)
    restart.start()
    storm.submit_batch("shop")
    restart.join()


def _remove_containers(storm, worker):
    storm.busy_until(lambda: storm.checks_of(worker))
    _remove_containers_now(storm, worker)


def _remove_containers_now(_, worker):
    for container in worker.things()[0]:
        with suppress(docker.errors.APIError):
            docker.from_env().api.remove_container(container, force=True)


def _lose_a_reply(storm, worker):
    storm.remotes[worker].replies_to_lose = 1
    storm.busy_until(lambda: not storm.remotes[worker].replies_to_lose)


def _fill_disk(storm, worker):
    ballast, failures = worker.data_dir / "ballast", worker.log.read_text().count("attempt failed")

    def full_and_felt():
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC), ballast.open("ab", 0) as file:
            while True:
                file.write(bytes(1 << 20))
        return worker.log.read_text().count("attempt failed") > failures

    storm.busy_until(full_and_felt)
    ballast.unlink()


def _cancel(storm, _):
    storm.client.transport.cancel(min(storm.busy_until(storm.holders)))


_TRAPS = {
    "in a fetch": ("on_request", FETCH),
    "before the ref moves": ("on_request", PUSH),
    "after the ref moves": ("before_reply", PUSH),
}
_IDLE_TASK_ACTS = {
    "kill worker": lambda _, worker: worker.kill(),
    "kill pool": lambda _, worker: send(signal.SIGKILL, worker.pool()),
    "stop worker": lambda _, worker: worker.stop(),
    "freeze": lambda storm, worker: storm.freeze(worker, cancel=False),
    "kill Redis": _kill_redis,
    "remove containers": _remove_containers_now,
    "crowd": lambda storm, _: [storm.submit_batch("shop") for _ in range(5)],
    "do nothing": lambda storm, _: until(lambda: not storm.open_jobs(), timeout=300),
}
DISTURBANCES = {
    **{
        f"{act} {moment}": _in_an_idle_task(kind, act)
        for kind, moment in [("shard", "in a shard"), ("ahead", "in checks that run ahead")]
        for act in _IDLE_TASK_ACTS
    },
    **{
        f"kill {victims} {moment}": _killing(victims, moment)
        for victims in ("worker", "pool")
        for moment in (*_TRAPS, "in the checks", "at any time")
    },
    "freeze": _freeze_anywhere,
    "freeze before a push, and cancel": _freeze_before_push,
    "kill Redis": _restart_redis,
    "remove containers": _remove_containers,
    "lose a push's reply": _lose_a_reply,
    "cancel": _cancel,
    # Only root can mount a disk that is small enough to fill.
    **({"fill the disk": _fill_disk} if os.geteuid() == 0 else {}),
}
