"""The commands that start or manage a service: `worker`, `serve`, `up` and `token`."""

import logging
import os
import shlex
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from patchkiln.cli.options import operator_config, operator_file
from patchkiln.errors import BadRequest

if TYPE_CHECKING:
    from patchkiln.queue.tokens import Tokens
    from patchkiln.server.up import Ready

_port = click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0: any free one.")


@click.command()
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE", required=True, help="The operator's file.")
def worker(config: Path) -> None:
    """Take jobs from Redis until SIGTERM, which lets running jobs finish."""
    from patchkiln.worker.app import run_worker

    sys.exit(run_worker(config))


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
    server, listener = make_server(operator_config(config_path).redis_url), listen(host, port)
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
    stop = _fork_watchdog()  # before the imports, so that the watchdog stays small
    from patchkiln.logs import configure_logging
    from patchkiln.server.up import config_for, run_stack

    configure_logging(logging.WARNING)
    subject = config_path or repo or Path()
    run_stack(config_path or config_for(subject, sandbox or "docker"), subject, port, stop, _announce)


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


def _tokens(config_path: Path | None) -> "Tokens":
    from patchkiln.queue.store import Store
    from patchkiln.queue.tokens import Tokens

    return Tokens(Store(operator_config(config_path).redis_url))


def _need_extra() -> None:
    if not all(map(find_spec, ("fastapi", "httptools", "jinja2", "prometheus_client", "uvicorn", "uvloop"))):
        raise BadRequest("this command needs the `serve` extra: pip install 'patchkiln[serve]'")


def _fork_watchdog() -> threading.Event:
    """Fork, so that the services are stopped however either process ends, even by kill -9.

    Only the child returns, in a session of its own. Its event is set when the parent is told to stop, or dies.
    The parent is the watchdog: it waits, kills whatever the child left in its group, and exits as the child did.
    """
    reading, writing = os.pipe()
    child = os.fork()
    if child:

        def pass_on(*_: object) -> None:
            os.write(writing, b".")
            with suppress(OSError):  # the terminal may be gone
                os.write(sys.stderr.fileno(), b"\nStopping...\n")

        for how in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(how, pass_on)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        sys.exit(status if status >= 0 else 128 - status)
    os.setsid()
    os.close(writing)
    stop = threading.Event()

    def watch() -> None:
        os.read(reading, 1)
        stop.set()

    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    threading.Thread(target=watch, daemon=True).start()
    return stop
