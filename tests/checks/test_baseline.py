import pytest

from patchkiln.checks import baseline

# Each file in cases/ is a test, which passes if the file says so.
SUITE = """\
for f in ${*:-cases/*}; do
  case $(cat $f) in
    pass | $(cat $PATCHKILN_ENV/installed 2> /dev/null) | $(cat /kiln/weather 2> /dev/null)) result= ;;
    *) result='<failure message="no"/>'; status=1 ;;
  esac
  cases="$cases<testcase name='${f#cases/}'>$result</testcase>"
done
echo "<testsuite>$cases</testsuite>" > $PATCHKILN_REPORT
exit $status
"""
FILES = {"suite.sh": SUITE, "cases/green": "pass", "cases/red": "fail"}


@pytest.fixture
def red(project):
    def make(files=None, run="sh suite.sh", **policy):
        checks = {"tests": {"run": run, "report": "junit", "retries": 1}}
        return project(FILES | (files or {}), gate="no_new_failures", checks=checks, **policy)

    return make


def test_a_landed_candidate_is_the_next_baseline(red):
    shop = red()
    [harmless] = shop.run({"cases/more": "pass"}).checks
    assert (harmless.status, harmless.already_failing, harmless.flaky) == ("passed", ["red"], False)

    shop.land({"cases/more": "pass"})
    shop.events.clear()
    [broken] = shop.run({"cases/more": "fail", "cases/green": None, "cases/red": "pass"}).checks
    assert ([failure.id for failure in broken.failures], broken.vanished, broken.fixed) == (
        ["more"],
        ["green"],
        ["red"],
    )
    assert shop.stages() == ["checks"]


def parent_runs(shop, batch):
    """Whether the batch passes, and how many sandboxes of the parent that took."""
    shop.events.clear()
    return shop.run(batch).passed, shop.stages().count("baseline")


def test_a_failure_excuses_a_batch_once_a_second_job_has_seen_it(red):
    shop = red()

    assert [parent_runs(shop, {"a": str(n)}) for n in range(3)] == [(True, 2), (True, 1), (True, 0)]


@pytest.mark.parametrize("weather", [["rain", "sun"], ["rain", "rain", "rain", "sun"]], ids=["this job", "an earlier"])
def test_a_failure_that_the_parent_does_not_repeat_excuses_nothing(red, weather):
    shop = red({"cases/red": "sun"})
    shop.backend.weather = list(weather)
    if weather[2:]:
        assert shop.run({"a": ""}).passed

    [result] = shop.run({"cases/red": "broken"}).checks
    assert ([failure.id for failure in result.failures], result.already_failing) == (["red"], [])
    assert [event.data["status"] for event in shop.events if event.type == "check"][-1] == "failed"


def test_a_parent_that_never_fails_the_same_test_twice_excuses_nothing(red):
    shop = red({"cases/red": "sun", "cases/green": "rain"})
    shop.backend.weather = ["rain", "fog", "sun", "rain"]

    assert not shop.run({"a": ""}).passed


def test_where_tests_cannot_be_picked_only_a_recent_pass_is_believed(red, monkeypatch):
    shop = red({"cases/red": "sun"})
    shop.backend.weather = ["sun"]
    assert parent_runs(shop, {"a": ""}) == (True, 1)
    shop.backend.weather = ["rain"]
    assert parent_runs(shop, {"b": ""}) == (False, 0)

    monkeypatch.setattr(baseline, "RECENT", 0)
    assert parent_runs(shop, {"b": ""}) == (True, 2)


PYTEST = "python -m pytest -q --junitxml=$PATCHKILN_REPORT"
TESTS = """\
import pathlib, shop
def test_first():
    shop.ready = True
def test_alone():
    assert shop.total == 3 and pathlib.Path("/kiln/weather").read_text() == "sun"
def test_after_the_first():
    assert shop.ready and shop.tax == 1
"""


@pytest.fixture
def green(red, monkeypatch):
    """A suite that has passed on the parent, and a list of the tests in each later run of the parent."""
    shop = red({"test_shop.py": TESTS, "shop.py": "total, tax = 3, 1\n"}, run=PYTEST)
    shop.backend.weather = ["sun"]
    assert shop.run({"a": ""}).passed
    runs, real = [], baseline.Baseline._run

    def noted(self, planned):
        made = real(self, planned)
        runs.extend(len(run.report.passed + run.report.failures) for run in made.values())
        return made

    monkeypatch.setattr(baseline.Baseline, "_run", noted)
    return shop, runs


@pytest.mark.docker
@pytest.mark.extended
def test_only_the_failing_tests_run_on_the_parent_before_a_batch_is_blamed(green):
    shop, runs = green

    assert not shop.run({"shop.py": "total, tax = 4, 1\n"}).passed
    assert runs == [1]


@pytest.mark.docker
def test_a_batch_is_not_blamed_for_what_the_parent_fails_by_now(green):
    shop, runs = green
    shop.backend.weather = ["rain"]

    assert shop.run({"b": ""}).checks[0].already_failing == ["test_shop.py::test_alone"]
    assert runs == [1, 3]


