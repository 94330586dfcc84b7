"""Claim one job, take it along the path, and record what came of it."""

from contextlib import suppress

import structlog

from patchkiln.checks.service import CheckService
from patchkiln.config.operator import OperatorConfig
from patchkiln.errors import BadRequest, Fault
from patchkiln.pipeline.run import Pipeline
from patchkiln.pipeline.state import Released
from patchkiln.queue.lease import Lease
from patchkiln.queue.store import Lane, Store
from patchkiln.worker.settings import Settings
from patchkiln.workspace.backends import make_backend

REDIS_RETRIES = 30  # about half a minute, which outlasts a restart

log = structlog.get_logger()


class Runner:
    """One for each process. Safe across threads."""

    def __init__(self, settings: Settings, start: OperatorConfig) -> None:
        """`start` has the settings that only a restart changes."""
        self._settings = settings
        self.store = Store(start.redis_url, REDIS_RETRIES)
        checks = CheckService(
            lambda: make_backend(start.sandbox, start.data_dir, start.pool_size, start.pool_idle),
            start.data_dir,
            background=True,
        )
        self._pipeline = Pipeline(start.data_dir, checks)

    def run_one(self, lane: Lane) -> None:
        config = self._settings.current()
        lease = Lease.claim(self.store, lane, list(config.repos), config.lease)
        if lease is None:
            return
        job = lease.job
        context = structlog.contextvars.bound_contextvars(job_id=job.id, repo=job.request.repo, attempt=job.attempts)
        with context, lease.renewed():
            try:
                result = lease.conclude(self._pipeline.run(job, config.repo(job.request.repo), lease, lease))
            except Released:
                log.info("job let go")
            except (Fault, BadRequest, OSError) as error:
                log.warning("attempt failed", error=str(error))
                unopenable = isinstance(error, BadRequest)  # any other bad request has become an ending
                _hand_back(lease, error if isinstance(error, Fault) else Fault(str(error), lasting=unopenable))
            except Exception as error:
                log.exception("attempt crashed")
                _hand_back(lease, Fault(f"An unexpected {type(error).__name__}; the worker's log has the details."))
            except SystemExit:
                _hand_back(lease, None)
                raise
            else:
                log.info("job answered", status=result.status, reason=result.reason, timings=result.timings)

    def close(self) -> None:
        self._pipeline.close()


def _hand_back(lease: Lease, fault: Fault | None) -> None:
    with suppress(Fault):  # with Redis away too, the lease runs out and does the same
        lease.release(fault)
