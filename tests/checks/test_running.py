import threading

import pytest

from patchkiln.checks.checker import Checker
from patchkiln.errors import BadRequest, Fault
from patchkiln.interrupt import Interrupt, Interrupted
from patchkiln_sandbox.api import SandboxUnavailable

EDIT = {"a.txt": "b\n"}


def statuses(verdict):
    return {check.name: check.status for check in verdict.checks}


def test_checks_run_in_order_in_one_sandbox_after_the_build(plain):
    checks = {
        "first": {"run": "cat built; echo $WHO > /tmp/note; exit 3", "env": {"WHO": "check"}},
        "unconcerned": {"run": "false", "paths": ["*.rs"]},
        "second": {"run": "cat /tmp/note one.py; echo $WHO $PATCHKILN_CPUS; git diff --name-only HEAD", "cwd": "pkg"},
    }
    verdict = plain.run(EDIT, checks=checks, build=["cp a.txt built"], env={"WHO": "policy"}, limits={"cpus": 0.9})

    assert verdict.reason == "checks_failed"
    assert statuses(verdict) == {"first": "failed", "unconcerned": "skipped", "second": "passed"}
    assert [check.log for check in verdict.checks] == ["b\n", "", "check\n1\npolicy 1\na.txt\n"]
    assert (len(plain.backend.opened), verdict.sandbox) == (1, plain.backend.name)
    assert plain.stages()[-2:] == ["build", "checks"]
    assert [event.data for event in plain.events if event.type != "stage"][:2] == [
        {"check": "first", "text": "b\n"},
        {"name": "first", "status": "failed"},
    ]


def test_nothing_to_run_needs_no_backend(plain, tmp_path):
    service = Checker(lambda: pytest.fail("the backend was started"), tmp_path, background=True)
    unconcerned = plain.request(EDIT, checks={"lint": {"run": "false", "paths": ["*.rs"]}})

    assert (request := plain.request(EDIT, checks={})).gate.decide(service.check(request)).passed
    assert statuses(unconcerned.gate.decide(service.check(unconcerned))) == {"lint": "skipped"}
    assert service.fix(unconcerned) == {}
    with pytest.raises(BadRequest, match="no check is named 'tests'; the policy has: check"):
        service.check(plain.request(EDIT, only=["tests"]))
    with pytest.raises(BadRequest, match="NUL"):
        service.check(plain.request(EDIT, extra_args=["a\0"]))


def test_a_missing_engine_is_a_lasting_fault(plain, tmp_path):
    def no_engine():
        raise SandboxUnavailable("start the engine")

    with pytest.raises(Fault, match="start the engine") as raised:
        Checker(no_engine, tmp_path, background=False).check(plain.request(EDIT))
    assert raised.value.lasting


def test_a_failed_build_rejects_the_batch_with_its_log(plain):
    verdict = plain.run(EDIT, build=["echo no such type; exit 2"])

    assert (verdict.reason, statuses(verdict)) == ("checks_failed", {"build": "failed"})
    assert "no such type" in verdict.summary


def test_extra_arguments_stay_text_and_are_never_remembered(plain):
    arguments = ["a b", "$(touch x)", "it's", "; false"]

    assert plain.shows(EDIT, "printf '[%s]'\n", extra_args=arguments) == "[a b][$(touch x)][it's][; false]"
    assert not plain.cache


@pytest.mark.extended
def test_the_changed_list_holds_ten_thousand_paths_and_odd_names(plain):
    odd = ["-rf", "@args", "it's $HOME *.txt", "naïve ☃.txt"]
    files = dict.fromkeys(odd + [f"many/{'n' * 20}{n}" for n in range(10_000)], "") | {"a.txt": None}
    checks = {
        "all": {"run": 'xargs -d "\\n" ls < "$PATCHKILN_CHANGED" | wc -l; grep -v ^many "$PATCHKILN_CHANGED"'},
        "some": {"run": 'cat "$PATCHKILN_CHANGED"', "cwd": "many", "paths": ["*n7", "-rf"]},
    }
    everything, some = plain.run(files, checks=checks).checks

    assert everything.log.splitlines() == ["10004", "./-rf", "./@args", *odd[2:]]
    assert some.log.splitlines() == ["../-rf", f"{'n' * 20}7"]


def test_a_pass_on_retry_is_flaky_and_each_try_has_a_fresh_report(plain):
    report = "<testsuite><testcase name='t'/></testsuite>"
    checks = {
        "flaky": {"run": "test -e /tmp/once || ! touch /tmp/once", "retries": 2},
        "stale": {
            "run": f"echo >> /tmp/tries; wc -l < /tmp/tries; test -e /tmp/twice && exit; touch /tmp/twice;"
            f'echo "{report}" > $PATCHKILN_REPORT; false',
            "report": "junit",
            "retries": 2,
        },
    }
    flaky, stale = plain.run(EDIT, checks=checks).checks

    assert (flaky.status, flaky.flaky) == ("passed", True)
    assert (stale.status, stale.flaky, stale.log) == ("failed", False, "3\n")


def test_parallel_checks_run_side_by_side(plain):
    def meet(mine, other):
        return {"run": f"touch /tmp/{mine}; until test -e /tmp/{other}; do sleep 0.01; done", "timeout": 60}

    assert plain.run(EDIT, checks={"a": meet("a", "b"), "b": meet("b", "a")}, parallel=True).passed


