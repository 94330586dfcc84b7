"""A shell at the far end of one of the engine's attached streams."""

import struct
import time
from typing import Any

from patchkiln_sandbox.supervised.shell import Shell, Silence, StreamEnded

FRAME = struct.Struct(">BxxxL")  # the channel and the size of what follows


class AttachedShell(Shell):
    def __init__(self, stream: Any) -> None:
        super().__init__(getattr(stream, "_sock", stream))
        self._stream = stream
        self._buffer = bytearray()

    def close(self) -> None:
        self.hang_up()
        self._stream._response.close()
        super().close()

    def _receive(self) -> tuple[int, bytes]:
        self._fill(FRAME.size)
        channel, size = FRAME.unpack_from(self._buffer)
        self._fill(end := FRAME.size + size)
        data = bytes(self._buffer[FRAME.size : end])
        del self._buffer[:end]
        return channel, data

    def _fill(self, size: int) -> None:
        while len(self._buffer) < size:
            try:
                if (left := self._deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                self._socket.settimeout(left)
                data = self._socket.recv(1 << 16)
            except TimeoutError:
                raise Silence("The sandbox did not answer in time.") from None
            except OSError as error:
                raise StreamEnded(f"The sandbox has gone: {error}") from error
            if not data:
                raise StreamEnded("The sandbox has gone: its container was stopped, or the connection to it was cut.")
            self._buffer += data
