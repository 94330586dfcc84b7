"""One suite in several sandboxes: every test runs exactly once, whatever the map knows and whichever slot is lost."""

import dataclasses
import random
import threading
from collections import Counter
from importlib import metadata
from types import SimpleNamespace

import pytest

from patchkiln.checks.pytest.inbox import Inbox
from patchkiln.checks.pytest.maps import SuiteMap
from patchkiln.checks.pytest.orders import file_of
from patchkiln.checks.pytest.shards import split
from patchkiln.checks.tasks import Tasks
from patchkiln.checks.watch import Watch
from patchkiln.errors import Fault
from patchkiln_sandbox.api import DiskFull
from tests.checks.suites import EVERY_TEST, FILES, PYTEST, failed, shop

INDEPENDENT = FILES | {
    "tests/test_users.py": "import shop\n\ndef test_user():\n    shop.log_in()\n    assert shop.user()\n",
    "tests/test_a_slow.py": "import time\ndef test_slow(): time.sleep(0.2)\ndef test_slow_too(): time.sleep(0.2)\n",
}
ALL = sorted({*EVERY_TEST, "tests/test_a_slow.py::test_slow_too"})


class Slots:
    """Runs each shard through `run_shard`, as another slot does, after losing the first few."""

    def __init__(self, project, idle, lose=0):
        self.project, self.free, self.lose, self.served, self.request = project, idle, lose, 0, None

    def idle(self):
        return self.free

    def run(self, shard, receive, interrupt):
        if self.lose:
            self.lose -= 1
            return False
        request = dataclasses.replace(self.request, other_slots=None, interrupt=interrupt)
        self.project.service.run_shard(request, shard, receive)
        self.served += 1
        return True


def run(project, files, shards=3, idle=2, lose=0, command=PYTEST, **options):
    slots = Slots(project, idle, lose)
    checks = {"tests": {"run": command, "report": "junit", "shards": shards}}
    slots.request = project.request(files, checks=checks, other_slots=slots, **options)
    found = project.service.check(slots.request)
    return slots.request.gate.decide(found), found.runs[0].report, slots.served


@pytest.mark.parametrize("gate", ["no_new_failures", "all_pass"], ids=["with a map", "without"])
def test_every_test_runs_once_also_those_that_are_new(project, gate):
    new = {
        "tests/test_new.py": "def test_new(): pass\n",
        "tests/test_a_slow.py": INDEPENDENT["tests/test_a_slow.py"]
        + "\nclass TestMore:\n    def test_it(self): pass\n",
    }
    verdict, report, served = run(project(INDEPENDENT, gate=gate), new)

    assert (verdict.passed, served) == (True, 2), verdict.summary
    assert sorted(report.passed) == sorted(
        [*ALL, "tests/test_new.py::test_new", "tests/test_a_slow.py::TestMore::test_it"]
    )
    assert "[shard 3 of 3]" in verdict.checks[0].log


@pytest.mark.extended
def test_a_lost_shard_runs_again_and_with_no_idle_slot_the_suite_runs_whole(project):
    made = project(INDEPENDENT)
    for options, elsewhere in ({"lose": 1}, 1), ({"lose": 2}, 0), ({"idle": 0}, 0):
        verdict, report, served = run(made, {"README": ""}, shards=2, **options)
        assert (verdict.passed, sorted(report.passed), served) == (True, ALL, elsewhere)
        assert ("[shard 2 of 2]" in verdict.checks[0].log) == ("lose" in options)


@pytest.mark.extended
def test_a_failure_a_removed_test_or_an_early_exit_in_any_shard_rejects(project):
    made = project(INDEPENDENT, gate="no_new_failures", grace_period=float("inf"))
    assert failed(run(made, shop("// 10", "// 9"))[0]) == {"tests/test_prices.py::test_discount"}
    assert run(made, {"tests/test_users.py": None})[0].checks[0].vanished == ["tests/test_users.py::test_user"]

    leaving = "import pytest\ndef test_exit():\n    pytest.exit('enough', 0)\ndef test_never(): pass\n"
    assert not run(made, {"tests/test_z.py": leaving}, gate="all_pass")[0].passed


COVERED = f"{PYTEST} -p pytest_cov.plugin --cov=shop --cov-fail-under=100"


