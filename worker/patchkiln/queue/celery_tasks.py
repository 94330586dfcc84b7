"""The messages that Celery's producers send to the queue `patchkiln`.

Celery's own consumer pops a message before it records it anywhere, so a worker that dies then loses it. Here one script
moves it to where any worker finds it again, and it stays there until its job has been queued.
"""

from typing import NamedTuple

from patchkiln.queue.store import Store, faults, key

SUBMIT_QUEUE = "patchkiln"
# kombu keeps a list for each level of priority.
SUBMIT_LISTS = [SUBMIT_QUEUE, *(f"{SUBMIT_QUEUE}\x06\x16{level}" for level in (3, 6, 9))]
WAIT = 1.0  # seconds; a message that falls due meanwhile waits no longer than this

# Hold a message that is due, or else a new one from the list KEYS[3], for ARGV[1] seconds of Redis's clock.
_TAKE = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local id = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now, 'LIMIT', 0, 1)[1]
local message = id and redis.call('HGET', KEYS[2], id)
if not id then
  message = redis.call('LINDEX', KEYS[3], -1)
  if not message then return nil end
  id = redis.sha1hex(message)
  redis.call('HSET', KEYS[2], id, message) -- a full Redis refuses this, and the message stays in its list
  redis.call('RPOP', KEYS[3])
end
redis.call('ZADD', KEYS[1], now + ARGV[1], id)
return { id, message or '' }
"""


class TaskMessage(NamedTuple):
    id: str  # a digest of the text
    text: bytes


class TaskInbox:
    def __init__(self, store: Store) -> None:
        self._redis = store.redis
        self._due, self._messages = key("retake"), key("taken")
        self._take = self._redis.register_script(_TAKE)

    def take(self, submit_list: str, hold: float) -> TaskMessage | None:
        """A message, which is due again after `hold` seconds. If there is none, this waits for one, and gives None."""
        with faults():
            if found := self._take([self._due, self._messages, submit_list], [hold]):
                return TaskMessage(found[0].decode(), found[1])
            self._redis.blmove(submit_list, submit_list, WAIT, "RIGHT", "RIGHT")  # leaves the list as it is
        return None

    def postpone(self, message: TaskMessage, until: float) -> None:
        with faults():
            self._redis.zadd(self._due, {message.id: until}, xx=True)

    def remove(self, message: TaskMessage) -> None:
        with faults():
            self._redis.pipeline().zrem(self._due, message.id).hdel(self._messages, message.id).execute()
