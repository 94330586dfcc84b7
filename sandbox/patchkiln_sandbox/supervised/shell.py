"""Our side of supervisor.sh: where its files are in a sandbox, and how we send it requests and read its replies.

A request is a line of shell on the supervisor's stdin. Its reply comes on stdout, and ends with the status and a random
mark. A command's output comes on stderr, and ends with a mark of its own.
"""

import io
import os
import secrets
import select
import shlex
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import resources
from typing import IO

from patchkiln_sandbox.api import SandboxError

TOOLS = "/.patchkiln/tools"  # the supervisor and its programs; its folder `upper` is the empty lowest layer
LAYERS = "/.patchkiln/layers"  # numbered from the highest down
SCRATCH = "/.patchkiln/scratch"  # holds the overlay's `upper` and `work`
SUPERVISOR = resources.files(__package__).joinpath("supervisor.sh").read_bytes()
HOSTNAME = "kiln"
HOSTS = f"127.0.0.1 localhost {HOSTNAME}\n::1 ip6-localhost ip6-loopback\n".encode()
# This goes in the system's file, so that whatever a test sets for itself comes before it.
GITCONFIG = b"[user]\nname = Patchkiln sandbox\nemail = sandbox@patchkiln.invalid\n"


STDOUT, LOG = 1, 2
TIMEOUT = 60.0  # seconds for which the shell may be silent
BULK_TIMEOUT = 600.0  # the same, for work that grows with the tree
TAR_RECORD = 10240
# Seconds to wait for the end of a log once its status has come. The mark may never come, since a command can read it.
LOG_GRACE = 2.0


class StreamEnded(SandboxError):
    """The shell or our connection to it has gone."""


class ShellTimeout(SandboxError):
    """The shell did not answer in time."""


def quote(words: Iterable[str]) -> str:
    return " ".join(map(shlex.quote, words))


class _Marked:
    """Finds the end of one channel's data: a random mark that the supervisor knows and the commands do not."""

    def __init__(self) -> None:
        self.word = secrets.token_hex(8)
        self._mark = b"\0" + self.word.encode()
        self._held = b""
        self.ended = False
        self.rest = b""  # what came after the mark

    def take(self, data: bytes) -> bytes:
        if self.ended:
            return b""
        data, mark, self.rest = (self._held + data).partition(self._mark)
        self.ended = bool(mark)
        start = data.rfind(b"\0", -len(self._mark))
        # Hold back what may be the start of a mark that is split between two reads.
        self._held = data[start:] if not mark and start >= 0 and self._mark.startswith(data[start:]) else b""
        return data[: len(data) - len(self._held)]


class Reply(io.RawIOBase):
    """A request's output, to be read to its end before the next request."""

    def __init__(self, receive: Callable[[], tuple[int, bytes]]) -> None:
        self._receive = receive
        self.marked = _Marked()
        self._pending = bytearray()  # ends with the three digits of the status

    def add(self, data: bytes) -> None:
        self._pending += self.marked.take(data)

    def read(self, size: int = -1) -> bytes:
        while not self.marked.ended and (size < 0 or len(self._pending) <= 3):
            channel, data = self._receive()
            if channel == STDOUT:
                self.add(data)
        data = bytes(self._pending[:-3] if size < 0 else self._pending[: min(size, len(self._pending) - 3)])
        del self._pending[: len(data)]
        return data

    def status(self) -> int:
        while self.read(1 << 20):
            pass
        return int(self._pending)