def with_pytest_cov(project):
    plugin = {
        f"vendor/{file}": file.locate().read_text()
        for name in ("coverage", "pytest-cov")
        for file in metadata.files(name)
        if file.suffix == ".py"
    }
    env = {"PYTHONPATH": "/kiln/repo/vendor", "COVERAGE_CORE": "pytrace"}
    return project(INDEPENDENT | plugin, gate="no_new_failures", env=env)


@pytest.mark.extended
def test_a_required_level_of_coverage_is_judged_over_all_the_shards(project):
    made = with_pytest_cov(project)
    slow_last = "import time\ndef test_last(): time.sleep(0.5)\n"

    verdict, report, served = run(made, {"tests/test_z.py": slow_last}, command=COVERED)
    assert (verdict.passed, served, len(report.passed)) == (True, 2, len(ALL) + 1), verdict.summary
    assert verdict.checks[0].log.count("Total coverage: 100.00%") == 1

    verdict, _, _ = run(made, shop("def user", "def unused():\n    return 1\n\n\ndef user"), command=COVERED, lose=1)
    assert not verdict.passed
    assert "Required test coverage of 100% not reached" in verdict.checks[0].log


@pytest.mark.slow
def test_a_shard_that_is_late_does_not_time_the_batch_out(project):
    made, first_has_ended = with_pytest_cov(project), threading.Event()
    slots, finished = Slots(made, idle=1), Watch.finished
    slots.run = lambda *order: first_has_ended.wait(120) and Slots.run(slots, *order)
    checks = {"tests": {"run": COVERED, "report": "junit", "shards": 2, "timeout": 20}}
    slots.request = made.request({"README": ""}, checks=checks, other_slots=slots, gate="all_pass")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Fault, match="waited for the others") as raised:
        patch.setattr(Watch, "finished", lambda *args: (finished(*args), first_has_ended.set()))
        made.service.check(slots.request)
    assert not raised.value.lasting


def test_a_write_to_the_first_shard_that_fails_is_no_fault_until_that_shard_waits():
    written = []

    def write_beside(tar, removed):
        written.append(tar.getvalue())
        raise DiskFull("The tests have filled the disk.")

    with Tasks() as tasks:
        inbox = Inbox("tests", tasks)
        inbox.sandbox = SimpleNamespace(write_beside=write_beside)
        inbox.set_paused(True)
        inbox.add_coverage(1, b"data")
        inbox.send()
        tasks.wait(60)

        inbox.is_awaited = True
        inbox.send()
        with pytest.raises(DiskFull):
            tasks.wait(60)
    assert b"coverage-1" not in written[0]
    assert [name in written[1] for name in (b"coverage-1", b"ended-1", b"pause")] == [True, True, False]


def test_a_test_that_a_plugin_runs_again_counts_once(project):
    conftest = "def pytest_runtest_teardown(item): item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=0)"
    assert run(project(INDEPENDENT | {"conftest.py": conftest}), {"README": ""})[0].passed


def test_a_command_that_goes_on_after_pytest_is_not_split(project):
    verdict, _, served = run(project(FILES), {"README": ""}, command=f"{PYTEST} && echo after")
    assert (verdict.passed, served) == (True, 0)


@pytest.mark.parametrize("seed", range(30))
def test_a_split_gives_each_known_test_a_shard_that_collects_it_and_is_even(seed):
    rng = random.Random(seed)
    files = [f"tests/test_{number}.py" for number in range(rng.randint(1, 12))]
    tests = [
        (f"{file}::test_{n}", rng.random(), rng.randint(1, 9)) for file in files for n in range(rng.randint(1, 80))
    ]
    suite, count = SuiteMap(tests=tests, collecting=dict.fromkeys(files, 0.0)), rng.randint(2, 5)
    shard, loads = split(suite, count)[0], Counter()
    for name, seconds, _ in tests:
        owner = shard.functions.get(name, shard.files[file_of(name)][0])
        assert owner in shard.files[file_of(name)]
        loads[owner] += seconds
    assert max(loads.values()) <= 1.07 * suite.seconds / count + 1


def test_tests_move_to_make_up_for_a_function_that_is_too_slow_to_divide():
    seconds = {"a.py::test": 1, "b.py::test": 2, "c.py::test": 1, "d.py::test_slow": 5, "d.py::test_next": 3}
    shard = split(SuiteMap(tests=[(name, time, 1) for name, time in seconds.items()]), 2)[0]

    owners = {name: shard.functions.get(name, shard.files[file_of(name)][0]) for name in seconds}
    assert sorted(sum(time for name, time in seconds.items() if owners[name] == one) for one in (0, 1)) == [6, 6]