@pytest.mark.docker
@pytest.mark.extended
def test_a_test_that_fails_without_its_neighbours_excuses_nothing(green):
    shop, runs = green

    assert not shop.run({"shop.py": "total, tax = 3, 2\n"}).passed
    assert runs == [1, 3]


@pytest.mark.docker
@pytest.mark.extended
def test_the_parent_is_run_in_its_own_environment(red):
    files = {"deps": "v1", "cases/pinned": "v1"}
    shop = red(files, setup_files=["deps"], setup=["cp deps $PATCHKILN_ENV/installed"])

    assert [failure.id for failure in shop.run({"deps": "v2"}).checks[0].failures] == ["pinned"]


def test_a_script_that_reads_the_changed_list_is_compared_on_the_same_paths(red):
    shop = red({"some.sh": 'sh suite.sh $(cat "$PATCHKILN_CHANGED")'}, run="sh some.sh")
    assert shop.run({"cases/green": "pass\n"}).passed

    [result] = shop.run({"cases/red": "still failing"}).checks
    assert (result.status, result.already_failing, result.vanished) == ("passed", ["red"], [])


@pytest.mark.extended
def test_a_linter_of_changed_files_runs_on_the_parent_only_if_it_finds_something(red):
    lint = {"run": '! xargs grep -Hn ugly < "$PATCHKILN_CHANGED" | sed "s/ugly/ ugly/" | grep .', "report": "log"}
    checks = {"lint": lint, "tests": {"run": "sh suite.sh cases/green", "report": "junit"}}
    shop = red({"a.py": "", "b.py": "", "old.py": "ugly\n"})
    shop.policy |= {"checks": checks, "parallel": True}
    assert parent_runs(shop, {"a.py": "fine\n"}) == (True, 1)
    assert parent_runs(shop, {"b.py": "fine\n"}) == (True, 0)
    assert shop.run({"b.py": "good\n"}).summary == "Passed: lint, tests (1 test ran)."

    assert parent_runs(shop, {"old.py": "ugly\nfine\n"}) == (True, 1)
    assert {"name": "lint", "status": "failed"} not in [event.data for event in shop.events]
    assert parent_runs(shop, {"b.py": "ugly\n"}) == (False, 1)


def test_a_parent_that_cannot_be_built_excuses_nothing_but_can_be_mended(red):
    shop = red({"build.sh": "false"}, build=["sh build.sh"])

    assert "fails on the parent commit too" in shop.run({"a": ""}).summary
    assert not shop.run({"build.sh": "true"}).passed
    assert shop.run({"build.sh": "true", "cases/red": "pass"}).passed


def test_the_parent_gets_what_an_earlier_check_leaves(red):
    checks = {"make": {"run": "sh make.sh"}, "tests": {"run": "sh suite.sh", "report": "junit"}}
    shop = red({"make.sh": "echo pass > cases/made"})

    assert shop.run({"make.sh": ""}, checks=checks).checks[1].vanished == ["made"]


def test_a_commit_with_no_batch_is_its_own_baseline(red):
    shop = red()
    request = shop.request({})

    assert shop.decide(request.of_parent()).checks[0].already_failing == ["red"]
    assert "baseline" not in shop.stages()


def test_findings_in_a_log_are_compared_with_the_parents(red):
    shop, checks = red({"found": "a.py:1: old\n"}), {"types": {"run": "cat found; false", "report": "log"}}

    [result] = shop.run({"found": "a.py:1: new\na.py:5: old\n"}, checks=checks).checks
    assert ([failure.message for failure in result.failures], len(result.already_failing)) == (["new"], 1)


@pytest.mark.extended
def test_passes_are_reused_only_on_the_same_tree_and_policy(plain):
    report = "echo \"<testsuite><testcase name='t'/></testsuite>\" > $PATCHKILN_REPORT"
    checks = {"lint": {"run": "true"}, "tests": {"run": report, "report": "junit"}}

    def reused(files, **options):
        verdict = plain.run(files, checks=checks, reuse_passes=True, **options)
        assert verdict.passed
        return [check.name for check in verdict.checks if check.reused]

    plain.run({"a.txt": "b"}, checks=checks, only=["lint"])
    assert reused({"a.txt": "b"}) == ["lint"]
    assert reused({"a.txt": "b"}) == ["lint", "tests"]
    assert (len(plain.backend.opened), plain.cache.puts) == (2, 2)
    assert reused({"a.txt": "b"}, must_pass=["t"]) == ["lint"]
    assert reused({"a.txt": "c"}) == []
    assert reused({"a.txt": "b"}, env={"STRICT": "1"}) == []


def test_a_failure_is_never_reused(plain):
    plain.run({"a.txt": "b"}, "false")

    assert not plain.run({"a.txt": "b"}, "false", reuse_passes=True).passed


@pytest.mark.docker
@pytest.mark.parametrize(("test", "is_unusable"), [("import missing", True), ("def test_a(): assert 0", False)])
def test_a_policy_is_unusable_if_tests_cannot_load_but_not_if_they_fail(red, test, is_unusable):
    shop = red({"test_a.py": test}, run=PYTEST)

    assert bool(shop.service.why_unusable(shop.request({}, gate="all_pass").of_parent())) == is_unusable
