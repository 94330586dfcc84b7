"""The commands that bring a job's candidate to a person: `checkout` and `shell`."""

import logging
import sys
from pathlib import Path

import click

from patchkiln.cli.clone import Bundle, Clone
from patchkiln.cli.display import EXIT_REJECTED
from patchkiln.cli.options import operator_config, operator_file
from patchkiln.client.candidates import candidate_of, fetch_bundle, fetch_policy
from patchkiln.client.client import Client
from patchkiln.config.operator import local_repo, match_entry
from patchkiln.errors import BadRequest, NotAllowed
from patchkiln.jobs.request import Options
from patchkiln.results import JobResult
from patchkiln.text import printable


@click.command()
@click.argument("job_id", metavar="JOB")
@click.option("--branch", metavar="B", help="The local branch.  [default: candidate/<job id>]")
def checkout(job_id: str, branch: str | None) -> None:
    """Put a job's candidate on a branch of the clone that you are in, and switch to it.

    A draft's id gives the draft as it is now.
    """
    with Client() as kiln:
        job, commit = _find(kiln, job_id)
        # Not patchkiln/<job id>: `patchkiln up` may serve this very clone, and the job may yet land on that branch.
        branch = str(Options.of(branch=f"candidate/{job.job_id}" if branch is None else branch).branch)
        clone = Clone(job.repo)
        bundle = Bundle.parse(fetch_bundle(kiln.transport, job.repo, commit))
    clone.fetch(bundle.prerequisites)
    clone.unpack(bundle)
    where = "is at" if clone.make_branch(branch, bundle.head) else "has later commits on top of"
    click.echo(printable(f"The branch {branch} {where} the candidate, {commit[:12]}."))
    if bundle.head != commit:
        click.echo(f"It has not landed, so it comes without its signature, as {bundle.head[:12]}.")
    if obstacle := clone.switch(branch):
        click.echo(printable(f"Your work tree stays as it was.\n{obstacle}"), err=True)
        sys.exit(EXIT_REJECTED)
    click.echo("Switched to it.")


@click.command()
@click.argument("job_id", metavar="JOB")
@click.option("--image", metavar="I", help="An image of this machine's, in the place of the policy's.")
@click.option("--project", metavar="P", help="In a monorepo, whose environment; by default a changed project's.")
@operator_file
def shell(job_id: str, image: str | None, project: str | None, config_path: Path | None) -> None:
    """Open a terminal in a sandbox on this machine, with a job's candidate, its environment and its services.

    Run it in a clone of the repository, or give an operator's file that has its entry. It exits as the shell does.
    """
    from patchkiln.cli.terminal import open_shell
    from patchkiln.logs import configure_logging

    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise BadRequest("this command needs a terminal")
    configure_logging(logging.WARNING)
    operator = operator_config(config_path)
    with Client() as kiln:
        job, commit = _find(kiln, job_id)
        clone = None if match_entry(job.repo, operator.repos) else Clone(job.repo)
        bundle = Bundle.parse(fetch_bundle(kiln.transport, job.repo, commit))
        try:
            policy = fetch_policy(kiln.transport, job.repo, commit, job.branch)
        except NotAllowed as refusal:
            click.echo(printable(f"The worker's own variables and checks are left out, since {refusal}."), err=True)
            policy = None
    if clone:
        clone.fetch(bundle.prerequisites)
    config = local_repo(clone.top, {}, operator) if clone else operator.repo(job.repo)
    sys.exit(open_shell(operator, config, policy, image, bundle, project))


def _find(kiln: Client, job_id: str) -> tuple[JobResult, str]:
    job = kiln.transport.look(job_id)
    return job, kiln.transport.draft(job.job_id).head if job.draft == job.job_id else candidate_of(job)
