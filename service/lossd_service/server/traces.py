"""OpenTelemetry: a span for each request, in the caller's trace. Off unless an OTLP endpoint is set."""

import os
import time

from lossd_service.api.ticket import Ticket
from lossd_service.server.logs import summarize
from lossd_service.server.settings import StartError

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_OUR_FAULTS = {"INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED"}


def is_configured() -> bool:
    turned_off = (
        os.environ.get("OTEL_SDK_DISABLED") == "true" or os.environ.get("OTEL_TRACES_EXPORTER") == "none"
    )
    return any(map(os.environ.get, _ENDPOINTS)) and not turned_off


class Traces:
    def __init__(self) -> None:
        try:
            from opentelemetry import propagate, trace
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise StartError("an OTLP endpoint is set, but traces need lossd's extra `otel`") from None
        self._trace, self._extract = trace, propagate.extract
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "lossd")})
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("lossd")

    def __call__(self, ticket: Ticket) -> None:
        """The span is made once the request is over, so no context has to follow it through the engine."""
        if ticket.operation in ("health", "page", "other"):
            return
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in ticket.headers.items()}
        summary, now = summarize(ticket), time.time_ns()
        span = self._tracer.start_span(
            f"lossd.{ticket.operation}",
            self._extract(headers),
            self._trace.SpanKind.SERVER,
            {f"lossd.{name}": value for name, value in summary.items()},
            start_time=now - int((time.monotonic() - ticket.started) * 1e9),
        )
        if summary["code"] in _OUR_FAULTS:
            span.set_status(self._trace.StatusCode.ERROR, summary["code"])
        span.end(now)

    def close(self) -> None:
        self._provider.force_flush(2000)
