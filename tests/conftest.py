import asyncio
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import HealthCheck, settings
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import mutoscope
from fleet import Fleet
from histories import Twin
from mutoscope.sequences import Store

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    """A developer's own stack, or collector, must never see a test."""
    for name in Fleet.outside_settings():
        monkeypatch.delenv(name)


@pytest.fixture
def fleet(tmp_path):
    """A nats-server with no services yet, for a test that breaks things."""
    with Fleet(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def shared_fleet(tmp_path_factory):
    """A gateway, a router and one worker, for tests that leave them as they found them.

    The router learns costs from earlier tests' jobs, so its wait is one that no cost can exceed.
    """
    with Fleet(tmp_path_factory.mktemp("fleet")) as started:
        started.start("gateway", "router --max-wait 3600", "worker --model stand_ins:Scripted")
        yield started


@pytest.fixture
async def client(shared_fleet):
    async with mutoscope.connect(shared_fleet.url) as connected:
        own = asyncio.all_tasks()
        yield connected
        # A test that fails half-way must not leave its job on the shared worker.
        if left := asyncio.all_tasks() - own:
            for task in left - {asyncio.current_task()}:
                task.cancel()
            await asyncio.sleep(0.1)


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """A store and a connector. Tests share its folder, `served.store`, with a table each."""
    with Fleet(tmp_path_factory.mktemp("served")) as started:
        started.store = started.folder / "store"
        started.start("store", "connector", MUTOSCOPE_STORE=str(started.store))
        yield started


@pytest.fixture(scope="module", params=["embedded", "nats", "flight"])
def store(request, served):
    """The same folder, read in each of the three ways."""
    served.store.mkdir(exist_ok=True)
    if request.param == "embedded":
        opened = Store.open(served.store)
    else:
        opened = Store.connect(served.url, flight=request.param == "flight")
    with opened:
        yield opened


@pytest.fixture
def new_twin(served):
    return lambda: Twin(served.store, f"t{uuid.uuid4().hex}")


@pytest.fixture
def collector():
    """OTLP over HTTP: the variables that point at it, and each (service, span) that arrives."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                facts = {fact.key: fact.value.string_value for fact in batch.resource.attributes}
                service = facts["service.name"].removeprefix("mutoscope-")
                spans.extend((service, span) for scope in batch.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "50"}, spans
        server.shutdown()
