"""Keeping within a forge's rate limits. An account is whatever the forge counts requests by: a token, or an App."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Limit(NamedTuple):
    requests: int
    seconds: float


class Throttle(Protocol):
    def take(self, account: str, limits: Sequence[Limit]) -> float:
        """Count a request against `limits` and give 0, or else give the seconds to wait before asking again."""

    def pause(self, account: str, seconds: float) -> None:
        """Have `take` allow no request for that long."""


class MemoryThrottle:
    """For a process that shares nothing with others. Safe across threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._paused_until: defaultdict[str, float] = defaultdict(float)
        self._sent: dict[str, deque[float]] = {}

    def take(self, account: str, limits: Sequence[Limit]) -> float:
        with self._lock:
            now, free_at = time.monotonic(), self._paused_until[account]
            if limits:
                sent = self._sent.setdefault(account, deque(maxlen=max(limits).requests))
                free_at = max([free_at, *(sent[-most] + seconds for most, seconds in limits if len(sent) >= most)])
                if free_at <= now:
                    sent.append(now)
            return max(0, free_at - now)

    def pause(self, account: str, seconds: float) -> None:
        with self._lock:
            self._paused_until[account] = max(self._paused_until[account], time.monotonic() + seconds)


THIS_PROCESS = MemoryThrottle()
