"""A forge's rate limits and `Retry-After`, shared by all workers."""

import math
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING

from patchkiln.queue.store import Store, faults, key

if TYPE_CHECKING:
    from patchkiln.forges.throttle import Limit

# ARGV: a name for the request, then each limit's count and milliseconds. Gives the milliseconds to wait.
_TAKE = """
local time = redis.call('TIME')
local now, wait, longest = time[1] * 1000 + math.floor(time[2] / 1000), redis.call('PTTL', KEYS[1]), 0
for index = 2, #ARGV, 2 do
  local oldest = redis.call('ZRANGE', KEYS[2], -ARGV[index], -ARGV[index], 'WITHSCORES')[2]
  if oldest then wait = math.max(wait, oldest + ARGV[index + 1] - now) end
  longest = math.max(longest, ARGV[index + 1])
end
if wait <= 0 and longest > 0 then
  redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now - longest)
  redis.call('ZADD', KEYS[2], now, ARGV[1])
  redis.call('PEXPIRE', KEYS[2], longest)
end
return math.max(wait, 0)
"""
_PAUSE = "if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[1]) then redis.call('SET', KEYS[1], 1, 'PX', ARGV[1]) end"


class RedisThrottle:
    """The forges' Throttle."""

    def __init__(self, store: Store) -> None:
        self._redis = store.redis

    def take(self, account: str, limits: Sequence["Limit"]) -> float:
        numbers = [number for most, seconds in limits for number in (most, round(seconds * 1000))]
        with faults():
            wait = self._redis.eval(
                _TAKE, 2, key("paused", account), key("written", account), secrets.token_hex(8), *numbers
            )
        return float(wait) / 1000

    def pause(self, account: str, seconds: float) -> None:
        with faults():
            self._redis.eval(_PAUSE, 1, key("paused", account), math.ceil(seconds * 1000))
