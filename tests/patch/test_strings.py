import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from patchkiln.tree import EXECUTABLE, LINK, File
from tests.patch.support import run

BOM = b"\xef\xbb\xbf"


def replace(old, new, path="f", **more):
    return {"type": "replace", "path": path, "old": old, "new": new, **more}


def insert(after_line, text):
    return {"type": "insert", "path": "f", "after_line": after_line, "text": text}


def edited(before, *batch):
    resolution = run({"f": before}, list(batch))
    assert resolution.ok, resolution.reports
    return resolution.changes["f"].data if resolution.changes else before


def refusal(before, operation):
    (report,) = run({"f": before}, operation).reports
    assert report.state == "failed"
    return report.text


PIECES = [b"a", b"b", b" ", b"\t", b"\n", b"\r\n", b"\r", b"\x0c", b"\xff", b"\xc3\xa9", BOM]
surroundings = st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join)
texts = st.text("ab \t\n", max_size=8)


@settings(max_examples=400)
@given(st.lists(surroundings, min_size=2, max_size=4), texts, texts, st.data())
def test_replace_changes_no_byte_outside_its_match(outside, middle, new, data):
    """The brackets occur nowhere else, so the matches are known without searching for them."""
    old = f"[{middle}]"
    before = outside[0]
    for following in outside[1:]:
        before += re.sub(b"\n", lambda _: data.draw(st.sampled_from([b"\n", b"\r\n"])), old.encode()) + following

    after = edited(before, replace(old, new, all=len(outside) > 2))

    with_either_line_end = re.escape(new.encode()).replace(b"\\\n", b"\r?\n")
    assert re.fullmatch(with_either_line_end.join(map(re.escape, outside)), after)


