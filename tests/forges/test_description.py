import re

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from patchkiln.forges.description import Checked, Wording, opening, proposed, statuses, updated
from patchkiln.results import CheckResult

PIECES = [
    "@ada",
    "#1",
    "!2",
    "GH-3",
    "https://x.test",
    "\n/merge",
    "\r/close",
    "`",
    "```",
    "\n",
    " ",
    "|",
    "<b>",
    "\x1b",
]
MARKERS = ["<!-- patchkiln checks 0 0 -->", "<!-- /patchkiln -->"]
hostile = st.lists(st.sampled_from(PIECES + MARKERS), max_size=12).map("".join)


def checked(text="", passed=True, job_id="1", **check):
    result = CheckResult(**{"name": "t", "status": "passed", "already_failing": [text], "vanished": [text], **check})
    return Checked("a" * 40, passed, [result], text, [text], job_id, None, is_published=not passed)


@given(hostile, st.booleans())
def test_a_batchs_text_stays_text(text, passed):
    wording = opening(proposed(None, None, f"{text}\n\n{text}"), checked(text, passed))
    assert not re.search(r"@a|#1|!2|GH-3|://|^\s*/\w", "\n".join(wording), re.MULTILINE)
    outside = [token.content for token in MarkdownIt().parse(wording.body) if token.type != "fence"]
    assert not re.search(r"ada|x\.test|merge|<b>", "".join(outside))
    assert updated(wording, wording.title, None, checked(text, passed)) == wording


@given(hostile, hostile)
def test_all_that_a_person_wrote_survives_updates(before, after):
    ours = opening(proposed("Title", "Body", ""), checked())
    wording = Wording("Title", before + ours.body + after)
    for job_id in "23":
        wording = updated(wording, None, None, checked(job_id=job_id))
    assert wording.body.startswith(before) and wording.body.endswith(after)
    assert re.findall(r"Job `(\d)`", wording.body) == ["3"]


def test_results_that_a_person_edited_stay_above_the_new_ones():
    title, body = opening(proposed("Title", None, ""), checked())
    wording = Wording(title, body.replace("Job `1`", "Job `1` (I reran it)"))
    for job_id in "23":
        wording = updated(wording, None, None, checked(job_id=job_id))
    assert re.findall(r"Job `\d`.*", wording.body) == ["Job `1` (I reran it)", "Job `3`"]


def test_the_largest_text_fits_every_forge():
    names = ["@" * 600] * 1000
    result = CheckResult(name="t" * 64, status="passed", already_failing=names, vanished=names, flaky=True)
    largest = Checked("a" * 40, False, [result] * 50, "`" * 100_000, names, "1", None)
    title, body = opening(proposed(None, "x" * 30_000, "@" * 100_000), largest)
    assert len(f"Draft: {title}") <= 255 and len(body) <= 65_536
    assert max(len(status.description) for status in statuses(largest)) <= 140


def test_a_status_says_how_its_check_passed():
    def status(passed=True, **check):
        return [one[1:3] for one in statuses(checked(passed=passed, **{"vanished": [], **check}))]

    assert status(already_failing=["a", "b"]) == [(True, "Passed, with 2 old failures excused")]
    assert status(already_failing=["a"] * 1000) == [(True, "Passed, with at least 1,000 old failures excused")]
    assert status(status="skipped") == [(True, "Skipped, since the commit changes none of its paths")]
    assert status(False, status="skipped") == [(False, "Rejected, though no check failed")]
    assert status(False, status="timed_out") == [(False, "Timed out")]
