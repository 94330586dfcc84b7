"""The commands that talk to the queue: at $PATCHKILN_REDIS_URL, or at $PATCHKILN_URL with $PATCHKILN_TOKEN."""

from typing import Any, BinaryIO, NoReturn

import click

from patchkiln.cli.display import finish, progress
from patchkiln.cli.options import as_json, batch_options, pull_request_options, read_input, root_option
from patchkiln.client.client import Client
from patchkiln.client.draft import Draft
from patchkiln.client.job import Job, PullRequestFields
from patchkiln.errors import BadRequest, WrongState
from patchkiln.jobs.request import JobRequest, Options
from patchkiln.text import printable

job_argument = click.argument("job", callback=lambda _context, _parameter, job_id: Client().job(job_id))
wait_option = click.option("--wait", is_flag=True, help="Wait for the final result.")
note_option = click.option("--note", default="", help="Why. It is recorded, and the model is shown a denial's.")


@click.command()
@click.argument("name")
@batch_options
@click.option("--key", metavar="K", help="An idempotency key: the same key and batch give the same job.")
@click.option("--priority", type=click.Choice(["interactive", "normal", "background"]), default="normal")
@wait_option
def submit(name: str, file: BinaryIO, wait: bool, as_json: bool, **options: Any) -> None:
    """Queue a batch for the repository NAME, and print the job's id."""
    _started(Client().submit(name, read_input(file), **options), wait, as_json)


@click.command()
@job_argument
@wait_option
@click.option("--diff", is_flag=True, help="Print the candidate's diff first.")
@as_json
def status(job: Job, wait: bool, diff: bool, as_json: bool) -> None:
    """Show a job."""
    if diff:
        click.echo(printable(job.diff()), err=as_json)
    _show(job, wait, as_json)


@click.command()
@job_argument
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends.")
def logs(job: Job, follow: bool) -> None:
    """Print what a job's checks wrote."""
    current = job.status()
    if current.final and current.checks:
        for check in current.checks:
            click.echo(printable(f"==> {check.name}: {check.status}\n{check.log}"))
        return
    writer = None
    try:
        for event in job.events(timeout=None if follow else 0.2):
            if event.type == "log":
                heading = f"==> {event.data['check']}\n" if event.data["check"] != writer else ""
                click.echo(printable(heading + event.data["text"]), nl=False)
                writer = event.data["check"]
    except TimeoutError:
        click.echo("\nThe job is still open; --follow waits for more.", err=True)


@click.command()
@job_argument
@as_json
def cancel(job: Job, as_json: bool) -> None:
    """Stop a job, and show how it ended: its commit may have landed first."""
    finish(job.cancel(), as_json)


@click.command()
@job_argument
@wait_option
@as_json
def retry(job: Job, wait: bool, as_json: bool) -> None:
    """Run a job that ended in an error again, and print the new job's id."""
    _started(job.retry(), wait, as_json)


@click.command()
@job_argument
@pull_request_options
@as_json
def publish(job: Job, pull_request: bool | PullRequestFields, as_json: bool) -> None:
    """Push a rejected job's candidate to patchkiln/failed/<job id>, for a person to finish.

    Its pull request is a draft.
    """
    _show(job.publish(pull_request=pull_request, wait=False), True, as_json)


@click.command()
@job_argument
@click.option("--candidate", metavar="SHA", help="The candidate that you saw. Without it, you are shown the diff.")
@note_option
@wait_option
@as_json
def approve(job: Job, candidate: str | None, note: str, wait: bool, as_json: bool) -> None:
    """Approve a job that waits for it."""
    asked = _candidate_to_approve(job)
    if candidate is None:
        click.echo(printable(f"{job.diff()}\n{job.status().summary}"), err=True)
        click.confirm("Approve this change?", abort=True, err=True)
    abbreviates = candidate is None or (len(candidate) >= 7 and asked.startswith(candidate))
    job.approve(asked if abbreviates else str(candidate), note=note)
    _show(job, wait, as_json)


@click.command()
@job_argument
@note_option
@as_json
def deny(job: Job, note: str, as_json: bool) -> None:
    """End a job that waits for approval."""
    job.deny(_candidate_to_approve(job), note=note)
    _show(job, False, as_json)


def _candidate_to_approve(job: Job) -> str:
    current = job.status()
    if current.status != "awaiting_approval" or not current.approval:
        raise WrongState(f"job {job.id} is {current.status}, not awaiting approval")
    return current.approval.candidate


def _started(job: Job, wait: bool, as_json: bool) -> None:
    if wait or as_json:
        _show(job, wait, as_json)
    click.echo(job.id)


def _show(job: Job, wait: bool, as_json: bool) -> NoReturn:
    if wait:
        with progress() as on_event:
            for event in job.events():
                on_event(event)
                if event.data.get("status") == "awaiting_approval" == job.status().status:
                    click.echo(f"\nJob {job.id} asked for approval: patchkiln approve {job.id}", err=True)
    finish(job.status(), as_json)


@click.command()
@click.argument("name")
@click.option("--branch", metavar="B", help="Where `land` commits.  [default: a new branch, patchkiln/<draft id>]")
@click.option("--base", metavar="REV", help="Where the draft starts.  [default: the branch's tip]")
@root_option
@click.option("--draft", "draft_id", metavar="ID", help="Go on with this draft.")
@click.option("--exec", "offer_exec", is_flag=True, help="Offer the exec tool, which the operator must allow too.")
@pull_request_options
def mcp(
    name: str,
    branch: str | None,
    base: str | None,
    root: str | None,
    draft_id: str | None,
    offer_exec: bool,
    pull_request: bool | PullRequestFields,
) -> None:
    """Serve a draft of the repository NAME to an MCP client, over standard input and output."""
    import asyncio

    # Refuse bad options now, not at the model's first call.
    step = {"action": "land" if draft_id else "open"}
    request = JobRequest.of(repo=name, branch=branch, base=base, root=root, draft=draft_id, step=step)
    Options.of(pull_request=pull_request)
    try:
        from patchkiln.adapters.mcp import make_server, serve_stdio
    except ModuleNotFoundError as missing:
        raise BadRequest(f"this command needs the `mcp` extra: pip install 'patchkiln[mcp]' ({missing})") from None

    with Client() as kiln:
        draft = kiln.resume_draft(draft_id) if draft_id else _open_draft(kiln, name, branch, base, root)
        if draft.repo != name:
            raise BadRequest(f"draft {draft.id} is of {draft.repo}, not of {name}")
        if root and request.root != draft.root:
            raise BadRequest(f"draft {draft.id} keeps the root that it was opened with: {draft.root or 'none'}")
        if offer_exec and not draft.allows_exec:
            click.echo(f"The operator does not allow commands in {name}, so exec is not offered.", err=True)
        branch = branch or f"patchkiln/{draft.id}"
        click.echo(f"Serving draft {draft.id} of {name}, to land on {branch}.", err=True)
        asyncio.run(serve_stdio(make_server(kiln, draft.id, branch, offer_exec=offer_exec, pull_request=pull_request)))


def _open_draft(kiln: Client, name: str, branch: str | None, base: str | None, root: str | None) -> Draft:
    if base or not branch:
        return kiln.draft(name, base, root=root)
    try:
        return kiln.draft(name, f"refs/heads/{branch.removeprefix('refs/heads/')}", root=root)
    except BadRequest:  # the branch is new; if there was another cause, the next call raises it too
        return kiln.draft(name, root=root)
