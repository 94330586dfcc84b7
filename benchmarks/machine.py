"""The whole machine's use of its CPUs, which takes in the Docker engine and every container."""

import time

import psutil

WINDOW = 1.0  # seconds; longer than a worker waits before it renews its caches
IDLE = 0.12  # of one CPU
PATIENCE = 180  # seconds


def cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def wait_until_idle(delay: float = 0) -> float:
    """Gives the CPU seconds that were used meanwhile. `delay` is for work that has yet to begin."""
    first, deadline = cpu_seconds(), time.monotonic() + PATIENCE
    time.sleep(delay)
    while time.monotonic() < deadline:
        before = cpu_seconds()
        time.sleep(WINDOW)
        if cpu_seconds() - before < IDLE * WINDOW:
            return before - first
    raise TimeoutError(f"the machine was still busy after {PATIENCE} s")
