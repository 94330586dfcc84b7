"""The task `patchkiln.submit`, with which a backend that has only Celery submits a job and waits for its result.

The maintenance process queues the task's job, and replies when the job has ended. Each step can be repeated by another
worker: the job has an idempotency key, and what a reply sends is sent once.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import structlog
from celery.app.task import Context
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu.exceptions import OperationalError
from kombu.serialization import prepare_accept_content
from kombu.utils.json import dumps, loads

from patchkiln import tracing
from patchkiln.client.client import Client
from patchkiln.client.job import Job, SubmitOptions
from patchkiln.config.operator import OperatorConfig, match_entry
from patchkiln.errors import BadRequest, Fault, PatchkilnError, UnknownRepository
from patchkiln.queue.broker import CeleryOnRedis, sending_once
from patchkiln.queue.celery_tasks import TaskInbox, TaskMessage
from patchkiln.queue.feed import PendingReplies
from patchkiln.queue.store import Store, faults

SUBMIT_TASK = "patchkiln.submit"
_STORED_FIELDS = ("id", "root_id", "chain", "callbacks", "chord", "group", "group_index", "ignore_result", "message_id")

log = structlog.get_logger()


class SubmitTask:
    """Safe across threads."""

    def __init__(self, start: OperatorConfig, store: Store) -> None:
        self._app = CeleryOnRedis("patchkiln", start.redis_url)
        self._app.conf.result_expires = self._ttl = start.result_ttl
        self._client, self._inbox, self._replies = Client(start.redis_url), TaskInbox(store), PendingReplies(store)

    def start(self, message: TaskMessage, config: OperatorConfig) -> None:
        """Raises Fault if the message is to be taken again."""
        try:
            with _redis_faults():
                request = self._decode(message)
                starts, expires = (_seconds(request.get(name)) for name in ("eta", "expires"))
        except Fault:
            raise
        except Exception as error:
            log.error("a Celery message cannot be read", error=repr(error)[:500])
            return self._inbox.remove(message)

        with self._replying(request):
            if expires and expires < time.time():
                self._app.backend.mark_as_revoked(request["id"], "expired", request=Context(request))
            elif starts and starts > time.time():
                return self._inbox.postpone(message, min(starts, expires or starts))
            elif (job := self._submit(request, config)) is None:
                return self._inbox.postpone(message, time.time())
            elif not self._replies.add(job.id, request["id"], _stored(request)):
                self._finish(request, job.status().model_dump(mode="json"))
        return self._inbox.remove(message)

    def reply(self, stored_request: bytes, result: dict[str, Any]) -> None:
        """Complete a request whose job has ended."""
        request = loads(stored_request)
        with self._replying(request):
            self._finish(request, result)

    def _decode(self, message: TaskMessage) -> dict[str, Any]:
        """The fields of Celery's protocol. In its first version they are all in the body."""
        with self._app.producer_pool.acquire(block=True) as producer:
            decoded = cast(Any, producer).channel.message_to_python(loads(message.text))
        decoded.accept = prepare_accept_content(self._app.conf.accept_content)
        body = decoded.decode()
        if not isinstance(body, dict):
            body = {"args": body[0], "kwargs": body[1], **(body[2] or {})}
        fields = {"group": body.get("taskset"), **decoded.headers, **body}
        return fields | {"id": str(fields["id"]), "message_id": message.id, "delivery_info": decoded.delivery_info}

    def _submit(self, request: dict[str, Any], config: OperatorConfig) -> Job | None:
        """None if this worker is new, and has yet to publish its entries."""
        if request.get("task") != SUBMIT_TASK:
            raise BadRequest(f"the queue patchkiln takes only the task {SUBMIT_TASK}")

        def submit(repo: str, calls: object, **options: Any) -> Job | None:
            if unknown := sorted(options.keys() - SubmitOptions.__optional_keys__):
                raise BadRequest(f"unknown options: {', '.join(unknown)}")
            options["key"] = options.get("key") or f"celery task {request['id']}"
            try:
                return self._client.submit(repo, calls, **options)
            except UnknownRepository:
                if not match_entry(repo, config.repos):
                    raise
                time.sleep(0.2)
                return None

        with tracing.continuing(request):
            return submit(*request.get("args") or (), **request.get("kwargs") or {})

    def _finish(self, request: dict[str, Any], result: dict[str, Any]) -> None:
        """Do what Celery does when a task returns: send the tasks that follow it, and store the result."""
        app, context = self._app, Context(request)
        lineage: dict[str, Any] = {"parent_id": context.id, "root_id": context.root_id}
        lineage["headers"] = tracing.read_context(request)
        for callback in request.get("callbacks") or ():
            app.signature(callback).apply_async((result,), **lineage)
        if chain := request.get("chain"):  # Celery keeps a chain in reverse order
            app.signature(chain[-1]).apply_async((result,), chain=chain[:-1], **lineage)
        app.backend.mark_as_done(request["id"], result, request=context)

    @contextmanager
    def _replying(self, request: dict[str, Any]) -> Iterator[None]:
        """An error in the block fails the task, unless it is Redis's. Then the message or the notice comes again."""
        with sending_once(request.get("message_id") or request["id"], self._ttl):
            try:
                with _redis_faults():
                    yield
            except Fault:
                raise
            except Exception as error:
                if not isinstance(error, PatchkilnError):  # such as a chain that cannot be sent
                    log.exception("Celery task failed", task_id=request["id"])
                self._fail(request, error)

    def _fail(self, request: dict[str, Any], error: Exception) -> None:
        try:
            with _redis_faults():
                self._app.backend.mark_as_failure(request["id"], error, request=Context(request))
        except Fault:
            raise
        except Exception:  # the failure itself is stored first, and this must not hold up other tasks
            log.exception("a Celery task's failure was not passed on", task_id=request["id"])


def _stored(request: dict[str, Any]) -> str:
    """In kombu's JSON, because a signature's arguments may be of any type that Celery can send."""
    return dumps({name: request.get(name) for name in _STORED_FIELDS} | tracing.read_context(request))


@contextmanager
def _redis_faults() -> Iterator[None]:
    try:
        with faults():
            yield
    except OperationalError as error:
        raise Fault(f"Redis failed: {error}") from error


def _seconds(date: str | None) -> float | None:
    parsed = maybe_iso8601(date)
    return maybe_make_aware(parsed).timestamp() if parsed else None
