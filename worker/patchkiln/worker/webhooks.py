"""Tell the operator's endpoints of final results and approval requests, at least once."""

import functools
import hashlib
import json
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import structlog

from patchkiln.config.operator import Webhook
from patchkiln.errors import PatchkilnError, UnknownJob
from patchkiln.queue.feed import Notice, WebhookOutbox
from patchkiln.queue.transport import RedisTransport
from patchkiln.results import OPEN
from patchkiln.worker.settings import Settings

if TYPE_CHECKING:
    import httpx

SENDERS = 4  # for each endpoint
TIMEOUT = 10  # seconds that an endpoint has to answer
HOLD = 3 * TIMEOUT  # seconds after which a message whose sender died is sent again
FIRST_BACKOFF, MAX_BACKOFF = 1, 3600
_POLL = 0.5

log = structlog.get_logger()


def endpoint_id(hook: Webhook) -> str:
    """The secret is left out, so that waiting messages are still sent after it has been changed."""
    return hashlib.sha256(json.dumps([hook.url, hook.repos]).encode()).hexdigest()[:16]


class Webhooks:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._transport = settings, RedisTransport(settings.current().redis_url)
        self._threads: dict[tuple[str, int], threading.Thread] = {}

    def start_threads(self) -> None:
        """Start any thread that an endpoint in the operator's file lacks. They end when it leaves the file."""
        for hook in self._settings.current().webhooks:
            endpoint = _Endpoint(self._transport, hook)
            for number, task in enumerate([endpoint.collect, *[endpoint.deliver] * SENDERS]):
                thread = self._threads.get((endpoint.id, number))
                if thread is None or not thread.is_alive():
                    thread = threading.Thread(target=self._repeat, args=(hook, task), daemon=True)
                    self._threads[endpoint.id, number] = thread
                    thread.start()

    def _repeat(self, hook: Webhook, task: Callable[[], None]) -> None:
        try:
            while hook in self._settings.current().webhooks:
                task()
        except PatchkilnError as error:
            log.warning("webhook duty failed", endpoint=endpoint_id(hook), error=str(error))


class _Endpoint:
    """`collect` turns notices into messages in the outbox, and `deliver` sends them."""

    def __init__(self, transport: RedisTransport, hook: Webhook) -> None:
        self.id, self._transport, self._hook = endpoint_id(hook), transport, hook
        self._outbox = WebhookOutbox(transport.store, self.id)

    def collect(self) -> None:
        self._outbox.take_notices(self._add_message)

    def deliver(self) -> None:
        message = self._outbox.take(HOLD)
        if message is None:
            time.sleep(_POLL)
            return
        if message.body is None:
            log.error("webhook given up", endpoint=self.id, message=message.id)
        elif failure := self._send(message.id, message.body):
            log.warning("webhook failed", endpoint=self.id, message=message.id, tries=message.tries + 1, error=failure)
            self._outbox.retry_later(message, min(FIRST_BACKOFF * 2**message.tries, MAX_BACKOFF))
            return
        self._outbox.remove(message)

    def _add_message(self, notice: Notice) -> None:
        if not self._hook.covers(notice.repo):
            return
        try:
            job = self._transport.look(notice.job_id)
        except UnknownJob:
            return
        body = {
            "type": "job.approval_requested" if notice.status in OPEN else "job.finished",
            "timestamp": datetime.fromtimestamp(notice.time, UTC).isoformat(timespec="milliseconds"),
            "data": job.model_dump(mode="json"),
        }
        self._outbox.add(f"msg_{notice.job_id}_{notice.id}", json.dumps(body), due=notice.time)

    def _send(self, message_id: str, body: str) -> str | None:
        """Gives the reason if it failed. The reason never names the URL, which may be a secret."""
        import httpx  # a worker with no webhooks does not pay for these
        from standardwebhooks import webhooks

        now = datetime.now(UTC)
        try:
            signer = webhooks.Webhook(self._hook.secret.get_secret_value())
        except (ValueError, webhooks.EmptyWebhookSecretError):
            return "the secret should be base64, with or without whsec_ in front"
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": signer.sign(message_id, now, body),
        }
        try:
            # A redirect is not followed, and the answer's body is not read.
            with _http().stream("POST", self._hook.url, content=body, headers=headers) as response:
                return None if response.is_success else f"status {response.status_code}"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            return type(error).__name__


@functools.cache
def _http() -> "httpx.Client":
    import httpx

    return httpx.Client(timeout=TIMEOUT)
