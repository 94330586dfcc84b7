"""Two workers with separate data folders, one remote and one Redis, and the ways to disturb them."""

import errno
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
FETCH, PUSH = "git-upload-pack", "/git-receive-pack"


class Storm(ExitStack):
    def __init__(self, folder, seed):
        super().__init__()
        self.folder, self.chance = folder, random.Random(seed)
        self.jobs, self.done = {}, Counter()

    def __enter__(self):
        self.redis = RedisServer(self.folder / "redis").start()
        self.callback(self.redis.kill)
        self.client = Client(self.redis.url)
        self.repo = make_repo(self.folder / "remote/shop.git", {"patchkiln.toml": POLICY})
        self.remotes = dict(self._add_worker(name) for name in ("one", "two"))
        return self

    def _add_worker(self, name):
        """Each worker has its own HTTPS server for the one repository, so that a trap knows which worker it caught."""
        remote = self.enter_context(HttpsRemote(self.repo.parent))
        entry = {
            "url": remote.url("shop.git", remote.PASSWORD),
            "ca_file": remote.ca_file,
            "branches": ["main", "busy"],
        }
        worker = Worker(self.folder / name, self.redis.url, {"shop": entry}, lease=LEASE)
        worker.data_dir.mkdir()
        if os.geteuid() == 0:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", worker.data_dir], check=True)
            self.callback(subprocess.run, ["umount", "--lazy", worker.data_dir], check=True)
        return self.enter_context(worker), remote

    def submit(self):
        """As a careful caller would: with a key, and again until it is accepted."""
        name = f"{'bad' if self.chance.random() < 0.1 else 'good'}-{len(self.jobs)}"
        branch = self.chance.choice(BRANCHES)

        def accepted():
            with suppress(Fault):
                return self.client.submit("shop", [create(name)], branch=branch, key=name)

        self.jobs[name] = until(accepted)

    def open_jobs(self):
        return sum(self.redis.client.zcard(key("index", status)) for status in ("queued", "running"))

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
    storm.redis.kill()
    restart = threading.Timer(storm.chance.uniform(0, 1.5 * LEASE), storm.redis.start)
    restart.start()
    storm.submit()
    restart.join()


def _remove_containers(storm, worker):
    storm.busy_until(lambda: storm.checks_of(worker))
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
DISTURBANCES = {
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
