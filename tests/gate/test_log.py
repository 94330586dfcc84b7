import pytest

from patchkiln.gate.reports import parse_report
from patchkiln_sandbox.output import Output


def read(log):
    return parse_report("log", {}, log=log, root="/kiln/repo", cwd="app")


@pytest.mark.parametrize(
    ("line", "finding"),
    [
        ("a b.py:3: error: Not list[int]  [arg-type]", ("arg-type", "app/a b.py", 3, "Not list[int]")),
        ("\x1b[1ma.py:3:9:\x1b[0m E225 missing space\r", ("E225", "app/a.py", 3, "missing space")),
        ("./a.go:7:2: unreachable code", ("finding", "app/a.go", 7, "unreachable code")),
        ("vet: ../a.go:7:2: undefined: b", ("finding", "a.go", 7, "undefined: b")),
        ("/kiln/repo/a.c:1:5: warning: unused [-Wunused]", ("-Wunused", "a.c", 1, "warning: unused")),
    ],
)
def test_findings_are_picked_out_of_a_log(line, finding):
    report = read(f"# shop\n{line}\na.py:3: note: See the manual\nFound 1 error in 1 file\n")
    assert [(f.id, f.file, f.line, f.message) for f in report.failures] == [finding]
    assert report.problem is None


def test_a_silent_tool_has_found_nothing():
    assert (read("").problem, read("").failures) == (None, [])


def test_a_log_that_may_lack_findings_is_not_complete():
    output = Output(100)
    output.add(b"a.py:1: error: wrong\n" * 10)
    assert "limits.output" in read(output.text()).problem
    assert read("Found 1 error in 1 file (errors prevented further checking)").problem
