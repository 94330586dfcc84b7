"""The application, and the server that runs it."""

import asyncio
import gc
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException

from patchkiln.client.problems import Problem
from patchkiln.errors import BadRequest
from patchkiln.queue.desk import Desk
from patchkiln.queue.store import Store, faults
from patchkiln.server import api, page
from patchkiln.server.door import Door, refuse
from patchkiln.server.metrics import Metrics
from patchkiln.server.openapi import PROBLEMS, describe
from patchkiln.server.tokens import Tokens
from patchkiln.server.wire import Who

THREADS = 64  # for short calls to Redis; waiting takes none
KEEP_ALIVE = 75  # seconds; longer than clients and proxies keep an idle connection, so that it is they who close it
STOP_WAIT = 1  # seconds; waits and streams are then cut, and their callers come back


def make_app(redis_url: str) -> FastAPI:
    desk, probe = Desk(redis_url), Store(redis_url, retries=1)
    metrics = Metrics(desk.store)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
        gc.freeze()  # so that no request waits for a collection that walks all of the framework
        yield
        await desk.close_async()

    app = FastAPI(
        title="Patchkiln",
        summary="Apply a model's patch calls in a sandbox, run the checks, and commit all of it or none of it.",
        version=version("patchkiln"),
        lifespan=lifespan,
        openapi_url=None,  # with it go the pages that load outside assets
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        responses=PROBLEMS,
    )
    app.state.tokens = Tokens(desk.store)
    app.add_middleware(Door, desk=desk)
    app.include_router(api.router)
    app.include_router(page.router, include_in_schema=False)

    @app.get("/healthz", response_class=PlainTextResponse, openapi_extra={"security": []})
    async def health() -> str:
        """Whether the server runs."""
        return "ok\n"

    @app.get("/readyz", response_class=PlainTextResponse, openapi_extra={"security": []})
    def readiness() -> str:
        """Whether it can reach the queue."""
        with faults():
            probe.redis.ping()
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
        causes = "; ".join(f"{cause['loc'][-1]}: {cause['msg']}" for cause in error.errors())
        return refuse(request, Problem.of(BadRequest(causes)))

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        response = refuse(request, Problem.of(BadRequest(error.detail), error.status_code))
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
