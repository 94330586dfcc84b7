"""`patchkiln doctor`."""

import sys
from pathlib import Path

import click

from patchkiln.cli.display import safe
from patchkiln.cli.options import operator_file
from patchkiln.config.operator import OperatorConfig, load_config
from patchkiln.logs import log_warnings


@click.command()
@click.argument("repos", metavar="[REPO]...", nargs=-1)
@operator_file
def doctor(repos: tuple[str, ...], config_path: Path | None) -> None:
    """Test the sandbox, Redis and repositories, and say how to mend what is wrong.

    A REPO is a name from the operator's file, or a folder. The default is all of the file's, or else this folder.
    """
    from patchkiln.cli.diagnosis import diagnose  # slow to import, and --help loads this module

    log_warnings()
    operator = load_config(config_path) if config_path else OperatorConfig()
    healthy = True
    for what, ok, detail in diagnose(operator, repos):
        mark = click.style("ok  ", fg="green") if ok else click.style("FAIL", fg="red", bold=True)
        click.echo(f"{mark}  " + safe(f"{what}: {detail}").replace("\n", "\n      "))
        healthy &= ok
    sys.exit(not healthy)
