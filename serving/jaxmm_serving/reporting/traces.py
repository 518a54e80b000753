"""OpenTelemetry traces: a span for each request, and within it one for each stage.

Only a server with --otlp-traces-endpoint imports this. Its provider is not the global one, because
FastAPI would then add spans of its own, which hold URLs and the text of errors.
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import MutableHeaders

from jaxmm import __version__
from jaxmm.common.stages import stage_listener
from jaxmm.errors import SettingsError
from jaxmm_serving.reporting.record import RequestRecord

_PROTOCOL_NAMES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_PROPAGATOR = TraceContextTextMapPropagator()

# Its warnings quote a bad tracestate header, which a client with no key may send.
logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)


class Tracer:
    def __init__(self, provider: TracerProvider, model_name: str) -> None:
        self._tracer = provider.get_tracer("jaxmm", __version__)
        self._model_name = model_name

    @contextmanager
    def tracing(
        self, record: RequestRecord, handler: str, headers: MutableHeaders
    ) -> Iterator[None]:
        """It puts its own span in `headers`, so that a replica's span is a child of its front's."""
        offset = time.time() - time.monotonic()
        span = self._tracer.start_span(
            f"{record.method} {handler}",
            _PROPAGATOR.extract(headers),
            SpanKind.SERVER,
            {"http.request.method": record.method, "http.route": handler},
            start_time=_nanoseconds(record.arrived + offset),
        )
        _PROPAGATOR.inject(headers, set_span_in_context(span))
        if not span.is_recording():  # the caller or the sampler has left this trace out
            yield
            return
        record.trace_id = format_trace_id(span.get_span_context().trace_id)
        record.stages = []
        token = stage_listener.set(record.add_stage)
        try:
            yield
        finally:
            stage_listener.reset(token)
            self._add_stages(span, record, offset)
            self._describe(span, record)
            span.end(_nanoseconds(time.monotonic() + offset))

    def _add_stages(self, parent: Span, record: RequestRecord, offset: float) -> None:
        context = set_span_in_context(parent)
        for name, began, ended, error in [*(record.stages or ()), *record.unfinished_stages()]:
            span = self._tracer.start_span(name, context, start_time=_nanoseconds(began + offset))
            if error:
                span.set_attribute("error.type", error)
                span.set_status(StatusCode.ERROR)
            span.end(_nanoseconds(ended + offset))

    def _describe(self, span: Span, record: RequestRecord) -> None:
        span.set_attribute("http.response.status_code", record.status)
        span.set_attribute("gen_ai.request.id", record.id)
        if reason := record.finish_reason:
            span.set_attribute("gen_ai.response.finish_reasons", reason.split(","))
        if (usage := record.usage) and usage.prompt:
            span.set_attribute("gen_ai.response.model", record.adapter or self._model_name)
            span.set_attribute("gen_ai.usage.prompt_tokens", usage.prompt)
            span.set_attribute("gen_ai.usage.completion_tokens", usage.completion)
        if record.has_failed:
            span.set_status(StatusCode.ERROR)


@contextmanager
def exporting(endpoint: str, model_name: str) -> Iterator[Tracer]:
    """A thread sends the spans in batches. Leaving sends those that are left."""
    about = {"service.version": __version__}
    resource = Resource.create(about)  # which adds what the OTEL_ variables say
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "jaxmm"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    try:
        yield Tracer(provider, model_name)
    finally:
        provider.shutdown()


def _exporter(endpoint: str) -> SpanExporter:
    """As in vLLM, the default is gRPC without TLS. An https endpoint has TLS."""
    if not endpoint:
        raise SettingsError("--otlp-traces-endpoint is empty.")
    name = next((name for name in _PROTOCOL_NAMES if os.environ.get(name)), "")
    protocol = os.environ.get(name, "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https://"))
    if protocol != "http/protobuf":
        raise SettingsError(f"{name} is grpc or http/protobuf, not {protocol!r:.40}.")
    if not endpoint.startswith(("http://", "https://")):
        raise SettingsError(
            "With http/protobuf, --otlp-traces-endpoint is like http://HOST:4318/v1/traces."
        )
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(endpoint)


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
