import pytest

# Each file in cases/ is a test, which passes if the file says so.
SUITE = """\
for f in ${*:-cases/*}; do
  case $(cat $f) in
    pass | $(cat $PATCHKILN_ENV/installed 2> /dev/null)) result= ;;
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


def test_the_parent_is_run_once_and_a_landed_candidate_is_the_next_baseline(red):
    shop = red()
    [harmless] = shop.run({"cases/more": "pass"}).checks
    assert (harmless.status, harmless.already_failing, harmless.flaky) == ("passed", ["red"], False)

    shop.land({"cases/more": "pass"})
    [broken] = shop.run({"cases/more": "fail", "cases/green": None, "cases/red": "pass"}).checks
    assert ([failure.id for failure in broken.failures], broken.vanished, broken.fixed) == (
        ["more"],
        ["green"],
        ["red"],
    )
    assert shop.stages().count("baseline") == 1


@pytest.mark.docker
def test_the_parent_is_run_in_its_own_environment(red):
    files = {"deps": "v1", "cases/pinned": "v1"}
    shop = red(files, setup_files=["deps"], setup=["cp deps $PATCHKILN_ENV/installed"])

    assert [failure.id for failure in shop.run({"deps": "v2"}).checks[0].failures] == ["pinned"]


def test_a_script_that_reads_the_changed_list_is_compared_on_the_same_paths(red):
    shop = red({"some.sh": 'sh suite.sh $(cat "$PATCHKILN_CHANGED")'}, run="sh some.sh")
    assert shop.run({"cases/green": "pass\n"}).passed

    [result] = shop.run({"cases/red": "still failing"}).checks
    assert (result.status, result.already_failing, result.vanished) == ("passed", ["red"], [])


def test_a_parent_that_cannot_be_built_excuses_nothing_but_can_be_mended(red):
    shop = red({"build.sh": "false"}, build=["sh build.sh"])

    assert not shop.run({"build.sh": "true"}).passed
    assert shop.run({"build.sh": "true", "cases/red": "pass"}).passed


def test_the_parent_gets_what_an_earlier_check_leaves(red):
    checks = {"make": {"run": "sh make.sh"}, "tests": {"run": "sh suite.sh", "report": "junit"}}
    shop = red({"make.sh": "echo pass > cases/made"})

    assert shop.run({"make.sh": ""}, checks=checks).checks[1].vanished == ["made"]


def test_a_commit_with_no_batch_is_its_own_baseline(red):
    shop = red()
    trial = shop.trial({})

    assert shop.judge.judge(trial.at(trial.parent)).checks[0].already_failing == ["red"]
    assert "baseline" not in shop.stages()


def test_findings_in_a_log_are_compared_with_the_parents(red):
    shop, checks = red({"found": "a.py:1: old\n"}), {"types": {"run": "cat found; false", "report": "log"}}

    [result] = shop.run({"found": "a.py:1: new\na.py:5: old\n"}, checks=checks).checks
    assert ([failure.message for failure in result.failures], len(result.already_failing)) == (["new"], 1)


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
