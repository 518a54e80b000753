"""A receiver of traces on loopback, made of OTLP's own service and messages."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.exports = []

    def Export(self, request, context):
        self.exports.append(request)
        return messages.ExportTraceServiceResponse()

    def spans(self, trace_id):
        """In the order in which they began."""
        groups = [group for export in self.exports for group in export.resource_spans]
        spans = [span for group in groups for scope in group.scope_spans for span in scope.spans]
        found = [span for span in spans if span.trace_id.hex() == trace_id]
        return sorted(found, key=lambda span: span.start_time_unix_nano)


def attributes(owner):
    def plain(value):
        inner = getattr(value, value.WhichOneof("value"))
        return [plain(each) for each in inner.values] if hasattr(inner, "values") else inner

    return {pair.key: plain(pair.value) for pair in owner.attributes}


@contextmanager
def over_grpc():
    receiver = Receiver()
    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(receiver, server)
    receiver.endpoint = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield receiver
    finally:
        server.stop(0).wait()


@contextmanager
def over_http():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            receiver.Export(messages.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.endpoint = f"http://127.0.0.1:{server.server_port}/v1/traces"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield receiver
        finally:
            server.shutdown()
