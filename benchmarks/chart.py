"""The real suites' median times, as an SVG with a line for each project and a column for each kind of edit."""

from benchmarks.report import OURS, Series
from benchmarks.suites.scenario import ROWS

WIDTH, LEFT, COLUMN, LONGEST, BAR, GAP = 800, 100, 350, 290, 13, 12
CONTENDERS = {
    OURS: ("Patchkiln", "#d9480f"),
    "kept": ("A kept container", "#495057"),
    "llm-sandbox": ("llm-sandbox's pool", "#868e96"),
    "fresh": ("A fresh container", "#ced4da"),
}
COLUMNS = ROWS["good"], ROWS["break"]


def chart(series: list[Series]) -> str:
    projects: dict[str, dict[tuple[str, str], float]] = {}
    for one in series:
        project, _, row = one.work.partition(", ")
        if row in COLUMNS:
            projects.setdefault(project, {})[row, one.who] = one.p50 / 1000
    present = [who for who in CONTENDERS if any(who == one.who for one in series)]
    parts, y = [], 62
    for place, who in enumerate(present):
        (label, colour), x = CONTENDERS[who], LEFT + place * 160
        parts += _bar(x, 12, BAR, colour), f'<text x="{x + BAR + 6}" y="23">{label}</text>'
    for place, row in enumerate(COLUMNS):
        parts.append(f'<text x="{LEFT + place * COLUMN}" y="{y - 10}" font-weight="600">A {row}</text>')
    for project, seconds in projects.items():
        parts.append(f'<text x="{LEFT - 10}" y="{y + 11}" text-anchor="end" font-weight="600">{project}</text>')
        for (row, who), value in seconds.items():
            x, top = LEFT + COLUMNS.index(row) * COLUMN, y + present.index(who) * BAR
            length = max(value / max(seconds.values()) * LONGEST, 1)
            label = f'<text x="{x + length + 5:.1f}" y="{top + 10}" font-size="11">{value:.3g} s</text>'
            parts += _bar(x, top, length, CONTENDERS[who][1]), label
        y += len(present) * BAR + GAP
    note = "Median time from an edit to its verdict. Shorter is better, and each project has its own scale."
    parts.append(f'<text x="{LEFT}" y="{y + 8}" font-size="11" fill="#6c757d">{note}</text>')
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 22}" viewBox="0 0 {WIDTH} {y + 22}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#212529">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def _bar(x: int, y: int, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{BAR - 1}" fill="{colour}"/>'
