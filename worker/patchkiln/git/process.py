"""Running git so that nothing in the environment or in a repository changes what it does.

There are four ways: one command (`Git`), one that may take long (`Watched`), a long-lived process (`Coprocess`), and a
throwaway repository.
"""

import functools
import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from patchkiln.errors import Fault
from patchkiln.git.commit import COMMITTER
from patchkiln.git.waits import waiting_for_remote

T = TypeVar("T")

INTERRUPT_WAIT = 0.2  # seconds
OLDEST_GIT = 2, 34  # that of Ubuntu 22.04
SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "",  # before 2.36, git would take "false" for the name of a program
    "core.fsync": "committed,reference",  # ignored before 2.36
    "core.quotePath": "false",
    "gc.autoDetach": "false",
    "maintenance.auto": "false",
    "submodule.recurse": "false",
}
ENVIRONMENT = {
    "LC_ALL": "C.UTF-8",  # git's messages are matched as text
    "LANGUAGE": "",
    "GIT_ALLOW_PROTOCOL": "",  # or a partial clone would fetch any object that a caller names
    "GIT_DEFAULT_REF_FORMAT": "files",  # which every git can read, and which refs.py reads without a process
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_COMMITTER_NAME": COMMITTER[0],  # for reflogs
    "GIT_COMMITTER_EMAIL": COMMITTER[1],
}
NO_USER_CONFIG = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "XDG_CONFIG_HOME": os.devnull,
}
# Runs a command on the input $0, and kills its whole process group when our end of its stdin closes. The kernel closes
# that end however we die, so git never outlives us. The input is opened first, since $0 may be /dev/fd/3.
WATCHDOG = """
exec 4<"$0" 3<&0
{ read -r _ <&3; kill 0; } >/dev/null 2>&1 &
"$@" <&4 3<&- 4<&-
status=$?
kill $!; wait $! 2>/dev/null
exit $status
"""


class GitFailed(Fault):
    def __init__(self, command: str, stderr: bytes) -> None:
        self.detail = stderr.decode(errors="replace").strip()[-4000:]
        super().__init__(f"git {command} failed: {self.detail or 'it ended with no message'}")
        self.killed = "fatal: " not in self.detail  # git prints "fatal: " when it gives up by itself


class GitTimedOut(Fault):
    """A watched command was killed at its time-out."""


@contextmanager
def os_errors_as_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Fault(f"git storage failed: {error}") from error


@functools.cache
def git_version() -> str:
    """Raises Fault if git is missing or too old."""
    needed = "Patchkiln needs git {}.{} or later".format(*OLDEST_GIT)
    try:
        said = subprocess.run(["git", "--version"], capture_output=True, text=True, errors="replace").stdout.strip()
    except OSError as error:
        raise Fault(f"{needed}, and git cannot be started: {error}", isinstance(error, FileNotFoundError)) from error
    found = re.match(r"git version (\d+)\.(\d+)", said)
    if not found or tuple(map(int, found.groups())) < OLDEST_GIT:
        raise Fault(f"{needed}, and {shutil.which('git')} is {said or 'of no known version'}.", lasting=True)
    return said


