"""OpenTelemetry, set up by the standard OTEL_* variables, and logs that carry the trace id."""

import logging
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from random import getrandbits
from typing import TYPE_CHECKING, Any, Literal

from opentelemetry import context, propagate, trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

MAX_HEADER_CHARACTERS = 600

Fields = tuple[tuple[str, str], ...]
# Remembering the headers that a task received brings a hop from 10 µs, with the propagator's own
# extract and inject, down to 2.
_RECEIVED = ContextVar[tuple[Context, Fields] | None]("received", default=None)
_NO_NEW_SPAN = nullcontext()
_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)  # as another process may export


class _Tracer:
    """OpenTelemetry's, until a service finds that nobody exports its spans.

    It then only passes a trace's id on, for the logs. The SDK with no exporter would do the same,
    but a span costs it 22 µs, and importing it adds 45 ms to every start.
    """

    def __init__(self) -> None:
        self.exported: trace.Tracer | None = trace.get_tracer("mutoscope")

    def start_span(
        self,
        name: str,
        parent: Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        **options: Any,
    ) -> trace.Span:
        if self.exported:
            return self.exported.start_span(name, parent, kind, **options)
        span = trace.get_current_span(parent)
        return span if span.get_span_context().is_valid else _new_trace()

    def start_as_current_span(
        self,
        name: str,
        parent: Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        **options: Any,
    ) -> AbstractContextManager[object]:
        if self.exported:
            return self.exported.start_as_current_span(name, parent, kind, **options)
        span = self.start_span(name, parent)
        return _NO_NEW_SPAN if span is trace.get_current_span() else within(span)


tracer = _Tracer()


class within:
    """Makes a span the current one. `trace.use_span` also records exceptions, at a price."""

    def __init__(self, span: trace.Span) -> None:
        self._span = span

    def __enter__(self) -> None:
        self._token = context.attach(trace.set_span_in_context(self._span))

    def __exit__(self, *_: object) -> None:
        context.detach(self._token)


def _new_trace() -> trace.Span:
    ids = trace.SpanContext(getrandbits(128) or 1, getrandbits(64) or 1, False, _SAMPLED)
    return trace.NonRecordingSpan(ids)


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
    """From here on in this task. While no span is added, its messages repeat these headers."""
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
        tracer.exported = None
        return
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

    # The format has none of these, and each costs every record something.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
    handler = logging.StreamHandler()
    handler.addFilter(add_trace)
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)s {service}: %(message)s%(trace)s",
        handlers=[handler],
        force=True,
    )
    for package in ("mutoscope", f"mutoscope_{service}"):
        logging.getLogger(package).setLevel(logging.INFO)