def test_a_time_out_costs_neither_the_check_beside_it_nor_the_services(plain):
    services = {"db": {"run": "echo >> /tmp/starts; sleep 600", "ready": "test -e /tmp/starts"}}
    checks = {
        "hangs": {"run": "sleep 600", "timeout": 0.3},
        "beside": {"run": "until test $(wc -l < /tmp/starts) = 2; do sleep 0.01; done", "timeout": 60},
    }
    verdict = plain.run(EDIT, checks=checks, services=services, parallel=True)

    assert statuses(verdict) == {"hangs": "timed_out", "beside": "passed"}


def test_a_service_that_cannot_start_twice_does_not_hide_a_time_out(plain):
    services = {"db": {"run": "mkdir /tmp/db && sleep 600", "ready": "mkdir /tmp/db/asked"}}
    checks = {"hangs": {"run": "sleep 600", "timeout": 0.1}, "later": {"run": "true"}}
    verdict = plain.run(EDIT, checks=checks, services=services)

    assert (verdict.reason, statuses(verdict)) == ("checks_failed", {"hangs": "timed_out", "later": "stopped"})


def test_a_service_answers_on_loopback(plain):
    fetch = "python3 -c \"import urllib.request as u; print(u.urlopen('http://localhost:8123/a.txt').read())\""
    services = {"web": {"run": "python3 -m http.server -b 127.0.0.1 $PORT", "ready": fetch, "env": {"PORT": "8123"}}}

    assert plain.shows(EDIT, fetch, services=services) == "b'b\\n'\n"


@pytest.mark.parametrize(
    ("service", "message"),
    [
        ({"run": "echo disk is bad; exit 4", "ready": "false"}, "(?s)service db failed.*disk is bad"),
        ({"run": "sleep 600", "ready": "echo still down; false", "timeout": 0.2}, "(?s)not ready.*still down"),
    ],
)
def test_a_failed_service_is_not_blamed_on_the_batch(plain, service, message):
    with pytest.raises(Fault, match=message):
        plain.run(EDIT, services={"db": service})


def test_exec_shows_what_it_would_not_keep(plain):
    verdict = plain.service.execute(plain.request(EDIT), "cat a.txt; echo c > a.txt; exit 5", 60)
    [result] = verdict.checks

    assert (result.name, result.exit_code, verdict.passed) == ("exec", 5, False)
    assert result.log.startswith("b\n")
    assert "-b\n+c" in result.log


def interrupted_on_output(project, **options):
    interrupt = Interrupt()

    def emit(event):
        if event.type == "log":
            threading.Thread(target=interrupt.set).start()

    with pytest.raises(Interrupted):
        project.run(EDIT, interrupt=interrupt, emit=emit, **options)


def test_an_interrupt_ends_a_check(plain):
    interrupted_on_output(plain, check="echo started; sleep 600")


def test_an_interrupt_ends_a_layer_and_keeps_nothing(project):
    shop = project(prepare=["echo started; sleep 600"])
    interrupted_on_output(shop)

    assert not shop.backend.has_layer(shop.backend.built[-1])


@pytest.mark.parametrize(
    "service",
    [
        {"run": "grep -q a a.txt && touch /tmp/up && sleep 600", "ready": "test -e /tmp/up"},
        {"run": "sleep 600", "ready": "grep -q a a.txt", "timeout": 0.2},
    ],
    ids=["dies", "never ready"],
)
def test_a_batch_that_breaks_a_service_is_told_so(plain, service):
    verdict = plain.run(EDIT, services={"db": service})

    assert verdict.reason == "checks_failed"
    assert "sending the same batch again will not help.\nservice db" in verdict.summary


FORKS = "python3 -c 'import os, time\nwhile os.fork(): pass\ntime.sleep(600)'"


@pytest.mark.parametrize(
    ("policy", "told"),
    [
        ({"check": "sleep 600", "limits": {"timeout": 0.5}}, "0.5 s (limits.timeout)"),
        ({"checks": {"unit": {"run": "sleep 600", "timeout": 0.5}}}, "0.5 s (checks.unit.timeout)"),
        ({"check": "yes >/var/tmp/y", "limits": {"disk": "8MiB"}}, "8 MiB (limits.disk)"),
        ({"build": ["yes >out"], "limits": {"disk": "8MiB"}}, "8 MiB (limits.disk)"),
        ({"check": FORKS, "limits": {"processes": 30}}, "30 processes and threads (limits.processes)"),
        (
            {
                "checks": {"slow": {"run": "read -r _ <fifo"}, "forks": {"run": FORKS}},
                "build": ["mkfifo fifo"],
                "parallel": True,
                "limits": {"processes": 30},
            },
            "(limits.processes)",
        ),
        (
            {
                "build": ["head -c 80M /dev/zero >out"],
                "check": "python3 -c \"b'x' * (80 << 20)\"",
                "limits": {"memory": "128MiB"},
            },
            "128 MiB (limits.memory). Files that were written, such as build output, took 80",
        ),
    ],
    ids=["time", "own time", "disk", "disk in build", "processes", "processes side by side", "memory"],
)
def test_the_answer_names_the_limit_that_ended_a_check(plain, policy, told):
    verdict = plain.run({"a.txt": "b\n"}, **policy)
    assert verdict.reason == "checks_failed"
    assert told in verdict.summary
    assert any(told in (check.limit or "") for check in verdict.checks)


def test_an_ordinary_failure_names_no_limit(plain):
    verdict = plain.run({"a.txt": "b\n"}, "echo MemoryError; exit 1")
    assert (verdict.checks[0].limit, "limits." in verdict.summary) == (None, False)
