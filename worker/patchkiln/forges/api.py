"""Requests to a forge's REST API. The vendors agree on bearer tokens, JSON, `Link` pages and `Retry-After`.

Nothing here sleeps or tries again. A failure is `Unavailable`, which the job retries, or `ForgeRefused`.
"""

import functools
import itertools
import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx
from pydantic import TypeAdapter, ValidationError

from patchkiln.errors import Fault, Unavailable
from patchkiln.forges.throttle import Limit, Throttle
from patchkiln.text import clip, plain

T = TypeVar("T")

TIMEOUT = httpx.Timeout(30, connect=10)
UNSTATED_WAIT = 60  # seconds; GitHub asks for this much when it names no time
LONGEST_WAIT = 24 * 3600
SETTLING = 60  # seconds; a write that timed out may still take effect, and Gitea would not notice a twin meanwhile


class ForgeRefused(Fault):
    """The forge understood the request, and will not do it."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, lasting=True)
        self.status = status


@dataclass(frozen=True)
class Api:
    url: str
    token: Callable[[], str]
    ca_file: str | None
    throttle: Throttle
    account: str  # what the forge counts requests by
    write_limits: Sequence[Limit] = ()
    headers: Mapping[str, str] = field(default_factory=dict)
    drop_token: Callable[[], bool] = lambda: False  # whether the next `token` will be another

    def read(self, kind: type[T], method: str, path: str, body: object = None) -> T:
        return self._parse(kind, self.send(method, path, body))

    def pages(self, kind: type[list[T]], path: str, **query: str | int) -> Iterator[T]:
        """A `next` link only tells that there is more. Following it would send the token wherever it points."""
        for page in itertools.count(1):
            response = self.send("GET", path, query=query | {"page": page})
            items = self._parse(kind, response)
            yield from items
            if not items or "next" not in response.links:
                return

    def send(
        self, method: str, path: str, body: object = None, query: Mapping[str, str | int] | None = None
    ) -> httpx.Response:
        if wait := self.throttle.take(self.account, () if method == "GET" else self.write_limits):
            raise Unavailable(f"The rate limit of {self.url} has been reached.", wait)
        token, settling = self.token(), SETTLING if method == "POST" else 0
        headers = {"Authorization": f"Bearer {token}", "User-Agent": "patchkiln", **self.headers}
        try:
            response = _client(self.ca_file).request(method, self.url + path, json=body, params=query, headers=headers)
        except httpx.InvalidURL:
            raise Fault("The forge's address is not valid.", lasting=True) from None
        except httpx.HTTPError as error:
            cause = f"{self.url} gave no answer: {str(error).replace(token, '***') or type(error).__name__}"
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                raise Fault(f"{cause}. Name its authority in the entry's ca_file.", lasting=True) from None
            raise Unavailable(cause, settling if isinstance(error, httpx.ReadTimeout) else 0) from None
        if wait := min(_wait_asked_for(response), LONGEST_WAIT):
            self.throttle.pause(self.account, wait)
        if response.is_success:
            return response

        status, said = response.status_code, " ".join(plain(_explanation(response).replace(token, "***")).split())
        message = f"{self.url} answered {method} {path} with {status}: {clip(said, 500)}"
        if response.is_server_error or status == 408 or (wait and status in (403, 429)):
            raise Unavailable(message, wait or (settling if status == 504 else 0))
        if status == 401 and self.drop_token():
            raise Unavailable(message)
        raise ForgeRefused(message, status)

    def _parse(self, kind: type[T], response: httpx.Response) -> T:
        try:
            value: T = _adapter(kind).validate_json(response.content)
        except ValidationError:
            message = f"{self.url} does not answer as that kind of forge would. Check forge.kind and forge.api_url."
            raise ForgeRefused(message, response.status_code) from None
        return value


def retry_after(headers: httpx.Headers) -> float:
    """The seconds that `Retry-After` asks for, as a number or as a date, or 0."""
    after = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(1, int(after))
    until = _timestamp(after)
    return max(1, until - _now(headers)) if until else 0


def _wait_asked_for(response: httpx.Response) -> float:
    """The seconds before the next request, or 0. Even an answer that succeeds may have used up the limit."""
    headers = response.headers
    if wait := retry_after(headers):
        return wait
    for prefix in ("X-RateLimit", "RateLimit"):
        if headers.get(f"{prefix}-Remaining") == "0":
            with suppress(KeyError, ValueError):
                return max(1, int(headers[f"{prefix}-Reset"]) - _now(headers))
    is_limited = response.status_code == 429 or (response.status_code == 403 and "rate limit" in response.text.lower())
    return UNSTATED_WAIT if is_limited else 0


def _now(headers: httpx.Headers) -> float:
    """A server names times by its own clock."""
    return _timestamp(headers.get("Date", "")) or time.time()


def _timestamp(date: str) -> float | None:
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(date).timestamp()
    return None


def _explanation(response: httpx.Response) -> str:
    if response.has_redirect_location:  # not followed, since a redirect may turn a POST into a GET that succeeds
        return "the repository has moved, so the operator's file needs its new address"
    with suppress(ValueError, AttributeError):
        said = response.json()
        return " ".join(str(said[name]) for name in ("message", "error", "errors") if said.get(name))
    return response.reason_phrase


@functools.cache
def _client(ca_file: str | None) -> httpx.Client:
    try:
        return httpx.Client(timeout=TIMEOUT, verify=ssl.create_default_context(cafile=ca_file))
    except OSError as error:
        raise Fault(f"ca_file cannot be read: {error}", lasting=True) from None


_adapter: Any = functools.cache(TypeAdapter)
