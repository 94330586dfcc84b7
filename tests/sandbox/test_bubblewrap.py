"""What is particular to bubblewrap. The other files here hold it to the contract of every backend."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from patchkiln_sandbox.api import Egress, Limits, SandboxUnavailable, Spec
from patchkiln_sandbox.bubblewrap.backend import BubblewrapBackend
from patchkiln_sandbox.bubblewrap.container import architecture, writable_cgroups
from patchkiln_sandbox.bubblewrap.launcher import SYSTEM
from tests.sandbox.conftest import temporary_bubblewrap
from tests.sandbox.support import BASE_FILES, MIB, covers, run, sh, tar
from tests.support import until

NOBODY = 65534
OWNER = """
import sys, time
from pathlib import Path
from patchkiln_sandbox.api import Command, Spec
from patchkiln_sandbox.bubblewrap.backend import BubblewrapBackend

sandbox = BubblewrapBackend(Path(sys.argv[1])).open(Spec(""))
# With the supervisor's watcher gone, nothing inside can notice that the owner has died.
script = "sleep 0.1; kill -9 -1; readlink /proc/self/ns/pid; sleep 600"
sandbox.run([Command(script, on_output=lambda text: print(text.decode(), end="", flush=True))])
"""
UNPRIVILEGED = f"""
import ctypes, os, sys
from contextlib import closing
from pathlib import Path
from patchkiln_sandbox.api import Command, Limits, Spec
from patchkiln_sandbox.bubblewrap.backend import BubblewrapBackend

if os.geteuid() == 0:  # after the imports, which that user may be unable to read
    os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as it would be had we started as that user
os.umask(0o077)
with closing(BubblewrapBackend(Path(sys.argv[1]))) as backend:
    build = Command("mkdir -p cache/in; echo kept >cache/in/file; chmod -R a-w cache")
    backend.build_layer("base", Spec(""), lambda sandbox: sandbox.run([build]))
    with closing(backend.open(Spec("", ("base",), Limits(memory_bytes=64 << 20)))) as sandbox:
        scripts = ["id -un", "cat cache/in/file", "grep CapEff /proc/self/status | cut -f2", "ls /proc/1/fd"]
        for outcome in sandbox.run([Command(script) for script in scripts]):
            print(outcome.log.strip() if outcome.ok else "refused")
        print(sandbox.run([Command("head -c 200M /dev/zero | tail")])[0].ok)
        with sandbox.terminal(Command("stty size </dev/tty >/dev/stdout"), 24, 80) as terminal:
            print(b"".join(terminal.output()).decode())
    backend.drop_layer("base")
