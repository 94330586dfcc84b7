"""The application, the middleware that authenticates every request, and the server that runs them."""

import asyncio
import math
import socket
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

import structlog
import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from patchkiln import tracing
from patchkiln.client.transport import MEDIA_TYPE, Problem
from patchkiln.errors import BadRequest, Fault, NotAllowed, PatchkilnError
from patchkiln.queue.store import RedisFault, Store
from patchkiln.queue.tokens import Grant, Tokens
from patchkiln.queue.transport import RedisTransport
from patchkiln.server import api, page
from patchkiln.server.api import PROBLEMS, Who, describe, refuse_unknown_parameters
from patchkiln.server.caller import Caller
from patchkiln.server.metrics import Metrics
from patchkiln.server.page import is_page, render, session_of
from patchkiln.server.views import CONTENT_SECURITY_POLICY

THREADS = 64  # for short calls to Redis; waiting takes none
KEEP_ALIVE = 75  # seconds; longer than clients and proxies keep an idle connection, so that they close it first
STOP_WAIT = 1  # seconds; waits and streams are then cut, and their callers come back
_PROBES = ("/healthz", "/readyz")
_PUBLIC = (*_PROBES, "/sign-in")
_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"content-security-policy", CONTENT_SECURITY_POLICY.encode()),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]

log = structlog.get_logger()


def make_app(redis_url: str) -> FastAPI:
    transport, probe = RedisTransport(redis_url), Store(redis_url, retries=1)
    metrics = Metrics(transport.store)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
        yield
        await transport.close_async()

    app = FastAPI(
        title="Patchkiln",
        summary="Apply a model's patch calls in a sandbox, run the checks, and commit all of it or none of it.",
        version=version("patchkiln"),
        lifespan=lifespan,
        openapi_url=None,  # this also turns off the documentation pages, which load assets from other sites
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        responses=PROBLEMS,
        # FastAPI's own spans and logs would hold the query, where a sign-in link has its secret.
        telemetry={"tracing": False, "logs": False},
        dependencies=[Depends(refuse_unknown_parameters)],
    )
    app.state.tokens = Tokens(transport.store)
    app.add_middleware(AuthMiddleware, transport=transport)
    app.include_router(api.router)
    app.include_router(page.router, include_in_schema=False)

    @app.get("/healthz", response_class=PlainTextResponse, openapi_extra={"security": []})
    async def health() -> str:
        """Whether the server runs."""
        return "ok\n"

    @app.get("/readyz", response_class=PlainTextResponse, openapi_extra={"security": []})
    def readiness() -> str:
        """Whether it can reach the queue."""
        probe.ping()
        return "ok\n"

    @app.get("/metrics", response_class=PlainTextResponse)
    def get_metrics(caller: Who) -> Response:
        """For Prometheus. The token must be able to read every repository."""
        return Response(metrics.scrape(caller.grant), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/openapi.json", include_in_schema=False)
    def get_document() -> dict[str, Any]:
        return describe(app)

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(request: Request, error: RequestValidationError) -> Response:
        causes = "; ".join(
            f"{cause['loc'][-1]}: {cause['msg'].removeprefix('Value error, ')}" for cause in error.errors()
        )
        return _refuse(request, Problem.of(BadRequest(causes)))

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        response = _refuse(request, Problem.of(BadRequest(error.detail), error.status_code))
        response.headers.update(error.headers or {})
        return response

    return app


def make_server(redis_url: str) -> uvicorn.Server:
    config = uvicorn.Config(
        make_app(redis_url),
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=STOP_WAIT,
    )
    return uvicorn.Server(config)


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        raise BadRequest(f"cannot listen on {host} port {port}: {error.strerror}") from None
    # Connections inherit this. Without it a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class AuthMiddleware:
    """Every request passes through here, and is refused without a token unless its path is public.

    It also adds the security headers, turns exceptions into problem responses, and logs the request.
    """

    def __init__(self, app: ASGIApp, transport: RedisTransport) -> None:
        self._app, self._transport, self._tokens = app, transport, Tokens(transport.store)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, started, status, grant = Request(scope), time.perf_counter(), None, None
        trace = tracing.read_context(request.headers)

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        try:
            if scope["path"] not in _PUBLIC:
                grant = await self._identify(request)
                if not grant:
                    return await _unauthorised(request)(scope, receive, send_with_headers)
                request.state.caller = Caller(self._transport, grant)
            with tracing.continuing(trace):
                await self._app(scope, receive, send_with_headers)
        except (Exception, asyncio.CancelledError) as error:
            problem = _problem(error)
            if status is None:
                await _refuse(request, problem)(scope, receive, send_with_headers)
        finally:
            if scope["path"] not in _PROBES:
                # The query is left out, because a sign-in link has its secret there.
                facts = {"method": request.method, "path": scope["path"], "status": status, "by": grant and grant.name}
                facts |= tracing.log_fields(trace)
                log.info("request", **facts, ms=round((time.perf_counter() - started) * 1000, 1))

    async def _identify(self, request: Request) -> Grant | None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return await asyncio.to_thread(self._tokens.find, token.strip())
        # Only the page takes a cookie, since only its forms guard against forged requests.
        session = session_of(request)
        if session and is_page(request):
            return await asyncio.to_thread(self._tokens.find_session, session)
        return None


def _refuse(request: Request, problem: Problem) -> Response:
    if is_page(request):
        return render(request, "problem.html", problem.status, problem=problem)
    return _problem_response(problem)


def _problem_response(problem: Problem) -> Response:
    response = Response(problem.model_dump_json(exclude_none=True), problem.status, media_type=MEDIA_TYPE)
    if problem.retry_after is not None:
        response.headers["Retry-After"] = str(math.ceil(problem.retry_after))
    return response


def _unauthorised(request: Request) -> Response:
    error = NotAllowed("The token is missing, wrong or revoked. Send it as `Authorization: Bearer TOKEN`.")
    if is_page(request):
        response = render(request, "sign_in.html", 401, goal=request.scope["path"])
    else:
        response = _problem_response(Problem.of(error, 401))
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _problem(error: BaseException) -> Problem:
    if isinstance(error, asyncio.CancelledError):
        return Problem.of(Fault("The server is stopping."))
    if not isinstance(error, PatchkilnError):
        log.exception("request crashed")
        return Problem.of(Fault(f"An unexpected {type(error).__name__}; the server's log has the details."), 500)
    if isinstance(error, RedisFault):  # it may name Redis's address, and the caller may have no token
        log.warning("request failed", error=str(error))
        return Problem.of(Fault("Redis failed; the server's log has the details."))
    return Problem.of(error)
