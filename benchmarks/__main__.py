"""The command line."""

import compileall
import dataclasses
import json
import os
import platform
import signal
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click
import docker

from benchmarks import editing, inputs, latency, load, peers
from benchmarks.chart import chart
from benchmarks.lab import Lab
from benchmarks.report import Report
from images.build import PROJECT

_IN_ORDER = [
    *(latency.small, latency.miss, latency.http, latency.django, editing.drafts, latency.large, latency.moving),
    *(latency.check, latency.remote, latency.run, editing.patch, load.burst, load.memory, load.queue, load.recovery),
]
SCENARIOS = {scenario.__name__: scenario for scenario in _IN_ORDER}
CHARTED = {"small": "itsdangerous", "django": "Django 5.2"}
_file = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command(epilog="\b\n" + "\n".join(f"{name:9} {scenario.__doc__}" for name, scenario in SCENARIOS.items()))
@click.argument("names", metavar="[SCENARIO]...", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--runs", type=click.IntRange(1), default=15, show_default=True, help="Timed runs of each job.")
@click.option("--no-peers", is_flag=True, help="Measure Patchkiln alone.")
@click.option("--quick", is_flag=True, help="A tenth of the jobs and streams in the scenarios that have many.")
@click.option("--json", "json_file", type=_file, help="Write every sample and figure here.")
@click.option("--chart", "chart_file", type=_file, help="Draw `small` and `django` here, as SVG.")
def main(
    names: tuple[str, ...], runs: int, no_peers: bool, quick: bool, json_file: Path | None, chart_file: Path | None
) -> None:
    """Measure Patchkiln and its peers in the given scenarios, or in all. Exits with 1 if something did not run."""
    names = tuple(dict.fromkeys(names or SCENARIOS))
    if chart_file and CHARTED.keys().isdisjoint(names):
        raise click.UsageError("--chart needs the scenario small or django")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up, as after Ctrl-C
    _prepare()
    report = Report(_setting())
    with ExitStack() as stack:
        # Not in /tmp, which may be in memory, where an fsync costs nothing.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="run-", dir=inputs.CACHE)))
        stack.callback(peers.remove_leftovers)
        lab = Lab(folder, stack, report, runs, peers=not no_peers, quick=quick)
        for name in names:
            click.echo(f"{name} ... ", err=True, nl=False)
            started = time.monotonic()
            with lab.noting_failure(name):
                SCENARIOS[name](lab)
            click.echo(report.failures.get(name, f"{time.monotonic() - started:.0f} s"), err=True)
    report.show()
    if json_file:
        json_file.write_text(_as_json(report))
    if chart_file:
        panels = {title: [one for one in report.series if one.work == work] for work, title in CHARTED.items()}
        chart_file.write_text(chart({title: rows for title, rows in panels.items() if rows}))
    raise SystemExit(bool(report.failures))


def _prepare() -> None:
    """An installed package has bytecode, as the peers do. A checkout may not."""
    for package in "worker", "sandbox":
        compileall.compile_dir(PROJECT / package, quiet=1)
    inputs.CACHE.mkdir(exist_ok=True)
    inputs.image()


def _setting() -> dict[str, object]:
    engine = docker.from_env().info()
    return {
        "cores": os.cpu_count(),
        "load": round(os.getloadavg()[0], 1),
        "Python": platform.python_version(),
        "Docker": engine["ServerVersion"],
        "storage": engine["Driver"],
    }


def _as_json(report: Report) -> str:
    series = [dataclasses.asdict(one) | {"p50": one.p50, "p95": one.p95} for one in report.series]
    figures = [dataclasses.asdict(one) | {"verdict": one.verdict} for one in report.figures]
    return json.dumps(dataclasses.asdict(report) | {"series": series, "figures": figures}, indent=1) + "\n"


if __name__ == "__main__":
    main()
