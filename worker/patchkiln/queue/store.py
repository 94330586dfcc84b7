"""The connection to Redis, the job states, and the Lua script that makes every transition.

Every key, under the prefix "patchkiln:". An ENTRY is a `[repos.NAME]` table of the operator's file.

    Jobs (lua/, records.py)
    job:ID               hash    the job's record, and a `reply:TASK` field for each Celery request that waits for it
    events:ID            stream  its live events
    key:DIGEST           string  the job that an idempotency key names
    timers               zset    when each job's lease, backoff, deadline or approval runs out
    held                 hash    attempt token -> job, so that a claim whose reply was lost can be repeated
    draft:ID             hash    repo, head, state, and the task that checks it ahead
    candidate:REPO:ID    string  a candidate commit, as git/stored.py writes it
    run:DIGEST           string  cached results of checks

    Lists (lua/lists.lua, lists.py)
    list:OWNER:BRANCH:STATUS zset jobs by time. OWNER is all, repo:NAME or draft:ID; an empty BRANCH or STATUS is any.
    listings             hash    job -> its repo, branch, draft and status, which say which lists it is in
    unlist               zset    final jobs, by when each expires
    ids                  zset    "ID REPO" for each listed job and draft, in order, for short ids
    repos                set     the repositories that have listed jobs
    index:STATUS         zset    an earlier release's list, until it is first read and moved to those above

    Restores (lua/restores.lua)
    server               hash    Redis's run id, and the `clock` when that last changed

    Scheduling (lua/ready.lua, lua/merge_queue.lua)
    ready:LANE:ENTRY     zset    claimable jobs, by rank and then by age
    turns:LANE           zset    entries with claimable jobs, by when each was last served
    wake:LANE:ENTRY      list    wakes a worker; for the "checks" lane it is a Celery queue
    line:REPO:BRANCH     zset    the merge queue
    clock                string  a counter that orders jobs and numbers wake-up messages
    served               string  a counter of claims, for `turns`

    Outages (lua/outages.lua, outages.py)
    outages              hash    SERVICE:SCOPE -> what is down, and since when
    waiting:SERVICE:SCOPE zset   the jobs that it holds
    room                 string  never exists; a write to it decides whether a full Redis lets the script run
    reaped               hash    when a worker last reaped, and the latest time in which none did

    Delivery (lua/deliveries.lua, throttle.py)
    deliveries:REPO:BRANCH zset  the jobs that have yet to tell the forge of a commit on that branch
    written:ACCOUNT      zset    when the latest requests that count against a forge's rate limit were sent
    paused:ACCOUNT       string  expires when the wait that the forge asked for is over

    Idle tasks (lua/idle_tasks.lua, idle_tasks.py)
    task:ID              hash    a shard, or a draft's checks that run ahead
    messages:ID          stream  what it has sent
    offered:KIND         zset    tasks that no slot has claimed, by when each is due
    working              hash    claim token -> task
    stop:TOKEN           list    wakes a slot whose task has been dropped

    Workers (registry.py)
    workers              hash    name -> WorkerInfo
    entries              hash    entry -> Terms

    Notifications (feed.py)
    feed                 stream  final results and approval requests, for webhooks, Celery replies and metrics
    webhooks:ENDPOINT    zset    its unsent messages, by when each is next due
    webhook:ENDPOINT:ID  hash    a message's body, and how often it has been tried
    paused:webhook-ENDPOINT string expires with the endpoint's `Retry-After`, and never after a 410
    endpoints            hash    a URL's digest -> ENDPOINT

    The Celery task (celery_tasks.py, broker.py)
    taken                hash    digest -> a message whose job has yet to be queued
    retake               zset    those messages, by when each may be taken again
    sent:DIGEST          string  how many tasks the reply to that message has sent

    Expiry of branches (branch_ages.py)
    expiring             set     the repositories of patterns with a `branch_ttl` that jobs have named
    swept:REPO           string  exists until the repository's next sweep is due
    branches:REPO        string  each unused branch's tip, and when it was first seen there

    Access to the HTTP API (tokens.py)
    tokens               hash    name -> Grant
    session:DIGEST       string  the name and digest of the token that a browser signed in with
    link:DIGEST          string  the same for a sign-in link, until it is used
    writers:ID           set     the tokens that wrote to that draft, or that retried that job

Celery keeps its own keys outside the prefix: the queue `patchkiln`, its bindings, and the results of tasks.
"""

import json
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any, Literal

import redis
from redis.backoff import ExponentialWithJitterBackoff
from redis.retry import Retry

from patchkiln.errors import Fault, Unavailable
from patchkiln.jobs.job import MAX_ATTEMPTS
from patchkiln.queue.connection import connect
from patchkiln.text import encodable

# State -> move -> next state. The script is given this table, and makes no move that it does not list.
TRANSITIONS: dict[str, dict[str, str]] = {
    "queued": {"claim": "running", "cancel": "done", "expire": "done"},
    "running": {
        "finish": "done",
        "cancel": "done",
        "give_up": "done",  # too many faults
        "release": "queued",  # a fault, a shutdown or a lost lease
        "park": "parked",
        "ask": "awaiting_approval",
        "land": "landing",
        "deliver": "undelivered",  # the branch needed no commit
    },
    # In its branch's merge queue, behind other jobs, with no slot.
    "parked": {"wake": "queued", "cancel": "done"},
    "awaiting_approval": {"approve": "queued", "deny": "done", "cancel": "done", "expire": "done"},
    # In these two states the commit may be on the branch. No cancel, deadline or attempt limit ends the job until a
    # worker has found out.
    "landing": {"finish": "done", "miss": "running", "release": "unconfirmed", "deliver": "undelivered"},
    "unconfirmed": {"claim": "landing"},
    # The outcome is settled, and the forge has yet to be told. However the job ends, it ends with that outcome.
    "undelivered": {"claim": "delivering", "cancel": "done"},
    "delivering": {"finish": "done", "release": "undelivered", "give_up": "done"},
    "done": {},
}

