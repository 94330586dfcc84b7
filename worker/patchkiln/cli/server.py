"""`patchkiln serve`, `token` and `up`. They import late, because --help loads this module."""

import logging
import shlex
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from patchkiln.cli.options import operator_file
from patchkiln.errors import BadRequest

if TYPE_CHECKING:
    from patchkiln.server.stack import Ready
    from patchkiln.server.tokens import Tokens

_port = click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0: any free one.")


@click.command()
@operator_file
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@_port
def serve(config_path: Path | None, host: str, port: int) -> None:
    """Serve the HTTP API, the review page and metrics."""
    _need_extra()
    import structlog

    from patchkiln.logs import configure_logging
    from patchkiln.server.app import listen, make_server, url_of

    configure_logging()
    server, listener = make_server(_redis_url(config_path)), listen(host, port)
    structlog.get_logger().info("serving", url=url_of(listener))
    with suppress(KeyboardInterrupt):
        server.run([listener])


@click.command()
@click.argument("repo", type=click.Path(exists=True, file_okay=False, path_type=Path), required=False)
@operator_file
@_port
@click.option(
    "--sandbox", type=click.Choice(["docker", "bubblewrap"]), help="For REPO, where checks run.  [default: docker]"
)
def up(repo: Path | None, config_path: Path | None, port: int, sandbox: str | None) -> None:
    """Start a private Redis, a worker and the review page, for REPO (by default, this folder) or for --config."""
    if config_path and (repo or sandbox):
        raise click.UsageError("--config names the repositories and the sandbox, so give it alone")
    _need_extra()
    from patchkiln.server.lifeline import fork_with_lifeline

    stop = fork_with_lifeline()
    from patchkiln.logs import configure_logging
    from patchkiln.server.stack import config_for, run_stack

    configure_logging(logging.WARNING)
    run_stack(config_path or config_for(repo or Path(), sandbox or "docker"), port, stop, _announce)


@click.group()
def token() -> None:
    """Manage the tokens of the HTTP API. They live in the Redis of --config, or of $PATCHKILN_REDIS_URL."""


@token.command()
@click.argument("name")
@click.option("--repo", "repos", multiple=True, metavar="NAME", help="A repository, or a pattern such as acme/*.")
@click.option("--all-repos", is_flag=True, help="Every repository, now and later.")
@click.option("--branch", "branches", multiple=True, metavar="PATTERN", help="A branch, besides patchkiln/*.")
@click.option(
    "--right",
    "rights",
    multiple=True,
    type=click.Choice(["read", "submit", "approve"]),
    default=["read", "submit"],
    show_default=True,
)
@operator_file
def create(
    name: str, repos: list[str], all_repos: bool, branches: list[str], rights: list[str], config_path: Path | None
) -> None:
    """Print a new token. It cannot be shown again. --repo, --branch and --right may be repeated."""
    if bool(repos) == all_repos:
        raise click.UsageError("give either --repo or --all-repos")
    click.echo(_tokens(config_path).create(name, repos or None, branches, rights))


@token.command("list")
@operator_file
def list_tokens(config_path: Path | None) -> None:
    """Show what each token may do."""
    rows = [("NAME", "RIGHTS", "REPOSITORIES", "BRANCHES", "CREATED")]
    for grant in _tokens(config_path).all():
        rights, repos = ",".join(grant.rights), ",".join(grant.repos or ["(all)"])
        branches = ",".join(["patchkiln/*", *grant.branches])
        rows.append((grant.name, rights, repos, branches, time.strftime("%F", time.localtime(grant.created_at))))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


@token.command()
@click.argument("name")
@operator_file
def revoke(name: str, config_path: Path | None) -> None:
    """End a token at once, with its sessions and links."""
    if not _tokens(config_path).revoke(name):
        raise BadRequest(f"there is no token named {name}")


@token.command()
@click.argument("name")
@click.option("--url", default="http://127.0.0.1:8000", show_default=True, help="Where the page is served.")
@operator_file
def link(name: str, url: str, config_path: Path | None) -> None:
    """Print a link that signs in to the page as that token, once, within ten minutes."""
    click.echo(_tokens(config_path).new_link(name, url))


def _announce(ready: "Ready") -> None:
    repo = next((name for name in ready.repos if "*" not in name), "NAME")
    again = ["patchkiln", "token", "link", ready.reviewer, "--url", ready.url, "--config", str(ready.token_config)]
    click.echo(
        f"Patchkiln is up, for {', '.join(ready.repos)}. Ctrl-C stops it.\n\n"
        f"Review jobs here (the link works once, within ten minutes):\n\n    {ready.link}\n\n"
        "Send one from another terminal:\n\n"
        f"    export PATCHKILN_URL={ready.url} PATCHKILN_TOKEN={ready.token}\n"
        f"    patchkiln submit {repo} calls.json --wait\n\n"
        f"Another link: {shlex.join(again)}\n"
        f"Jobs and logs are kept in {ready.folder}"
    )


def _redis_url(config_path: Path | None) -> str:
    from patchkiln.config.operator import OperatorConfig, load_config

    return (load_config(config_path) if config_path else OperatorConfig()).redis_url


def _tokens(config_path: Path | None) -> "Tokens":
    from patchkiln.queue.store import Store
    from patchkiln.server.tokens import Tokens

    return Tokens(Store(_redis_url(config_path)))


def _need_extra() -> None:
    if not all(map(find_spec, ("fastapi", "httptools", "jinja2", "prometheus_client", "uvicorn", "uvloop"))):
        raise BadRequest("this command needs the `serve` extra: pip install 'patchkiln[serve]'")
