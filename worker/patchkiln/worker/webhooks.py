"""Tell the operator's endpoints of final results and approval requests, at least once."""

import functools
import hashlib
import json
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from http import HTTPStatus
from typing import TYPE_CHECKING, NamedTuple

import structlog

from patchkiln.config.operator import Webhook
from patchkiln.errors import PatchkilnError, UnknownJob
from patchkiln.queue.feed import Notice, WebhookMessage, WebhookOutbox, first_endpoint_id
from patchkiln.queue.store import Store
from patchkiln.queue.transport import RedisTransport
from patchkiln.worker.settings import Settings
from patchkiln.worker.webhook_body import webhook_body

if TYPE_CHECKING:
    import httpx

SENDERS = 4  # for each endpoint
TIMEOUT = 10  # seconds that an endpoint has to answer
HOLD = 3 * TIMEOUT  # seconds after which a message whose sender died is sent again
FIRST_BACKOFF, MAX_BACKOFF = 1, 3600
MAX_PAUSE = 86_400  # whatever `Retry-After` says, so that no message expires untried
DISABLED = "it answered 410, and gets no more messages until its url is changed"
_POLL = 0.5

log = structlog.get_logger()


class Webhooks:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._transport = settings, RedisTransport(settings.current().redis_url)
        self._threads: dict[tuple[str, int], threading.Thread] = {}

    def start_threads(self) -> None:
        """Start any thread that an endpoint in the operator's file lacks. They end when the file's endpoints change."""
        hooks = self._settings.current().webhooks
        for hook in hooks:
            endpoint = _Endpoint(
                self._transport, self._settings, hook, _endpoint_id(self._transport.store, hook, hooks)
            )
            for number, task in enumerate([endpoint.collect, *[endpoint.deliver] * SENDERS]):
                thread = self._threads.get((endpoint.id, number))
                if thread is None or not thread.is_alive():
                    thread = threading.Thread(target=self._repeat, args=(hooks, endpoint.id, task), daemon=True)
                    self._threads[endpoint.id, number] = thread
                    thread.start()

    def _repeat(self, hooks: list[Webhook], endpoint_id: str, task: Callable[[], None]) -> None:
        try:
            while hooks == self._settings.current().webhooks:
                task()
        except PatchkilnError as error:
            log.warning("webhook duty failed", endpoint=endpoint_id, error=str(error))


def is_disabled(store: Store, hook: Webhook, hooks: list[Webhook]) -> bool:
    return WebhookOutbox(store, _endpoint_id(store, hook, hooks)).is_disabled()


def _endpoint_id(store: Store, hook: Webhook, hooks: list[Webhook]) -> str:
    """An endpoint keeps its id, and so its waiting messages, when its secret or its `repos` change.

    Only `repos` can tell apart two that have the same URL.
    """
    proposed = _digest([hook.url, hook.repos])
    if sum(other.url == hook.url for other in hooks) > 1:
        return proposed
    return first_endpoint_id(store, _digest(hook.url), proposed)


class _Failure(NamedTuple):
    reason: str  # it never names the URL, which may be a secret
    is_gone: bool = False
    retry_after: float = 0


class _Endpoint:
    """`collect` turns notices into messages in the outbox, and `deliver` sends them."""

    def __init__(self, transport: RedisTransport, settings: Settings, hook: Webhook, endpoint_id: str) -> None:
        self.id, self._transport, self._settings, self._hook = endpoint_id, transport, settings, hook
        self._outbox = WebhookOutbox(transport.store, self.id)

    def collect(self) -> None:
        self._outbox.take_notices(self._add_message)

    def deliver(self) -> None:
        message = self._outbox.take(HOLD)
        if message is None:
            time.sleep(_POLL)
        elif message.body is None:
            log.error("webhook given up", endpoint=self.id, message=message.id)
            self._outbox.remove(message)
        elif failure := self._send(message.id, message.body):
            self._failed(message, failure)
        else:
            self._outbox.remove(message)

    def _failed(self, message: WebhookMessage, failure: _Failure) -> None:
        if failure.is_gone:
            self._outbox.disable()
            log.error("webhook endpoint disabled", endpoint=self.id, error=DISABLED)
            return
        if failure.retry_after:
            self._outbox.pause(min(failure.retry_after, MAX_PAUSE))
        tries = message.tries + 1
        log.warning("webhook failed", endpoint=self.id, message=message.id, tries=tries, error=failure.reason)
        self._outbox.retry_later(message, min(FIRST_BACKOFF * 2**message.tries, MAX_BACKOFF))

    def _add_message(self, notice: Notice) -> None:
        # The file may have changed while this thread waited for notices.
        config = self._settings.current()
        hook = self._hook
        if hook not in config.webhooks:
            hook = next((other for other in config.webhooks if other.url == hook.url), hook)
        if not hook.covers(notice.repo) or self._outbox.is_disabled():
            return
        try:
            job = self._transport.look(notice.job_id)
        except UnknownJob:
            return
        body = webhook_body(notice, job, config.public_url)
        self._outbox.add(f"msg_{notice.job_id}_{notice.id}", body, due=notice.time)

    def _send(self, message_id: str, body: str) -> _Failure | None:
        import httpx  # a worker with no webhooks does not pay for these
        from standardwebhooks import webhooks

        from patchkiln.forges.api import retry_after

        now = datetime.now(UTC)
        try:
            signer = webhooks.Webhook(self._hook.secret.get_secret_value())
        except (ValueError, webhooks.EmptyWebhookSecretError):
            return _Failure("the secret should be base64, with or without whsec_ in front")
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": signer.sign(message_id, now, body),
        }
        try:
            # A redirect is not followed, and the answer's body is not read.
            with _http().stream("POST", self._hook.url, content=body, headers=headers) as response:
                if response.is_success:
                    return None
                status = response.status_code
                return _Failure(f"status {status}", status == HTTPStatus.GONE, retry_after(response.headers))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            return _Failure(type(error).__name__)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


@functools.cache
def _http() -> "httpx.Client":
    import httpx

    return httpx.Client(timeout=TIMEOUT)
