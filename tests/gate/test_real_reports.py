"""What real tools write. Each test runs on recorded output, and as a slow test on the tool itself."""

import pytest

from patchkiln.gate.report import NOT_CHECKED, NOT_LOADED
from tests.gate.real_tools import JEST_JUNIT, RECORDED, RUNS, record, replay

LIVE = pytest.param("live", marks=[pytest.mark.slow, pytest.mark.docker, pytest.mark.timeout(1200)])


@pytest.fixture(params=["recorded", LIVE])
def run(request, tmp_path):
    def run(name):
        if request.param == "recorded":
            return replay(name, RECORDED / name)
        if RUNS[name].project == "jest" and not JEST_JUNIT:
            pytest.skip("JEST_JUNIT_MODULES does not name a node_modules folder that holds jest-junit")
        (folder := tmp_path / name).mkdir()
        record(name, folder)
        return replay(name, folder)

    return run


def outcomes(report, prefix=""):
    """Sorted lists of ids without their common start, where a failure's is followed by its subtest."""
    failed = [f"{f.id} | {f.subtest}" if f.subtest else f.id for f in report.failures]
    lists = {"passed": report.passed, "skipped": report.skipped, "expected": report.expected_failures, "failed": failed}
    assert all(test.startswith(prefix) for tests in lists.values() for test in tests)
    return {key: sorted(test.removeprefix(prefix) for test in tests) for key, tests in lists.items() if tests}


def findings(report):
    return [(f.id, f.file, f.line, f.message) for f in report.failures]


@pytest.mark.parametrize(("name", "quote"), [("pytest", ""), ("pytest-no-summary", ""), ("pytest-xdist", "'")])
def test_pytest(run, name, quote):
    report = run(name)
    one, three = f"(rate={quote}1{quote})", f"(rate={quote}3{quote})"
    assert (report.problem, report.runner) == (None, "pytest")
    assert outcomes(report, "test_cart.py::") == {
        "passed": ["test_flaky", "test_flaky_subtest", "test_flaky_teardown", "test_passes"],
        "skipped": ["TestTax::test_some_skipped", "test_known_and_not_run", "test_skipped"],
        "expected": ["TestTax::test_known", "test_known"],
        "failed": [
            f"TestTax::test_one | {one}",
            "test_fails_twice",
            "test_fails_twice | teardown",
            "test_hopeless",
            "test_one_rate_and_more",
            f"test_one_rate_and_more | {one}",
            f"test_rates | [odd - even] {one}",
            f"test_rates | [odd - even] {three}",
            "test_teardown | teardown",
            "test_unlabelled | #1",
            "test_unlabelled | #2",
        ],
    }
    assert [f.message for f in report.failures if f.subtest == f"[odd - even] {three}"] == ["assert (3 % 2) == 0"]


def test_unittest(run):
    report = run("unittest")
    assert (report.problem, report.runner) == (None, None)
    assert outcomes(report, "test_cart.") == {
        "passed": ["Cart::test_passes"],
        "skipped": ["Cart::test_skipped", "Cart::test_some_skipped"],
        "expected": ["Cart::test_known"],
        "failed": [
            "Cart::test_rates | [tax] (rate=0.5)",
            "Cart::test_rates | [tax] (rate=1.5)",
            "Cart::test_unexpected_success",
            "Messy::test_fails_twice",
            "Messy::test_fails_twice | teardown",
            "Stock::test_count | suite teardown",
        ],
    }


def test_jest(run):
    report = run("jest")
    assert report.problem is None
    assert outcomes(report) == {
        "passed": ["a.test.js::view::flaky", "a.test.js::view::twin"],
        "skipped": ["a.test.js::view::prints", "a.test.js::view::scrolls"],
        "failed": [
            "a.test.js::view::renders | suite teardown",
            "a.test.js::view::twin",
            "b.test.js::messy::fails twice",
            "b.test.js::messy::fails twice | #2",
            "b.test.js::view::renders",
        ],
    }
    assert [(f.line, f.message) for f in report.failures if f.subtest == "suite teardown"] == [(13, "Error: left open")]


def test_a_jest_todo_did_not_pass_even_if_the_report_does_not_mark_it(run):
    assert "view prints::view prints" in run("jest-defaults").skipped


def test_mocha(run):
    report = run("mocha")
    assert report.problem is None
    assert outcomes(report, "test/") == {
        "passed": ["a.js::view::flaky", "a.js::view::renders"],
        "skipped": ["a.js::view::prints", "a.js::view::scrolls"],
        "failed": ["b.js::messy::counts | suite teardown", "b.js::view::renders"],
    }


def test_node(run):
    report = run("node")
    assert report.problem is None
    assert outcomes(report, "test/") == {
        "passed": ["a.js > rates > low", "a.js > view > renders"],
        "skipped": ["a.js > view > prints", "a.js > view > saves", "a.js > view > scrolls"],
        "expected": ["a.js > view > known"],
        "failed": [
            "a.js > rates > high",
            "b.js > messy > counts | (in messy)",
            "b.js > totals > low | (in totals)",
            "b.js > view > renders",
        ],
    }


