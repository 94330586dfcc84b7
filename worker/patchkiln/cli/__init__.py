"""The command line."""

import sys
from pathlib import Path

import click


@click.group()
def main() -> None:
    """Apply a model's patch calls in a sandbox, run the checks, and commit all of it or none of it."""


@main.command()
@click.option("--config", type=Path, required=True)
def worker(config: Path) -> None:
    """Run a worker."""
    from patchkiln.worker.app import run_worker

    sys.exit(run_worker(config))
