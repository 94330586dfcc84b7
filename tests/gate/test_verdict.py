import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchkiln.config.policy import Check, Policy
from patchkiln.gate.assessing import CheckRun
from patchkiln.gate.report import NOT_LOADED, Report
from patchkiln.gate.summary import MAX_SUMMARY
from patchkiln.gate.verdict import CheckRuns, Gate
from patchkiln.results import CheckResult, Failure
from tests.gate.diffs import diff_of


def finished(report, code, status=None, log=""):
    status = status or ("failed" if code else "passed")
    return CheckRun(result=CheckResult(name="t", status=status, exit_code=code, log=log), report=report)


def ran(passed="", failed="", skipped="", *, problem=None, code=None, **result):
    failures = [Failure(id=test) for test in failed.split()]
    report = Report(kind="junit", passed=passed.split(), skipped=skipped.split(), failures=failures, problem=problem)
    return finished(report, int(bool(failed)) if code is None else code, **result)


def linted(*findings, code=1):
    failures = [Failure(id=rule, file=file, line=line, message=message) for rule, file, line, message in findings]
    return finished(Report(kind="sarif", failures=failures), code)


def judge(before, after, must_pass=(), *, check=None, gate="no_new_failures", asked=False, all_pass=False, **keys):
    check = check or Check(run="x", report=after.report.kind if after.report else None)
    policy = Policy(checks={"t": check}, gate=gate, **keys)
    return Gate(policy, diff_of({}, {}), must_pass, asked, all_pass).decide(
        CheckRuns([after], {"t": before} if before else {})
    )


def test_new_fixed_and_old_failures_are_told_apart():
    verdict = judge(ran("a b", "old mended"), ran("a mended", "old b"))
    [check] = verdict.checks
    assert (verdict.reason, check.status) == ("checks_failed", "failed")
    assert ([f.id for f in check.failures], check.already_failing, check.fixed) == (["b"], ["old"], ["mended"])


def test_old_failures_block_only_under_all_pass():
    verdict = judge(ran("a", "old"), ran("a added", "old"))
    assert (verdict.passed, verdict.checks[0].status, verdict.checks[0].exit_code) == (True, "passed", 1)
    assert not judge(ran("a", "old"), ran("a", "old"), gate="all_pass").passed


def test_a_caller_may_demand_a_green_run():
    verdict = judge(ran("a", "old"), ran("a", "old"), all_pass=True)
    assert (verdict.reason, [failure.id for failure in verdict.checks[0].failures]) == ("checks_failed", ["old"])
    assert "1 older failure counted, since all_pass was asked for" in verdict.summary
    assert judge(ran("a", "old"), ran("a old"), all_pass=True).passed
    for removed in (ran("a"), ran("a", skipped="old")):
        assert "no longer ran" in judge(ran("a", "old"), removed, all_pass=True).summary
    for code in (0, 1):  # a linter's own status says whether its findings matter
        run = linted(("W1", "a.py", 1, "old"), code=code)
        assert judge(run, run).passed and judge(run, run, all_pass=True).passed == (code == 0)


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (ran("a old", code=1), "its report shows no failure"),
        (ran("a", "old", code=2), "where the parent commit's was 1"),
        (ran("a", "old", code=139), "crashed"),
        (ran("a", "old", status="timed_out"), "timed out"),
        (ran("a", "old", status="out_of_memory"), "out of memory"),
        (ran("a", "old", problem="some tests could not be loaded"), "could not be loaded"),
        (ran("a", "old", log="!!!!!! stopping after 1 failures !!!!!!\n1 failed"), "stopped at a failure"),
        (ran("a", "old", log="warning: 3/5 tests were not run due to test failure"), "stopped at a failure"),
        (finished(None, 0), "report is missing"),
    ],
)
def test_an_old_failure_is_no_cover_for_a_run_that_went_wrong(after, cause):
    verdict = judge(ran("a", "old"), after, check=Check(run="x", report="junit"))
    assert not verdict.passed
    assert cause in verdict.summary