class Git:
    """Runs git on one git dir. Git skips its `safe.directory` test when GIT_DIR names the dir."""

    def __init__(
        self,
        git_dir: Path,
        *,
        settings: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        user_config: bool = False,
        fresh_env: Callable[[], Mapping[str, str]] = dict,
        **popen: Any,
    ) -> None:
        """`fresh_env` is called for each command, to give it a credential that may have been renewed."""
        git_version()
        self._fresh_env = fresh_env
        self._popen = {"cwd": "/", "start_new_session": True, **popen}
        self._env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("GIT_")},
            **ENVIRONMENT,
            **({} if user_config else NO_USER_CONFIG),
            **(env or {}),
            "GIT_DIR": str(git_dir),
        }
        # Unlike `-c`, the environment is not in the list of processes.
        for index, (key, value) in enumerate({**SETTINGS, **(settings or {})}.items()):
            self._env[f"GIT_CONFIG_KEY_{index}"], self._env[f"GIT_CONFIG_VALUE_{index}"] = key, value
            self._env["GIT_CONFIG_COUNT"] = str(index + 1)

    def __call__(self, *args: str, input: bytes | None = None, env: Mapping[str, str] | None = None) -> bytes:
        """The output of a command that must succeed."""
        done = self.run(*args, input=input, env=env)
        if done.returncode:
            raise GitFailed(args[0], done.stderr)
        return done.stdout

    def run(
        self, *args: str, input: bytes | None = None, env: Mapping[str, str] | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        pipe = subprocess.PIPE
        with self.start(*args, env=env, stdin=pipe, stdout=pipe, stderr=pipe) as process:
            stdout, stderr = process.communicate(input)
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def run_with_watchdog(self, *args: str, timeout: float) -> subprocess.CompletedProcess[bytes]:
        """For a command that may take long. It is killed at the time-out, or when this process dies."""
        return self.start_watched(*args).finish(timeout)

    def start_watched(self, *args: str, stderr: int = subprocess.PIPE, program: str = "git") -> "Watched":
        with os_errors_as_faults():
            theirs, ours = os.pipe()
        with ExitStack() as unless_started, os.fdopen(theirs, "rb"):
            requests = unless_started.enter_context(os.fdopen(ours, "wb"))
            command = ["sh", "-c", WATCHDOG, f"/dev/fd/{theirs}", program, *args]
            pipe = subprocess.PIPE
            process = self._spawn(command, stdin=pipe, stdout=pipe, stderr=stderr, pass_fds=[theirs])
            unless_started.pop_all()
        return Watched(args, process, requests)

    def start(self, *args: str, **popen: Any) -> subprocess.Popen[bytes]:
        return self._spawn(["git", *args], **{"stdin": subprocess.DEVNULL, **popen})

    def _spawn(self, command: list[str], env: Mapping[str, str] | None = None, **popen: Any) -> subprocess.Popen[bytes]:
        env = {**self._env, **self._fresh_env(), **(env or {})}
        try:
            return subprocess.Popen(command, env=env, **{**self._popen, **popen})
        except OSError as error:
            raise Fault(f"git cannot be started: {error}") from error


class Watched:
    """A git command that is killed when it is closed, or when this process dies."""

    def __init__(self, args: tuple[str, ...], process: subprocess.Popen[bytes], requests: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self._args, self._process, self._requests, self.answers = args, process, requests, process.stdout
        self._keep_alive, process.stdin = process.stdin, None  # or `communicate` would close it

    def send(self, request: bytes) -> None:
        self._requests.write(request)
        self._requests.flush()

    @contextmanager
    def killed_after(self, seconds: float) -> Iterator[None]:
        timer = threading.Timer(seconds, self._keep_alive.close)
        timer.start()
        try:
            with waiting_for_remote(self._keep_alive.close):
                yield
        finally:
            timer.cancel()

    def finish(self, timeout: float, last_request: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        """Wait for it to end. `last_request` must be short enough for a pipe."""
        deadline = time.monotonic() + timeout
        with closing(self), waiting_for_remote() as interrupt:
            with suppress(BrokenPipeError), self._requests:
                self.send(last_request)
            # Killing git would not end this wait, since a shared ssh connection keeps its pipes open.
            while (left := deadline - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    stdout, stderr = self._process.communicate(timeout=min(left, INTERRUPT_WAIT))
                    return subprocess.CompletedProcess(self._args, self._process.returncode, stdout, stderr)
                interrupt.check()
        raise GitTimedOut(f"git {self._args[0]} did not finish within {timeout:g} s")

    def close(self) -> None:
        with self._process, suppress(BrokenPipeError):
            self._keep_alive.close()
            self._requests.close()


class Coprocess:
    """A git command that answers request after request. It starts on first use, and again after it ends."""

    def __init__(self, git: Git, *args: str, max_requests: int = 100_000, lifetime: float | None = 120.0) -> None:
        """The two limits bound the memory that git gathers, and leave an idle repository with no process."""
        self._git, self._args, self._max_requests, self._lifetime = git, args, max_requests, lifetime
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes, read: Callable[[IO[bytes]], T]) -> T:
        """Send a request and read its whole answer. `read` raises EOFError if that is cut short."""
        with self._lock, os_errors_as_faults():
            if self._process and (self._requests >= self._max_requests or self._process.poll() is not None):
                self.close()
            process = self._process or self._start()
            assert process.stdin and process.stdout
            self._requests += 1
            try:
                process.stdin.write(request)
                process.stdin.flush()
                return read(process.stdout)
            except (EOFError, BrokenPipeError):
                raise GitFailed(self._args[0], self.close()) from None
            except BaseException:
                self.close()  # or the rest of this answer would be read as the next one
                raise

    def query(self, request: bytes, read: Callable[[IO[bytes]], T]) -> T:
        """Like `ask`, but tries once more if git was killed. Only for requests that change nothing."""
        try:
            return self.ask(request, read)
        except GitFailed as error:
            if not error.killed:
                raise
        return self.ask(request, read)

    def close(self) -> bytes:
        """End the process, and return what it wrote to stderr."""
        with self._lock:
            process, self._process = self._process, None
            if not process:
                return b""
            self._timer.cancel()
            process.terminate()  # on SIGTERM git removes its lock files
            with suppress(BrokenPipeError), process:
                pass
            process.wait()
            with self._stderr:
                self._stderr.seek(0)
                return self._stderr.read()

    def _start(self) -> subprocess.Popen[bytes]:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._requests: int = 0
        self._timer = threading.Timer(self._lifetime or threading.TIMEOUT_MAX, self.close)
        self._timer.daemon = True
        self._process = self._git.start(*self._args, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._stderr)
        self._timer.start()
        return self._process


def read_line(stream: IO[bytes]) -> bytes:
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return line[:-1]


class ScratchRepository(NamedTuple):
    """A throwaway work tree on the host, with a git dir beside it."""

    work_tree: Path
    git_dir: Path

    def git(self, *args: str, input: bytes | None = None) -> bytes:
        return Git(self.git_dir, cwd=self.work_tree)(*args, input=input)


@contextmanager
def scratch_repository(
    object_format: str, *, objects_from: Path | None = None, attributes: str = ""
) -> Iterator[ScratchRepository]:
    """An empty repository. It can read the objects of the git dir `objects_from`, but not its refs or settings."""
    with tempfile.TemporaryDirectory(prefix="patchkiln-scratch-") as folder:
        work_tree, git_dir = Path(folder, "work"), Path(folder, "git")
        # This is all that git needs to see a repository, and it saves starting `git init`.
        for needed in (
            work_tree,
            git_dir / "objects/info",
            git_dir / "objects/pack",
            git_dir / "refs",
            git_dir / "info",
        ):
            needed.mkdir(parents=True)
        (git_dir / "HEAD").write_text("ref: refs/heads/unborn\n")
        (git_dir / "config").write_text(repository_config(object_format))
        (git_dir / "info/attributes").write_text(attributes)
        if objects_from:
            (git_dir / "objects/info/alternates").write_bytes(as_lines([str(objects_from / "objects")]))
        yield ScratchRepository(work_tree, git_dir)


def repository_config(object_format: str) -> str:
    """The part of a git dir's `config` that says which hash function names its objects."""
    if object_format == "sha1":
        return "[core]\nrepositoryFormatVersion = 0\n"
    return f"[core]\nrepositoryFormatVersion = 1\n[extensions]\nobjectFormat = {object_format}\n"


def as_lines(items: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{item}\n" for item in items))
