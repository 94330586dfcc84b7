"""`patchkiln shell`, typed at through a real pseudo-terminal, with a real sandbox behind it."""

import os
import select
import signal
import subprocess
import termios
from contextlib import ExitStack, suppress

import pytest

from patchkiln.workspace.backends import make_backend
from tests.cluster import PATCHKILN, create, toml
from tests.git.helpers import contents
from tests.queue.slots import slots
from tests.rig import rig
from tests.server.support import Server
from tests.support import commit_files, git, until

__all__ = ["rig", "slots"]

POLICY = """\
prepare = ["test ! -e unprepared", "echo prepared >$PATCHKILN_ENV/mark"]
build = ["test ! -e unbuilt"]
grace_period = inf
[services.clock]
run = "echo serving >/tmp/service; exec sleep 600"
ready = "test -s /tmp/service"
[checks.test]
run = "echo in $PWD with $OWN $(cat $PATCHKILN_CHANGED)"
cwd = "docs"
env = { OWN = "its 'own'" }
"""
PROMPT = "kiln:/kiln/repo$ "


class Person:
    """Runs the command with a pseudo-terminal as its controlling terminal."""

    def __init__(self, args, **popen):
        self.screen, self.tty = os.openpty()
        termios.tcsetwinsize(self.screen, (30, 200))
        self.settings, self.unread = termios.tcgetattr(self.tty), ""
        files = dict.fromkeys(("stdin", "stdout", "stderr"), self.tty)
        self.process = subprocess.Popen(["setsid", "--ctty", *PATCHKILN, "shell", *args], **files, **popen)

    def sees(self, text):
        """Waits for the text, and gives all that was shown before it."""
        while text not in self.unread:
            assert select.select([self.screen], [], [], 60)[0], self.unread
            self.unread += os.read(self.screen, 4096).decode(errors="replace")
        before, _, self.unread = self.unread.partition(text)
        return before

    def types(self, keys):
        os.write(self.screen, keys.encode())

    def runs(self, line):
        self.types(f"{line}\r")
        return self.sees(PROMPT).partition("\n")[2]

    def close(self):
        with suppress(ProcessLookupError):
            self.process.kill()
        self.process.wait()
        os.close(self.screen)
        os.close(self.tty)


@pytest.fixture
def shell(rig, slots):
    """Sends a batch, and opens a shell on it from a clone that lacks the batch's parent."""
    git(rig.folder, "clone", "-q", f"file://{rig.repo}", "clone")
    commit_files(rig.repo, {"patchkiln.toml": POLICY, "docs/x": "1"})
    rig.configure(env={"OPERATORS": "from the entry"})
    slots.add()
    with ExitStack() as stack:

        def shell(*calls, sandbox="bubblewrap", cwd=rig.folder / "clone", rights=None, **settings):
            job = rig.submit(create("bad", "red\n"), *calls)
            until(lambda: job.status().status not in ("queued", "running"))
            config = rig.folder / "laptop.toml"
            config.write_text(toml({"data_dir": "laptop", "sandbox": sandbox, **settings}))
            backend = make_backend(sandbox, rig.folder / "laptop")
            stack.callback(backend.close)
            stack.callback(backend.sweep, 0)
            env = {name: value for name, value in os.environ.items() if name != "PATCHKILN_URL"}
            env |= {"PATCHKILN_REDIS_URL": rig.store.url, "PERSONS_SECRET": "hunter2"}
            if rights:
                server = Server(rig.folder, rig.store.url).start()
                stack.callback(server.stop)
                env |= {"PATCHKILN_URL": server.url, "PATCHKILN_TOKEN": server.token(rights=rights)}
            person = Person([job.id, "--config", config], cwd=cwd, env=env)
            stack.callback(person.close)
            return person

        yield shell


