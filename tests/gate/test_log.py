import pytest

from patchkiln.gate.formats import parse_report
from patchkiln_sandbox.output import Output


def read(log, command=""):
    return parse_report("log", {}, log=log, command=command, root="/kiln/repo", cwd="app")


@pytest.mark.parametrize(
    ("line", "finding"),
    [
        ("a b.py:3: error: Not list[int]  [arg-type]", ("arg-type", "app/a b.py", 3, "Not list[int]")),
        ("\x1b[1ma.py:3:9:\x1b[0m E225 missing space\r", ("E225", "app/a.py", 3, "missing space")),
        ("./a.go:7:2: unreachable code", ("finding", "app/a.go", 7, "unreachable code")),
        ("../a.go:7:2: too few\n\thave ()\n\ta.go:3:1: declared", ("finding", "a.go", 7, "too few\nhave ()")),
        ("a(1).ts(3,7): error TS2304: Cannot find name 'b'.", ("TS2304", "app/a(1).ts", 3, "Cannot find name 'b'.")),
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
    assert read("error TS5083: Cannot read file 'tsconfig.base.json'.").problem


@pytest.mark.parametrize(
    ("command", "equal", "different", "capped"),
    [
        ("make lint", 2, 47, False),
        ("make lint", 3, 0, True),
        ("make lint", 0, 50, True),
        ("golangci-lint run --max-same-issues 0", 9, 0, False),
        ("golangci-lint run --max-same-issues 0", 50, 0, True),
        ("golangci-lint run --max-same-issues=9", 9, 0, True),
        ("golangci-lint run --max-same-issues=0 --max-issues-per-linter=0", 60, 60, False),
    ],
)
def test_golangci_lint_is_capped_once_it_has_reached_a_limit(command, equal, different, capped):
    lines = ["a.go:1:1: unchecked (errcheck)"] * equal + [f"a.go:1:1: f{n} (errcheck)" for n in range(different)]
    assert read("\n".join(lines), command).capped is capped


@pytest.mark.parametrize("printed", ["src/lib.rs", "crates/a/src/lib.rs", "/kiln/repo/code/crates/a/src/lib.rs"])
def test_rust_may_name_a_file_from_its_workspaces_root(printed):
    report = parse_report("log", {}, log=f"{printed}:1: wrong", command="", root="/kiln/repo", cwd="code/crates/a")
    assert report.failures[0].file == "code/crates/a/src/lib.rs"