@pytest.mark.parametrize(("option", "passed"), [("-failfast", False), ("--bail", False), ("--no-fail-fast", True)])
def test_a_runner_told_to_stop_early_excuses_nothing(option, passed):
    assert judge(ran("a", "b"), ran("a", "b"), check=Check(run=f"x {option}", report="junit")).passed == passed


@pytest.mark.parametrize(
    "before", [None, finished(None, 1), ran("a", "old", problem="broken"), ran("a", "old", status="timed_out")]
)
def test_a_parent_without_complete_results_excuses_nothing(before):
    assert not judge(before, ran("a", "old")).passed
    mended = judge(before, ran("a old"))
    assert mended.passed
    assert "not compared with the parent" in mended.summary


def test_what_a_broken_parent_is_known_to_have_passed_must_stay():
    assert judge(ran("a b", "c", problem="broken"), ran("a")).checks[0].vanished == ["b"]


@pytest.mark.parametrize("gate", ["all_pass", "no_new_failures"])
def test_under_either_gate(gate):
    assert not judge(finished(None, 1), finished(None, 1), gate=gate).passed
    assert not judge(ran("a"), ran("", "a", code=0), gate=gate).passed
    assert not judge(ran(problem="no tests"), ran(problem="no tests"), gate=gate).passed
    assert judge(ran("a"), finished(None, None, "skipped"), gate=gate).summary == "Did not run: t."


@pytest.mark.parametrize(
    ("before", "after", "vanished"),
    [
        (ran("a b"), ran("a"), ["b"]),
        (ran("a b"), ran("a", skipped="b"), ["b"]),
        (ran("a", "red"), ran("a"), ["red"]),
        (ran("a a"), ran("a"), ["a"]),
        (ran("p[1] p[2]"), ran("p[3]"), ["p[2]"]),
        (ran("p[1] p[2]"), ran("p[1] p[3]", skipped="p[2]"), ["p[2]"]),
        (ran("p[1.0]", "p[x-1.0]"), ran("p[1.1]", "p[x-1.1]"), []),
        (ran("m::TestA m::TestA/v1"), ran("m::TestA m::TestA/v2"), []),
        (ran("p"), ran("p[1] p[2]"), []),
        (ran("a", skipped="b"), ran("a"), []),
    ],
)
def test_a_test_that_no_longer_runs_counts_against_the_batch(before, after, vanished):
    verdict = judge(before, after)
    assert (verdict.checks[0].vanished, verdict.passed, verdict.checks[0].fixed) == (vanished, not vanished, [])


def test_the_policy_may_ask_about_vanished_tests_or_only_report_them():
    asked, told = (judge(ran("a gone_one"), ran("a"), vanished_tests=mode) for mode in ("approve", "report"))
    assert (asked.passed, asked.approval_reasons) == (True, ["1 test of check t no longer ran: gone_one"])
    assert (told.passed, told.approval_reasons) == (True, [])
    assert told.summary == "Passed: t (1 test ran; gone or skipped: gone_one)."


def test_a_job_that_requires_approval_asks_about_vanished_tests_and_the_refusal_says_so():
    refused = judge(ran("a gone_one"), ran("a"))
    assert not refused.passed
    assert "require_approval" in refused.summary
    assert 'vanished_tests = "approve"' in refused.summary

    for way in ({"asked": True}, {"require_approval": True}):
        asked = judge(ran("a gone_one"), ran("a"), **way)
        assert (asked.passed, asked.approval_reasons) == (True, ["1 test of check t no longer ran: gone_one"])
    assert not judge(ran("a b gone_one"), ran("a", "b"), asked=True).passed


def failing(*failures, passed=(), expected=()):
    """Each failure is an id and a message, and perhaps a subtest."""
    found = [Failure(id=test, message=message, subtest=next(iter(rest), None)) for test, message, *rest in failures]
    report = Report(kind="junit", passed=["a", *passed], failures=found, expected_failures=list(expected))
    return finished(report, int(bool(found)))


