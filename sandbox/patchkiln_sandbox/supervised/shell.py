"""Talking to supervisor.sh."""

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
from typing import IO

from patchkiln_sandbox.api import SandboxError
from patchkiln_sandbox.supervised.layout import KIT

STDOUT, LOG = 1, 2
PATIENCE = 60.0  # seconds for which the shell may be silent
BULK_PATIENCE = 600.0  # and during work that grows with the tree
TAR_RECORD = 10240
LOG_GRACE = 2.0  # seconds by which the end of a log may trail its status: a command can steal the mark


class StreamEnded(SandboxError):
    """The shell or our connection to it has gone."""


class Silence(SandboxError):
    """The shell did not answer in time."""


def quote(words: Iterable[str]) -> str:
    return " ".join(map(shlex.quote, words))


class _Marked:
    """One channel's data, up to a mark that only the shell knows."""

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
    """Serves one thread at a time, but any thread may `hang_up`. No call waits without a deadline."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._deadline = 0.0
        self._waiting_tar: Reply | None = None

    def start(self) -> None:
        self.send(f". {KIT}/supervisor.sh\n")

    def ask(self, script: str, patience: float = PATIENCE) -> Reply:
        if self._waiting_tar:
            self.unpack(io.BytesIO(), 0)  # an empty archive ends it
        reply = Reply(self._receive)
        self._deadline = time.monotonic() + patience
        # `command` keeps an error, such as a failed fork, from ending the shell.
        self.send(f"command eval {shlex.quote(script)}; reply {reply.marked.word}\n")
        return reply

    def call(self, script: str, patience: float = PATIENCE) -> tuple[int, bytes]:
        reply = self.ask(script, patience)
        output = reply.read()
        return reply.status(), output

    def expect_files(self) -> None:
        """Start tar now, for the next `unpack`. Only GNU tar need not be told the archive's size."""
        if self.call('[ "$gnu" ]')[0] == 0:
            self._waiting_tar = self._ask_to_read("unpack")

    def answers(self, patience: float = 5) -> bool:
        if self._waiting_tar:  # it says nothing, so whatever can be read is the end of the stream
            poll = select.poll()
            poll.register(self._socket, select.POLLIN)
            return not poll.poll(0)
        try:
            return self.call(":", patience)[0] == 0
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
        self._deadline = time.monotonic() + PATIENCE
        output = reply.read()
        return reply.status(), output

    @contextmanager
    def reaping(self) -> Iterator[None]:
        """An idle shell reaps nothing, so give it something to wait for."""
        reply = self._ask_to_read("(read -r _)")
        yield
        self._deadline = time.monotonic() + PATIENCE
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
            with suppress(Silence):
                while not log.ended:
                    pump()
            return reply.status()

        return wait

    def time_out(self) -> None:
        """Tell the watcher. If the command has just ended, this is an empty request."""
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
            self._socket.settimeout(PATIENCE)
            self._socket.sendall(os.fsencode(data))
        except TimeoutError:
            raise Silence("The sandbox has stopped reading.") from None
        except OSError as error:
            raise StreamEnded(f"The sandbox has gone: {error}") from error

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._socket.close()

    def _ask_to_read(self, script: str) -> Reply:
        """Returns once the shell has the request, so that it cannot read ahead into what is sent next."""
        ready = Reply(self._receive)
        reply = self.ask(f"reply {ready.marked.word}; {script}")
        ready.read()
        reply.add(ready.marked.rest)
        return reply

    @abstractmethod
    def _receive(self) -> tuple[int, bytes]:
        """The next data and its channel. Raises Silence at the deadline, and StreamEnded."""
