import json
import subprocess
import sys
import time
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchkiln.config.policy import ReportKind
from patchkiln.gate.formats import FORMATS, MAX_REPORT_BYTES, parse_report
from patchkiln.gate.required import unmet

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
    assert (report.skipped, report.expected_failures) == ([], ["tests/test_x.py::test_known"])
    assert failures(report) == [
        ("tests/test_x.py::TestA::test_b[a::b[c]]", "app/tests/test_x.py", 7, "AssertionError: not one"),
        ("tests/test_x.py::test_deep", "app/tests/helper.py", 4, "ValueError: boom"),
        ("tests/test_x.py::test_twice", "app/tests/test_x.py", 18, "assert 0"),
        ("tests/test_x.py::test_twice", "app/tests/test_x.py", 15, 'failed on teardown with "OSError"'),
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


def test_a_failure_is_placed_at_the_innermost_frame_of_a_python_traceback():
    frames = ['File "/kiln/repo/tests.py", line 9, in test_tax', 'File "/kiln/repo/shop.py", line 4, in tax']
    error = "<error message='no rate'>Traceback (most recent call last):\n" + "\n".join(frames) + "</error>"
    case = f"<testcase classname='tests.Cart' name='test_tax' file='tests.py'>{error}</testcase>"
    assert failures(read(f"<testsuite>{case}</testsuite>")) == [("tests.Cart::test_tax", "shop.py", 4, "no rate")]


def test_subtests_that_the_log_does_not_name_are_numbered(tmp_path):
    text = "def test_a(subtests):\n    for k in range(3):\n        with subtests.test(k=k):\n            assert 0"
    report = run_pytest(tmp_path, {"test_a.py": text})
    assert (report.passed, [failure.subtest for failure in report.failures]) == ([], [None, "#2", "#3"])


def test_a_repeat_that_passes_does_not_undo_a_failure_that_pytest_counts():
    case = '<testcase classname="test_a" name="test_b">%s</testcase>'
    files = {"": f'<testsuite name="renamed">{case % "<failure/>"}{case % ""}</testsuite>'.encode()}
    options = {"root": "/r", "cwd": ".", "command": "pytest --junitxml=$PATCHKILN_REPORT"}
    assert parse_report("junit", files, **options).passed == ["test_a.py::test_b"]
    report = parse_report("junit", files, log="FAILED test_a.py::test_b - assert 0", **options)
    assert (report.passed, len(report.failures)) == ([], 1)


@pytest.mark.parametrize(
    ("suite", "case", "test"),
    [
        ("name='a.js'", "classname='view' name='t'", "a.js::view::t"),
        ("name='Cart'", "classname='view' name='t' file='/kiln/repo/a/view.js'", "a/view.js::view::t"),
        ("name='Cart' file='./a.rb'", "classname='view' name='t'", "a.rb::view::t"),
        ("name='rspec'", "classname='spec.a_spec' name='t' file='./spec/a_spec.rb'", "spec.a_spec::t"),
        ("name='B'", "classname='B' name='t'", "B::t"),
        ("name='shop.AllTests'", "classname='shop.CartTest' name='t'", "shop.CartTest::t"),
        ("name='Cart-20260102142758'", "name='t'", "Cart::t"),
        ("name='Cart 2026-01-02T14:27:58Z'", "classname='view' name='t'", "Cart::view::t"),
        ("name='/kiln/repo/a.bats'", "classname='/kiln/repo/a.bats' name='t'", "a.bats::t"),
        ("", "classname='view' name='t' file='/tmp/build-81/a.js'", "view::t"),
    ],
)
def test_an_id_tells_files_apart_and_is_the_same_in_every_run(suite, case, test):
    assert read(f"<testsuites><testsuite {suite}><testcase {case}/></testsuite></testsuites>").passed == [test]


def test_must_pass_takes_an_id_without_its_file():
    case = "<testcase classname='view' name='renders' file='app/[id]/a.js'/>"
    report = read(f"<testsuite>{case}</testsuite>")
    names = ["view::renders", "app/[id]/a.js", "app/[id]/a.js > view > renders", "view::other"]
    assert unmet(names, [(".", report)]) == {"view::other": "did not run"}


def test_must_pass_is_not_met_by_an_expected_failure(tmp_path):
    report = run_pytest(tmp_path, {"test_x.py": SUITE, "helper.py": HELPER})
    assert unmet(["test_known"], [("app", report)]) == {"test_known": "is an expected failure"}


@pytest.mark.parametrize("suite", ["errors='1'>", "><error message='no module'/>", "errors='1'><error/>"])
def test_a_suite_that_failed_without_a_test_case_is_a_failure(suite):
    good = "<testsuite name='a'><testcase name='t'/></testsuite>"
    report = read(f"<testsuites errors='1'>{good}<testsuite name='b.js' {suite}</testsuite></testsuites>")
    assert (report.problem, [f.id for f in report.failures]) == ("some tests could not be loaded", ["b.js"])


def test_characters_that_xml_forbids_are_dropped():
    message = "&#27;[31mred&#x1B;[0m&#0;&#xD83D;&#xFFFF;\x07 &#233;&#38;&#x1F600;"
    report = read(f"<testsuite><testcase name='t'><failure message='{message}'/></testcase></testsuite>")
    assert (report.problem, report.failures[0].message) == (None, "red é&😀")


def read_folder(files, kind="junit"):
    return parse_report(kind, {name: text.encode() for name, text in files.items()}, root="/kiln/repo", cwd=".")


OTHER_FILES = {
    "failsafe-summary.xml": "<failsafe-summary><completed>2</completed></failsafe-summary>",
    "coverage.xml": "<!DOCTYPE coverage SYSTEM 'coverage.dtd'><coverage/>",
    "timings.json": "{}",
}


def test_a_folder_is_merged_without_its_other_files():
    files = {f"TEST-{n}.xml": f"<testsuite name='{n}'><testcase classname='{n}' name='t'/></testsuite>" for n in "BA"}
    report = read_folder({**files, **OTHER_FILES, "TEST-C.xml": "<testsuite name='C' tests='0'/>"})
    assert (report.problem, report.passed) == (None, ["A::t", "B::t"])
    files = {name: json.dumps({"runs": [{"results": [{"ruleId": name}]}]}) for name in ("a.sarif", "b.json")}
    report = read_folder({**files, **OTHER_FILES}, "sarif")
    assert (report.problem, [f.id for f in report.failures]) == (None, ["a.sarif", "b.json"])


def test_a_folder_is_complete_only_if_all_its_reports_are():
    good = "<testsuite><testcase name='t'/></testsuite>"
    assert "not valid XML (b.xml: " in read_folder({"a.xml": good, "b.xml": good[:20]}).problem
    assert "not valid XML (b.xml: " in read_folder({"a.xml": good, "b.xml": ""}).problem
    assert "no JUnit XML" in read_folder(OTHER_FILES).problem
    assert "no SARIF" in read_folder(OTHER_FILES, "sarif").problem
    assert "larger than" in read_folder(dict.fromkeys("ab", " " * (MAX_REPORT_BYTES // 2 + 1))).problem
    assert "more than 500,000" in read_folder(dict.fromkeys("ab", "<" * 250_001)).problem


@pytest.mark.parametrize("root", ["name='pytest tests'", "name='jest tests'", "><!-- duration_ms 1 --", "name='other'"])
def test_a_huge_name_is_not_paid_for_by_each_failure(root):
    name = "a/[" * 100_000
    cases = f"<testcase classname='{name}' name='{name}'>{'<failure/>' * 5000}</testcase>"
    cases += "<testcase name='t'><failure/></testcase>" * 5000
    started = time.process_time()
    report = read(
        f"<testsuites {root}><testsuite name='{name}' file='{name}' tests='1'>{cases}</testsuite></testsuites>"
    )
    assert time.process_time() - started < 10
    assert len(report.failures) > 5000
    assert len(report.model_dump_json()) < 3000 * len(report.failures)


@pytest.mark.parametrize(("end", "is_cut_short"), [("no database", True), ("--- FAIL: TestDB (0.00s)", False)])
def test_a_go_test_that_ends_the_process_cuts_the_run_short(end, is_cut_short):
    failure = f'<failure message="Failed">=== RUN   TestDB\n{end}</failure>'
    case = f'<testcase classname="shop" name="TestDB">{failure}</testcase>'
    report = parse_report("junit", {"": f"<testsuite>{case}</testsuite>".encode()}, root="/r", cwd=".")

    assert bool(report.problem) == is_cut_short


def test_a_run_that_failed_for_its_coverage_is_marked():
    files, log = (
        {"": b'<testsuite><testcase name="a"/></testsuite>'},
        "FAIL Required test coverage of 100% not reached.",
    )

    assert parse_report("junit", files, root="/r", cwd=".", log=log).lacks_coverage
    assert not parse_report("junit", files, root="/r", cwd=".", log="Required test coverage reached.").lacks_coverage


def test_every_kind_of_report_has_a_format():
    assert set(FORMATS) == set(get_args(ReportKind))
