"""OpenTelemetry metrics: always there for Prometheus, and pushed over OTLP if OTEL_* asks."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import ClassVar

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Counter, Histogram, Observation

from mutoscope.bus.tracing import otlp_transport, resource
from mutoscope.protocol.status import ServiceStatus

meter = metrics.get_meter("mutoscope")

BUCKETS_S = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
GAUGES = {
    "ready": "1 if the process is ready and on the bus.",
    "jobs.held": "Jobs that the process holds.",
    "workers": "Workers that a router knows, by state.",
    "jobs.waiting": "Jobs that wait in a router.",
    "load": "A region's own interactive demand, over its capacity.",
    "workers.wanted": "The workers that a region's demand and background jobs need. Scale on this.",
    "model.info": "1 for the version that a warm worker has.",
    "rollout.state": "1 for the state of a model's latest rollout.",
    "rollout.share": "The share of a model's jobs that was set for its canary.",
    "warm_up.failed": "1 if a worker has lately failed to warm up with new weights.",
    "ledger.up": "1 if a gateway reaches its ledger.",
    "ledger.unwritten": "Records that a gateway has yet to write.",
    "background.unfinished": "Background jobs that wait or run, in the whole ledger.",
    "store.behind": "Records in the tables' streams that a store has yet to read.",
    "store.stuck": "Tables that a store cannot keep up to date.",
}
Reading = tuple[str, float, dict[str, str]]


def seconds(name: str, description: str) -> Histogram:
    return meter.create_histogram(
        f"mutoscope.{name}", "s", description, explicit_bucket_boundaries_advisory=BUCKETS_S
    )


class Batch:
    """For what every job counts or times. The SDK takes it when it is read, or within a second.

    A measurement costs several times as much alone, as the SDK's code has left the CPU's caches.
    """

    every: ClassVar[list["Batch"]] = []

    def __init__(self, instrument: Counter | Histogram, *labels: str) -> None:
        self._instrument, self._labels = instrument, labels
        self._amounts = defaultdict[tuple[str, ...], list[float]](list)
        self.every.append(self)

    def add(self, amount: float, *label_values: str) -> None:
        self._amounts[label_values].append(amount)

    def flush(self) -> None:
        while self._amounts:
            values, amounts = self._amounts.popitem()
            labels = dict(zip(self._labels, values, strict=True))
            if isinstance(self._instrument, Counter):
                self._instrument.add(sum(amounts), labels)
            else:
                for amount in amounts:
                    self._instrument.record(amount, labels)


def flush_batches() -> None:
    for batch in Batch.every:
        batch.flush()


class Gauges:
    """Exporters have threads of their own, so they read what the event loop last put here."""

    def __init__(self) -> None:
        self._readings: list[Reading] = []
        for name, description in GAUGES.items():
            callbacks = [partial(self._observe, name)]
            meter.create_observable_gauge(f"mutoscope.{name}", callbacks, "", description)

    def update(self, status: ServiceStatus, is_ready: bool) -> None:
        self._readings = list(_readings(status, is_ready))

    def _observe(self, wanted: str, _: CallbackOptions) -> list[Observation]:
        return [Observation(n, labels) for name, n, labels in self._readings if name == wanted]


def _readings(status: ServiceStatus, is_ready: bool) -> Iterator[Reading]:
    here = {"region": status.region}
    yield "ready", int(is_ready), here | {"service": status.service}
    yield "jobs.held", status.jobs, here | {"service": status.service}
    for pool in status.load:
        labels = here | {"model": pool.model}
        yield "workers", pool.idle, labels | {"state": "idle"}
        yield "workers", pool.busy, labels | {"state": "busy"}
        yield "jobs.waiting", pool.waiting, labels
    for row in status.regions:
        labels = {"region": row.region, "model": row.model}
        yield "workers.wanted", row.workers_wanted, labels
        if row.load is not None:
            yield "load", row.load, labels
    for model in status.models if status.model_version else ():
        yield "model.info", 1, here | {"model": model, "model_version": status.model_version or ""}
    for rollout in status.rollouts:
        yield "rollout.state", 1, {"model": rollout.model, "state": rollout.state}
        if rollout.state == "canary" and rollout.share is not None:
            yield "rollout.share", rollout.share, {"model": rollout.model}
    for model in status.failures:
        yield "warm_up.failed", 1, here | {"model": model}
    if ledger := status.ledger:
        yield "ledger.up", int(ledger.up), here
        yield "ledger.unwritten", ledger.unwritten, here
        yield "background.unfinished", ledger.background, {}
    if store := status.store:
        yield "store.behind", store.behind, {"shard": str(store.shard)}
        yield "store.stuck", len(store.troubles), {"shard": str(store.shard)}


def start_metrics(service: str) -> None:
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
    from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

    readers: list[MetricReader] = [PrometheusMetricReader()]
    if transport := otlp_transport("METRICS"):
        exporter = import_module(f"{transport}.metric_exporter").OTLPMetricExporter()
        readers.append(PeriodicExportingMetricReader(exporter))
    metrics.set_meter_provider(MeterProvider(readers, resource(service), AlwaysOffExemplarFilter()))
