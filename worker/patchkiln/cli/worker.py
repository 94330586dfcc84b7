"""`patchkiln worker`."""

import sys
from pathlib import Path

import click


@click.command()
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE", required=True, help="The operator's file.")
def worker(config: Path) -> None:
    """Take jobs from Redis until SIGTERM, which lets running jobs finish."""
    from patchkiln.worker.app import run_worker  # Celery is slow to import, and --help loads this module

    sys.exit(run_worker(config))
