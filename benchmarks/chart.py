"""One job's median time for everyone, as an SVG with a panel for each repository."""

from benchmarks.report import OURS, Series, number

WIDTH, LEFT, LONGEST, ROW = 640, 110, 440, 24


def chart(panels: dict[str, list[Series]]) -> str:
    parts, y = [], 8
    for title, rows in panels.items():
        y += ROW
        parts.append(f'<text x="16" y="{y}" font-weight="600">{title}</text>')
        scale = LONGEST / max(row.p50 for row in rows)
        for row in sorted(rows, key=lambda row: row.p50):
            y += ROW
            length, colour = max(row.p50 * scale, 1), "#d9480f" if row.who == OURS else "#adb5bd"
            parts += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{row.who}</text>',
                f'<rect x="{LEFT}" y="{y - 13}" width="{length:.1f}" height="17" fill="{colour}"/>',
                f'<text x="{LEFT + length + 6:.1f}" y="{y}">{number(row.p50)} ms</text>',
            ]
        y += ROW // 2
    note = "Median time for a fresh container, a three-file edit and a commit. Each panel has its own scale."
    parts.append(f'<text x="16" y="{y + 16}" font-size="11" fill="#6c757d">{note}</text>')
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 32}" viewBox="0 0 {WIDTH} {y + 32}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#212529">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])
