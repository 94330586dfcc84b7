"""Show jobs to a person, and turn a result into an exit status."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import click

from patchkiln.results import Event, JobResult
from patchkiln.text import clip, describe_event, plain, printable, spell_out

EXIT_REJECTED = 1
EXIT_BAD_REQUEST = 2
EXIT_FAULT = 3
EXIT_UNDELIVERED = 4  # not a rejection, since the commit has landed

MAX_ROWS = 30
_COLOURS = {
    "green": ("committed", "verified", "staged", "unchanged", "applied", "passed", "idle", "working"),
    "red": ("rejected", "error", "failed", "timed_out", "out_of_memory"),
}


def exit_status(result: JobResult) -> int:
    if result.ok or not result.final:
        return EXIT_UNDELIVERED if result.delivery_error else 0
    if result.status == "error":
        return EXIT_FAULT
    return EXIT_BAD_REQUEST if result.reason == "invalid_request" else EXIT_REJECTED


@contextmanager
def progress() -> Iterator[Callable[[Event], None]]:
    """A line on standard error that says what the job is doing, if that is a terminal."""

    def show(text: str) -> None:
        if sys.stderr.isatty():
            click.echo(f"\r\x1b[K{_one_line(text, 78)}", nl=False, err=True)

    def make_room(_: logging.LogRecord) -> bool:
        show("")
        return True

    logging.getLogger("patchkiln").addFilter(make_room)  # the client's warnings take the place of the line
    try:
        yield lambda event: show(describe_event(event))
    finally:
        logging.getLogger("patchkiln").removeFilter(make_room)
        show("")


def finish(result: JobResult, as_json: bool) -> NoReturn:
    if as_json:
        click.echo(result.model_dump_json(ensure_ascii=True))
    else:
        _describe(result)
    sys.exit(exit_status(result))


def _describe(result: JobResult) -> None:
    # A long batch is cut short, so its failed calls go first.
    calls = result.calls if len(result.calls) <= MAX_ROWS else sorted(result.calls, key=lambda c: c.state != "failed")
    _short_table(("CALL", "STATE", "PATHS"), [(call.call_id, call.state, ", ".join(call.paths)) for call in calls])
    _short_table(
        ("CHECK", "STATUS", "TIME"), [(c.name, c.status, f"{c.duration_ms / 1000:.2f} s") for c in result.checks]
    )
    sandbox = f", checked in {result.sandbox}" if result.sandbox else ""
    click.echo(f"Job {result.job_id}: {_coloured(result.status, bold=True)}{sandbox}")
    if result.summary:
        click.echo(printable(result.summary))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """The second column is coloured as a status."""
    cells = [[_one_line(cell, 1000) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    click.secho("  ".join(map(str.ljust, header, widths)).rstrip(), dim=True)
    for row in cells:
        first, status, *rest = map(str.ljust, row, widths)
        click.echo("  ".join([first, _coloured(status), *rest]).rstrip())


def _short_table(header: tuple[str, str, str], rows: list[tuple[str, str, str]]) -> None:
    if rows:
        table(header, [[clip(cell, 200) for cell in row] for row in rows[:MAX_ROWS]])
        click.echo(f"and {len(rows) - MAX_ROWS} more\n" if len(rows) > MAX_ROWS else "")


def _one_line(text: str, limit: int) -> str:
    return clip(spell_out(" ".join(plain(text).split())), limit)


def _coloured(status: str, bold: bool | None = None) -> str:
    word = status.partition(" ")[0]
    return click.style(status, next((name for name, words in _COLOURS.items() if word in words), "yellow"), bold=bold)
