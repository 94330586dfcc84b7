"""Run one job in this process, with no Redis and no worker."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from patchkiln.checks.judge import Judge
from patchkiln.checks.trial import RunCache
from patchkiln.config.operator import RepoConfig
from patchkiln.errors import Fault
from patchkiln.git.candidate import Candidate
from patchkiln.interrupt import Interrupt
from patchkiln.jobs.record import Ending, Job, Progress, cancelled, denied, errored, new_job_id
from patchkiln.jobs.report import report
from patchkiln.jobs.request import JobRequest
from patchkiln.pipeline.backends import any_backend
from patchkiln.pipeline.kiln import Kiln
from patchkiln.pipeline.ledger import Place, Released
from patchkiln.results import Approval, Event, JobResult

MAX_SHOWN_DIFF = 256 << 10


@dataclass
class _Alone:
    """The ledger of a job that has no queue to wait in and no successor to remember anything for."""

    on_event: Callable[[Event], None]
    interrupt: Interrupt
    place: Place = field(default_factory=Place)
    cache: RunCache | None = None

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
    data_dir: Path,
    *,
    on_event: Callable[[Event], None],
    decide: Callable[[Approval, str], Approval],
    interrupt: Interrupt,
) -> JobResult:
    """`decide` is shown why approval is needed, and the diff. `interrupt` cancels, unless the commit has won."""
    job = Job(new_job_id(), request, time.time(), Progress())
    ledger = _Alone(on_event, interrupt)
    judge = Judge(lambda: any_backend(data_dir), data_dir, background=False)
    with closing(Kiln(data_dir, judge, own_hand=True)) as kiln:

        def fire() -> Ending:
            ending = kiln.fire(job, config, ledger)
            while ending.status == "awaiting_approval" and (asked := job.progress.approval):
                with kiln.repository(config) as repository:
                    parent = repository.parent(asked.candidate) or asked.candidate
                    diff = repository.diff(parent, asked.candidate, limit=MAX_SHOWN_DIFF)
                answer = job.progress.approval = decide(asked, diff)
                ending = kiln.fire(job, config, ledger) if answer.approved else denied(answer)
            return ending

        try:
            ending = fire()
        except Released:
            ending = cancelled()
        except Fault as fault:
            unsure = f"\nIt is not known whether {job.branch} moved." if job.progress.landing else ""
            ending = errored(f"{fault}{unsure}")
    return report(job, ending)
