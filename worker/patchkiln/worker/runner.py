"""Claim one job, run the pipeline on it, and store the result."""

from contextlib import suppress

import structlog

from patchkiln.checks.checker import Checker
from patchkiln.config.operator import OperatorConfig
from patchkiln.errors import BadRequest, Fault
from patchkiln.pipeline.run import Pipeline
from patchkiln.pipeline.state import Released
from patchkiln.queue.lease import Lease, RedisJobStore, RedisMergeQueue, write_result
from patchkiln.queue.store import Lane, Store
from patchkiln.worker.settings import Settings
from patchkiln.workspace.backends import make_backend

REDIS_RETRIES = 30  # about half a minute, which outlasts a restart

log = structlog.get_logger()


class JobRunner:
    """One for each process. Safe across threads."""

    def __init__(self, settings: Settings, start: OperatorConfig) -> None:
        """`start` has the settings that only a restart changes."""
        self._settings = settings
        self.store = Store(start.redis_url, REDIS_RETRIES)
        checks = Checker(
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
        job, job_store = lease.job, RedisJobStore(lease)
        context = structlog.contextvars.bound_contextvars(job_id=job.id, repo=job.request.repo, attempt=job.attempts)
        with context, lease.heartbeat():
            try:
                outcome = self._pipeline.run(job, config.repo(job.request.repo), job_store, RedisMergeQueue(job_store))
                result = write_result(job_store, outcome)
            except Released:
                log.info("job let go")
            except (Fault, BadRequest, OSError) as error:
                log.warning("attempt failed", error=str(error))
                # The pipeline turns a bad request into an outcome, unless the repository cannot even be opened.
                lasting = isinstance(error, BadRequest)
                _hand_back(lease, error if isinstance(error, Fault) else Fault(str(error), lasting=lasting))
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
    with suppress(Fault):  # if Redis is unreachable too, the job is handed back when its lease runs out
        lease.release(fault)
