"""OpenTelemetry, set up by the standard OTEL_* variables, and logs that carry the trace id."""

import logging
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from random import getrandbits
from typing import TYPE_CHECKING, Any, Literal

from opentelemetry import context, propagate, trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

from mutoscope.errors import MutoscopeError

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

LOG_LEVEL, LOG_LEVELS = "MUTOSCOPE_LOG_LEVEL", ("info", "warning", "error")
MAX_HEADER_CHARACTERS = 600
PARENT = "traceparent"  # W3C's: version, trace id, span id and flags

_NO_NEW_SPAN = nullcontext()


class _Relayed(trace.NonRecordingSpan):
    """Stands for a trace in a process that exports none. Its headers pass on without parsing."""

    def __init__(self, headers: dict[str, str]) -> None:
        self.headers = headers

    def __repr__(self) -> str:
        return f"_Relayed({self.headers})"

    def get_span_context(self) -> trace.SpanContext:
        return trace.get_current_span(trace_context(self.headers)).get_span_context()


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
        return span if span is not trace.INVALID_SPAN else _new_trace()

    def start_as_current_span(
        self,
        name: str,
        parent: Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        **options: Any,
    ) -> AbstractContextManager[object]:
        if self.exported:
            return self.exported.start_as_current_span(name, parent, kind, **options)
        if parent is None and trace.get_current_span() is not trace.INVALID_SPAN:
            return _NO_NEW_SPAN
        return within(self.start_span(name, parent))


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
    """It is marked as sampled, as another process may export."""
    return _Relayed({PARENT: f"00-{getrandbits(128) or 1:032x}-{getrandbits(64) or 1:016x}-01"})


def trace_headers() -> dict[str, str]:
    if isinstance(span := trace.get_current_span(), _Relayed):
        return dict(span.headers)
    carrier: dict[str, str] = {}
    if context.get_current():
        propagate.inject(carrier)
    return _fields(carrier)


def trace_context(headers: Mapping[str, str] | None) -> Context:
    fields = _fields(headers) if headers else None
    return propagate.extract(fields, Context()) if fields else Context()


def continue_trace(headers: Mapping[str, str]) -> None:
    """From here on in this context, for headers that one of our own processes wrote."""
    if tracer.exported or PARENT not in headers:
        context.attach(trace_context(headers))
    else:
        context.attach(trace.set_span_in_context(_Relayed(_fields(headers)), Context()))


def _fields(headers: Mapping[str, str]) -> dict[str, str]:
    # Callers choose the baggage and the trace state, and headers have only so much room.
    names = _field_names()
    return {
        lower: value
        for name, value in headers.items()
        if (lower := name.lower()) in names and len(value) <= MAX_HEADER_CHARACTERS
    }


@cache
def _field_names() -> set[str]:
    return {PARENT, *(name.lower() for name in propagate.get_global_textmap().fields)}


def trace_id() -> str:
    """All zeros outside a trace."""
    if isinstance(span := trace.get_current_span(), _Relayed):
        return span.headers.get(PARENT, "")[3:35]
    return f"{span.get_span_context().trace_id:032x}"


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
        record.trace = f" trace_id={found}" if (found := trace_id()).strip("0") else ""
        return True

    # The format has none of these, and each costs every record something.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
    if (level := (os.environ.get(LOG_LEVEL) or "info").strip().lower()) not in LOG_LEVELS:
        raise MutoscopeError(f"{LOG_LEVEL} is one of {', '.join(LOG_LEVELS)}, and not {level!r}.")
    handler = logging.StreamHandler()
    handler.addFilter(add_trace)
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)s {service}: %(message)s%(trace)s",
        handlers=[handler],
        force=True,
    )
    for package in ("mutoscope", f"mutoscope_{service}"):
        logging.getLogger(package).setLevel(level.upper())
