"""Tidy up however a command ends, kill -9 included."""

import os
import signal
import sys
import threading
from contextlib import suppress


def fork_with_lifeline() -> threading.Event:
    """Go on as a child in a session of its own. The event is set when the parent is told to stop, or dies.

    The parent never returns: it waits, kills whatever the child has left in its group, and exits as the child did.
    """
    reading, writing = os.pipe()
    if child := os.fork():

        def pass_on(*_: object) -> None:
            os.write(writing, b".")
            with suppress(OSError):  # the terminal may be gone
                os.write(sys.stderr.fileno(), b"\nStopping...\n")

        for how in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(how, pass_on)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        sys.exit(status if status >= 0 else 128 - status)
    os.setsid()
    os.close(writing)
    stop = threading.Event()

    def watch() -> None:
        os.read(reading, 1)
        stop.set()

    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    threading.Thread(target=watch, daemon=True).start()
    return stop