def test_ctest(run):
    report = run("ctest")
    assert report.problem is None
    assert outcomes(report) == {
        "passed": ["flaky::flaky", "passes::passes"],
        "skipped": ["disabled::disabled", "says_skip::says_skip", "skips::skips"],
        "failed": ["fails::fails", "missing::missing", "needs_fixture::needs_fixture"],
    }
    assert report.failures[0].message == "wrong total"


def test_googletest(run):
    report = run("googletest")
    assert report.problem is None
    assert outcomes(report, "cart.cc::Cart::") == {
        "passed": ["Passes"],
        "skipped": ["DISABLED_Later", "Skips"],
        "failed": ["FailsTwice", "FailsTwice | #2"],
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gotestsum-rerun", {"passed": ["TestFlaky", "TestTax/full"], "failed": ["TestTax", "TestTax/reduced"]}),
        ("gotestsum-count", {"failed": ["TestFlaky", "TestTax", "TestTax/full", "TestTax/reduced"]}),
    ],
)
def test_gotestsum(run, name, expected):
    report = run(name)
    assert (report.problem, report.runner) == (None, "go")
    assert outcomes(report, "example.com/shop/cart::") == {"skipped": ["TestSkipped"], **expected}


def test_nextest_in_a_repository_that_names_another_path_for_the_report(run):
    report = run("nextest")
    assert report.problem is None
    assert outcomes(report, "shop::tests::") == {"passed": ["flaky"], "failed": ["hopeless"]}


def test_surefire(run):
    report = run("surefire")
    assert (report.problem, report.passed) == (None, ["shop.CartTest::passes", "shop.CartTest::flaky"])
    assert report.skipped == ["shop.CartTest::ignored"]
    assert findings(report) == [("shop.CartTest::hopeless", "CartTest.java", 13, "expected:<1> but was:<2>")]


def test_bats(run):
    report = run("bats")
    assert report.problem is None
    assert outcomes(report, "./cart.bats::") == {"passed": ["prints in colour"], "failed": ["adds tax"]}


@pytest.mark.parametrize(
    ("name", "test", "cause"),
    [
        ("unittest-class", "broken_class.Stock::setUpClass", "no database"),
        ("unittest-import", "unittest.loader._FailedTest::broken_import", "Failed to import"),
        ("jest-broken", "broken.test.js", "Cannot find module"),
        ("jest-defaults", "broken.test.js", "Cannot find module"),
        ("mocha-hook", 'hook.js::stock::"before all" hook for "counts"', "no database"),
        ("node-broken", "broken.js", "test failed"),
        ("node-hook", "hook.js > stock > counts", "cancelled"),
        ("node-describe", "describe.js > shelf", "no shelf"),
        ("googletest-suite", "Stock", "no database"),
        ("gotestsum-broken", "example.com/shop/broken::TestMain", "build failed"),
        ("surefire-class", "shop.StockTest::shop.StockTest", "no database"),
    ],
)
def test_a_suite_that_did_not_load_is_one_failure_and_a_problem(run, name, test, cause):
    report = run(name)
    [failure] = [f for f in report.failures if f.id == test and f.subtest is None]
    assert report.problem == NOT_LOADED
    assert cause in failure.message


@pytest.mark.parametrize(
    ("name", "count", "capped", "problem"),
    [
        ("go-vet", 1, False, None),
        ("go-vet-broken", 2, False, NOT_CHECKED),
        ("go-vet-imported", 10, True, NOT_CHECKED),
        ("go-build", 10, True, None),
        ("golangci-lint", 3, True, None),
        ("golangci-lint-sarif", 3, True, None),
        ("golangci-lint-all", 4, False, None),
        ("golangci-lint-broken", 2, False, NOT_CHECKED),
        ("clang", 2, True, None),
        ("gcc", 2, True, None),
        ("gcc-all", 3, False, None),
        ("gcc-fatal", 1, False, NOT_CHECKED),
        ("mypy", 2, True, None),
        ("tsc-syntax", 1, True, None),
    ],
)
def test_a_linter_that_left_findings_out_is_noticed(run, name, count, capped, problem):
    report = run(name)
    assert (len(report.failures), report.capped, report.problem) == (count, capped, problem)


def test_javac(run):
    report = run("javac")
    message = "cannot find symbol\nsymbol:   variable %s\nlocation: class Cart"
    assert report.capped
    assert findings(report) == [("finding", "Cart.java", 2, message % "a"), ("finding", "Cart.java", 3, message % "b")]


@pytest.mark.parametrize("name", ["tsc", "tsc-pretty"])
def test_tsc(run, name):
    report = run(name)
    first, second = findings(report)
    assert (report.problem, report.capped) == (None, False)
    assert first[3].endswith("incompatible.\nType 'number' is not assignable to type 'string'.")
    assert second == ("TS2322", "cart.ts", 2, "Type 'string' is not assignable to type 'number'.")
