"""What was measured, and how it is shown."""

import operator
import statistics
from dataclasses import dataclass, field

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Column, Table

OURS = "Patchkiln"
_COMPARE = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


@dataclass
class Series:
    """Times in milliseconds."""

    work: str
    who: str
    samples: list[float] = field(default_factory=list)
    first: float | None = None  # with nothing cached or started
    stages: dict[str, float] = field(default_factory=dict)  # the medians of `result.timings`
    warm_starts: int | None = None  # how many jobs found a container waiting

    @property
    def p50(self) -> float:
        return statistics.median(self.samples)

    @property
    def p95(self) -> float:
        if len(self.samples) == 1:
            return self.samples[0]
        return statistics.quantiles(self.samples, n=20, method="inclusive")[-1]


@dataclass
class Figure:
    name: str
    value: float | None  # None: there was no peer to compare with
    unit: str
    target: str = ""  # such as ">= 5"

    @property
    def verdict(self) -> str:
        if not self.target or self.value is None:
            return "not measured" if self.target else ""
        comparison, limit = self.target.split()
        return "met" if _COMPARE[comparison](self.value, float(limit)) else "missed"


@dataclass
class Report:
    setting: dict[str, object]
    series: list[Series] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # what did not run, and why

    def add(self, name: str, value: float | None, unit: str, target: str = "") -> None:
        self.figures.append(Figure(name, value, unit, target))

    def show(self) -> None:
        times = _table("Work", "Who", ">Runs", ">p50 ms", ">p95 ms", ">First ms")
        stages = _table("Our work", ">Warm starts", "Median ms by stage")
        for one in sorted(self.series, key=lambda one: [other.work for other in self.series].index(one.work)):
            times.add_row(one.work, one.who, str(len(one.samples)), *map(number, (one.p50, one.p95, one.first)))
            if one.stages:
                warm = "" if one.warm_starts is None else f"{one.warm_starts}/{len(one.samples)}"
                stages.add_row(one.work, warm, ", ".join(f"{name} {number(ms)}" for name, ms in one.stages.items()))
        figures = _table("Figure", ">Value", "Unit", "Target", "")
        for figure in self.figures:
            figures.add_row(figure.name, number(figure.value), figure.unit, figure.target, figure.verdict)
        failures = _table("Did not run", "Cause")
        for what, cause in self.failures.items():
            failures.add_row(what, escape(cause))
        console = Console(width=140, highlight=False)
        console.print(", ".join(f"{name} {value}" for name, value in self.setting.items()))
        console.print(*(table for table in (times, stages, figures, failures) if table.rows))


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:.3g}"


def _table(*headers: str) -> Table:
    columns = (Column(name.lstrip(">"), justify="right" if name.startswith(">") else "left") for name in headers)
    return Table(*columns, box=box.SIMPLE_HEAD)
