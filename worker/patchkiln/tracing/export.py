"""Spans in the OpenTelemetry SDK, which reads the standard OTEL_* variables itself.

The provider is not made the global one. Libraries would add spans to that, with URLs and error messages in them.
"""

import os
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from importlib.metadata import entry_points, version

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from patchkiln.errors import ConfigError
from patchkiln.tracing import Attribute, TraceContext

_new_trace_id: ContextVar[str] = ContextVar("new_trace_id")


class _Ids(RandomIdGenerator):
    """The SDK has no other way to be told a new trace's id."""

    def generate_trace_id(self) -> int:
        return int(_new_trace_id.get(), 16)


class Span:
    def __init__(self, tracer: trace.Tracer, started: trace.Span) -> None:
        self._tracer, self._span = tracer, started

    def start_child(self, name: str, attributes: Mapping[str, Attribute], started_ns: int | None = None) -> "Span":
        below = trace.set_span_in_context(self._span, Context())
        child = Span(self._tracer, self._tracer.start_span(name, below, start_time=started_ns))
        child.annotate(attributes)
        return child

    def annotate(self, attributes: Mapping[str, Attribute]) -> None:
        self._span.set_attributes({f"patchkiln.{key}": value for key, value in attributes.items() if value is not None})

    def end(self, error: str | None, ended_ns: int | None = None) -> None:
        if error:
            self._span.set_attribute("error.type", error)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end(ended_ns)


class Exporter:
    def __init__(self, names: str) -> None:
        """`names` is as in OTEL_TRACES_EXPORTER."""
        ours = Resource.create({"service.name": "patchkiln", "service.version": version("patchkiln")})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), id_generator=_Ids())
        for name in names.split(","):
            self._provider.add_span_processor(BatchSpanProcessor(_span_exporter(name.strip())))
        self._tracer = self._provider.get_tracer("patchkiln")

    def start_job(self, context: TraceContext, trace_id: str) -> Span:
        _new_trace_id.set(trace_id)
        parent = TraceContextTextMapPropagator().extract(context, Context())
        return Span(self._tracer, self._tracer.start_span("job", parent, trace.SpanKind.CONSUMER))

    def flush(self) -> None:
        self._provider.force_flush()


def _span_exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter(out=sys.stderr)  # standard output holds a command's result
    if name == "otlp":
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        name = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise ConfigError(
        f"no exporter {name} is installed; try: pip install opentelemetry-exporter-{name.replace('_', '-')}"
    )
