"""The words of pull requests and statuses. Pure.

A description has two sections of ours, each between comments that hold a digest of it. A section that no longer
matches its digest has been edited by a person, and stays as it is. So does all the text around them.
"""

import hashlib
import re
from collections.abc import Container, Sequence
from itertools import accumulate
from typing import NamedTuple

from patchkiln.forges.forge import CommitStatus, split_draft
from patchkiln.results import MAX_LISTED, CheckResult
from patchkiln.text import clip, count, encodable, printable

MAX_TITLE = 240  # every forge takes 255 characters, and a draft's prefix needs some
MAX_QUOTED = 8000
MAX_SHOWN = 50

_BREAK = "\u200b"  # a space of no width
# Where a break keeps a forge from seeing a mention, an issue or a link. A code block is not enough: a title has none,
# and a fence that a person left open would turn ours inside out.
_REFERENCE = re.compile(
    r"""@ | [\#!](?=\d) | &(?=[\#\w]) | :(?=//) | \[(?=(issue|work_item|epic):)
    | ((?i:G[HL])|[A-Z][A-Z0-9_]+)-(?=\d)""",
    re.VERBOSE,
)
# Before a quick action such as /merge, which would run with Patchkiln's rights, and inside a forged marker.
_COMMAND = re.compile(r"^[ \t]*(?=/\w)|<!--(?= /?patchkiln)", re.MULTILINE)
_SECTION = re.compile(
    r"<!-- patchkiln (?P<name>\w+) (?P<digest>\w+) (?P<title>\w+) -->"
    r"(?P<text>(?:(?!<!-- /?patchkiln).)*)<!-- /patchkiln -->",
    re.DOTALL,
)


class Checked(NamedTuple):
    """What a job found out about a commit."""

    commit: str
    passed: bool
    checks: Sequence[CheckResult]
    summary: str
    touched_tests: Sequence[str]
    job_id: str
    job_url: str | None
    is_published: bool = False  # it is a rejected job's candidate
    without_status: Container[str] = ()  # names of checks


class Wording(NamedTuple):
    title: str
    body: str


def statuses(checked: Checked) -> list[CommitStatus]:
    """One for each check. Published work has one that fails, even if no check is the cause."""
    found = [
        CommitStatus(f"patchkiln/{check.name}", check.status in ("passed", "skipped"), _outcome(check), checked.job_url)
        for check in checked.checks
        if check.name not in checked.without_status and (checked.passed or check.status != "skipped")
    ]
    if checked.is_published and all(status.passed for status in found):
        found.append(CommitStatus("patchkiln", False, "Rejected, though no check failed", checked.job_url))
    return found


def proposed(title: str | None, body: str | None, message: str) -> Wording:
    """The caller's title and body are Markdown of its own. The commit's message may be a model's, so it is quoted.

    The title loses a prefix such as "WIP:", which would make a draft again of what a person has marked as ready.
    """
    subject, _, rest = printable(message).strip().partition("\n")
    quoted = _quoted(rest.strip()) if rest.strip() else ""
    title = split_draft(" ".join(encodable(title or _inert(subject)).split()))["title"]
    # Gitea counts a character beyond Latin-1 twice. A title that it had cut would look like a person's edit.
    widths = accumulate(1 + (character > "\xff") for character in title[:MAX_TITLE])
    return Wording(
        clip(title, sum(width <= MAX_TITLE for width in widths)) or "Update",
        quoted if body is None else _without_commands(printable(body)).strip(),
    )


def opening(wanted: Wording, checked: Checked) -> Wording:
    about = _section("about", wanted.body, _digest(wanted.title))
    return Wording(wanted.title, f"{about}\n\n{_section('checks', _report(checked), _digest(wanted.title))}")


