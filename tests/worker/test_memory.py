import gc
import weakref
from types import SimpleNamespace

from patchkiln.worker import memory


class Cycle:
    def __init__(self):
        self.itself = self


def test_a_cycle_that_outlives_some_jobs_is_freed(monkeypatch):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(memory, "time", clock)
    collector, old = memory.Collector(), Cycle()
    collector.collect()
    gc.disable()
    try:
        old, young = weakref.ref(old), weakref.ref(Cycle())
        collector.collect()
        assert old() and not young()
        clock.now += memory.FULL_EVERY
        collector.collect()
        assert not old()
    finally:
        gc.enable()