@settings(max_examples=300)
@given(texts, texts, texts, texts, st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\ufeff"]))
def test_replace_keeps_the_habits_of_the_file(head, old, tail, new, line_end, bom):
    def saved(text):
        return (bom + text.replace("\n", line_end)).encode()

    before = f"{head}{old}{tail}\n"
    assume(old and before.find(old) == before.rfind(old))
    assert edited(saved(before), replace(old, new)) == saved(before.replace(old, new))


@pytest.mark.parametrize(
    ("before", "operation", "after"),
    [
        (b"three", replace("hre", "HRE"), b"tHREe"),
        (b"\ta\n\tb\n", replace("b", r"\1 $& \n"), b"\ta\n\t\\1 $& \\n\n"),
        (b"a\r\nb\nc\r\nd\n", replace("a\nb\nc\nd", "a\nx\ny\nb\nc\nd"), b"a\r\nx\r\ny\r\nb\nc\r\nd\n"),
        (b"a\r\nb", replace("b", "b\nc"), b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", replace("a\r\n", "a\n"), b"a\nb\r\n"),
        (b"a\nb\n", replace("a\r\nb", "c\r\nd"), b"c\nd\n"),
        (BOM + b"a\n", replace("\ufeffa", "b"), BOM + b"b\n"),
        (BOM + b"a\n", replace("a", "\ufeffb"), BOM + b"b\n"),
        (BOM + b"a\n", replace("\ufeff", ""), b"a\n"),
        (b"a\nb\nc\n", replace("b", ""), b"a\n\nc\n"),
        (b"a\r\nb\r\nc\r\n", replace("b", "", takes_line_end=True), b"a\r\nc\r\n"),
        (b"a  # b\nc\n", replace("  # b", "", takes_line_end=True), b"a\nc\n"),
        (b"a a", replace("a", "b", count=2), b"b b"),
        (b"", replace("", "new"), b"new"),
        (
            "a \u201cb\u201d\r\nit\u2019s\r\nc\u2019 d".encode(),
            replace("a \"b\"\nit's\nc' d", "a \"b\" x\nit's\ny c' d"),
            "a \u201cb\u201d x\r\nit\u2019s\r\ny c\u2019 d".encode(),
        ),
        (
            "f('It\u2019s', 1)\n".encode(),
            replace("f('It's', 1)", "g('It's', 'x')"),
            "g('It\u2019s', 'x')\n".encode(),
        ),
        (
            "1\nit\u2019s\na b c d\n2".encode(),
            replace("1\nit's\na b c d\n2", "3\na b c d\nit's\n4"),
            "3\na b c d\nit\u2019s\n4".encode(),
        ),
        (b"a\n", insert(0, "top"), b"top\na\n"),
        (BOM + b"a\r\n", insert(0, "x\ny\n"), BOM + b"x\r\ny\r\na\r\n"),
        (b"a\r\nb", insert(2, "c\n"), b"a\r\nb\r\nc"),
        (b"a\nb\n", insert(1, "\n"), b"a\n\nb\n"),
        (b"", insert(0, "a"), b"a\n"),
    ],
)
def test_edits(before, operation, after):
    assert edited(before, operation) == after


@pytest.mark.parametrize(
    ("before", "operation", "words"),
    [
        ("x\n" * 30, replace("x", "y"), f"30 places (lines {', '.join(map(str, range(1, 31)))})"),
        ("x" * 5000, replace("x", "y"), "more than 200 places (line 1)"),
        ("}\n}\n}\n", replace("}\n}", "}"), "2 places (lines 1, 2)"),
        ("a\r\nb\na\nb\n", replace("a\nb", "c"), "2 places (lines 1, 3)"),
        ("a a a", replace("a", "b", count=2), "3 places (line 1), not in 2"),
        ("one\nx = total(a)\n  return b\n", replace("total(a)\n  return c", ""), "> 3 |   return b"),
        ("if a:\n\t\tgo()\n", replace("if a:\n    go()", ""), "indented by 2 tabs, not by 4 spaces"),
        ("a \u2014 b\n", replace("a - b", ""), "ignoring whitespace and Unicode variants"),
        ("it\u2019s\nit\u2018s\n", replace("it's", ""), "was not found"),
        ("z\ny = price * quantity + 1\n", replace("price * quantitie", ""), "closest place starts at line 2"),
        ("w" + "-" * 300 + " left\n", replace("w" + "-" * 300 + " right", ""), "goes on with `left`, not `right`"),
        ("self.at = given\nself.at = kind(self.place)\n", replace("self.at = Kind(self.place)", ""), "at line 2"),
        ("a\nlast", replace("last\n", ""), "line 2 but for its last newline"),
        ("a\nnew name\n", replace("old name", "new name"), "new text is at line 2 already"),
        ("", replace("a", "b"), "The file is empty"),
        ("a", replace("", "b"), "already exists"),
        (b"a\0", replace("a", "b"), "NUL"),
        (b"a\xff", replace("a", "\u00e9"), "only ASCII"),
        (File(LINK, b"g"), replace("g", "h"), "link to `g`"),
        ("a", replace("a", "b", path="F"), "Did you mean `f`?"),
        ("a" * 100_000, replace("a", "b" * 100_000, all=True), "grow by more than"),
        ("a\n", insert(2, "b"), "It has 1 line"),
        ("a\n", insert(-1, "b"), "after_line"),
        ("a\n", insert(1, ""), "empty"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_refusals(before, operation, words):
    assert words in refusal(before, operation)


def test_an_empty_old_text_creates_a_file_and_an_edit_keeps_the_mode():
    changes = run({"f": File(EXECUTABLE, b"a")}, [replace("a", "b"), replace("", "new", "d/g")]).changes
    assert (changes["f"], changes["d/g"].data) == (File(EXECUTABLE, b"b"), b"new")


def test_several_edits_of_a_call_build_on_each_other_and_fail_together():
    def several(*pairs):
        return {"type": "multi_replace", "path": "f", "edits": [{"old": old, "new": new} for old, new in pairs]}

    assert edited(b"a b", several(("a", "c"), ("c b", "d"))) == b"d"
    assert "Edit 2 of 2: The text to replace was not found" in refusal("a b", several(("a", "c"), ("a", "d")))
