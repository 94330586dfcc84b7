import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchkiln.gate.reports import MAX_REPORT_BYTES, parse_report

SUITE = """\
import pytest
from helper import Base, explode

class TestA(Base):
    @pytest.mark.parametrize("v", ["1.0", "a::b[c]"])
    def test_b(self, v):
        assert v == "1.0", "not one"

def test_deep():
    explode()

@pytest.fixture
def messy():
    yield
    raise OSError

def test_twice(messy):
    assert 0

@pytest.mark.xfail
def test_known():
    assert 0
"""
HELPER = "class Base:\n    def test_inherited(self): pass\ndef explode():\n    raise ValueError('boom')\n"


def run_pytest(root, files, *options):
    (root / "app/tests").mkdir(parents=True)
    for name, text in files.items():
        (root / "app/tests" / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", f"--junitxml={root}/r.xml", *options]
    subprocess.run(command, cwd=root / "app", capture_output=True)
    return parse_report("junit", {"": (root / "r.xml").read_bytes()}, root=str(root), cwd="app")


def read(text, kind="junit"):
    return parse_report(kind, {"": text.encode()}, root="/kiln/repo", cwd=".")


def failures(report):
    return [(f.id, f.file, f.line, f.message.partition("\n")[0]) for f in report.failures]


@pytest.mark.parametrize("family", ["xunit1", "xunit2"])
def test_pytest_results_have_node_ids_files_and_lines(tmp_path, family):
    report = run_pytest(tmp_path, {"test_x.py": SUITE, "helper.py": HELPER}, "-o", f"junit_family={family}")
    assert report.problem is None
    assert report.passed == ["tests/test_x.py::TestA::test_inherited", "tests/test_x.py::TestA::test_b[1.0]"]
    assert report.skipped == ["tests/test_x.py::test_known"]
    assert failures(report) == [
        ("tests/test_x.py::TestA::test_b[a::b[c]]", "app/tests/test_x.py", 7, "AssertionError: not one"),
        ("tests/test_x.py::test_deep", "app/tests/helper.py", 4, "ValueError: boom"),
        ("tests/test_x.py::test_twice", "app/tests/test_x.py", 18, "assert 0"),
    ]


def test_a_collection_error_is_a_problem_that_names_its_cause(tmp_path):
    files = {"test_a.py": "def test_a(): pass", "test_b.py": "\nimport absent"}
    report = run_pytest(tmp_path, files, "--continue-on-collection-errors")
    assert report.problem == "some tests could not be loaded"
    cause = "ModuleNotFoundError: No module named 'absent'"
    assert failures(report) == [("tests/test_b.py", "app/tests/test_b.py", 2, cause)]


def test_a_fault_inside_a_dependency_names_it(tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "clock.py").write_text("raise OSError('too old')")
    [failure] = run_pytest(tmp_path, {"test_a.py": "import clock"}, "-o", f"pythonpath={installed}").failures
    assert (failure.file, failure.message) == ("app/tests/test_a.py", "OSError: too old\nRaised in clock.py:1")


def test_a_missing_fixture_is_named_without_the_list_of_all_others(tmp_path):
    [failure] = run_pytest(tmp_path, {"test_a.py": "def test_a(absent): pass"}).failures
    assert failure.message == "fixture 'absent' not found"


def test_a_run_that_a_test_ends_with_status_zero_is_not_complete(tmp_path):
    text = "import pytest\ndef test_a(): pass\ndef test_b(): pytest.exit('', 0)\ndef test_c(): assert 0"
    assert run_pytest(tmp_path, {"test_a.py": text}).problem == "its run was cut short"


def test_nextest():
    report = read("""<testsuites name="nextest-run"><testsuite name="demo">
        <testcase name="tests::ok" classname="demo"><flakyFailure/></testcase>
        <testcase name="tests::bad" classname="demo">
        <failure message="thread 'tests::bad' (1) panicked at src/lib.rs:9:5"
        >thread 'tests::bad' (1) panicked at src/lib.rs:9:5:\nassertion failed\nstack backtrace:\n 0: x</failure>
        </testcase></testsuite></testsuites>""")
    assert report.passed == ["demo::tests::ok"]
    assert failures(report) == [("demo::tests::bad", "src/lib.rs", 9, "assertion failed")]


def go_report(group, name, text):
    case = f'<testcase classname="{group}" name="{name}"><failure message="Failed">{text}</failure></testcase>'
    return read(f'<testsuites><testsuite name="m/a">{case}</testsuite></testsuites>')


def test_go():
    report = go_report("m/a", "TestA/v2", "=== RUN   TestA/v2\n    a_test.go:5: no\n--- FAIL: TestA/v2 (0.00s)")
    assert (report.problem, failures(report)) == (None, [("m/a::TestA/v2", "a_test.go", 5, "no")])
    assert go_report("", "TestMain", "FAIL m/a [build failed]").problem == "some tests could not be loaded"
    assert go_report("m/a", "[build failed]", "").problem == "some tests could not be loaded"
    report = go_report("m/a", "TestP", "panic: x\n\t/usr/lib/go/panic.go:8 +0x1\n\t/kiln/repo/a/a.go:3 +0x2")
    assert (report.problem, failures(report)) == (
        "a panic cut its run short",
        [("m/a::TestP", "a/a.go", 3, "panic: x")],
    )


def test_node():
    report = read("""<testsuites><testsuite name="cart"><testsuite name="total">
        <testcase name="adds" classname="test"><failure message="\x1b[31m1 == 2\x1b[0m">
          at f (/kiln/repo/node_modules/x/x.js:1:1)\n at g (file:///kiln/repo/test/a.mjs:2:60)</failure></testcase>
        </testsuite>
        <testcase name="later" file="/kiln/repo/c.js"><skipped type="todo"/><failure/></testcase></testsuite>
        <testcase name="/kiln/repo/test/b.js" classname="test"><failure message="test failed"/></testcase>
        <!-- duration_ms 1 --></testsuites>""")
    assert (report.problem, report.skipped) == ("some tests could not be loaded", ["c.js > cart > later"])
    assert failures(report) == [
        ("cart > total > adds", "test/a.mjs", 2, "1 == 2"),
        ("test/b.js", None, None, "test failed"),
    ]


def test_ruff(tmp_path):
    (tmp_path / "my file.py").write_text("\nimport os\n")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F", "--output-format=sarif"]
    data = subprocess.run(command, cwd=tmp_path, capture_output=True).stdout
    report = parse_report("sarif", {"": b"\xef\xbb\xbf" + data}, root=str(tmp_path), cwd=".")
    assert (report.problem, failures(report)) == (None, [("F401", "my file.py", 2, "`os` imported but unused")])


def test_sarif_results_that_do_not_stand_are_left_out():
    results = [{"kind": "pass"}, {"suppressions": [{"kind": "inSource"}]}, {"baselineState": "absent"}]
    results.append({"rule": {"id": "R1"}, "suppressions": [{"status": "rejected"}]})
    assert failures(read(json.dumps({"runs": [{"results": results}]}), "sarif")) == [("R1", None, None, "")]


@pytest.mark.parametrize(
    ("kind", "text", "problem"),
    [
        ("junit", "", "no report"),
        ("junit", "<testsuite><testcase name='a'/>", "not valid XML"),
        ("junit", "<html/>", "not JUnit"),
        ("junit", "<testsuites tests='9'/>", "holds no tests"),
        ("junit", "<testsuite><testcase name='a'><skipped/></testcase></testsuite>", "every test was skipped"),
        ("junit", "<!DOCTYPE a [<!ENTITY b 'c'>]><testsuite><testcase name='&b;'/></testsuite>", "not valid XML"),
        ("junit", "<testsuite>" * 2000 + "</testsuite>" * 2000, "nested too deeply"),
        ("sarif", "[" * 2000, "not valid SARIF"),
        ("sarif", '{"runs": [{"results": [1]}]}', "runs.0.results.0"),
        ("sarif", '{"runs": []}', "did not finish"),
        ("sarif", '{"runs": [{}]}', "did not finish"),
        ("sarif", '{"runs": [{"results": [], "invocations": [{"executionSuccessful": false}]}]}', "did not finish"),
    ],
    ids=lambda value: value[:20],
)
def test_a_report_that_cannot_be_believed_has_a_problem(kind, text, problem):
    assert problem in read(text, kind).problem


def test_an_oversized_report_is_not_parsed():
    assert read(" " * (MAX_REPORT_BYTES + 1)).problem == "its report is larger than 32 MiB"
    assert read("<testsuite>" + "<a/>" * 500_000).problem == "its report has more than 500,000 parts"
    assert read("[" + "{}," * 500_001, "sarif").problem == "its report has more than 500,000 parts"


@given(st.binary(max_size=30), st.sampled_from(["pytest", "other"]))
def test_any_bytes_give_a_report_that_can_be_stored(noise, suite):
    case = b'<testcase classname="%s" name="%s"><failure>%s</failure></testcase>' % (noise, noise, noise)
    report = parse_report(
        "junit", {"": b'<testsuite name="%s">%s</testsuite>' % (suite.encode(), case)}, root="/r", cwd="."
    )
    assert report.problem or report.failures
    assert type(report).model_validate_json(report.model_dump_json()) == report


def test_a_unittest_failure_is_one_test_however_many_subtests_fail():
    frames = ['File "/repo/tests.py", line 9, in test_tax', 'File "/repo/shop.py", line 4, in tax']
    error = "<error message='no rate'>Traceback (most recent call last):\n" + "\n".join(frames) + "</error>"
    names = ["test_tax (rate=1)", "test_tax [reduced] (rate=2)"]
    cases = "".join(
        f"<testcase classname='tests.Cart' name='{name}' file='tests.py'>{error}</testcase>" for name in names
    )
    [failure] = parse_report("junit", {"": f"<testsuite>{cases}</testsuite>".encode()}, root="/repo", cwd=".").failures
    assert (failure.id, failure.file, failure.line) == ("tests.Cart::test_tax", "shop.py", 4)
