"""Claim one job, run the pipeline on it, and store the result. A slot that finds no job takes an idle task."""

import threading
from contextlib import suppress

import structlog

from patchkiln import tracing
from patchkiln.checks.checker import Checker
from patchkiln.config.operator import OperatorConfig
from patchkiln.errors import BadRequest, Fault, Unavailable
from patchkiln.interrupt import Interrupted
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
from patchkiln.worker.probes import probe_disk, probe_engine
from patchkiln.worker.settings import Settings
from patchkiln.workspace.backends import make_backend
from patchkiln_sandbox.api import EngineDown, SandboxError

REDIS_RETRIES = 30  # about half a minute, which outlasts a restart
OUTAGE_PAUSE = 1.0  # seconds

log = structlog.get_logger()


class JobRunner:
    """One for each process. Safe across threads."""

    def __init__(self, settings: Settings, start: OperatorConfig, checker: Checker | None = None) -> None:
        """`start` has the settings that only a restart changes."""
        self._settings, self._start = settings, start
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
        try:
            lease = Lease.claim(self.store, lane, list(config.repos), config.lease)
            if lease:
                self.run_job(lease, config)
            elif lane == "checks":
                run_idle_task(self.store, config, self._pipeline)
        except Unavailable:  # nothing could be claimed, and while this slot pauses, wake-ups go to other workers
            self.stop.wait(OUTAGE_PAUSE)

    def close(self) -> None:
        self._pipeline.close()
        tracing.flush()

    def run_job(self, lease: Lease, config: OperatorConfig) -> None:
        job, job_store = lease.job, RedisJobStore(lease)
        ahead = Messages(self.store, lease.joined, self.stop) if lease.joined else None
        checks = JoinedChecks(self._pipeline.checker, ahead) if ahead else None
        context = structlog.contextvars.bound_contextvars(
            job_id=job.id, repo=job.request.repo, attempt=job.attempts, **tracing.log_fields(job.trace or {}, job.id)
        )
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
            except (Released, Interrupted):
                log.info("job let go")
            except (Fault, BadRequest, OSError) as error:
                fault = self._diagnose(error)
                if isinstance(fault, Unavailable):
                    log.warning("job waits", waiting_for=fault.service, error=str(fault))
                else:
                    log.warning("attempt failed", error=str(fault))
                _hand_back(lease, fault)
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

    def _diagnose(self, error: Fault | BadRequest | OSError) -> Fault:
        """A full disk or an engine that is down shows as all kinds of errors, so both are asked directly."""
        try:
            probe_disk(self._start)
            if isinstance(error.__cause__, SandboxError):
                probe_engine(self._start)
        except Unavailable as outage:
            return outage
        if isinstance(error.__cause__, EngineDown):  # it has come back since
            return Unavailable(str(error), service="engine")
        # The pipeline turns a bad request into an outcome, unless the repository cannot even be opened.
        return error if isinstance(error, Fault) else Fault(str(error), lasting=isinstance(error, BadRequest))


def _leaves_something_to_check(job: JobRecord, outcome: JobOutcome) -> bool:
    edits = isinstance(job.request.step, steps.Apply | steps.Undo | steps.Rebase)
    return edits and outcome.draft is not None and outcome.draft.head != outcome.draft.base


def _hand_back(lease: Lease, fault: Fault | None) -> None:
    """While Redis is down, a thread keeps trying. If the lease ran out, the job would lose an attempt."""
    try:
        lease.release(fault)
    except Unavailable:
        timer = threading.Timer(OUTAGE_PAUSE, _hand_back, [lease, fault])
        timer.daemon = True
        timer.start()
    except Fault as error:
        log.warning("job not handed back", error=str(error))
