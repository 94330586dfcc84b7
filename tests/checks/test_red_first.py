"""A red answer comes without waiting for the rest, and never for a reason that the whole run would not give."""

import pytest

from patchkiln.checks.pytest.inbox import Inbox
from tests.checked_projects import Project
from tests.checks.suites import FILES, PYTEST, TESTS, failed, holding_the_check, shop

PAUSE_FILE = Inbox("tests", None).path + "/pause"
HANG = {"hang": ""}
BREAK_TAX = shop("// 5", "// 4")


@pytest.fixture(scope="module")
def _mapped(tmp_path_factory, backend):
    made = Project(tmp_path_factory.mktemp("mapped"), backend, FILES, checks=TESTS, gate="no_new_failures")
    assert made.run({"README": "hello"}).passed  # the parent's run makes the map
    yield made
    made.close()


@pytest.fixture
def mapped(_mapped):
    _mapped.events.clear()
    yield _mapped
    vars(_mapped.backend).pop("open", None)


def told(project):
    return [event.data["id"] for event in project.events if event.type == "failure"]


def statuses(verdict):
    return {check.name: check.status for check in verdict.checks}


def test_the_affected_tests_reject_a_batch_while_the_suite_is_still_at_its_first_test(mapped):
    source = FILES["shop.py"].replace("// 5", "// 4").replace("// 10", "// 9")
    verdict = mapped.run({"shop.py": source} | HANG, must_pass=["test_user"], grace_period=120)

    assert (verdict.reason, statuses(verdict)) == ("checks_failed", {"tests": "failed"})
    assert (
        failed(verdict)
        == {f"tests/test_prices.py::test_{name}" for name in ("tax[20]", "discount")}
        == set(told(mapped))
    )
    assert "stopped early, so not all its tests ran" in verdict.summary
    assert "test_discount at line 10: assert 11 == 10" in verdict.summary
    assert "must_pass" not in verdict.summary
    assert "price is 20" in verdict.checks[0].log
    assert "\x1e" not in verdict.checks[0].log + "".join(event.data.get("text", "") for event in mapped.events)


@pytest.mark.extended
def test_the_check_is_told_to_pause_for_the_linters_once_the_scout_has_a_failure(mapped):
    lint = {"run": f"until [ -e {PAUSE_FILE} ]; do sleep 0.02; done", "timeout": 120}
    verdict = mapped.run(BREAK_TAX | HANG, checks=TESTS | {"lint": lint}, parallel=True, grace_period=600)

    assert statuses(verdict) == {"tests": "failed", "lint": "passed"}


@pytest.mark.extended
def test_a_pause_is_outside_every_test_and_comes_to_an_end(mapped):
    conftest = f"""\
import os, sys, pytest

waits = []
sys.addaudithook(lambda event, args: event == "time.sleep" and waits.append(os.environ.get("TIMER")))

@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():  # where pytest-timeout sets its timer
    os.environ["TIMER"] = "set"
    yield
    del os.environ["TIMER"]
    os.makedirs("{PAUSE_FILE}", exist_ok=True)
    return True

def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"waits: {{waits.count(None) > 100}} {{waits.count('set')}}")
"""
    verdict = mapped.run({"conftest.py": conftest})

    assert verdict.passed, verdict.summary
    assert "waits: True 1" in verdict.checks[0].log  # the one is test_slow's own


@pytest.mark.extended
def test_a_run_of_very_many_tests_stops_looking_for_a_pause(mapped):
    many = """\
import pytest

@pytest.mark.parametrize("case", range(2010))
def test_case(case, request):
    if case in (0, 2009):
        names = [type(plugin).__name__ for plugin in request.config.pluginmanager.get_plugins()]
        assert ("Pausing" in names) == (case == 0)
"""
    verdict = mapped.run({"tests/test_many.py": many})

    assert verdict.passed, verdict.summary


def test_a_test_that_needs_its_neighbour_does_not_reject_a_batch(mapped):
    emit = holding_the_check(mapped, until_closed=2)  # the scout, and the same tests on the parent
    verdict = mapped.run(shop('STATE["user"]\n', 'str(STATE["user"])\n'), emit=emit)

    assert told(mapped) == ["tests/test_users.py::test_user"]
    assert verdict.passed, verdict.summary
    assert "5 tests ran" in verdict.summary