"""


@pytest.fixture(scope="module")
def bubblewrap(tmp_path_factory):
    with temporary_bubblewrap(tmp_path_factory.mktemp("data")) as backend:
        yield backend


@pytest.fixture
def empty_sandbox(bubblewrap):
    with closing(bubblewrap.open(Spec(bubblewrap.pin(None)))) as sandbox:
        yield sandbox


def test_only_system_folders_are_seen(empty_sandbox):
    made = {"dev", "etc", "home", "kiln", "proc", "sys", "tmp", "var"}
    assert set(sh(empty_sandbox, "ls /").split()) <= {*SYSTEM, *made}
    assert sh(empty_sandbox, "find /var").split() == ["/var", "/var/tmp"]
    assert sh(empty_sandbox, "ls /home; find /tmp /usr/src /usr/local/etc -mindepth 1 2>/dev/null; true") == "kiln"
    for path in ("/etc/shadow", "/etc/ssh", "/etc/ssl/private", "/etc/environment", "/etc/resolv.conf"):
        assert not run(empty_sandbox, f"test -e {path}").ok
    assert sh(empty_sandbox, "cut -d: -f1 /etc/passwd").split() == ["root", "kiln"]


def test_the_upper_layer_cannot_be_tidied_from_inside(empty_sandbox):
    run(empty_sandbox, "echo >new; rm /.patchkiln/scratch/upper/repo/new")
    assert covers(empty_sandbox.changed(), "repo/new")


def test_keyrings_and_vsock_are_refused(empty_sandbox):
    keyctl = architecture().refused[2]
    no_such_operation = f"import ctypes; ctypes.CDLL(None, use_errno=True).syscall({keyctl}, -1)"
    assert sh(empty_sandbox, f"python3 -c '{no_such_operation}; print(ctypes.get_errno())'") == "1"
    assert "PermissionError" in run(empty_sandbox, "python3 -c 'import socket; socket.socket(socket.AF_VSOCK)'").log


def test_a_plain_copy_serves_where_there_is_no_overlay(tmp_path):
    with temporary_bubblewrap(tmp_path, copy_on_write=False) as backend:
        assert ("Copy-on-write", True, "in use") not in backend.diagnose()
        backend.build_layer("base", Spec(""), lambda sandbox: sandbox.write(tar(BASE_FILES)))
        backend.build_layer("more", Spec("", ("base",)), lambda sandbox: sh(sandbox, "rm gone.txt; echo 1 >../env/x"))
        for _ in range(2):
            with closing(backend.open(Spec("", ("base", "more"), Limits(disk_bytes=MIB)))) as sandbox:
                assert sh(sandbox, "! test -e gone.txt && cat top.txt ../env/x && ./tool") == "top1\ntool ran"
                sh(sandbox, "echo spoilt >top.txt")
                assert covers(sandbox.changed(), "repo/top.txt")
                assert "No space left" in run(sandbox, "for i in 1 2 3; do head -c 900K /dev/zero >$i; done").log


def test_a_user_who_is_not_root(bubblewrap):
    with tempfile.TemporaryDirectory() as data_dir:
        if os.geteuid() == 0:
            os.chown(data_dir, NOBODY, NOBODY)
        done = subprocess.run([sys.executable, "-c", UNPRIVILEGED, data_dir], capture_output=True, text=True)
        if "needs user namespaces" in done.stderr and not os.environ.get("CI"):
            pytest.skip("this host keeps user namespaces for root")
        assert done.stdout.split() == ["kiln", "kept", "0" * 16, "refused", "False", "24", "80"], done.stderr
        assert list(Path(data_dir, "bubblewrap/trees").iterdir()) == []


def test_sandboxes_die_with_their_owner_and_a_sweep_removes_the_rest(bubblewrap, tmp_path):
    def namespaces():
        return subprocess.run("readlink /proc/[0-9]*/ns/pid", shell=True, capture_output=True, text=True).stdout

    def leftovers():
        name = f"patchkiln-{(tmp_path / 'installation').read_text()}-*"
        return [path for parent in writable_cgroups().values() for path in parent.glob(name)]

    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], stdout=subprocess.PIPE, text=True) as owner:
        namespace = owner.stdout.readline()
        assert namespace.startswith("pid:") and namespace in namespaces()
        owner.send_signal(signal.SIGKILL)
    until(lambda: namespace not in namespaces())
    assert bool(leftovers()) == bool(writable_cgroups())
    with closing(BubblewrapBackend(tmp_path)) as sweeper:
        until(lambda: sweeper.sweep(0) or not leftovers())


def test_what_needs_docker_is_refused_by_name(bubblewrap):
    image = bubblewrap.pin(None)
    for ask, cause in [
        (lambda: bubblewrap.pin("python:3"), "image python:3"),
        (lambda: bubblewrap.pin(None, ["jq"]), "system_packages"),
        (lambda: bubblewrap.open(Spec(image, runtime="runsc")), "runtime runsc"),
        (lambda: bubblewrap.open(Spec(image, egress=Egress())), "network of `setup`"),
    ]:
        with pytest.raises(SandboxUnavailable, match=cause):
            ask()


def test_a_missing_or_broken_bwrap_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxUnavailable, match="apt-get install bubblewrap"):
        BubblewrapBackend(tmp_path / "data")
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SandboxUnavailable, match=r"(?s)No permissions to create.*bubblewrap needs"):
        BubblewrapBackend(tmp_path / "data")


def test_cgroups_of_version_2_are_made_beside_our_own(tmp_path):
    parent = tmp_path / "user.slice/app.slice"
    (parent / "ours.scope").mkdir(parents=True)
    (parent / "cgroup.subtree_control").write_text("io memory pids\n")
    (tmp_path / "cgroup.controllers").write_text("cpu io memory pids\n")
    (tmp_path / "membership").write_text("0::/user.slice/app.slice/ours.scope\n")
    assert writable_cgroups(tmp_path, tmp_path / "membership") == {"memory": parent, "pids": parent}
