"""Celery requests that wait for a job. They are fields of its record, so they outlive any worker and expire with it."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import structlog
from redis import RedisError

from patchkiln.config.operator import OperatorConfig
from patchkiln.queue.desk import Desk
from patchkiln.queue.feed import Notice, take_notices
from patchkiln.queue.store import Store, faults, key
from patchkiln.results import OPEN

if TYPE_CHECKING:
    from celery import Celery

Request = dict[str, Any]

# One step, so that a request is either there before the job's final notice, or answered at once by its own task.
_PARK = """
local state = redis.call('HGET', KEYS[1], 'state')
if state and state ~= 'done' then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end
return redis.call('HEXISTS', KEYS[1], ARGV[1])
"""

log = structlog.get_logger()


def park(store: Store, job_id: str, request: Request) -> bool:
    """Keep the request for a steward to complete. False if the job is already final."""
    from kombu.utils.json import dumps  # a signature's arguments may be of any type that Celery's JSON has

    with faults():
        return bool(store.redis.eval(_PARK, 1, key("job", job_id), f"reply:{request['id']}", dumps(request)))


class Replier:
    """A steward's duty. It loads Celery only for the first reply, so that an idle worker stays small."""

    def __init__(self, config: OperatorConfig) -> None:
        self._config, self._desk = config, Desk(config.redis_url)

    def send_replies(self) -> None:
        take_notices(self._desk.store, "replies", self._answer)

    def _answer(self, notice: Notice) -> None:
        if notice.status in OPEN:
            return
        redis, record = self._desk.store.redis, key("job", notice.job_id)
        for field, parked in redis.hscan_iter(record, match="reply:*"):
            self._complete(parked, self._desk.look(notice.job_id).model_dump(mode="json"))
            redis.hdel(record, field)

    def _complete(self, parked: bytes, result: dict[str, Any]) -> None:
        from kombu.exceptions import OperationalError
        from kombu.utils.json import loads

        from patchkiln.worker.named_task import complete

        request = loads(parked)
        try:
            complete(self._app, request, result)
        except (OperationalError, RedisError):
            raise  # the notice comes again
        except Exception as error:  # such as a chain that cannot be sent, which must not hold up other replies
            log.exception("reply failed", job_id=result["job_id"], task_id=request["id"])
            self._app.backend.mark_as_failure(request["id"], error)

    @cached_property
    def _app(self) -> "Celery":
        from patchkiln.worker.broker import make_app

        return make_app(self._config)
