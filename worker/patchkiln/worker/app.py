"""The Celery worker and its two tasks.

`patchkiln.work` only wakes a slot, which then claims a job from Redis. The job's record is the truth, so messages are
acknowledged early. `patchkiln.submit` lets a backend that has only Celery submit a job and wait for its result.
"""

import functools
import os
import socket
import subprocess
import sys
import warnings
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import billiard
import structlog
from celery import Celery, Task, bootsteps, signals
from celery.app.task import Context
from celery.exceptions import CeleryWarning, CPendingDeprecationWarning, Ignore
from celery.result import denied_join_result
from kombu.exceptions import OperationalError
from kombu.utils.json import dumps, loads

from patchkiln.client.client import Client
from patchkiln.client.job import SubmitOptions
from patchkiln.config.operator import OperatorConfig, match_entry
from patchkiln.errors import BadRequest, ConfigError, Fault, PatchkilnError, UnknownRepository
from patchkiln.git.process import git_version
from patchkiln.logs import configure_logging
from patchkiln.queue import durability
from patchkiln.queue.broker import CeleryOnRedis
from patchkiln.queue.feed import PendingReplies
from patchkiln.queue.store import SUBMIT_QUEUE, WAKE_TASK, RedisFault, Store, celery_queue, faults
from patchkiln.worker.runner import JobRunner
from patchkiln.worker.settings import Settings

SUBMIT_TASK = "patchkiln.submit"
SUPERVISE_EVERY = 1.0
_REQUEST_FIELDS = ("id", "root_id", "chain", "callbacks", "chord", "group", "group_index", "ignore_result")

log = structlog.get_logger()


class _MaintenanceProcess:
    def __init__(self, config_path: Path) -> None:
        self._command = [sys.executable, "-P", "-m", "patchkiln.worker.maintenance", str(config_path)]
        self._process: subprocess.Popen[bytes] | None = None

    def keep_alive(self) -> None:
        if self._process is None or self._process.poll() is not None:
            # In a session of its own, so that it keeps reaping while a signalled worker finishes its jobs.
            self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, start_new_session=True)

    def wind_down(self) -> None:
        """Tell it that the worker takes no more jobs."""
        if self._process and self._process.stdin:
            with suppress(OSError, ValueError):  # it has died, or has been stopped
                os.write(self._process.stdin.fileno(), b"\n")

    def stop(self) -> None:
        if self._process:
            self._process.communicate()


def make_app(config: OperatorConfig) -> Celery:
    """The operator's Redis is both the broker and the result backend."""
    app = CeleryOnRedis("patchkiln", config.redis_url)
    app.conf.update(
        worker_disable_prefetch=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_redirect_stdouts=False,
        worker_enable_prefetch_count_reduction=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        # A lost wake-up is sent again by the reaper, so the broker need not track its messages.
        broker_transport_options={"ack_emulation": False},
        result_expires=config.result_ttl,
    )
    return app


