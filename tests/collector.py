"""An OTLP receiver, over HTTP and gRPC, built on the official protobuf definitions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def service_of(batch):
    facts = {fact.key: fact.value.string_value for fact in batch.resource.attributes}
    return facts["service.name"].removeprefix("mutoscope-")


class Collector:
    """`settings` point at it. It lists each (service, span) and (service, metric) that arrives."""

    def __init__(self, protocol="http/protobuf"):
        self.spans, self.metrics = [], []
        port = self._serve_grpc() if protocol == "grpc" else self._serve_http()
        self.settings = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def _take(self, signal, body):
        if "trace" in signal.lower():
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.spans += [(service_of(batch), s) for c in batch.scope_spans for s in c.spans]
        else:
            for batch in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                found = [metric for scope in batch.scope_metrics for metric in scope.metrics]
                self.metrics += [(service_of(batch), metric) for metric in found]
        return b""

    def _serve_http(self):
        take = self._take

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                take(self.path, self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port

    def _serve_grpc(self):
        import grpc

        server = grpc.server(ThreadPoolExecutor(2))
        for name in ("trace.v1.TraceService", "metrics.v1.MetricsService"):
            export = grpc.unary_unary_rpc_method_handler(
                lambda body, _, n=name: self._take(n, body)
            )
            name = f"opentelemetry.proto.collector.{name}"
            handler = grpc.method_handlers_generic_handler(name, {"Export": export})
            server.add_generic_rpc_handlers([handler])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stop = lambda: server.stop(0).wait()
        return port