@pytest.mark.parametrize("name", ["test_new", "test_discount"])
def test_nor_does_one_that_the_batch_makes_need_it(mapped, name):
    source = FILES["tests/test_prices.py"]
    source += "    assert shop.user()\n" if name in source else f"\ndef {name}():\n    assert shop.user()\n"
    verdict = mapped.run({"tests/test_prices.py": source}, emit=holding_the_check(mapped, until_closed=1))

    assert told(mapped) == [f"tests/test_prices.py::{name}"]
    assert verdict.passed, verdict.summary


@pytest.mark.extended
def test_a_quick_neighbour_runs_in_the_scout_too(project):
    files = FILES | {"tests/test_b_log_in.py": "import shop\ndef test_log_in():\n    shop.log_in()\n"}
    made = project(files, checks=TESTS, gate="no_new_failures")
    verdict = made.run(shop("// 10", '// 10 + 0 * len(STATE["user"])'), emit=holding_the_check(made, until_closed=2))

    assert (verdict.passed, told(made)) == (True, [])


def test_a_test_never_meets_what_a_later_one_leaves(mapped):
    polluter = "\ndef test_last():\n    shop.tax = None\n"
    files = shop("// 5", "// 5 + 0") | {"tests/test_prices.py": FILES["tests/test_prices.py"] + polluter}
    verdict = mapped.run(files, emit=holding_the_check(mapped, until_closed=1))
    assert (verdict.passed, told(mapped)) == (True, [])


def test_a_check_that_cannot_be_tried_again_after_its_time_out_has_failed(plain):
    services = {"db": {"run": "mkdir /tmp/db && touch /tmp/up && sleep 600", "ready": "rm /tmp/up"}}
    checks = {"first": {"run": "sleep 600", "timeout": 0.3, "retries": 1}, "second": {"run": "true"}}
    verdict = plain.run({"a.txt": "b\n"}, checks=checks, services=services)
    assert (verdict.passed, statuses(verdict)) == (False, {"first": "timed_out", "second": "stopped"})


def test_coverage_cannot_take_the_plugin_for_a_file_of_the_project(mapped):
    conftest = """\
import sys
files = set()
sys.settrace(lambda frame, *_: files.update([frame.f_code.co_filename, frame.f_globals.get("__file__") or ""]))
def pytest_unconfigure():
    print("TRACED", sorted(file for file in files if "patchkiln_pytest" in file or file == "<patchkiln>"))
"""
    assert "TRACED ['<patchkiln>']" in mapped.run({"conftest.py": conftest}).checks[0].log


def test_a_break_that_the_map_cannot_see_is_still_found(mapped):
    verdict = mapped.run({"conftest.py": "import shop\nshop.discount = abs\n"})
    assert failed(verdict) == {"tests/test_prices.py::test_discount"}


@pytest.mark.extended
def test_the_tests_that_failed_last_time_run_first(project):
    rates = "import pathlib\ndef test_rate():\n    assert pathlib.Path('vat').read_text() == '20'\n"
    made = project(FILES | {"vat": "20", "tests/test_rates.py": rates}, checks=TESTS, gate="no_new_failures")
    assert failed(made.run({"vat": "21"})) == {"tests/test_rates.py::test_rate"}
    assert failed(made.run({"vat": "22"} | HANG)) == {"tests/test_rates.py::test_rate"}


def test_an_old_failure_stops_nothing(project):
    files = FILES | {"tests/test_0_old.py": "import shop\ndef test_old():\n    assert not shop.tax(10)\n"}
    made = project(files, checks=TESTS, gate="no_new_failures", grace_period=0)
    verdict = made.run(shop("// 5", "// 5 + 0"))

    assert (verdict.passed, told(made)) == (True, [])
    assert verdict.checks[0].already_failing == ["tests/test_0_old.py::test_old"]


