"""Take tool calls that arrive side by side, and run them one after another."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from patchkiln.adapters.tools import Answer


class Turns:
    """A draft has one writer. One thread keeps the calls in order, even if a caller stops waiting for one."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="patchkiln-tools")

    async def take(self, call: Callable[[], Answer]) -> Answer:
        return await asyncio.wrap_future(self._thread.submit(call))
