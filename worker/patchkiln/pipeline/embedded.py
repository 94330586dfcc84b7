"""Run one job in this process, with no Redis and no worker."""

import functools
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from patchkiln import tracing
from patchkiln.checks.checker import Checker
from patchkiln.config.operator import OperatorConfig, RepoConfig
from patchkiln.errors import Fault, Unavailable, UnknownJob
from patchkiln.forges.throttle import THIS_PROCESS, Throttle
from patchkiln.git.commit import Candidate
from patchkiln.git.janitor import sweep_repositories
from patchkiln.git.transport import Source
from patchkiln.interrupt import Interrupt, Interrupted
from patchkiln.jobs.job import JobOutcome, JobRecord, Progress, cancelled, denied, errored, new_job_id, to_result
from patchkiln.jobs.request import JobRequest
from patchkiln.pipeline.run import Pipeline
from patchkiln.pipeline.state import Place, Released
from patchkiln.pipeline.views import diff_for_review
from patchkiln.results import Approval, Event, JobResult
from patchkiln.tree import Tree
from patchkiln.workspace.backends import any_backend
from patchkiln.workspace.request import RUN_CACHE_TTL
from patchkiln_sandbox.api import Backend, SandboxError

SWEEP_EVERY = 600  # seconds
# The most seconds to wait for an outage to end, since someone waits for this process. Until the job begins to land,
# giving up loses nothing, and the cause may well be a misspelt host or a laptop with no network.
PATIENCE, PATIENCE_ONCE_LANDING = 30, 600
FIRST_BACKOFF, MAX_BACKOFF = 0.5, 30


class RunFolder:
    """Remembered runs of checks. A file that a crash has cut short fails its checksum, and counts as forgotten."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> bytes | None:
        path = self._folder / key
        with suppress(OSError):
            return None if _has_expired(path) else path.read_bytes()
        return None

    def put(self, key: str, value: bytes) -> None:
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / key).write_bytes(value)

    def sweep(self) -> None:
        for path in filter(_has_expired, self._folder.glob("*")):
            path.unlink(missing_ok=True)


@dataclass
class _OnlyJob:
    """The JobStore and the MergeQueue of a job that is always first, and that no other process will take over."""

    on_event: Callable[[Event], None]
    interrupt: Interrupt
    runs: RunFolder
    place: Place = field(default_factory=Place)
    other_slots: None = None
    throttle: Throttle = THIS_PROCESS

    def emit(self, event: Event) -> None:
        self.on_event(event)

    def add_candidate(self, commit: str, candidate: Candidate, parent: Tree) -> None:
        pass

    def candidate(self, commit: str) -> None:
        return None

    def result_of(self, job_id: str) -> JobResult:
        raise UnknownJob(f"there is no job {job_id!r}")

    def save_progress(self) -> None:
        pass

    def begin_delivery(self, timeout: float) -> None:
        pass

    def offer(self, parent: str, candidate: str) -> bool:
        return True

    def refresh(self) -> None:
        if self.interrupt.is_set:
            raise Released

    wait_for_turn = begin_landing = missed_landing = refresh


def run_embedded(
    request: JobRequest,
    config: RepoConfig,
    operator: OperatorConfig,
    *,
    on_event: Callable[[Event], None],
    decide: Callable[[Approval, str], Approval],
    interrupt: Interrupt,
) -> JobResult:
    """`decide` is shown why approval is needed, and the diff. `interrupt` cancels, unless the commit has won."""
    job = JobRecord(new_job_id(), request, time.time(), Progress(), trace=tracing.callers_context())
    config = replace(config, public_url=None)  # no server has this job's page
    data_dir = operator.data_dir
    runs = RunFolder(data_dir / "runs")
    state = _OnlyJob(on_event, interrupt, runs)
    backend = functools.cache(lambda: any_backend(data_dir))
    checks = Checker(backend, data_dir, background=False)
    with closing(Pipeline(data_dir, checks, owns_work_tree=Source(config.url).path is not None)) as pipeline:

        def run() -> JobOutcome:
            return _outlasting_outages(lambda: pipeline.run(job, config, state, state), job, config, state)

        def run_until_decided() -> JobOutcome:
            outcome = run()
            while outcome.status == "awaiting_approval" and (asked := job.progress.approval):
                with pipeline.repositories.open(config) as repository:
                    parent = repository.parent(asked.candidate) or asked.candidate
                    diff = diff_for_review(config, repository, parent, asked.candidate)
                state.refresh()
                answer = job.progress.approval = decide(asked, diff)
                outcome = run() if answer.approved else denied(answer)
            return outcome

        try:
            outcome = run_until_decided()
        except (Released, KeyboardInterrupt):  # the second comes only from `decide`
            outcome = cancelled()
        except Fault as fault:
            unsure = f"\nIt is not known whether {job.branch} moved." if job.progress.landing else ""
            outcome = cancelled() if interrupt.is_set and not unsure else errored(f"{fault}{unsure}")
        if job.progress.verdict and job.progress.verdict.sandbox:
            sweep_now_and_then(backend(), operator)
    return to_result(job, outcome)


def _outlasting_outages(
    attempt: Callable[[], JobOutcome], job: JobRecord, config: RepoConfig, state: _OnlyJob
) -> JobOutcome:
    """Try again while something is down or busy. A commit that has landed is never reported as an error."""
    began: dict[float, float] = {}  # when it began to wait with each patience
    backoff, interrupted = FIRST_BACKOFF, threading.Event()
    while True:
        try:
            return attempt()
        except Fault as fault:
            delivery = job.progress.delivery
            if not (delivery or isinstance(fault, Unavailable)):
                raise
            patience: float = PATIENCE_ONCE_LANDING if job.progress.landing else PATIENCE
            if delivery:
                patience = min(config.delivery_timeout, PATIENCE_ONCE_LANDING)
            deadline, pause = began.setdefault(patience, time.monotonic()) + patience, backoff
            if isinstance(fault, Unavailable):
                pause = max(backoff, fault.retry_after)
                state.emit(Event(type="stage", data={"stage": f"waiting for the {fault.service}"}))
            with suppress(Interrupted), state.interrupt.cancelling(interrupted.set):
                if not fault.lasting and time.monotonic() + pause < deadline and not interrupted.wait(pause):
                    backoff = min(2 * backoff, MAX_BACKOFF)
                    continue
            if delivery is None:
                raise
            return delivery.given_up(str(fault))


def sweep_now_and_then(backend: Backend, operator: OperatorConfig) -> None:
    """There is no janitor to bound the caches, or to clean up after a run that was killed."""
    stamp = operator.data_dir / "swept"
    with suppress(Fault, SandboxError, OSError):
        if not stamp.exists() or stamp.stat().st_mtime < time.time() - SWEEP_EVERY:
            stamp.touch()
            RunFolder(operator.data_dir / "runs").sweep()
            backend.sweep(operator.cache_size // 2)
            sweep_repositories(operator.data_dir, operator.cache_size // 2)


def _has_expired(path: Path) -> bool:
    return path.stat().st_mtime < time.time() - RUN_CACHE_TTL