def run_worker(config_path: Path) -> int:
    """Serve until SIGTERM, which lets running jobs finish. Gives the exit status."""
    settings = Settings(config_path)
    start = settings.current()
    if not start.repos:
        raise ConfigError(f"{config_path} names no repository; add a [repos.NAME] table with its url")
    git_version()
    _check_signing_keys(start, config_path)
    _check_redis(start)
    _take_over_logging()

    app = make_app(start)
    runner = functools.cache(lambda: JobRunner(settings, start))  # first called in a pool child, after the fork

    @app.task(name=WAKE_TASK, ignore_result=True)
    def work() -> None:
        runner().run_one("checks")

    _register_submit(app, settings)
    signals.worker_shutting_down.connect(lambda **_: log.info("worker stopping"), weak=False)
    signals.worker_process_shutdown.connect(lambda **_: runner().close(), weak=False)

    maintenance = _MaintenanceProcess(settings.path)
    signals.worker_shutting_down.connect(lambda **_: maintenance.wind_down(), weak=False)

    class Supervisor(bootsteps.StartStopStep):
        """Restarts the maintenance process if it dies, and listens to entries that are new in the operator's file."""

        requires = ("celery.worker.consumer.tasks:Tasks",)

        def start(self, parent: Any) -> None:
            def supervise() -> None:
                maintenance.keep_alive()
                for queue in _queues(settings.current()):
                    if not parent.task_consumer.consuming_from(queue):
                        parent.add_task_queue(queue)

            parent.timer.call_repeatedly(SUPERVISE_EVERY, supervise)

    app.steps["consumer"].add(Supervisor)
    maintenance.keep_alive()
    log.info("worker starting", slots=start.concurrency, repos=list(start.repos), sandbox=start.sandbox)
    worker = app.Worker(
        hostname=f"patchkiln-{os.getpid()}@{socket.gethostname()}",
        queues=_queues(start),
        concurrency=start.concurrency,
        pool="prefork",
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    try:
        worker.start()
    finally:
        maintenance.stop()
    return int(worker.exitcode or 0)


def _check_redis(config: OperatorConfig) -> None:
    """Refuse what only a person can fix. If Redis is down, the maintenance process asks it later."""
    with closing(Store(config.redis_url, retries=0)) as store:
        try:
            refusal = durability.refusal(store)
        except RedisFault as fault:
            if fault.is_distrust:
                raise ConfigError(str(fault)) from None
        else:
            if refusal and not config.redis_durable:
                raise ConfigError(refusal)


def _check_signing_keys(config: OperatorConfig, config_path: Path) -> None:
    for name, entry in config.repos.items():
        if entry.signing_key:
            from patchkiln.git.signing import load_signing_key

            try:
                load_signing_key(entry.signing_key)
            except Fault as fault:
                raise ConfigError(f"{config_path}: repos.{name}: {fault}") from None


def _take_over_logging() -> None:
    configure_logging()
    signals.setup_logging.connect(lambda **_: None, weak=False)  # else Celery sets up logging of its own
    billiard.get_logger().propagate = True
    # These advise options of Celery's that `patchkiln worker` does not have.
    warnings.filterwarnings("ignore", category=CeleryWarning)
    warnings.filterwarnings("ignore", category=CPendingDeprecationWarning)


def _queues(config: OperatorConfig) -> list[str]:
    return [SUBMIT_QUEUE, *(celery_queue(entry) for entry in config.repos)]


def _register_submit(app: Celery, settings: Settings) -> None:
    """The task queues the job and gives up its slot. A maintenance process calls `send_reply` when the job ends."""
    url = settings.current().redis_url
    # First called in a pool child, after the fork.
    connect = functools.cache(lambda: (Client(url), PendingReplies(Store(url))))

    @app.task(name=SUBMIT_TASK, bind=True, shared=False, throws=(PatchkilnError,), max_retries=100)
    def submit(task: "Task[Any, Any]", /, repo: str, calls: object, **options: Any) -> dict[str, Any]:
        if unknown := sorted(options.keys() - SubmitOptions.__optional_keys__):
            raise BadRequest(f"unknown options: {', '.join(unknown)}")
        options["key"] = options.get("key") or f"celery task {task.request.id}"
        client, replies = connect()
        try:
            job = client.submit(repo, calls, **options)
        except UnknownRepository as error:
            if match_entry(repo, settings.current().repos):  # this worker is new, and has yet to publish its entries
                raise task.retry(exc=error, countdown=0.2) from None
            raise
        request = {name: getattr(task.request, name, None) for name in _REQUEST_FIELDS}
        # kombu's JSON, because a signature's arguments may be of any type that Celery can send.
        if replies.add(job.id, str(task.request.id), dumps(request)):
            raise Ignore  # leaves the task's result pending
        return job.status().model_dump(mode="json")


def send_reply(app: Celery, stored_request: bytes, result: dict[str, Any]) -> None:
    """Complete a `patchkiln.submit` request whose job has ended."""
    request = loads(stored_request)
    try:
        with faults():
            _finish_task(app, request, result)
    except (OperationalError, Fault):
        raise  # Redis is unreachable, so the notice will come again
    except Exception as error:  # such as a chain that cannot be sent, which must not hold up other replies
        log.exception("reply failed", job_id=result["job_id"], task_id=request["id"])
        app.backend.mark_as_failure(request["id"], error)


def _finish_task(app: Celery, request: dict[str, Any], result: dict[str, Any]) -> None:
    """Do what Celery does when a task returns: send its callbacks and the rest of its chain, and store the result."""
    context = Context(request)
    lineage: dict[str, Any] = {"parent_id": context.id, "root_id": context.root_id}
    with denied_join_result():  # else the app subscribes to the result of each task that it sends
        for callback in request["callbacks"] or ():
            app.signature(callback).apply_async((result,), **lineage)
        if chain := request["chain"]:  # Celery keeps a chain in reverse order
            app.signature(chain[-1]).apply_async((result,), chain=chain[:-1], **lineage)
        app.backend.mark_as_done(request["id"], result, request=context)
