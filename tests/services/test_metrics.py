import pytest

from collector import Collector
from fleet import until

SIX = ("gateway", "router", "worker", "aggregator", "store", "connector")


@pytest.mark.parametrize(("protocol", "services"), [("http/protobuf", SIX), ("grpc", SIX[:3])])
async def test_every_service_exports_over_otlp(fleet, protocol, services):
    with Collector(protocol) as collector:
        settings = {"OTEL_METRIC_EXPORT_INTERVAL": "300", "MUTOSCOPE_MODEL": "sleep:0.05"}
        fleet.start(*services, MUTOSCOPE_STORE=str(fleet.folder), **settings, **collector.settings)
        replies = [await fleet.send() for _ in range(3)] + [await fleet.send(size=1)]

        def points(service, name):
            found = [
                m for by, m in collector.metrics if (by, m.name) == (service, f"mutoscope.{name}")
            ]
            return getattr(found[-1], found[-1].WhichOneof("data")).data_points if found else []

        def outcomes():
            return {
                label.value.string_value: point.as_int
                for point in points("gateway", "jobs")
                for label in point.attributes
                if label.key == "outcome"
            }

        await until(lambda: all([p.as_int for p in points(s, "ready")] == [1] for s in services))
        await until(lambda: outcomes() == {"succeeded": 3, "invalid": 1})
        await until(lambda: [point.count for point in points("worker", "work.duration")] == [3])
        work_s = sum(reply["timings"]["work_s"] for reply in replies[:3])
        assert points("worker", "work.duration")[0].sum >= work_s
        await until(lambda: {service for service, _ in collector.spans} == set(SIX[:3]))
