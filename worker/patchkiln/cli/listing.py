"""The commands that show what is going on: `jobs` and `workers`."""

import time
from collections.abc import Sequence
from typing import Any, get_args

import click

from patchkiln.cli.display import table
from patchkiln.cli.options import as_json
from patchkiln.client.client import Client
from patchkiln.results import SHORT_ID, ListedJob, Model, Status, WorkerStatus
from patchkiln.text import count


@click.command()
@click.option("--repo", metavar="NAME", help="Only the jobs of this repository.")
@click.option("--branch", metavar="B", help="Only the jobs for this branch.")
@click.option("--status", type=click.Choice(get_args(Status)))
@click.option("--since", metavar="DATE", help="Such as 2027-01-31, '2027-01-31 14:30', yesterday or '3 hours ago'.")
@click.option("--until", metavar="DATE", help="A date with no time includes that day.")
@click.option("--draft", metavar="ID", help="The steps of this draft, each in a row.")
@click.option("--no-fold", is_flag=True, help="Give each step of every draft a row.")
@click.option("--limit", "-n", type=click.IntRange(min=1), default=20, show_default=True)
@as_json
def jobs(no_fold: bool, limit: int, as_json: bool, **filters: Any) -> None:
    """List jobs, newest first. A draft has one row, which shows its newest step that matches."""
    with Client() as kiln:
        found = kiln.jobs(fold=not (no_fold or filters["draft"]), limit=limit + 1, **filters)
    if as_json:
        _print_json(found[:limit])
    elif found:
        table(("JOB", "STATUS", "REPOSITORY", "BRANCH", "SENT", "MESSAGE"), [_job_row(job) for job in found[:limit]])
    else:
        click.echo("No job matches." if any(filters.values()) else "There are no jobs.", err=True)
    if len(found) > limit:
        click.echo("There are older jobs; a larger --limit shows them.", err=True)


@click.command()
@as_json
def workers(as_json: bool) -> None:
    """List the workers that are alive, with their slots and the jobs that they run."""
    with Client() as kiln:
        found = kiln.workers()
    if as_json:
        _print_json(found)
    elif found:
        table(("WORKER", "STATE", "BUSY SLOTS", "REPOSITORIES", "JOBS"), [_worker_row(worker) for worker in found])
    else:
        click.echo("No worker is running for your repositories, so jobs will wait.", err=True)


def _job_row(job: ListedJob) -> tuple[str, ...]:
    status = f"{job.status} ({job.why})" if job.why else job.status
    message = job.subject
    if job.draft:
        steps = f", {count(job.steps, 'step')}" if job.steps > 1 else ""
        message = f"[draft {job.draft[:SHORT_ID]}{steps}: {job.step}] {message}"
    elif job.step:
        message = f"[{job.step}] {message}"
    sent = time.strftime("%F %R", time.localtime(job.submitted_at))
    return job.job_id[:SHORT_ID], status, job.repo, job.branch or "", sent, message


def _worker_row(worker: WorkerStatus) -> tuple[str, ...]:
    running = " ".join(job_id[:SHORT_ID] for job_id in worker.jobs)
    return worker.name, worker.state, f"{worker.busy} of {worker.slots}", ", ".join(worker.repos), running


def _print_json(rows: Sequence[Model]) -> None:
    click.echo(f"[{','.join(row.model_dump_json(ensure_ascii=True) for row in rows)}]")
