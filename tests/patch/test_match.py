import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from patchkiln.patch import match
from patchkiln.patch.match import LineIndex, MatchLevel, SearchBudget
from tests.patch.support import run, update

line = st.sampled_from([b"", b" ", b"a", b"a ", b"\ta", b"ab", b"a b", b"\xff", "\u00e9".encode(), "e\u0301".encode()])


@settings(max_examples=300)
@given(st.lists(line, max_size=30), st.lists(line, min_size=1, max_size=3), st.sampled_from(MatchLevel), st.data())
def test_the_index_finds_what_comparing_at_every_line_finds(lines, old, level, data):
    start = data.draw(st.integers(0, len(lines)))
    expected = [
        position
        for position in range(start, len(lines))
        if level.normalise(lines[position : position + len(old)]) == level.normalise(old)
    ]
    assert list(LineIndex(lines, old, level, SearchBudget()).find_all(old, start)) == expected


def test_an_anchor_may_be_the_first_words_of_a_line():
    lines = [b"def fit():", b"  def f(x):", b"def", b"def f", b"def g():"]
    assert LineIndex(lines, [], MatchLevel.LOOSEST, SearchBudget()).starting_with(b"def f") == [1, 3]


def test_a_miss_is_explained_with_unicode_variants_ignored():
    text = "".join(f"    total = \u201cstep {number}\u201d\n" for number in range(1000))
    (report,) = run({"f": text}, update("f", '@@\n total = "step 500"\n-absent\n')).reports
    assert "Line 502 is the first that differs" in report.text


DISTINCT = "".join(f"line {number}\n" for number in range(10_000))


@pytest.mark.parametrize(
    ("text", "diff", "words"),
    [
        (DISTINCT, "".join(f"@@\n-line {number}\n" for number in range(0, 10_000, 10)), "Updated f."),
        (DISTINCT, "".join(f"@@ absent\n- line {number}\n" for number in range(0, 10_000, 10)), "Updated f."),
        ("x\n" * 10_000, "@@ x\n-x\n" + "@@\n x\n-x\n" * 1000, "Updated f."),
        (("x\n" * 999 + "y\n") * 10, "-x\n" * 1000, "Hunk 1 does not match"),
    ],
    ids=["many hunks", "many inexact hunks with lost anchors", "identical lines", "a miss in a repetitive file"],
)
def test_an_update_searches_its_file_only_a_few_times(text, diff, words, monkeypatch):
    monkeypatch.setattr(match, "MAX_SEARCHED_BYTES", 16 * text.count("\n") + 5 * len(text))
    assert words in run({"f": text}, update("f", diff)).reports[0].text


@pytest.mark.parametrize("text", ["abc\n" + "x" * 50, "abc\n\n\n"], ids=["by bytes", "by lines"])
def test_each_update_counts_its_file_against_the_budget(text, monkeypatch):
    monkeypatch.setattr(match, "MAX_SEARCHED_BYTES", 60)
    reports = run({"f": text}, [update("f", " abc")] * 2).reports
    assert [report.state for report in reports] == ["applied", "failed"]
    assert "Send all the hunks for one file in one update" in reports[1].text


def test_many_hunks_with_no_rare_line_count_their_scans_against_the_budget(monkeypatch):
    lines = random.Random(0).choices(["yes\n", "no\n"], k=4000)
    diff = "".join("@@\n-" + "-".join(lines[start : start + 40]) for start in range(0, len(lines), 40))
    files = {"f": "".join(lines)}
    assert run(files, update("f", diff)).changes["f"].data == b""

    monkeypatch.setattr(match, "MAX_SEARCHED_BYTES", 10 * len(files["f"]))
    (report,) = run(files, update("f", diff)).reports
    assert report.state == "failed"
    assert "very repetitive" in report.text
