"""In these files, each line that holds `gone` has a finding, and all have the same message."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from patchkiln.gate.findings import pair_findings
from patchkiln.results import Failure
from tests.gate.diffs import diff_of

DEAD, LIVE = "def dead():\n    return gone\n", "def live():\n    return 1\n"
LONG = "def long():\n" + "".join(f"    step({n})\n" for n in range(9))


def lint(files):
    return [
        Failure(id="F821", message="Undefined name `gone`", file=path, line=number)
        for path, text in files.items()
        for number, line in enumerate((text or "").split("\n"), 1)
        if "gone" in line
    ]


def new_findings(files, changes):
    found = pair_findings(lint(files), lint(files | changes), diff_of(files, changes))
    return [f"{finding.file}:{finding.line}" for finding in found.new]


@pytest.mark.parametrize(
    "changes",
    [
        {"a.py": f"import os\n\n{DEAD}{LONG}{LIVE}"},
        {"a.py": LONG + LIVE + DEAD},
        {"a.py": LONG + LIVE, "b.py": f"import os\n{DEAD}"},
        {"a.py": None, "lib/a.py": DEAD + LONG + LIVE},
        {"a.py": f"class Old:\n    def dead(self):\n        return gone\n{LONG}{LIVE}"},
        {"a.py": (DEAD + LONG + LIVE).replace("\n", "\r\n")},
        {"a.py": DEAD.replace("gone", "gone + 1") + LONG + LIVE},
        {"a.py": DEAD.replace("gone", "(\n        gone\n    )") + LONG + LIVE},
    ],
    ids=["shifted", "moved down", "moved out", "file moved", "indented", "line ends", "edited", "wrapped"],
)
def test_a_finding_follows_its_code(changes):
    assert new_findings({"a.py": DEAD + LONG + LIVE}, changes) == []


@pytest.mark.parametrize(
    ("changes", "new"),
    [
        ({"a.py": DEAD.replace("gone", "0") + LIVE.replace("1", "gone")}, ["a.py:4"]),
        ({"a.py": DEAD.replace("gone", "0") + LIVE, "b.py": "def other():\n    return gone\n"}, ["b.py:2"]),
        ({"b.py": DEAD}, ["b.py:2"]),
        ({"a.py": "def dead():\n    log.write(level, gone, more)\n" + LIVE.replace("1", "gone")}, ["a.py:4"]),
    ],
    ids=["another function", "another file", "copied", "edited and added"],
)
def test_the_same_message_on_other_code_is_new(changes, new):
    assert new_findings({"a.py": DEAD + LIVE}, changes) == new


@pytest.mark.parametrize("changes", [{"types.py": "changed"}, {"a.py": "use(x)\nuse(x)\nuse(x)\nmore()\n"}])
def test_a_finding_does_not_move_between_lines_that_stayed(changes):
    before, after = ([Failure(id="arg-type", message="wrong", file="a.py", line=line)] for line in (2, 3))

    assert pair_findings(before, after, diff_of({"a.py": "use(x)\nuse(x)\nuse(x)\n"}, changes)).new == after


def test_line_numbers_in_a_message_move_too():
    before = [Failure(id="no-redef", message="f already defined on line 1", file="a.py", line=2)]
    after = [Failure(id="no-redef", message="f already defined on line 2", file="a.py", line=3)]

    assert pair_findings(before, after, diff_of({"a.py": "f = 1\nf = 2\n"}, {"a.py": "#\nf = 1\nf = 2\n"})).new == []


@pytest.mark.parametrize("line", [None, 1])
def test_a_finding_about_a_whole_file_stays_old(line):
    before = [Failure(id="D100", message="No docstring", file="a.py", line=line)]
    moved = [before[0].model_copy(update={"file": "b.py"})]

    assert pair_findings(before, before, diff_of({"a.py": "x\n"}, {"a.py": "import y\nx\n"})).new == []
    assert pair_findings(before, moved, diff_of({"a.py": "x\n"}, {"a.py": None, "b.py": "x\n"})).new == []
    assert pair_findings(before, moved, diff_of({"a.py": "x\n"}, {"b.py": "x\n"})).new == moved


@settings(max_examples=25)
@given(st.permutations(range(6)), st.sets(st.integers(0, 5)), st.sets(st.integers(0, 5)))
def test_a_finding_is_new_exactly_when_its_function_had_none(order, before, after):
    def text(numbers, faulty):
        return "".join(f"def f{n}():\n    a{n} = {'gone' if n in faulty else n}\n    return a{n}\n" for n in numbers)

    new = new_findings({"a.py": text(range(6), before)}, {"a.py": text(order, after)})
    assert sorted(new) == sorted(f"a.py:{3 * order.index(n) + 2}" for n in after - before)


def test_a_common_enclosing_line_does_not_make_code_the_same():
    def handler(name, line):
        return f"def {name}():\n    try:\n        {name}_work()\n    except OSError:\n        {line}\n"

    files = {"a.py": handler("dead", "gone()"), "b.py": handler("live", "pass")}
    assert new_findings(files, {"a.py": handler("dead", "pass"), "b.py": handler("live", "gone()")}) == ["b.py:5"]


def test_a_block_can_be_taken_out_into_a_function():
    block = "    one()\n    gone()\n    two()\n"
    changes = {"a.py": "def a():\n    b()\n", "b.py": f"def b():\n{block}"}

    assert new_findings({"a.py": f"def a():\n{block}"}, changes) == []
