"""The ways to disturb a storm. Each is called with the storm and a worker."""

import errno
import os
import re
import shutil
import signal
import threading
import time
from contextlib import suppress

import docker
import pytest

from patchkiln import Fault
from patchkiln.queue.store import key
from tests.chaos.storm import LEASE
from tests.cluster import create, send
from tests.support import RedisServer, until

FETCH, PUSH = "git-upload-pack", "/git-receive-pack"
OUTAGE = LEASE + 1  # seconds, which outlast both a lease and a job's three attempts


def disturb(storm, name):
    began = time.time()
    DISTURBANCES[name](storm, storm.chance.choice(list(storm.remotes)))
    if name not in HARMLESS:
        storm.faults.append((began, time.time()))
    if storm.victim.process.poll() is not None:
        storm.victim.start()
    storm.done[name] += 1


def _in_an_idle_task(kind, act):
    def disturb(storm, _):
        storm.calm_until_task(kind)
        _IDLE_TASK_ACTS[act](storm, storm.victim)

    return disturb


def _killing(victims, moment):
    def disturb(storm, _):
        worker = storm.victim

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
    ballast, failures = worker.data_dir / "ballast", worker.log.read_text().count("data_dir is full")

    def full_and_felt():
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC), ballast.open("ab", 0) as file:
            while True:
                file.write(bytes(1 << 20))
        return worker.log.read_text().count("data_dir is full") > failures

    with storm.only_batches():
        storm.busy_until(full_and_felt)
    ballast.unlink()


def _until_felt(storm, awaited):
    """Until a job says that it waits for the outage, and that has lasted its time."""
    end = time.monotonic() + OUTAGE
    storm.busy_until(lambda: awaited in storm.waits())
    storm.busy_until(lambda: time.monotonic() > end)


def _take_the_remote_down(storm, _):
    storm.busy_until(storm.holders)
    with storm.only_batches():
        for remote in storm.remotes.values():
            remote.fails_with = storm.chance.choice([500, 502, 503, 429])
        storm.submit_batch("shop")
        _until_felt(storm, "remote")
        for remote in storm.remotes.values():
            remote.fails_with = None


def _hang_the_remote(storm, _):
    """The shop's jobs take every slot, and a job of the other repository gets through all the same."""
    storm.busy_until(storm.holders)
    for remote in storm.remotes.values():
        remote.answering.clear()
    for _ in range(8):
        storm.submit_batch("shop")
    until(lambda: "remote" in storm.waits())
    storm.submit_batch("suite").result(50)  # sooner than git would give up
    for remote in storm.remotes.values():
        remote.answering.set()


def _fill_redis(storm, _):
    storm.busy_until(storm.holders)
    for _ in range(8):
        storm.submit_batch("shop")
    storm.redis.client.config_set("maxmemory", 1)
    end = time.monotonic() + OUTAGE
    with pytest.raises(Fault, match="Redis is full"):
        storm.client.submit("shop", [create("refused")])
    until(lambda: time.monotonic() > end and storm.waits() <= {"redis"})
    storm.redis.client.config_set("maxmemory", 0)


def _restore_redis(storm, _):
    """Go back to a copy from before some jobs were accepted and others landed, while the workers run on."""
    storm.edit_draft("shop")
    storm.busy_until(storm.holders)
    restore, before = storm.redis.back_up(), len(storm.sent)
    with storm.only_batches():  # a caller cannot send again what needs a draft that is gone
        while storm.drafts:
            storm.land_draft()
        goal = storm.redis.client.xlen(key("feed")) + 12
        storm.busy_until(lambda: storm.redis.client.xlen(key("feed")) >= goal)
    storm.redis.kill()
    lost = RedisServer(storm.folder / "lost")
    shutil.copytree(storm.redis.folder / "appendonlydir", lost.folder / "appendonlydir")
    restore()
    for send_again in storm.sent[before:]:
        send_again()
    lost.start()
    try:
        storm.remember(lost.client)
    finally:
        lost.kill()
    shutil.rmtree(lost.folder)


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
    "take the remote down": _take_the_remote_down,
    "hang the remote": _hang_the_remote,
    "fill Redis": _fill_redis,
    "restore an old copy of Redis": _restore_redis,
    # Only root can mount a disk that is small enough to fill.
    **({"fill the disk": _fill_disk} if os.geteuid() == 0 else {}),
}
# These may cost no job an attempt.
HARMLESS = {
    name for name in DISTURBANCES if re.match("take|hang|fill Redis|kill Redis|lose|cancel|crowd|do nothing", name)
}
