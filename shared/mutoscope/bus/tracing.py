"""OpenTelemetry, set up by the standard OTEL_* variables, and logs that carry the trace id."""

import logging
import os
from collections.abc import Mapping

from opentelemetry import propagate, trace
from opentelemetry.context import Context

tracer = trace.get_tracer("mutoscope")

MAX_HEADER_CHARACTERS = 600


def trace_headers() -> dict[str, str]:
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    # Callers choose the baggage and the trace state, and headers have only so much room.
    return {name: value for name, value in carrier.items() if len(value) <= MAX_HEADER_CHARACTERS}


def trace_context(headers: Mapping[str, str] | None) -> Context:
    return propagate.extract({name.lower(): value for name, value in (headers or {}).items()})


def start_tracing(service: str) -> None:
    """Spans always get ids, for the logs. They are exported only if the environment asks."""
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    def setting(name: str) -> str | None:
        prefix = "OTEL_EXPORTER_OTLP"
        return os.environ.get(f"{prefix}_TRACES_{name}") or os.environ.get(f"{prefix}_{name}")

    named = Resource.create({"service.name": f"mutoscope-{service}"})
    provider = TracerProvider(resource=named.merge(OTELResourceDetector().detect()))
    if "otlp" in os.environ.get("OTEL_TRACES_EXPORTER", "otlp" if setting("ENDPOINT") else "none"):
        exporter: SpanExporter
        if setting("PROTOCOL") == "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            exporter = over_grpc.OTLPSpanExporter()
        else:
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            exporter = over_http.OTLPSpanExporter()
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
