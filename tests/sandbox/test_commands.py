"""Running commands, on every backend."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from patchkiln_sandbox.api import Command, SandboxError
from tests.sandbox.support import run, sh
from tests.support import until

SLEEPERS = "cat /proc/[0-9]*/comm 2>/dev/null | grep -c sleep"


def test_status_and_output_are_the_commands(sandbox):
    outcome = run(sandbox, r"echo out; echo err >&2; printf 'a\0\377'; echo named >/dev/stderr; exit 42")
    assert (outcome.ending, outcome.exit_code, outcome.log) == ("exited", 42, "out\nerr\na\0\ufffdnamed\n")
    assert run(sandbox, "if then (").exit_code == 2
    assert run(sandbox, "no-such-program").exit_code == 127
    assert not run(sandbox, "true", cwd="repo/missing").ok
    assert sandbox.run([]) == []


def test_a_command_starts_clean(sandbox):
    assert sh(sandbox, "readlink /proc/self/fd/0; cat") == "/dev/null"
    assert sh(sandbox, "ls /proc/self/fd").split() == ["0", "1", "2", "3"]  # 3 is the listing's own
    ignored = int(sh(sandbox, "grep SigIgn /proc/self/status").split()[1], 16)
    assert ignored & (1 << 31) - 1 == 0  # the next two are the C library's, which leaves them ignored below `make`


def test_settings_stay_text_and_last_for_one_command(sandbox):
    text = 'it\'s "$(echo no)" `no` \\n\n* é'
    assert sh(sandbox, 'printf %s "$TEXT"', env={"TEXT": text}) == text
    assert sh(sandbox, "tool; pwd", cwd="repo/a", path=("/kiln/repo",)) == "tool ran\n/kiln/repo/a"
    assert sh(sandbox, 'echo "[$TEXT]"; pwd; command -v tool || true') == "[]\n/kiln/repo"


def test_long_output_keeps_its_head_and_tail(open_sandbox):
    live = []
    log = sh(open_sandbox(output_bytes=1000), "seq 200000", on_output=live.append)
    assert log.startswith("1\n2\n")
    assert log.endswith("199999\n200000")
    assert "1,287,895 bytes cut" in log
    assert len(log) < 1100
    assert len(b"".join(live)) == 1000


def test_a_background_child_does_not_delay_the_end_and_orphans_are_reaped(sandbox):
    outcomes = sandbox.run([Command("sleep 600 & echo done", timeout=30)] * 2)
    assert [(outcome.ok, outcome.log) for outcome in outcomes] == [(True, "done\n")] * 2
    reaped = "sleep 0.1; pid=$(sleep 0.1 >/dev/null & echo $!); while [ -e /proc/$pid ]; do sleep 0.02; done"
    sh(sandbox, reaped)
    assert sandbox.run([Command("true"), Command(reaped, timeout=30)])[1].ok


def test_commands_run_side_by_side_with_their_own_logs(sandbox):
    meet = "echo {0}; touch /tmp/{0}; until [ -e /tmp/{1} ]; do sleep 0.01; done; exit {2}"
    outcomes = sandbox.run([Command(meet.format("a", "b", 1), timeout=30), Command(meet.format("b", "a", 2))])
    assert [(outcome.log, outcome.exit_code) for outcome in outcomes] == [("a\n", 1), ("b\n", 2)]


def test_a_time_out_kills_everything_and_keeps_the_files(sandbox):
    outcome = run(sandbox, "trap '' TERM; echo kept >note; setsid sleep 600 & echo begun; sleep 600", timeout=0.5)
    assert (outcome.ending, outcome.exit_code, outcome.log.split()[0]) == ("timed_out", None, "begun")
    until(lambda: run(sandbox, SLEEPERS).log == "0\n")
    assert sandbox.read(["repo/note"], 10)["repo/note"][1] == b"kept\n"


@pytest.mark.parametrize("script", ["yes", "kill -9 -1; sleep 600", "kill -STOP -1; kill -STOP $$"])
def test_a_time_out_cannot_be_dodged(sandbox, script):
    assert run(sandbox, script, timeout=0.3).ending == "timed_out"
    assert sh(sandbox, "echo well") == "well"


def test_a_time_out_aborts_the_commands_beside_it(sandbox):
    slow, late = Command("sleep 600"), Command("sleep 600", timeout=0.3)
    assert [outcome.ending for outcome in sandbox.run([slow, late])] == ["aborted", "timed_out"]
    assert [outcome.ending for outcome in sandbox.run([late, slow])] == ["timed_out", "aborted"]


def test_a_started_command_lives_on_with_its_own_log(sandbox):
    log = sandbox.start(Command("echo ready $WHO; mkfifo /tmp/in; cat /tmp/in; sleep 600", env={"WHO": "db"}))
    assert sh(sandbox, "until [ -p /tmp/in ]; do sleep 0.01; done; echo asked >/tmp/in") == ""
    until(lambda: log() == "ready db\nasked\n")


def test_kill_ends_a_run_from_another_thread(fresh):
    begun = threading.Event()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(run, fresh, "trap '' TERM; echo; sleep 600", on_output=lambda _: begun.set())
        assert begun.wait(30)
        fresh.kill()
        with pytest.raises(SandboxError):
            running.result(30)
    with pytest.raises(SandboxError):
        fresh.changed()
