"""The page's templates and their filters.

Whatever a caller or a repository wrote is escaped, and its invisible characters are spelt out.
"""

import base64
import hashlib
import re
import time
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from patchkiln.results import SHORT_ID
from patchkiln.text import printable, spell_out

_HUNK = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)")


# Both are inlined in each page, so that no static file has to be served without a token.
_STYLE, _SCRIPT = ((files(__package__) / "templates" / name).read_text("utf-8") for name in ("page.css", "page.js"))


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; style-src {_source(_STYLE)}; script-src {_source(_SCRIPT)}; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


class DiffLine(NamedTuple):
    kind: str  # "add", "del", "same", "hunk" or "note"
    text: str
    old: int | str = ""
    new: int | str = ""


@dataclass
class FileDiff:
    name: str
    lines: list[DiffLine] = field(default_factory=list)


def fill_template(name: str, values: dict[str, Any]) -> str:
    return _templates.get_template(name).render(values)


def plain_log(text: str) -> str:
    """A tool's output without its terminal codes, as the command line shows it."""
    return spell_out(printable(text))


def split_diff(diff: str) -> list[FileDiff]:
    found: list[FileDiff] = []
    old = new = None  # line numbers, inside a hunk
    for line in diff.removesuffix("\n").split("\n"):
        if line.startswith("diff --git ") or not found:
            found.append(FileDiff(_file_name(line.removeprefix("diff --git "))))
            old = new = None
        elif hunk := _HUNK.match(line):
            old, new = int(hunk[1]), int(hunk[2])
            found[-1].lines.append(DiffLine("hunk", line))
        elif old is not None and new is not None and line.startswith(("+", "-", " ")):
            in_old, in_new = line[0] != "+", line[0] != "-"
            kind = "same" if in_old and in_new else "del" if in_old else "add"
            found[-1].lines.append(
                DiffLine(kind, line.removesuffix("\r"), old if in_old else "", new if in_new else "")
            )
            old, new = old + in_old, new + in_new
        elif not line.startswith(("index ", "--- ", "+++ ")):
            found[-1].lines.append(DiffLine("note", line))
    return found


def _file_name(pair: str) -> str:
    """`a/NAME b/NAME` as NAME. That of a renamed file stays as it is."""
    half = len(pair) // 2
    old, new = pair[:half].replace("a/", "", 1), pair[half + 1 :].replace("b/", "", 1)
    return new if old == new else pair


def _finalize(value: object) -> object:
    return spell_out(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _duration(milliseconds: float) -> str:
    for unit, size in (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000)):
        if milliseconds >= size:
            return f"{milliseconds / size:.{milliseconds < 10 * size:d}f} {unit}".replace(".0 ", " ")
    return f"{milliseconds:.{milliseconds < 10:d}f} ms".replace(".0 ", " ")


def _ago(moment: float) -> str:
    seconds = round(time.time() - moment)
    return f"{_duration(seconds * 1000)} ago" if seconds > 0 else "just now"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    finalize=_finalize,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"style": Markup(_STYLE), "script": Markup(_SCRIPT)}
_templates.filters |= {"plain_log": plain_log, "split_diff": split_diff, "duration": _duration, "ago": _ago}
_templates.filters["short_id"] = lambda full: full[:SHORT_ID]
