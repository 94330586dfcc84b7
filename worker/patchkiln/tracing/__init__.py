"""OpenTelemetry traces: carrying a caller's trace to its job, and the job's spans.

Nothing of OpenTelemetry is imported until a variable turns tracing on, or the caller has imported it. A span holds
names, ids and numbers. It gets no command, output or error message, since those may quote source or a secret.
"""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from patchkiln.errors import Fault

if TYPE_CHECKING:
    from patchkiln.tracing.export import Exporter, Span

TraceContext = dict[str, str]  # the headers of W3C Trace Context; empty if there is no trace
Attribute = str | int | float | bool | None  # None is left out

_SWITCHES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")
_TRACEPARENT = r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
_TRACESTATE = r"[ -~]{1,512}"

_received: ContextVar[TraceContext | None] = ContextVar("received_trace", default=None)
_current: ContextVar["Span | None"] = ContextVar("span", default=None)


def read_context(headers: Mapping[str, Any]) -> TraceContext:
    """As the standard asks, a header that is not valid is ignored, and does not fail the request."""
    parent, state = (str(headers.get(name) or "").strip() for name in ("traceparent", "tracestate"))
    if not re.fullmatch(_TRACEPARENT, parent):
        return {}
    return {"traceparent": parent} | ({"tracestate": state} if re.fullmatch(_TRACESTATE, state) else {})


@contextmanager
def continuing(headers: Mapping[str, Any]) -> Iterator[TraceContext]:
    """Jobs that are submitted in this block belong to the trace that a request's headers name."""
    context = read_context(headers)
    token = _received.set(context)
    try:
        yield context
    finally:
        _received.reset(token)


def callers_context() -> TraceContext:
    """The program's own current span, else the request that is being served, else $TRACEPARENT."""
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace import get_current_span

        if get_current_span().get_span_context().is_valid:
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            headers: TraceContext = {}
            TraceContextTextMapPropagator().inject(headers)
            return read_context(headers)
    if (received := _received.get()) is not None:
        return received
    return read_context({name: os.environ.get(name.upper()) for name in ("traceparent", "tracestate")})


def log_fields(context: TraceContext, job_id: str | None = None) -> dict[str, str]:
    """The trace's id, if there is a trace.

    A job whose caller has none gets an id that follows from its own, so that all its attempts are in one trace.
    """
    if context:
        return {"trace_id": context["traceparent"].split("-")[1]}
    return {"trace_id": hashlib.sha256(job_id.encode()).hexdigest()[:32]} if job_id and _exporter() else {}


@contextmanager
def job_span(job_id: str, context: TraceContext, expected: tuple[type[Exception], ...]) -> Iterator[None]:
    """The span of one attempt at a job. Any exception but the `expected` ones marks it as failed."""
    exporter = _exporter()
    started = exporter.start_job(context, **log_fields(context, job_id)) if exporter else None
    with _made_current(started, Exception, expected):
        yield


@contextmanager
def span(name: str, **attributes: Attribute) -> Iterator[None]:
    """A part of the job that this thread works for. Outside a job that is traced, it does nothing."""
    parent = _current.get()
    with _made_current(parent and parent.start_child(name, attributes), Fault):
        yield


def add_span(name: str, started_ns: int, ended_ns: int, *, error: str | None, **attributes: Attribute) -> None:
    """Like `span`, for work that is already over."""
    if parent := _current.get():
        parent.start_child(name, attributes, started_ns).end(error, ended_ns)


def annotate(**attributes: Attribute) -> None:
    if current := _current.get():
        current.annotate(attributes)


def flush() -> None:
    """Send the spans that still wait. A process that leaves without running `atexit` must call this."""
    if _exporter.cache_info().currsize and (exporter := _exporter()):
        exporter.flush()


@contextmanager
def _made_current(
    started: "Span | None", errors: type[Exception], expected: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    token, error = _current.set(started), None
    try:
        yield
    except errors as raised:
        error = None if isinstance(raised, expected) else type(raised).__name__
        raise
    finally:
        _current.reset(token)
        if started:
            started.end(error)


@functools.cache
def _exporter() -> "Exporter | None":
    """First called for a job, and so after a worker's fork."""
    disabled, chosen = (os.environ.get(name, "").strip().lower() for name in ("OTEL_SDK_DISABLED", _SWITCHES[-1]))
    if disabled == "true" or chosen == "none" or not any(map(os.environ.get, _SWITCHES)):
        return None
    import structlog

    # The variables may be meant for every program on a host, so a problem with them must not stop jobs.
    try:
        from patchkiln.tracing.export import Exporter

        return Exporter(chosen or "otlp")
    except ImportError as error:
        structlog.get_logger().warning("tracing is off", error=f"{error}. Run: pip install 'patchkiln[otel]'")
    except Exception as error:
        structlog.get_logger().warning("tracing is off", error=str(error))
    return None
