"""`patchkiln init`."""

from pathlib import Path

import click

from patchkiln.cli.display import safe
from patchkiln.init import write_policy


@click.command()
@click.argument("folder", type=click.Path(path_type=Path), default=".")
@click.option("--force", is_flag=True, help="Replace an existing file.")
def init(folder: Path, force: bool) -> None:
    """Write a patchkiln.toml for a Python, Node, Go or Rust project."""
    path = write_policy(folder, force=force)
    click.echo(
        safe(f"{path.read_text(encoding='utf-8')}\nWrote {path}. Commit it, then try it with `patchkiln doctor`.")
    )