WORKER_SILENCE = 10  # seconds after which a worker is taken to be gone
FORMAT = 1  # of job and draft records


PREFIX = "patchkiln:"
WAKE_TASK = "patchkiln.work"
# Only a job's final event has an id past this one, so a wait for the result sleeps through all the others.
FINAL_EVENT = "9" * 13
MAX_BLOCK = 5.0  # seconds that one blocking read may wait

# "checks" runs in a worker's slots; "short" needs no sandbox, and never waits behind it. Nor does "joined", which has
# the checks and lands of drafts that take their answers from a run that was started ahead, or "deliver",
# which waits for forges.
Lane = Literal["checks", "short", "joined", "deliver"]
Record = dict[bytes, bytes]

# A call of WAKE_TASK in Celery's message protocol, version 2. The script sends it, not kombu, so that a job and its
# wake-up are one atomic write. tests/queue/test_store.py compares it with what the installed Celery sends.
_WAKE_MESSAGE = {
    "body": "[[], {}, {}]",
    "content-type": "application/json",
    "content-encoding": "utf-8",
    "headers": {"lang": "py", "task": WAKE_TASK, "id": "wake-<id>"},
    "properties": {"delivery_tag": "wake-<id>", "delivery_info": {"exchange": "", "routing_key": "<queue>"}},
}
# The files of lua/ are joined in this order into one script. Each uses the local functions of those before it.
_LUA_FILES = (
    "record",
    "lists",
    "ready",
    "outages",
    "waiting",
    "idle_tasks",
    "merge_queue",
    "deliveries",
    "restores",
    "endings",
    "callers",
    "workers",
)
# What Redis answers during a failover, or while it cannot write to its disk.
_NOT_WRITABLE = re.compile(r"MISCONF|READONLY|MASTERDOWN|NOREPLICAS|^BUSY |read only replica|Link with MASTER is down")


def key(*parts: str) -> str:
    return PREFIX + encodable(":".join(parts))


def celery_queue(entry: str) -> str:
    """The queue on which the script wakes a Celery worker for that entry's jobs."""
    return key("wake", "checks", entry)


class RedisFault(Fault):
    """Its message may name Redis's address."""

    @property
    def is_distrust(self) -> bool:
        """Whether Redis answered, and either it refused our password or we refused its certificate."""
        cause = self.__cause__
        is_certificate = cause is not None and isinstance(cause.__context__, ssl.SSLCertVerificationError)
        return is_certificate or isinstance(cause, redis.AuthenticationError)


class RedisDown(RedisFault, Unavailable):
    def __init__(self, message: str) -> None:
        super().__init__(message, service="redis")


class RedisFull(RedisDown):
    """Redis has reached its `maxmemory`."""


@contextmanager
def faults() -> Iterator[None]:
    """Turn Redis's errors into ours."""
    try:
        yield
    except redis.OutOfMemoryError as error:
        raise RedisFull("Redis is full. Raise its maxmemory, or lower result_ttl.") from error
    except redis.RedisError as error:
        is_down = isinstance(error, redis.ConnectionError | redis.TimeoutError) or _NOT_WRITABLE.search(str(error))
        raise (RedisDown if is_down else RedisFault)(f"Redis failed: {error}") from error


class Store:
    """A connection, of which only this package uses `redis` and `call`. Safe across threads.

    Every command is repeatable, so one whose connection broke is sent again.
    """

    def __init__(self, url: str, retries: int = 8) -> None:
        self.url = url
        retry = Retry(ExponentialWithJitterBackoff(base=0.02, cap=1), retries)
        self.redis: Any = connect(url, retry=retry)
        self._script = self.redis.register_script(_source())

    def call(self, operation: str, *blobs: str | bytes, **arguments: object) -> tuple[dict[str, Any], Record]:
        """Run one operation atomically. Gives its reply and, for a claim, the job's record."""
        given = json.dumps({name: value for name, value in arguments.items() if value is not None})
        with faults():
            reply, *rest = self._script(args=[operation, given, *blobs])
        flat = rest[0] if rest else []
        return json.loads(reply), dict(zip(flat[::2], flat[1::2], strict=True))

    def ping(self) -> bool:
        with faults():
            return bool(self.redis.ping())

    def close(self) -> None:
        self.redis.close()


def _source() -> str:
    constants = (
        f"local PREFIX, FORMAT, MAX_ATTEMPTS = '{PREFIX}', {FORMAT}, {MAX_ATTEMPTS}\n"
        f"local FINAL_EVENT, WORKER_GONE = '{FINAL_EVENT}', {WORKER_SILENCE}\n"
        f"local TRANSITIONS = cjson.decode([==[{json.dumps(TRANSITIONS)}]==])\n"
        f"local WAKE_MESSAGE = [==[{json.dumps(_WAKE_MESSAGE)}]==]\n"
    )
    return constants + "".join((files(__package__) / "lua" / f"{part}.lua").read_text() for part in _LUA_FILES)
