"""Claim one job, run the pipeline on it, and store the result. A slot that finds no job takes an idle task."""

import gc
import threading
from contextlib import suppress

import structlog

from patchkiln.checks.checker import Checker
from patchkiln.config.operator import OperatorConfig
from patchkiln.errors import BadRequest, Fault
from patchkiln.jobs import steps
from patchkiln.jobs.job import JobOutcome, JobRecord
from patchkiln.pipeline.checks import JoinedChecks, NotAhead
from patchkiln.pipeline.run import Pipeline
from patchkiln.pipeline.state import Released
from patchkiln.queue.branch_ages import BranchAges
from patchkiln.queue.idle_tasks import Messages, wake_for_tasks
from patchkiln.queue.lease import CHECK_AHEAD_AFTER, Lease, RedisJobStore, RedisMergeQueue, write_result
from patchkiln.queue.store import Lane, Store
from patchkiln.worker.idle_tasks import run_idle_task
from patchkiln.worker.settings import Settings
from patchkiln.workspace.backends import make_backend

REDIS_RETRIES = 30  # about half a minute, which outlasts a restart

log = structlog.get_logger()


class JobRunner:
    """One for each process. Safe across threads."""

    def __init__(self, settings: Settings, start: OperatorConfig, checker: Checker | None = None) -> None:
        """`start` has the settings that only a restart changes."""
        # A large test report makes a million objects and no cycles. The collector would add a third to its time.
        gc.set_threshold(50_000)
        self._settings = settings
        self.store = Store(start.redis_url, REDIS_RETRIES)
        self.stop = threading.Event()  # once it is set, a job that waits for another slot's run is handed back
        checker = checker or Checker(
            lambda: make_backend(start.sandbox, start.data_dir, start.pool_size, start.pool_idle),
            start.data_dir,
            background=True,
        )
        self._pipeline = Pipeline(start.data_dir, checker)

    def run_one(self, lane: Lane) -> None:
        config = self._settings.current()
        lease = Lease.claim(self.store, lane, list(config.repos), config.lease)
        if lease:
            self._run_job(lease, config)
        elif lane == "checks":
            run_idle_task(self.store, config, self._pipeline)

    def close(self) -> None:
        self._pipeline.close()

    def _run_job(self, lease: Lease, config: OperatorConfig) -> None:
        job, job_store = lease.job, RedisJobStore(lease)
        ahead = Messages(self.store, lease.joined, self.stop) if lease.joined else None
        checks = JoinedChecks(self._pipeline.checker, ahead) if ahead else None
        context = structlog.contextvars.bound_contextvars(job_id=job.id, repo=job.request.repo, attempt=job.attempts)
        with context, lease.heartbeat():
            try:
                repo = config.repo(job.request.repo)
                if repo.branch_ttl and repo.name != repo.entry and not job.request.is_short:
                    BranchAges(self.store).add_repo(repo.name)
                outcome = self._pipeline.run(job, repo, job_store, RedisMergeQueue(job_store), checks)
                check_ahead = config.check_ahead and _leaves_something_to_check(job, outcome)
                result = write_result(job_store, outcome, check_ahead=check_ahead)
            except NotAhead:
                with suppress(Fault):  # the job is then handed back when its lease runs out
                    job_store.move_to_slot()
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
                if check_ahead:
                    timer = threading.Timer(CHECK_AHEAD_AFTER, wake_for_tasks, [self.store])
                    timer.daemon = True
                    timer.start()


def _leaves_something_to_check(job: JobRecord, outcome: JobOutcome) -> bool:
    edits = isinstance(job.request.step, steps.Apply | steps.Undo | steps.Rebase)
    return edits and outcome.draft is not None and outcome.draft.head != outcome.draft.base


def _hand_back(lease: Lease, fault: Fault | None) -> None:
    with suppress(Fault):  # if Redis is unreachable too, the job is handed back when its lease runs out
        lease.release(fault)