@pytest.mark.extended
def test_a_test_that_has_come_to_fail_on_the_parent_too_stops_nothing(project):
    dated = "import pathlib\ndef test_date():\n    assert pathlib.Path('/kiln/weather').read_text() == 'dry'\n"
    files = FILES | {"tests/test_0_date.py": dated}
    made = project(files, checks=TESTS, gate="no_new_failures", grace_period=0)
    made.backend.weather = ["dry"]
    assert made.run({"README": "1"}).passed
    made.backend.weather = ["wet"]
    verdict = made.run({"README": "2"})

    assert verdict.passed, verdict.summary
    assert verdict.checks[0].already_failing == ["tests/test_0_date.py::test_date"]


@pytest.mark.parametrize("check", [{"run": PYTEST, "report": "junit"}, {"run": "true && A=b pytest -q && false"}])
def test_with_no_map_the_check_stops_after_its_first_failure(project, check):
    made = project(FILES | {"conftest.py": ""}, checks={"tests": check}, grace_period=0)
    verdict = made.run({"tests/test_0.py": "def test_first():\n    assert 1 == 2\n"} | HANG)
    assert (verdict.reason, failed(verdict)) == ("checks_failed", {"tests/test_0.py::test_first"})


@pytest.mark.parametrize("check", [{"run": f"{PYTEST} || {PYTEST}"}, {"run": PYTEST, "retries": 1}])
def test_a_failure_that_may_be_tried_again_stops_nothing(project, check):
    flaky = "import os\ndef test_flaky():\n    assert os.path.exists('/tmp/again') or os.mkdir('/tmp/again')\n"
    made = project(FILES, checks={"tests": check | {"report": "junit"}}, grace_period=0)
    assert made.run({"tests/test_0.py": flaky}).passed


@pytest.mark.parametrize("parallel", [True, False])
def test_other_checks_get_the_grace_period_and_are_then_stopped(plain, parallel):
    checks = {
        "lint": {"run": "echo 'pkg/one.py:1: error: bad'; exit 1", "report": "log"},
        "quick": {"run": "true"},
        "endless": {"run": "echo begun; sleep 600"},
        "last": {"run": "sleep 600"},
    }
    verdict = plain.run({"a.txt": "b\n"}, checks=checks, parallel=parallel, grace_period=3)

    assert statuses(verdict) == {"lint": "failed", "quick": "passed", "endless": "stopped", "last": "stopped"}
    assert "Passed: quick.\nStopped once the batch had failed, so they may fail too: endless, last." in verdict.summary
    assert verdict.checks[2].log == "begun\n\n[Stopped, since the batch had failed]\n"
    assert ("Not started" in verdict.checks[3].log) != parallel
    assert {event.data["name"]: event.data["status"] for event in plain.events if event.type == "check"} == statuses(
        verdict
    )
    assert not plain.cache  # nothing has shown that `quick` left the tracked files alone


def test_an_old_finding_stops_nothing_and_an_endless_grace_period_stops_nothing(plain):
    checks = {"lint": {"run": "echo 'pkg/one.py:1: error: bad'; exit 1", "report": "log"}, "slow": {"run": "sleep 0.3"}}
    assert plain.run({"a.txt": "b\n"}, checks=checks, gate="no_new_failures", grace_period=0).passed
    assert statuses(plain.run({"a.txt": "b\n"}, checks=checks, grace_period=float("inf")))["slow"] == "passed"


@pytest.mark.extended
def test_a_worker_makes_the_map_in_the_background_from_the_tip_alone(project):
    made = project(FILES, background=True, checks=TESTS)
    assert made.run({"tests/test_unlanded.py": "def test_unlanded(): pass\n"}).passed
    made.service.mapper.settle()

    assert all("unlanded" not in path.read_text() for path in (made.data_dir / "suites").iterdir())
    assert failed(made.run(BREAK_TAX | HANG)) == {"tests/test_prices.py::test_tax[20]"}


def test_extra_arguments_go_to_the_tests_alone_unless_checks_are_named(project):
    made = project(FILES, checks={"lint": {"run": "echo lint"}, **TESTS})
    verdict = made.run({"README": ""}, extra_args=["-k", "discount"])
    assert (verdict.checks[0].log, "1 passed, 4 deselected" in verdict.checks[1].log) == ("lint\n", True)
    assert made.run({"README": ""}, only=["lint"], extra_args=["a b"]).checks[0].log == "lint a b\n"
