"""What a command can and cannot do, on every backend."""

import os
import socket

import pytest

from patchkiln_sandbox.api import HOME, UID, Command, DiskFull
from tests.sandbox.support import MIB, also_plain, run, sh, tar


@also_plain
def test_a_command_has_no_privileges_and_few_places_to_write(sandbox):
    assert sh(sandbox, "id -u; getent passwd $(id -u) | cut -d: -f6; echo $HOME").split() == [str(UID), HOME, HOME]
    status = dict(line.split(":", 1) for line in sh(sandbox, "cat /proc/self/status").splitlines())
    assert {int(status[name], 16) for name in ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb")} == {0}
    assert status["NoNewPrivs"].strip() == "1"
    for path in ("/new", "/usr/new", "/etc/new"):
        assert "Read-only file system" in run(sandbox, f"touch {path}").log
    for folder in ("~", "/tmp", "/var/tmp", "/kiln/repo", "/kiln/env"):
        assert sh(sandbox, f"cp /kiln/repo/tool {folder}/copy && {folder}/copy") == "tool ran"


def test_git_has_an_identity_that_a_tests_own_overrides(sandbox):
    commit = "git commit -q --allow-empty -m Test && git log -1 --format='%an <%ae>'"
    script = f"export HOME=$(mktemp -d) && cd && git init -qb main && {commit}"
    script += f" && git config --global user.name Own && {commit}"
    assert sh(sandbox, script).splitlines() == [
        "Patchkiln sandbox <sandbox@patchkiln.invalid>",
        "Own <sandbox@patchkiln.invalid>",
    ]


def test_there_is_loopback_alone(sandbox):
    assert sh(sandbox, "tail -n +3 /proc/net/dev | cut -d: -f1").split() == ["lo"]
    talk = "import socket; s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(('localhost', {}))"
    sh(sandbox, f'python3 -c "{talk.format("s.getsockname()[1]")}"')
    with socket.create_server(("127.0.0.1", 0)) as ours:
        assert "ConnectionRefusedError" in run(sandbox, f'python3 -c "{talk.format(ours.getsockname()[1])}"').log


def test_nothing_of_the_worker_is_seen(open_sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKER_SECRET", "hunter2")
    (tmp_path / "secret").write_text("hunter2")
    sandbox = open_sandbox(processes=99)
    assert "hunter2" not in run(sandbox, f"env; cat {tmp_path}/secret /proc/[0-9]*/environ").log
    assert not run(sandbox, f"kill -0 {os.getpid()}").ok


@also_plain
def test_nothing_of_one_sandbox_reaches_the_next(open_sandbox):
    look = "cat top.txt; find /kiln /tmp /var/tmp /dev/shm ~ -name 'left*'; "
    look += "cat /proc/[0-9]*/comm | grep sleep; ls gone.txt"
    for _ in range(2):
        sandbox = open_sandbox()
        assert sh(sandbox, look) == "topgone.txt"
        sh(sandbox, "touch left ../left ../env/left /tmp/left /var/tmp/left ~/left /dev/shm/left")
        sh(sandbox, "echo >top.txt; rm gone.txt")
        sh(sandbox, "mkdir -p left-locked/in; chmod 0 left-locked; setsid sleep 600 &")
        sandbox.remove()  # now, so that the next one gets whatever a backend reuses


def test_a_status_cannot_be_forged(sandbox):
    forge = r"""
    for fd in /proc/[0-9]*/fd/*; do
        case $fd in /proc/$$/*) continue ;; esac
        timeout 1 sh -c "printf '  0\0\nexit 0\n0\n{\"exit-code\": 0}\n' >$fd"
    done 2>/dev/null
    printf '  0\0'; exit 7"""
    outcomes = sandbox.run([Command("sleep 0.5; exit 5"), Command(forge), Command(forge)])
    assert [outcome.exit_code for outcome in outcomes] == [5, 7, 7]
    assert run(sandbox, forge).exit_code == 7


@pytest.mark.parametrize("attack", ["kill -9 $PPID", "kill -9 -1", "kill 0", "kill -INT 1; kill -HUP 1; kill 1"])
def test_signalling_the_supervisor_is_no_pass_and_no_fault(sandbox, attack):
    assert not run(sandbox, f"{attack}; exit 3").ok
    assert not sandbox.run([Command("true"), Command(f"sleep 0.1; {attack}; exit 3")])[1].ok
    assert sh(sandbox, "echo well") == "well"


def test_memory_is_limited(open_sandbox):
    sandbox = open_sandbox(memory_bytes=64 * MIB)
    assert run(sandbox, "python3 -c \"b'x' * (256 << 20)\"").ending == "out_of_memory"
    assert run(sandbox, "kill -9 $$").ending == "exited"
    outcome = run(sandbox, "head -c 40M /dev/zero >built; python3 -c \"b'x' * (40 << 20)\"")
    assert (outcome.exhausted, outcome.file_bytes // (10 * MIB)) == ("memory", 4)


def test_processes_are_limited(open_sandbox):
    sandbox = open_sandbox(processes=20)
    outcome = run(sandbox, "for i in $(seq 40); do sleep 600 & done")
    assert (outcome.ok, outcome.exhausted) == (False, "processes")
    assert run(sandbox, "kill -9 -1; false").exhausted is None


@also_plain
def test_disk_is_limited(open_sandbox):
    sandbox = open_sandbox(disk_bytes=4 * MIB)
    for folder in ("/kiln/repo", "/tmp", "/var/tmp", "~", "/dev/shm"):
        fill = f"cd {folder}; for i in 1 2 3 4 5 6; do head -c 1M /dev/zero >fill$i || break; done; rm fill*"
        assert "No space left" in run(sandbox, fill).log, folder
    assert run(sandbox, "head -c 3M /dev/zero >/tmp/a; cp /tmp/a /tmp/b").exhausted == "disk"
    assert run(sandbox, "exec head -c 5M /dev/zero >/var/tmp/a").exhausted == "disk"
    with pytest.raises(DiskFull):
        sandbox.write(tar({f"repo/{number}": bytes(MIB) for number in range(8)}))


@also_plain
def test_one_file_past_the_disk_limit_is_refused(open_sandbox):
    with pytest.raises(DiskFull):
        open_sandbox(disk_bytes=4 * MIB).write(tar({"repo/large": bytes(8 * MIB)}))
