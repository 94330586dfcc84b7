"""The commands that need no server: `run`, `init` and `doctor`."""

import logging
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import click

from patchkiln.cli.display import finish, progress
from patchkiln.cli.options import batch_options, operator_config, operator_file, read_input
from patchkiln.config.operator import local_repo, match_entry
from patchkiln.errors import BadRequest
from patchkiln.intake import read_batch
from patchkiln.interrupt import Interrupt
from patchkiln.jobs.fields import user_name
from patchkiln.jobs.request import JobRequest
from patchkiln.results import Approval
from patchkiln.text import printable

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@click.command()
@click.argument("repo")
@batch_options
@click.option("--check", "commands", metavar="CMD", multiple=True, help="A check, besides those of patchkiln.toml.")
@click.option("--no-checks", is_flag=True, help="Allow a repository that has no checks.")
@click.option("--image", metavar="I", help="The image to run the checks in.")
@click.option("--approve", is_flag=True, help="Approve whatever needs approval, without asking.")
@operator_file
def run(
    repo: str,
    file: BinaryIO,
    commands: tuple[str, ...],
    no_checks: bool,
    image: str | None,
    approve: bool,
    config_path: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run one batch with no server.

    REPO is a folder, or else a name from the operator's file, whose entry may have a forge for --pull-request.

    FILE holds a response, tool calls, operations, an envelope or a unified diff. It is standard input by default.
    """
    from patchkiln.logs import configure_logging
    from patchkiln.pipeline.embedded import run_embedded

    configure_logging(logging.WARNING)
    operator = operator_config(config_path)
    checks = {f"check-{number}": {"run": command} for number, command in enumerate(commands, 1)}
    entry = {"checks": checks, "allow_no_checks": no_checks, "image": image}
    overrides = {name: value for name, value in entry.items() if value}
    # A folder has no forge, so a pull request means the entry of that name.
    if match_entry(repo, operator.repos) and (options["pull_request"] or not Path(repo).is_dir()):
        if overrides:
            raise BadRequest(f"--check, --no-checks and --image are for a folder; {repo} has its entry's rules")
        config = operator.repo(repo)
    elif not Path(repo).is_dir():
        raise BadRequest(f"{repo} does not exist as a folder, nor as a name in an operator's file (--config)")
    elif options["pull_request"]:
        raise BadRequest("a pull request needs a forge: give --config FILE, and as REPO a name from it that has one")
    else:
        config = local_repo(Path(repo), overrides, operator)
        options["root"] = options["root"] or os.path.abspath(repo)  # noqa: PTH100 (the model may know it by a link)
    request = JobRequest.of(repo=config.name or "/", calls=read_batch(read_input(file)), **options)

    interrupt = Interrupt()
    for number in _STOP_SIGNALS:
        # On a thread, because the signal may arrive while the main thread holds a lock that `interrupt.set` needs.
        signal.signal(number, lambda *_: threading.Thread(target=interrupt.set).start())
    with progress() as on_event:
        decide = partial(_decide, approve)
        result = run_embedded(request, config, operator, on_event=on_event, decide=decide, interrupt=interrupt)
    finish(result, as_json)


def _decide(approve: bool, asked: Approval, diff: str) -> Approval:
    answer = {"approved": approve, "by": user_name(), "note": ""}
    if not approve:
        try:
            answer["approved"] = _ask_at_terminal(asked, diff)
        except OSError:
            reasons = " ".join(asked.reasons)
            answer |= {"by": None, "note": f"{reasons} There is no terminal to ask at; --approve gives approval."}
    return asked.model_copy(update=answer)


def _ask_at_terminal(asked: Approval, diff: str) -> bool:
    """Standard input holds the batch, so this goes to the terminal itself."""
    terminal = Path("/dev/tty")
    with terminal.open() as keyboard, terminal.open("w") as screen:
        reasons = "\n".join(asked.reasons)
        handlers = {number: signal.signal(number, signal.default_int_handler) for number in _STOP_SIGNALS}
        try:
            click.echo(
                f"\r\x1b[K{printable(diff)}\n{printable(reasons)}\nApprove this change? [y/N] ", screen, nl=False
            )
            return keyboard.readline().strip().lower() in ("y", "yes")
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


@click.command()
@click.argument("folder", type=click.Path(path_type=Path), default=".")
@click.option("--force", is_flag=True, help="Replace an existing file.")
def init(folder: Path, force: bool) -> None:
    """Write a patchkiln.toml, at the root of FOLDER's repository, for its Python, Node, Go and Rust projects."""
    from patchkiln.init import write_policy
    from patchkiln.logs import configure_logging

    configure_logging(logging.WARNING)
    path, todo = write_policy(folder, force=force)
    click.echo(
        printable(f"{path.read_text(encoding='utf-8')}\nWrote {path}. Commit it, then try it with `patchkiln doctor`.")
    )
    for item in todo:
        click.echo(f"{click.style('TODO:', fg='yellow', bold=True)} {item}", err=True)


@click.command()
@click.argument("repos", metavar="[REPO]...", nargs=-1)
@operator_file
def doctor(repos: tuple[str, ...], config_path: Path | None) -> None:
    """Test the sandbox, Redis and repositories, and say how to fix what is wrong.

    A REPO is a name from the operator's file, or a folder. The default is all of the file's, or else this folder.
    """
    from patchkiln.cli.diagnosis import diagnose
    from patchkiln.logs import configure_logging

    configure_logging(logging.WARNING)
    operator = operator_config(config_path)
    healthy = True
    for what, ok, detail in diagnose(operator, repos):
        mark = click.style("ok  ", fg="green") if ok else click.style("FAIL", fg="red", bold=True)
        click.echo(f"{mark}  " + printable(f"{what}: {detail}").replace("\n", "\n      "))
        healthy &= ok
    sys.exit(not healthy)
