"""Arguments that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import click

from patchkiln.config.operator import OperatorConfig, load_config
from patchkiln.errors import BadRequest
from patchkiln.intake import MAX_REQUEST_BYTES

Command = Callable[..., None]

as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
operator_file = click.option(
    "--config", "config_path", type=click.Path(path_type=Path), metavar="FILE", help="The operator's file."
)

root_option = click.option(
    "--root", metavar="FOLDER", help="Where the model believes the repository to be. Its absolute paths are below this."
)

_BATCH: list[Callable[[Any], Any]] = [
    click.argument("file", type=click.File("rb"), default="-"),
    click.option("--branch", metavar="B", help="Where to land.  [default: a new branch, patchkiln/<job id>]"),
    click.option("--base", metavar="REV", help="The commit that the model read.  [default: the branch's tip]"),
    root_option,
    click.option("--message", "-m", help="The commit's message."),
    click.option("--author", metavar='"NAME <EMAIL>"', help="The commit's author."),
    click.option("--expect", metavar="SHA", help="Land only on this tip, with no merging."),
    click.option("--replace", is_flag=True, help="Rebuild a branch that Patchkiln made, on the base."),
    click.option("--must-pass", metavar="TEST", multiple=True, help="A test that must run and pass."),
    click.option("--all-pass", is_flag=True, help="Run every check, and excuse no failure that was there before."),
    click.option("--require-approval", is_flag=True, help="Ask a person first, who may also allow removed tests."),
    click.option("--dry-run", is_flag=True, help="Check, but land nothing."),
    as_json,
]


_PULL_REQUEST: list[Callable[[Any], Any]] = [
    click.option("--pull-request", is_flag=True, help="Open one, or update the open one. --pr- options imply it."),
    click.option("--pr-title", metavar="TEXT", help="[default: the first line of the commit's message]"),
    click.option("--pr-body", metavar="TEXT", help="Markdown, shown above the checks' results."),
    click.option("--pr-into", metavar="B", help="[default: the base if it is a branch, else the default branch]"),
    click.option("--pr-draft", is_flag=True, help="Open it as a draft."),
    click.option("--pr-label", "pr_labels", metavar="L", multiple=True, help="A label to open it with."),
]


def pull_request_options(command: Command) -> Command:
    """The command gets them all as its argument `pull_request`."""

    @functools.wraps(command)
    def folded(pull_request: bool, **options: Any) -> None:
        given = {name: options.pop(f"pr_{name}") for name in ("title", "body", "into", "draft", "labels")}
        command(pull_request={name: value for name, value in given.items() if value} or pull_request, **options)

    wrapped: Command = folded
    for option in reversed(_PULL_REQUEST):
        wrapped = option(wrapped)
    return wrapped


def batch_options(command: Command) -> Command:
    command = pull_request_options(command)
    for option in reversed(_BATCH):
        command = option(command)
    return command


def operator_config(path: Path | None) -> OperatorConfig:
    return load_config(path) if path else OperatorConfig()


def read_input(file: BinaryIO) -> bytes:
    if file.isatty():
        raise BadRequest("no batch was given: name a file, or pipe one in")
    return file.read(MAX_REQUEST_BYTES + 1)  # one byte past the limit, so that intake refuses a larger batch
