"""OpenTelemetry, set up by the standard OTEL_* variables, and logs that carry the trace id."""

import logging
import os
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Literal

from opentelemetry import context, propagate, trace
from opentelemetry.context import Context

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

tracer = trace.get_tracer("mutoscope")

MAX_HEADER_CHARACTERS = 600


def trace_headers() -> dict[str, str]:
    carrier: dict[str, str] = {}
    if not context.get_current():
        return carrier
    propagate.inject(carrier)
    # Callers choose the baggage and the trace state, and headers have only so much room.
    return {name: value for name, value in carrier.items() if len(value) <= MAX_HEADER_CHARACTERS}


def trace_context(headers: Mapping[str, str] | None) -> Context:
    if not headers:
        return Context()
    return propagate.extract({name.lower(): value for name, value in headers.items()})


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
    """Spans always get ids, for the logs. They are exported only if the environment asks."""
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=resource(service))
    if transport := otlp_transport("TRACES"):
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