class Shell(ABC):
    """A connection to a supervisor. For one thread at a time, but any may `hang_up`. Every wait has a deadline."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._deadline = 0.0
        self._waiting_tar: Reply | None = None

    def start(self) -> None:
        self.send(f". {TOOLS}/supervisor.sh\n")

    def ask(self, script: str, timeout: float = TIMEOUT) -> Reply:
        if self._waiting_tar:
            self.unpack(io.BytesIO(), 0)  # an empty archive ends it
        reply = Reply(self._receive)
        self._deadline = time.monotonic() + timeout
        # `command` keeps an error, such as a failed fork, from ending the shell.
        self.send(f"command eval {shlex.quote(script)}; reply {reply.marked.word}\n")
        return reply

    def call(self, script: str, timeout: float = TIMEOUT) -> tuple[int, bytes]:
        reply = self.ask(script, timeout)
        output = reply.read()
        return reply.status(), output

    def expect_files(self) -> None:
        """Start tar now, for the next `unpack`. Only GNU tar need not be told the archive's size."""
        if self.call('[ "$gnu" ]')[0] == 0:
            self._waiting_tar = self._ask_to_read("unpack")

    def answers(self, timeout: float = 5) -> bool:
        if self._waiting_tar:  # a waiting tar is silent, so a readable socket means that the stream has ended
            poll = select.poll()
            poll.register(self._socket, select.POLLIN)
            return not poll.poll(0)
        try:
            return self.call(":", timeout)[0] == 0
        except SandboxError:
            return False

    def unpack(self, tar: IO[bytes], size: int) -> tuple[int, bytes]:
        tar.seek(max(size - 1024, 0))
        # tar reads whole records, up to an end mark. The shell skips any zeros that are left.
        padding = -size % TAR_RECORD + (0 if tar.read() == bytes(1024) else TAR_RECORD)
        reply, self._waiting_tar = self._waiting_tar or self._ask_to_read(f"unpack {size + padding}"), None
        tar.seek(0)
        with suppress(StreamEnded):  # if tar gave up, the reply says why
            while chunk := tar.read(1 << 20):
                self.send(chunk)
            self.send(bytes(padding))
        self._deadline = time.monotonic() + TIMEOUT
        output, status = reply.read(), reply.status()
        if status:  # the shell takes no more requests, and is waiting for this
            self.hang_up()
        return status, output

    @contextmanager
    def reaping(self) -> Iterator[None]:
        """Have process 1 reap orphans during the block. A shell only does so while it waits for a child."""
        reply = self._ask_to_read("(read -r _)")
        yield
        self._deadline = time.monotonic() + TIMEOUT
        self.send("\n")
        reply.read()

    def launch(self, script: str, on_log: Callable[[bytes], None]) -> Callable[[float], int]:
        """Start a command. Returns a function that waits so many seconds for its status, and may be called again."""
        log = _Marked()
        reply = self.ask(f"run {log.word} {shlex.quote(script)}")

        def pump() -> None:
            channel, data = self._receive()
            if channel == STDOUT:
                reply.add(data)
            else:
                on_log(log.take(data))

        def wait(seconds: float) -> int:
            self._deadline = time.monotonic() + seconds
            while not reply.marked.ended:
                pump()
            self._deadline = time.monotonic() + LOG_GRACE
            with suppress(ShellTimeout):
                while not log.ended:
                    pump()
            return reply.status()

        return wait

    def time_out(self) -> None:
        """Have the supervisor kill the running command. If that has just ended, the empty line does nothing."""
        with suppress(StreamEnded):
            self.send("\n")

    def follow(self, on_log: Callable[[bytes], None], seconds: float) -> None:
        """Pass on all that comes, until the stream ends."""
        self._deadline = time.monotonic() + seconds
        with suppress(StreamEnded):
            while True:
                on_log(self._receive()[1])

    def send(self, data: str | bytes) -> None:
        try:
            self._socket.settimeout(TIMEOUT)
            self._socket.sendall(os.fsencode(data))
        except TimeoutError:
            raise ShellTimeout("The sandbox has stopped reading.") from None
        except OSError as error:
            raise StreamEnded(f"The sandbox has gone: {error}") from error

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._socket.close()

    def _ask_to_read(self, script: str) -> Reply:
        """Send a request that reads from stdin, and wait until the shell has started it.

        Data that was sent any sooner could end up in the shell's own input buffer.
        """
        ready = Reply(self._receive)
        reply = self.ask(f"reply {ready.marked.word}; {script}")
        ready.read()
        reply.add(ready.marked.rest)
        return reply

    @abstractmethod
    def _receive(self) -> tuple[int, bytes]:
        """The next data and its channel. Raises ShellTimeout at the deadline, and StreamEnded."""
