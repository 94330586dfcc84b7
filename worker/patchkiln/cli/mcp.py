"""`patchkiln mcp`."""

import asyncio

import click

from patchkiln.client.client import Client
from patchkiln.client.draft import Draft
from patchkiln.errors import BadRequest
from patchkiln.jobs.request import JobRequest


@click.command()
@click.argument("name")
@click.option("--branch", metavar="B", help="Where `land` commits.  [default: a new branch, patchkiln/<draft id>]")
@click.option("--base", metavar="REV", help="Where the draft starts.  [default: the branch's tip]")
@click.option("--draft", "draft_id", metavar="ID", help="Go on with this draft.")
@click.option("--exec", "offer_exec", is_flag=True, help="Offer the exec tool, which the operator must allow too.")
def mcp(name: str, branch: str | None, base: str | None, draft_id: str | None, offer_exec: bool) -> None:
    """Serve a draft of the repository NAME to an MCP client, over standard input and output."""
    JobRequest.of(repo=name, branch=branch, base=base, draft=draft_id, step={"action": "land" if draft_id else "open"})
    try:
        from patchkiln.adapters.mcp import make_server, serve_stdio  # slow to import, and --help loads this module
    except ModuleNotFoundError as missing:
        raise BadRequest(f"this command needs the `mcp` extra: pip install 'patchkiln[mcp]' ({missing})") from None

    with Client() as kiln:
        draft = kiln.resume_draft(draft_id) if draft_id else _open(kiln, name, branch, base)
        if draft.repo != name:
            raise BadRequest(f"draft {draft.id} is of {draft.repo}, not of {name}")
        branch = branch or f"patchkiln/{draft.id}"
        click.echo(f"Serving draft {draft.id} of {name}, to land on {branch}.", err=True)
        asyncio.run(serve_stdio(make_server(kiln, draft.id, branch, offer_exec=offer_exec)))


def _open(kiln: Client, name: str, branch: str | None, base: str | None) -> Draft:
    if base or not branch:
        return kiln.draft(name, base)
    try:
        return kiln.draft(name, f"refs/heads/{branch.removeprefix('refs/heads/')}")
    except BadRequest:  # the branch is new; any other cause comes up again
        return kiln.draft(name)