def test_a_failing_subtest_excuses_only_itself():
    one, other = ("t", "no", "k=1"), ("t", "no", "k=2")

    assert judge(failing(one, other), failing(one)).passed
    assert judge(failing(one, other), failing(passed=["t"])).passed
    assert [f.subtest for f in judge(failing(one), failing(one, other)).checks[0].failures] == ["k=2"]
    assert [f.subtest for f in judge(failing(one), failing(other)).checks[0].failures] == ["k=2"]
    assert not judge(failing(one), failing(("t", "crashed before the first"))).passed


def test_a_date_in_a_subtests_label_tells_it_apart_and_an_address_does_not():
    def subtest(label):
        return failing(("t", "no", label))

    assert not judge(subtest("day='2024-02-29'"), subtest("day='2024-01-31'")).passed
    assert judge(subtest("<Cart at 0x7f3a1c2b9d60>"), subtest("<Cart at 0x55e0a8c41f10>")).passed


def test_a_large_number_in_a_message_is_a_difference():
    verdict = judge(failing(("red", "assert 19999 == 3")), failing(("red", "assert 500000 == 3")))

    assert "assert 500000 == 3" in verdict.summary


def test_an_old_failure_is_no_cover_for_lost_coverage():
    low = ran("a", "old")
    low.report.lacks_coverage = True

    assert "coverage has fallen" in judge(ran("a", "old"), low).summary
    assert judge(low, low).passed


@pytest.mark.parametrize(("options", "passed"), [("--bail", False), ("--bail --no-bail", True)])
def test_stopping_early_is_seen_in_the_script_that_npm_prints(options, passed):
    assert judge(ran("a", "b"), ran("a", "b", log=f"\n> shop@1 test\n> mocha {options}\n")).passed == passed


def test_fixing_a_finding_may_clear_a_bit_of_the_exit_status():
    style, warning = ("C0114", "a.py", 1, "docstring"), ("W0611", "a.py", 2, "unused")

    assert judge(linted(style, warning, code=20), linted(style, code=16)).passed
    assert not judge(linted(style, warning, code=20), linted(style, code=17)).passed


@pytest.mark.parametrize(("rule", "passed"), [("TS2322", True), ("F401", False)])
@pytest.mark.parametrize(("old", "new"), [(1, 2), (2, 1)])
def test_tscs_two_exit_statuses_for_errors_count_as_one(rule, passed, old, new):
    finding = (rule, "a.ts", 1, "wrong")

    assert judge(linted(finding, code=old), linted(finding, code=new)).passed == passed


def test_tests_that_did_not_load_are_not_said_to_have_run():
    assert " ran" not in judge(None, ran(failed="a.py", problem=NOT_LOADED)).summary


def test_a_red_case_does_not_excuse_another_that_takes_its_place():
    assert not judge(failing(("p[1]", "assert 1 == 5")), failing(("p[2]", "assert 2 == 5"))).passed


def test_a_red_test_that_fails_in_another_way_is_named():
    verdict = judge(failing(("red", "assert 3 == 99")), failing(("red", "RuntimeError: boom")))

    assert verdict.passed
    assert [failure.message for failure in verdict.checks[0].failing_differently] == ["RuntimeError: boom"]
    assert "  red: RuntimeError: boom\n      Before the change: assert 3 == 99" in verdict.summary


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("<Cart object at 0x7f3a1c2b9d60> != 1", "<Cart object at 0x55e0a8c41f10> != 1"),
        ("expired at 2027-01-02 10:11:12.131415", "expired at 2027-01-03 09:01:02.5551"),
        ("assert 1798898400.25 < 0", "assert 1798898455.125 < 0"),
        ("no file /tmp/pytest-of-kiln/pytest-0/a", "no file /tmp/pytest-of-kiln/pytest-1/a"),
        ("took 1.2s", "took 13.9s"),
        ("no order 12345678-90ab-cdef-1234-567890abcdef", "no order 7c9e6679-7425-40de-944b-e07fc1f90ae7"),
    ],
)
def test_a_message_that_varies_is_neither_refused_nor_named(before, after):
    verdict = judge(failing(("red", before)), failing(("red", after)))

    assert (verdict.passed, verdict.checks[0].failing_differently) == (True, [])


