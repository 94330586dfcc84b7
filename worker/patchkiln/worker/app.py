"""The Celery worker. Its messages only wake it: the job record is the truth, so they are acknowledged early."""

import functools
import gc
import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import billiard
import structlog
from celery import bootsteps, signals
from celery.exceptions import CeleryWarning, CPendingDeprecationWarning

from patchkiln.config.operator import OperatorConfig
from patchkiln.errors import ConfigError
from patchkiln.logs import configure_logging
from patchkiln.queue.store import WAKE_TASK, key
from patchkiln.worker import named_task
from patchkiln.worker.broker import make_app
from patchkiln.worker.runner import Runner
from patchkiln.worker.settings import Settings

TEND_EVERY = 1.0

log = structlog.get_logger()


class _StewardProcess:
    def __init__(self, config_path: Path) -> None:
        self._command = [sys.executable, "-P", "-m", "patchkiln.worker.steward", str(config_path)]
        self._process: subprocess.Popen[bytes] | None = None

    def keep_alive(self) -> None:
        if self._process is None or self._process.poll() is not None:
            # In a session of its own, so that it keeps reaping while a signalled worker finishes its jobs.
            self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, start_new_session=True)

    def stop(self) -> None:
        if self._process:
            self._process.communicate()


def run_worker(config_path: Path) -> int:
    """Serve until SIGTERM, which lets running jobs finish. Gives the exit status."""
    settings = Settings(config_path)
    start = settings.current()
    if not start.repos:
        raise ConfigError(f"{config_path} names no repository; add a [repos.NAME] table with its url")
    _take_over_logging()

    app = make_app(start)
    runner = functools.cache(lambda: Runner(settings, start))  # first called in a pool child, after the fork

    @app.task(name=WAKE_TASK, ignore_result=True)
    def work() -> None:
        runner().run_one("checks")

    named_task.register(app, settings)
    signals.worker_shutting_down.connect(lambda **_: log.info("worker stopping"), weak=False)
    signals.worker_process_shutdown.connect(lambda **_: runner().close(), weak=False)

    steward = _StewardProcess(settings.path)

    class Tend(bootsteps.StartStopStep):
        requires = ("celery.worker.consumer.tasks:Tasks",)

        def start(self, parent: Any) -> None:
            def tend() -> None:
                steward.keep_alive()
                for queue in _queues(settings.current()):
                    if not parent.task_consumer.consuming_from(queue):
                        parent.add_task_queue(queue)

            parent.timer.call_repeatedly(TEND_EVERY, tend)

    app.steps["consumer"].add(Tend)
    steward.keep_alive()
    log.info("worker starting", slots=start.concurrency, repos=list(start.repos), sandbox=start.sandbox)
    gc.freeze()  # so that the pool's children keep sharing these pages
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
        steward.stop()
    return int(worker.exitcode or 0)


def _take_over_logging() -> None:
    configure_logging()
    signals.setup_logging.connect(lambda **_: None, weak=False)  # else Celery sets up logging of its own
    billiard.get_logger().propagate = True
    # These advise options of Celery's that `patchkiln worker` does not have.
    warnings.filterwarnings("ignore", category=CeleryWarning)
    warnings.filterwarnings("ignore", category=CPendingDeprecationWarning)


def _queues(config: OperatorConfig) -> list[str]:
    return [named_task.QUEUE, *(key("wake", "checks", entry) for entry in config.repos)]
