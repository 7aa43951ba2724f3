"""OpenTelemetry, set up by the standard OTEL_* variables, and logs that carry the trace id."""

import logging
import os
from collections.abc import Mapping
from contextvars import ContextVar
from functools import cache, lru_cache
from importlib import import_module
from random import getrandbits
from typing import TYPE_CHECKING, Any, Literal

from opentelemetry import context, propagate, trace
from opentelemetry.context import Context

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

tracer = trace.get_tracer("mutoscope")

MAX_HEADER_CHARACTERS = 600


Fields = tuple[tuple[str, str], ...]
# Remembering the headers that a task received brings a hop from 10 µs, with the propagator's own
# extract and inject, down to 2. A job makes about ten hops.
_RECEIVED = ContextVar[tuple[Context, Fields] | None]("received", default=None)


class _Unrecorded(trace.NoOpTracer):
    """For when nobody exports spans. They still pass a trace's id on, for the logs.

    The SDK with no exporter would do the same, but a span costs it 22 µs against 5 here, and
    importing it adds 45 ms to every start.
    """

    def start_span(
        self, name: str, context: Context | None = None, *_: Any, **__: Any
    ) -> trace.Span:
        if (parent := trace.get_current_span(context)).get_span_context().is_valid:
            return parent
        sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)  # another process may export
        ids = trace.SpanContext(getrandbits(128) or 1, getrandbits(64) or 1, False, sampled)
        return trace.NonRecordingSpan(ids)


class _UnrecordedProvider(trace.NoOpTracerProvider):
    def get_tracer(self, *_: Any, **__: Any) -> trace.Tracer:
        return _Unrecorded()


def trace_headers() -> dict[str, str]:
    current = context.get_current()
    if not current:
        return {}
    if (received := _RECEIVED.get()) and received[0] == current:
        return dict(received[1])
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return dict(_fields(carrier))


def trace_context(headers: Mapping[str, str] | None) -> Context:
    return _extract(_fields(headers)) if headers else Context()


def continue_trace(headers: Mapping[str, str] | None) -> None:
    """For the rest of this task. While no span is added, its messages repeat these headers."""
    fields = _fields(headers) if headers else ()
    context.attach(extracted := _extract(fields))
    _RECEIVED.set((extracted, fields))


def _fields(headers: Mapping[str, str]) -> Fields:
    # Callers choose the baggage and the trace state, and headers have only so much room.
    return tuple(
        (lower, value)
        for name, value in headers.items()
        if (lower := name.lower()) in _field_names() and len(value) <= MAX_HEADER_CHARACTERS
    )


@cache
def _field_names() -> set[str]:
    return {name.lower() for name in propagate.get_global_textmap().fields}


@lru_cache(256)  # a job's messages share their headers
def _extract(fields: Fields) -> Context:
    return propagate.extract(dict(fields), Context())


def trace_id() -> str:
    return f"{trace.get_current_span().get_span_context().trace_id:032x}"


def resource(service: str) -> "Resource":
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    named = Resource.create({"service.name": f"mutoscope-{service}"})
    return named.merge(OTELResourceDetector().detect())


def otlp_transport(signal: Literal["TRACES", "METRICS"]) -> str | None:
    """The package of the exporter that the environment asks for, if it asks for one."""

    def setting(name: str) -> str | None:
        prefix = "OTEL_EXPORTER_OTLP"
        return os.environ.get(f"{prefix}_{signal}_{name}") or os.environ.get(f"{prefix}_{name}")

    exporters = os.environ.get(f"OTEL_{signal}_EXPORTER", "otlp" if setting("ENDPOINT") else "")
    protocol = "grpc" if setting("PROTOCOL") == "grpc" else "http"
    return f"opentelemetry.exporter.otlp.proto.{protocol}" if "otlp" in exporters else None


def start_tracing(service: str) -> None:
    """Spans are recorded and exported only if the environment asks."""
    if not (transport := otlp_transport("TRACES")):
        return trace.set_tracer_provider(_UnrecordedProvider())
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=resource(service))
    exporter = import_module(f"{transport}.trace_exporter").OTLPSpanExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)


def start_logging(service: str) -> None:
    def add_trace(record: logging.LogRecord) -> bool:
        span = trace.get_current_span().get_span_context()
        record.trace = f" trace_id={span.trace_id:032x}" if span.is_valid else ""
        return True

    handler = logging.StreamHandler()
    handler.addFilter(add_trace)
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)s {service}: %(message)s%(trace)s",
        handlers=[handler],
        force=True,
    )
    for package in ("mutoscope", f"mutoscope_{service}"):
        logging.getLogger(package).setLevel(logging.INFO)