def updated(present: Wording, title: str | None, about: str | None, checked: Checked) -> Wording:
    """`present` with these checks and, where they are given and no person has written theirs, this title and text."""
    sections = list(_SECTION.finditer(present.body))
    our_title = sections[-1]["title"] if sections else "none"
    if title and our_title == _digest(present.title):
        our_title = _digest(title)
    else:
        title = present.title
    body = present.body
    if about is not None:
        # A person who has edited or removed our text does not want it back.
        body = _put(body, "about", about, our_title, may_add=bool(about) and not sections)
    return Wording(title, _put(body, "checks", _report(checked), our_title, may_add=True))


def _put(body: str, name: str, text: str, title_digest: str, *, may_add: bool) -> str:
    section = _section(name, text, title_digest)
    ours = [one for one in _SECTION.finditer(body) if one["name"] == name and one["digest"] == _digest(one["text"])]
    if ours:
        return body[: ours[-1].start()] + section + body[ours[-1].end() :]
    return "\n\n".join(filter(None, [body, section])) if may_add else body


def _section(name: str, text: str, title_digest: str) -> str:
    return f"<!-- patchkiln {name} {_digest(text)} {title_digest} -->\n\n{text}\n\n<!-- /patchkiln -->"


def _digest(text: str) -> str:
    """White space does not count, since forges trim it and browsers change line ends."""
    return hashlib.sha256(" ".join(text.split()).encode()).hexdigest()[:12]


def _report(checked: Checked) -> str:
    job = f"[Job {checked.job_id}]({checked.job_url})" if checked.job_url else f"Job `{checked.job_id}`"
    parts = [f"### Patchkiln {'passed' if checked.passed else 'rejected'} commit `{checked.commit[:12]}`"]
    if checked.checks:
        rows = (f"| `{_inert(check.name)}` | {_outcome(check)} |" for check in checked.checks)
        parts.append("\n".join(["| Check | Result |", "|---|---|", *rows]))
    if not (checked.passed and checked.checks):
        parts.append(_quoted(checked.summary))
    excused = [test for check in checked.checks if check.status == "passed" for test in check.already_failing]
    for heading, names in (
        ("These failed before the commit too, and were excused", excused),
        ("These tests no longer run", [test for check in checked.checks for test in check.vanished]),
        ("The commit changes these tests, or their runner's settings", checked.touched_tests),
    ):
        if names:
            lines = [clip(" ".join(name.split()), 150) for name in names[:MAX_SHOWN]]
            more = [f"and {len(names) - MAX_SHOWN} more"] * (len(names) > MAX_SHOWN)
            parts.append(f"{heading}:\n\n" + _quoted("\n".join([*lines, *more]), MAX_QUOTED // 2))
    if not checked.touched_tests:
        parts.append("The commit changes no tests.")
    return "\n\n".join([*parts, job])


def _outcome(check: CheckResult) -> str:
    """It holds no text of the check's own, and fits the 140 characters that GitHub allows a status."""
    match check.status:
        case "passed":
            text = "Passed on a retry" if check.flaky else "Passed"
            if check.already_failing:
                text += f", with {_count(check.already_failing, 'old failure')} excused"
            return f"{text}; {_count(check.vanished, 'test')} no longer ran" if check.vanished else text
        case "failed" if check.failures:
            return f"Failed, with {_count(check.failures, 'failure')}"
        case "failed" if check.vanished:
            return f"Failed: {_count(check.vanished, 'test')} no longer ran"
        case "skipped":
            return "Skipped, since the commit changes none of its paths"
        case "stopped":
            return "Stopped, since another check had failed"
    return check.status.replace("_", " ").capitalize()


def _count(listed: Sequence[object], noun: str) -> str:
    return "at least " * (len(listed) >= MAX_LISTED) + count(len(listed), noun)


def _quoted(text: str, limit: int = MAX_QUOTED) -> str:
    text = re.sub(r"``(?=`)", f"``{_BREAK}", clip(_inert(text), limit))  # so that it cannot close its block
    return f"```text\n{text}\n```"


def _inert(text: str) -> str:
    return _without_commands(_REFERENCE.sub(rf"\g<0>{_BREAK}", printable(encodable(text))))


def _without_commands(text: str) -> str:
    return _COMMAND.sub(rf"\g<0>{_BREAK}", text)
