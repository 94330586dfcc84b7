"""The Celery worker, whose pool runs the jobs' checks.

Its task `patchkiln.work` only wakes a slot, which then claims a job from Redis. The job's record is the truth, so
messages are acknowledged early. The task that callers send is in celery_task.py.
"""

import functools
import gc
import os
import socket
import subprocess
import sys
import warnings
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import billiard.pool
import structlog
from celery import Celery, bootsteps, signals
from celery.exceptions import CeleryWarning, CPendingDeprecationWarning

from patchkiln.config.operator import OperatorConfig
from patchkiln.errors import ConfigError, Fault
from patchkiln.git.process import git_version
from patchkiln.logs import configure_logging
from patchkiln.queue import durability
from patchkiln.queue.broker import CeleryOnRedis
from patchkiln.queue.store import WAKE_TASK, RedisFault, Store, celery_queue
from patchkiln.worker.memory import Collector
from patchkiln.worker.runner import JobRunner
from patchkiln.worker.settings import Settings

SUPERVISE_EVERY = 1.0
RESULT_POLLS = 20  # of 0.1 s each, for which a slot that is ending waits until its wake-ups' results have been read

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


def _make_app(config: OperatorConfig) -> Celery:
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

    # Celery never reads the result of a wake-up that came just before the signal, and the slot would wait 30 s.
    billiard.pool.GUARANTEE_MESSAGE_CONSUMPTION_RETRY_LIMIT = RESULT_POLLS
    app = _make_app(start)
    runner = functools.cache(lambda: JobRunner(settings, start))  # first called in a pool child, after the fork
    collector = Collector()  # each slot inherits its settings

    @app.task(name=WAKE_TASK, ignore_result=True)
    def work() -> None:
        runner().run_one("checks")
        collector.collect()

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

        def stop(self, parent: Any) -> None:
            """While the slots finish, Celery fires its timers on a second thread, for heartbeats that we do not send.

            They would listen to the queues again, and use the pipes and connections that the main thread is closing.
            This is also called when Celery connects again, and the timers are then still needed.
            """
            if parent.blueprint.state != bootsteps.RUN:  # type: ignore[attr-defined]
                parent.timer.clear()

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
    gc.freeze()  # the slots' collectors then skip what is loaded by now, and its pages stay shared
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
    return [celery_queue(entry) for entry in config.repos]
