"""The command line. It exits with 1 if something did not run."""

import compileall
import os
import platform
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import docker

from benchmarks import editing, inputs, latency, load, peers
from benchmarks.chart import chart
from benchmarks.interfaces import interfaces
from benchmarks.lab import Lab
from benchmarks.report import Report
from benchmarks.suites import projects, scenario
from benchmarks.suites.peers import PEERS
from patchkiln_sandbox.docker.recipes import PROJECT

_IN_ORDER = [
    *(latency.small, latency.miss, latency.django, editing.drafts, latency.large, latency.tags, latency.moving),
    *(latency.remote, interfaces, latency.streams, editing.patch, load.burst, load.memory, load.queue, load.recovery),
]
SCENARIOS = {one.__name__: one for one in _IN_ORDER}
_file = click.Path(dir_okay=False, writable=True, path_type=Path)
_json = click.option("--json", "json_file", type=_file, help="Write every sample and figure here.")
_no_peers = click.option("--no-peers", is_flag=True, help="Measure Patchkiln alone.")


@click.group()
def main() -> None:
    """Measure Patchkiln and its peers.

    Downloads and all that is made of them are kept in .bench_cache, or in $PATCHKILN_BENCH_CACHE.
    $PATCHKILN_TEST_CONFIG may name an operator's file, for its [network].
    """


@main.command(epilog=f"Projects: {', '.join(projects.RELEASES)}.")
@click.argument("names", metavar="[PROJECT|FOLDER]...", nargs=-1)
@click.option("--row", "rows", multiple=True, type=click.Choice(list(scenario.ROWS)), help="Default: all that suit.")
@click.option("--peer", "chosen", multiple=True, type=click.Choice(list(PEERS)), help="Default: all that suit.")
@_no_peers
@click.option("--runs", type=click.IntRange(1), help="Timed runs of each row. Default: 3, and fewer for long suites.")
@click.option("--keep", is_flag=True, help="Keep the worker's data folder, and use the one that was kept before.")
@click.option("--no-wait", is_flag=True, help="Do not wait for an idle machine. The times then mean little.")
@click.option("--prepare", is_flag=True, help="Only fetch and install the projects and find their edits.")
@_json
@click.option("--chart", "chart_file", type=_file, help="Draw the good and the breaking edits here, as SVG.")
def suites(
    names: tuple[str, ...],
    rows: tuple[str, ...],
    chosen: tuple[str, ...],
    no_peers: bool,
    runs: int | None,
    keep: bool,
    no_wait: bool,
    prepare: bool,
    json_file: Path | None,
    chart_file: Path | None,
) -> None:
    """Real projects' checks, under the policy that `init` writes. A FOLDER is a git repository of your own."""
    for name in names:
        if name not in projects.RELEASES and not Path(name).is_dir():
            raise click.UsageError(f"{name} is neither a folder nor one of {', '.join(projects.RELEASES)}")
    choices = scenario.Choices(rows, () if no_peers else chosen or None, runs, wait=not no_wait)
    with _session(json_file) as (report, scratch):
        for name in names or projects.RELEASES:
            with _part(report, name):
                project = projects.load(name)
                if prepare:
                    scenario.prepare(project, choices)
                else:
                    folder = (inputs.CACHE / "kept" if keep else scratch) / f"{project.name}-{project.digest}"
                    scenario.measure(project, choices, folder, keep, report)
        if chart_file:
            chart_file.write_text(chart(report.series))


@main.command(epilog="\b\n" + "\n".join(f"{name:11} {one.__doc__}" for name, one in SCENARIOS.items()))
@click.argument("names", metavar="[SCENARIO]...", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--runs", type=click.IntRange(1), default=15, show_default=True, help="Timed runs of each job.")
@_no_peers
@click.option("--quick", is_flag=True, help="A tenth of the jobs and streams in the scenarios that have many.")
@_json
def overhead(names: tuple[str, ...], runs: int, no_peers: bool, quick: bool, json_file: Path | None) -> None:
    """What Patchkiln itself costs, with the check `true`."""
    with _session(json_file) as (report, scratch), ExitStack() as stack:
        inputs.image()
        lab = Lab(scratch, stack, report, runs, peers=not no_peers, quick=quick)
        for name in dict.fromkeys(names or SCENARIOS):
            with _part(report, name):
                SCENARIOS[name](lab)


@contextmanager
def _session(json_file: Path | None) -> Iterator[tuple[Report, Path]]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up, as after Ctrl-C
    for package in "worker", "sandbox":  # an installed package has bytecode, as the peers do
        compileall.compile_dir(PROJECT / package, quiet=1)
    inputs.CACHE.mkdir(parents=True, exist_ok=True)
    report = Report(_setting())
    click.echo(", ".join(f"{name} {value}" for name, value in report.setting.items()))
    # Not in /tmp, which may be in memory, where an fsync costs nothing.
    with tempfile.TemporaryDirectory(prefix="run-", dir=inputs.CACHE) as scratch:
        try:
            yield report, Path(scratch)
        finally:
            peers.remove_leftovers()
            if json_file:
                json_file.write_text(report.as_json())
    if report.failures:
        raise click.ClickException(f"These did not run: {'; '.join(report.failures)}")


@contextmanager
def _part(report: Report, name: str) -> Iterator[None]:
    click.echo(f"\n== {name}")
    started = time.monotonic()
    with report.noting_failure(name):
        yield
    click.echo(f"({name} took {time.monotonic() - started:.0f} s)")


def _setting() -> dict[str, object]:
    engine = docker.from_env().info()
    return {
        "cores": os.cpu_count(),
        "load": round(os.getloadavg()[0], 1),
        "Python": platform.python_version(),
        "Docker": engine["ServerVersion"],
        "storage": engine["Driver"],
    }


if __name__ == "__main__":
    main()
