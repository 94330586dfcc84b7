"""The `images` command."""

import logging
from contextlib import closing
from pathlib import Path

import click

from patchkiln.cli.options import operator_config, operator_file
from patchkiln.errors import BadRequest, Fault


@click.group()
def images() -> None:
    """Manage Patchkiln's own Docker images. A job builds the ones that it needs by itself."""


@images.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@operator_file
def build(names: tuple[str, ...], config_path: Path | None) -> None:
    """Build the images that are missing or out of date, with those below them.

    A NAME is base, python, proxy, node, go, rust, worker or redis. The default is python and proxy.
    """
    from patchkiln.logs import configure_logging
    from patchkiln_sandbox.api import SandboxError
    from patchkiln_sandbox.docker.engine import connect
    from patchkiln_sandbox.docker.images import Images
    from patchkiln_sandbox.docker.recipes import PREFIX, RECIPES

    configure_logging(logging.WARNING)
    wanted = {name: RECIPES.named(name if "/" in name else PREFIX + name) for name in names or ("python", "proxy")}
    if unknown := [name for name, recipe in wanted.items() if recipe is None]:
        raise BadRequest(f"there is no recipe for {', '.join(unknown)}; the images are {', '.join(RECIPES.names)}")
    try:
        with closing(connect()) as api:
            builder = Images(api, operator_config(config_path).data_dir)
            for recipe in filter(None, wanted.values()):
                builder.build(recipe)
                click.echo(f"{PREFIX}{recipe} is up to date.")
    except SandboxError as error:
        raise Fault(str(error)) from None
