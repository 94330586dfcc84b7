"""What was measured, and how it is shown. Each row is printed as soon as it is finished."""

import dataclasses
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import click

OURS = "Patchkiln"


@dataclass
class Series:
    """Times in milliseconds."""

    work: str
    who: str
    samples: list[float] = field(default_factory=list)
    first: float | None = None  # with nothing started, and nothing cached unless the data folder was kept
    stages: dict[str, float] = field(
        default_factory=dict
    )  # the medians of `result.timings`, or the checks of a peer's last run
    warm_starts: int | None = None  # how many jobs found a container waiting
    background: list[float] = field(default_factory=list)  # CPU seconds from each answer until the machine was idle

    @property
    def p50(self) -> float:
        return statistics.median(self.samples)

    def describe(self) -> str:
        parts = [f"{number(self.p50)} ms", f"{number(min(self.samples))} to {number(max(self.samples))}"]
        parts.append(f"{len(self.samples)} runs")
        if self.first is not None:
            parts.append(f"first {number(self.first)}")
        if any(self.background):
            parts.append(f"then {statistics.mean(self.background):.2f} s of CPU")
        if self.warm_starts is not None:
            parts.append(f"{self.warm_starts} warm")
        return f"{parts[0]:>10}  ({', '.join(parts[1:])})"


@dataclass
class Figure:
    name: str
    value: float
    unit: str


@dataclass
class Report:
    setting: dict[str, object]
    series: list[Series] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # what did not run, and why

    def finish(self, ours: Series, others: Sequence[Series] = ()) -> None:
        """Keep and print a row. Beside each of the others stands our speed as a multiple of its own."""
        self.series += [one for one in (ours, *others) if one not in self.series]
        click.echo(f"{ours.work}\n  {ours.who:16}{'':8}{ours.describe()}")
        for other in others:
            click.echo(f"  {other.who:16}{other.p50 / ours.p50:6.2f}x {other.describe()}")
        for one in (ours, *others):
            if one.stages:
                stages = ", ".join(f"{name} {number(ms)}" for name, ms in one.stages.items())
                click.echo(f"  stages of {one.who}: {stages}")

    def add(self, name: str, value: float, unit: str) -> None:
        self.figures.append(Figure(name, value, unit))
        click.echo(f"{name}: {number(value)} {unit}")

    @contextmanager
    def noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures[what] = f"{type(error).__name__}: {str(error)[-2000:]}"
            click.echo(f"{what} DID NOT RUN. {self.failures[what]}")

    def as_json(self) -> str:
        series = [dataclasses.asdict(one) | {"p50": one.p50} for one in self.series]
        return json.dumps(dataclasses.asdict(self) | {"series": series}, indent=1) + "\n"


def since(started: float) -> float:
    return (time.perf_counter() - started) * 1000


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:.3g}"
