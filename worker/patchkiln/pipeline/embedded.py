"""Run one job in this process, with no Redis and no worker."""

import functools
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field

from patchkiln.checks.judge import Judge
from patchkiln.checks.trial import RunCache
from patchkiln.config.operator import OperatorConfig, RepoConfig
from patchkiln.errors import Fault
from patchkiln.git.candidate import Candidate
from patchkiln.git.janitor import sweep_repositories
from patchkiln.interrupt import Interrupt
from patchkiln.jobs.record import Ending, Job, Progress, cancelled, denied, errored, new_job_id
from patchkiln.jobs.report import report
from patchkiln.jobs.request import JobRequest
from patchkiln.pipeline.backends import any_backend
from patchkiln.pipeline.kiln import Kiln
from patchkiln.pipeline.ledger import Place, Released
from patchkiln.pipeline.run_folder import RunFolder
from patchkiln.results import Approval, Event, JobResult
from patchkiln_sandbox.api import Backend, SandboxError

MAX_SHOWN_DIFF = 256 << 10
SWEEP_EVERY = 600  # seconds


@dataclass
class _Alone:
    """The ledger of a job that has no queue to wait in and no successor to remember anything for."""

    on_event: Callable[[Event], None]
    interrupt: Interrupt
    cache: RunCache | None
    place: Place = field(default_factory=Place)

    def emit(self, event: Event) -> None:
        self.on_event(event)

    def keep(self, commit: str, candidate: Candidate) -> None:
        pass

    def candidate(self, commit: str) -> Candidate | None:
        return None

    def offer(self, parent: str, top: str) -> bool:
        return True

    def catch_up(self) -> None:
        if self.interrupt.is_set:
            raise Released

    wait_for_turn = begin_landing = missed = catch_up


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
    job = Job(new_job_id(), request, time.time(), Progress())
    data_dir = operator.data_dir
    runs = RunFolder(data_dir / "runs")
    ledger = _Alone(on_event, interrupt, runs)
    backend = functools.cache(lambda: any_backend(data_dir))
    judge = Judge(backend, data_dir, background=False)
    with closing(Kiln(data_dir, judge, own_hand=True)) as kiln:

        def fire() -> Ending:
            ending = kiln.fire(job, config, ledger)
            while ending.status == "awaiting_approval" and (asked := job.progress.approval):
                with kiln.repository(config) as repository:
                    parent = repository.parent(asked.candidate) or asked.candidate
                    diff = repository.diff(parent, asked.candidate, limit=MAX_SHOWN_DIFF)
                ledger.catch_up()
                answer = job.progress.approval = decide(asked, diff)
                ending = kiln.fire(job, config, ledger) if answer.approved else denied(answer)
            return ending

        try:
            ending = fire()
        except (Released, KeyboardInterrupt):  # the second comes only from `decide`
            ending = cancelled()
        except Fault as fault:
            unsure = f"\nIt is not known whether {job.branch} moved." if job.progress.landing else ""
            ending = cancelled() if interrupt.is_set and not unsure else errored(f"{fault}{unsure}")
        if job.progress.verdict and job.progress.verdict.sandbox:
            _sweep_now_and_then(backend(), runs, operator)
    return report(job, ending)


def _sweep_now_and_then(backend: Backend, runs: RunFolder, operator: OperatorConfig) -> None:
    """There is no janitor to bound the caches, or to clean up after a run that was killed."""
    stamp = operator.data_dir / "swept"
    with suppress(Fault, SandboxError, OSError):
        if not stamp.exists() or stamp.stat().st_mtime < time.time() - SWEEP_EVERY:
            stamp.touch()
            runs.sweep()
            backend.sweep(operator.cache_size // 2)
            sweep_repositories(operator.data_dir, operator.cache_size // 2)