def test_an_expected_failure_ran_but_cannot_hide_a_regression():
    marked = judge(failing(("t", "no")), failing(expected=["t"]))
    assert (marked.passed, marked.checks[0].fixed) == (True, [])
    assert judge(failing(expected=["t"]), failing(passed=["t"])).passed
    assert judge(failing(expected=["t"]), failing()).checks[0].vanished == ["t"]
    assert judge(failing(passed=["t"]), failing(expected=["t"])).checks[0].vanished == ["t"]


def test_a_capped_report_excuses_nothing():
    whole, capped = linted(("E1", "a.go", 1, "unchecked")), linted(("E1", "a.go", 1, "unchecked"))
    capped.report.capped = True

    assert judge(whole, whole).passed
    for before, after in (capped, capped), (whole, capped), (capped, whole):
        assert "none is excused" in judge(before, after).summary
        assert not judge(before, after).passed


def test_mending_one_case_does_not_pay_for_breaking_another():
    assert [f.id for f in judge(ran("p[1]", "p[2]"), ran("p[2]", "p[1]")).checks[0].failures] == ["p[1]"]


OUTCOMES = st.dictionaries(st.sampled_from(["a", "b", "c", "d"]), st.sampled_from("pfs"))


@given(OUTCOMES, OUTCOMES)
def test_a_batch_passes_exactly_when_no_test_got_worse(before, after):
    def run(outcomes):
        return ran(*(" ".join(test for test in outcomes if outcomes[test] == kind) for kind in "pfs"))

    changes = {before.get(test, "s") + after.get(test, "s") for test in before | after}
    assert judge(run(before), run(after)).passed == changes.isdisjoint({"pf", "sf", "ps", "fs"})


def test_a_finding_is_excused_by_its_message_and_never_by_a_count():
    before = linted(("F401", "a.py", 1, "os"), ("E501", "a.py", 9, "90 > 88"))
    assert judge(before, linted(("F401", "a.py", 1, "os"))).checks[0].fixed == ["E501 in a.py"]
    assert not judge(before, linted(("F821", "a.py", 1, "os"))).passed
    assert not judge(before, linted(("F401", "b.py", 1, "os"))).passed
    verdict = judge(before, linted(("F401", "a.py", 1, "sys")))
    assert verdict.summary.splitlines()[1:] == ["  F401 at a.py:1: sys"]


def test_a_linters_warnings_follow_its_exit_status_under_all_pass():
    assert judge(None, linted(("W1", "a.py", 1, ""), code=0), gate="all_pass").passed


@pytest.mark.parametrize(
    ("wanted", "why"),
    [
        ("tests/test_x.py::TestA::test_b[1.0]", None),
        ("app/tests/test_x.py::TestA::test_b[1.0]", None),
        ("tests.test_x.TestA.test_c", None),
        ("TestA::test_c", None),
        ("TestGo", None),
        ("tests/test_x.py::TestA::test_b", "failed"),
        ("tests/test_x.py", "failed"),
        ("tests/test_y.py::test_s", "was skipped"),
        ("tests/test_x.py::TestA::test_b[1/0]", "did not run"),
        ("tests/test_x.py::TestA::test_", "did not run"),
        ("test_x.py::TestA::test_c", "did not run"),
        ("", "did not run"),
    ],
)
def test_must_pass(wanted, why):
    prefix = "tests/test_x.py::TestA::test_"
    run = ran(f"{prefix}b[1.0] {prefix}c m/a::TestGo", f"{prefix}b[2]", "tests/test_y.py::test_s")
    verdict = judge(run, run, [wanted], check=Check(run="x", report="junit", cwd="app"))
    assert verdict.passed == (why is None)
    assert why is None or verdict.summary.startswith(f"must_pass: {wanted} {why}.")


