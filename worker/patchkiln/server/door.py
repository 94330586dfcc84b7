"""What every request passes first. It is refused without a token, unless its path is listed here."""

import asyncio
import time

import structlog
from fastapi import Request, Response
from redis import RedisError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from patchkiln.client.problems import Problem
from patchkiln.errors import Fault, NotAllowed, PatchkilnError
from patchkiln.queue.desk import Desk
from patchkiln.server.caller import Caller
from patchkiln.server.sessions import session_of
from patchkiln.server.tokens import Grant, Tokens
from patchkiln.server.views import CONTENT_SECURITY_POLICY, is_page, render
from patchkiln.server.wire import problem_response

_PROBES = ("/healthz", "/readyz")
_PUBLIC = (*_PROBES, "/sign-in")
_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"content-security-policy", CONTENT_SECURITY_POLICY.encode()),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]

log = structlog.get_logger()


class Door:
    def __init__(self, app: ASGIApp, desk: Desk) -> None:
        self._app, self._desk, self._tokens = app, desk, Tokens(desk.store)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, started, status, grant = Request(scope), time.perf_counter(), None, None

        async def send_guarded(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        try:
            if scope["path"] not in _PUBLIC:
                if not (grant := await self._identify(request)):
                    return await _unauthorised(request)(scope, receive, send_guarded)
                request.state.caller = Caller(self._desk, grant)
            await self._app(scope, receive, send_guarded)
        except (Exception, asyncio.CancelledError) as error:
            problem = _problem(error)
            if status is None:
                await refuse(request, problem)(scope, receive, send_guarded)
        finally:
            if scope["path"] not in _PROBES:
                # The query is left out: that of a sign-in link is a secret.
                facts = {"method": request.method, "path": scope["path"], "status": status, "by": grant and grant.name}
                log.info("request", **facts, ms=round((time.perf_counter() - started) * 1000, 1))

    async def _identify(self, request: Request) -> Grant | None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return await asyncio.to_thread(self._tokens.find, token.strip())
        # Only the page takes a cookie, since only its forms guard against forged requests.
        if is_page(request) and (session := session_of(request)):
            return await asyncio.to_thread(self._tokens.find_session, session)
        return None


def refuse(request: Request, problem: Problem) -> Response:
    if is_page(request):
        return render(request, "problem.html", problem.status, problem=problem)
    return problem_response(problem)


def _unauthorised(request: Request) -> Response:
    error = NotAllowed("The token is missing, wrong or revoked. Send it as `Authorization: Bearer TOKEN`.")
    if is_page(request):
        response = render(request, "sign_in.html", 401, goal=request.scope["path"])
    else:
        response = problem_response(Problem.of(error, 401))
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _problem(error: BaseException) -> Problem:
    if isinstance(error, asyncio.CancelledError):
        return Problem.of(Fault("The server is stopping."))
    if not isinstance(error, PatchkilnError):
        log.exception("request crashed")
        return Problem.of(Fault(f"An unexpected {type(error).__name__}; the server's log has the details."), 500)
    if isinstance(error.__cause__, RedisError):  # it may name Redis's address, and the caller may have no token
        log.warning("request failed", error=str(error))
        return Problem.of(Fault("Redis failed; the server's log has the details."))
    return Problem.of(error)