@pytest.mark.parametrize("sandbox", [pytest.param("docker", marks=pytest.mark.docker), "bubblewrap"])
@pytest.mark.extended
def test_a_session(rig, shell, sandbox):
    clone = rig.folder / "clone"
    before = git(clone, "for-each-ref"), (clone / "a.txt").read_text()
    person = shell(sandbox=sandbox)
    assert f"in {sandbox} with no network. `check [NAME]` runs the checks: test." in person.sees(PROMPT)
    shown = person.runs("cat bad $PATCHKILN_ENV/mark /tmp/service; echo $OPERATORS:$PERSONS_SECRET:$(id -u); rm a.txt")
    assert "red\r\nprepared\r\nserving\r\nfrom the entry::1000\r\n" in shown
    assert "in /kiln/repo/docs with its 'own' ../bad a  b\r\n" in person.runs("check test 'a  b'")
    assert "==> test\r\nin /kiln/repo/docs" in person.runs("check")
    assert "==> test" in person.runs("\x10")  # Ctrl-P, for the last command
    assert "30 200" in person.runs("stty size")

    termios.tcsetwinsize(person.screen, (40, 150))
    person.types(
        """sh -c 'until [ "$(stty size)" = "40 150" ]; do sleep 0.05; done; echo re""sized; exec sleep 600'\r"""
    )
    person.sees("resized")
    person.types("\x03")
    person.sees(PROMPT)
    person.types("exit 5\r")
    assert (person.process.wait(60), termios.tcgetattr(person.tty)) == (5, person.settings)
    assert (git(clone, "for-each-ref"), (clone / "a.txt").read_text()) == before
    assert (rig.folder / "laptop/swept").exists()


@pytest.mark.parametrize(("name", "step"), [("unprepared", "prepare"), ("unbuilt", "build")])
@pytest.mark.extended
def test_a_step_that_the_candidate_breaks_is_shown_and_the_shell_opens(shell, name, step):
    person = shell(create(name))
    assert f"{step} exited with status 1" in person.sees(PROMPT)
    assert "serving" in person.runs(f"cat {name} /tmp/service")
    person.process.send_signal(signal.SIGTERM)
    assert (person.process.wait(60), termios.tcgetattr(person.tty)) == (128 + signal.SIGTERM, person.settings)


@pytest.mark.docker
@pytest.mark.slow
def test_a_candidate_that_breaks_setup_gets_its_parents_environment(rig, shell):
    setup = 'setup = ["test ! -e bad", "echo installed >$PATCHKILN_ENV/made"]\nsetup_files = ["bad"]\n'
    commit_files(rig.repo, {"patchkiln.toml": setup + POLICY})
    person = shell(sandbox="docker")
    assert "setup exited with status 1" in person.sees(PROMPT)
    assert "red\r\ninstalled\r\n" in person.runs("cat bad $PATCHKILN_ENV/made")
    person.types("\x04")
    assert person.process.wait(60) == 0


def test_an_entry_stands_in_for_the_clone(rig, shell):
    before = contents(rig.repo)
    person = shell(cwd="/", repos={"shop": {"url": rig.repo}})
    person.sees(PROMPT)
    assert "red" in person.runs("cat bad")
    assert contents(rig.repo) == before


@pytest.mark.extended
def test_a_token_that_may_only_read_gets_a_shell_without_the_operators_variables(shell):
    person = shell(rights=["read"], defaults={"env": {"LAPTOPS": "mine"}})
    assert "lacks the right to submit" in person.sees(PROMPT)
    assert "red\r\n:mine\r\nin /kiln/repo/docs" in person.runs("cat bad; echo $OPERATORS:$LAPTOPS; check test")


def test_a_changed_setup_file_does_not_get_the_secrets(rig, shell):
    commit_files(rig.repo, {"patchkiln.toml": f'setup = ["true"]\nsetup_files = ["bad"]\n{POLICY}'})
    person = shell(repos={"shop": {"url": rig.repo, "setup_secrets": {"TOKEN": "secret"}}})
    person.sees("the candidate changes bad, so its setup may not have the setup_secrets")
    assert person.process.wait(60) == 2


def test_a_changed_setup_file_is_not_installed_outside_gvisor_unasked(rig, shell):
    policy = f'runtime = "runsc"\nsetup = ["true"]\nsetup_files = ["bad"]\n{POLICY}'
    commit_files(rig.repo, {"patchkiln.toml": policy})
    person = shell()
    person.sees("The candidate changes bad, and what that installs runs outside runsc. Go on? [y/N]")
    person.types("\n")
    assert person.process.wait(60) == 1


def test_it_needs_a_terminal():
    done = subprocess.run([*PATCHKILN, "shell", "job"], input="", capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, "Error: this command needs a terminal\n")
