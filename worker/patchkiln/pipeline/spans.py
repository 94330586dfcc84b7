"""What the span of an attempt says about its job."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from patchkiln import tracing
from patchkiln.interrupt import Interrupted
from patchkiln.jobs.job import JobOutcome, JobRecord
from patchkiln.pipeline.checks import NotAhead
from patchkiln.pipeline.state import Released


@contextmanager
def traced(job: JobRecord) -> Iterator[None]:
    if job.trace is None:
        yield
        return
    with (
        structlog.contextvars.bound_contextvars(**tracing.log_fields(job.trace, job.id)),
        tracing.job_span(job.id, job.trace, expected=(Released, Interrupted, NotAhead)),
    ):
        request = job.request
        tracing.annotate(
            job_id=job.id,
            repo=request.repo,
            branch=job.branch,
            step=request.step.action if request.step else None,
            draft=request.draft,
            attempt=job.attempts,
            age_ms=round((time.time() - job.submitted_at) * 1000),
        )
        yield


def describe_outcome(job: JobRecord, outcome: JobOutcome) -> None:
    tracing.annotate(
        status=outcome.status, reason=outcome.reason, candidate=job.progress.candidate, commit=outcome.commit
    )
