import asyncio

import pytest

from patchkiln import AsyncJob
from tests.patch.support import create
from tests.shops import kiln, shop, worker

__all__ = ["kiln", "shop", "worker"]


@pytest.mark.extended
def test_events_after_the_final_one_end_without_waiting(kiln, shop):
    job = kiln.submit(shop.name, create("../outside"))
    final = list(job.events(timeout=60))[-1]

    async def rest():
        try:
            return [event async for event in AsyncJob(kiln.transport, job.id).events(after=final.id, timeout=0)]
        finally:
            await kiln.transport.close_async()

    assert final.final
    assert list(job.events(after=final.id, timeout=0)) == []
    assert asyncio.run(rest()) == []