def test_must_pass_needs_a_report():
    verdict = judge(None, finished(None, 0), ["a"], gate="all_pass")
    assert not verdict.passed
    assert 'no check has report = "junit"' in verdict.summary


def test_the_summary_leads_with_failures_and_is_bounded():
    run = ran(failed=" ".join(f"test_{n}" for n in range(5000)), log="noise\n" * 9999)
    run.report.failures[0] = Failure(id="tests/a.py::test_a", file="a.py", line=3, message="assert 1 == 2")
    summary = judge(None, run, gate="all_pass").summary
    assert summary.startswith(
        "Check t failed: 5,000 failures (5,000 tests ran).\n  tests/a.py::test_a at a.py:3: assert 1 == 2\n"
    )
    assert summary.endswith("  test_9\n  and 4990 more")


def test_without_a_report_the_summary_has_the_logs_clean_tail():
    log = "noise\n" * 9999 + "x" * 99_999 + "\n10%\r100%\r\n\x1b]0;title\x07\x1b[1;31merror\x1b[0m: no\x00\n\n"
    summary = judge(None, finished(None, 2, log=log)).summary
    assert summary.startswith("Check t failed: exit status 2.")
    assert summary.endswith("x...\n    100%\n    error: no")
    assert len(summary) < MAX_SUMMARY


@pytest.mark.parametrize(
    ("before", "altered", "vanished_tests", "asks"),
    [
        (ran(status="timed_out"), "tests/test_a.py", "reject", True),
        (ran(problem="its report holds no tests"), "tests/test_a.py", "approve", True),
        (None, "tests/test_a.py", "reject", True),
        (ran(failed="tests/test_b.py", problem=NOT_LOADED), "tests/test_a.py", "reject", True),
        (ran(failed="tests/test_a.py", problem=NOT_LOADED), "tests/test_a.py", "reject", False),
        (ran(status="timed_out"), "shop.py", "reject", False),
        (ran(status="timed_out"), "tests/test_a.py", "report", False),
        (ran("a"), "tests/test_a.py", "reject", False),
    ],
)
def test_a_person_sees_test_files_change_when_the_parent_has_no_results(before, altered, vanished_tests, asks):
    policy = Policy(checks={"t": Check(run="x", report="junit")}, gate="no_new_failures", vanished_tests=vanished_tests)
    verdict = Gate(policy, diff_of({altered: "old"}, {altered: "new"})).decide(
        CheckRuns([ran("a")], {"t": before} if before else {})
    )
    assert verdict.passed
    assert [altered in reason for reason in verdict.approval_reasons] == [True] * asks


def test_the_model_is_told_when_a_fault_is_not_of_its_making():
    broken, worse = ran(failed="a.py", problem=NOT_LOADED), ran(failed="a.py b.py", problem=NOT_LOADED)
    assert "the parent commit has this fault too" in judge(broken, broken).summary
    assert "parent commit" not in judge(broken, worse).summary


def test_the_cases_of_one_test_do_not_crowd_out_other_tests():
    cases = " ".join(f"many[{number}]" for number in range(50))
    lines = judge(None, ran(failed=f"{cases} other"), gate="all_pass").summary.splitlines()
    assert lines[1:] == ["  many[0] (and 49 more cases)", "  other"]


@pytest.mark.parametrize(
    "error",
    ["a.c:3:1: error: expected expression", "    a.c:3:1: error: indented", "error[E0308]: mismatched\n  --> a.rs:1:1"],
)
def test_a_compilers_first_error_is_shown_however_much_follows(error):
    log = "\n".join(["noise"] * 50 + [error] + ["warning: deprecated " * 5] * 200 + ["build failed"])
    lines = judge(None, finished(None, 1, log=log)).summary.splitlines()
    assert (lines[2].strip(), lines[-1].strip()) == (error.split("\n")[0].strip(), "build failed")
    assert len("".join(lines)) < 2200
