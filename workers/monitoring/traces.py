"""OpenTelemetry spans: one for each request, under its caller's, and one for each batch, linked to them."""

import threading
import time
from collections.abc import Sequence

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from busload.kinds import KINDS
from busload.store.claims import Verdict
from busload.workers.runtime.observer import Call, Observer
from busload.workers.runtime.request import Request

_FLUSH_SECONDS = 3


class Traces(Observer):
    """Its providers are its own, so a batched task is free to set the global one."""

    def __init__(self) -> None:
        resource = Resource.create({SERVICE_NAME: "busload-worker"}).merge(OTELResourceDetector().detect())
        for_requests = TracerProvider(resource=resource, shutdown_on_exit=False)
        # A batch is traced whenever one of its requests is, whatever the sampler would make of a new trace.
        limits = SpanLimits(max_links=SpanLimits.UNSET)
        for_batches = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False, span_limits=limits)
        self._processor = BatchSpanProcessor(OTLPSpanExporter())
        for provider in (for_requests, for_batches):
            provider.add_span_processor(self._processor)
        self._requests, self._batches = for_requests.get_tracer("busload"), for_batches.get_tracer("busload")
        self._spans: dict[Request, Span] = {}

    def claimed(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request.eta is not None:
                continue
            span = self._requests.start_span(
                f"busload.{request.model.kind}",
                _callers_context(request),
                SpanKind.CONSUMER,
                {
                    "busload.kind": request.model.kind,
                    "busload.model": request.model.name,
                    "messaging.system": "busload",
                    "messaging.operation.type": "process",
                    "messaging.destination.name": request.model.queue,
                    "messaging.message.id": request.id,
                    "busload.items": len(request.items),
                },
                start_time=_unix_ns(request.claim.arrived),
            )
            if span.is_recording():
                self._spans[request] = span

    def called(self, call: Call) -> None:
        spans = [span for request in call.requests if (span := self._spans.get(request))]
        if not (spans and self._worth_a_span(call)):
            return
        model = call.requests[0].model
        batch = self._batches.start_span(
            "busload.batch",
            Context(),
            attributes={
                "busload.kind": model.kind,
                "busload.model": model.base or model.name,
                "busload.batch.id": call.id,
                "busload.batch.size": call.size,
                "busload.batch.tokens": call.tokens,
                **({"busload.batch.closed_by": call.closed_by} if call.closed_by else {}),
            },
            links=[Link(span.get_span_context()) for span in spans],
            start_time=_unix_ns(call.started),
        )
        if call.error:
            _fail(batch, call.error)
        batch.end(_unix_ns(call.started + call.seconds))
        # Most viewers follow links only outwards, and a reader starts from the request.
        for span in spans:
            if span.is_recording():
                span.add_link(batch.get_span_context())

    def _worth_a_span(self, call: Call) -> bool:
        """Generation takes a step for each token, so only those in which a request joins are traced."""
        return not KINDS[call.requests[0].model.kind].streams or any(
            r.spent.started == call.started for r in call.requests
        )

    def settled(self, outcomes: Sequence[tuple[Request, Verdict]]) -> None:
        for request, verdict in outcomes:
            if not (span := self._spans.pop(request, None)):
                continue
            span.set_attributes({"busload.state": verdict, "busload.batch.size": request.spent.batch_size})
            for name, moment in (
                ("started", request.spent.started),
                ("first token", request.spent.first_token),
            ):
                if moment is not None:
                    span.add_event(name, timestamp=_unix_ns(moment))
            if verdict == "failed":
                _fail(span, request.error.code if request.error else "failed")
            span.end()

    def close(self) -> None:
        self.settled([(request, "lost") for request in list(self._spans)])
        # The exporter keeps trying a collector that is down for longer than a worker may take to leave.
        flush = threading.Thread(target=self._processor.shutdown, name="traces", daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


def _callers_context(request: Request) -> Context:
    headers = request.message.headers if request.message else {}
    carrier = {
        name: text for name in ("traceparent", "tracestate") if isinstance(text := headers.get(name), str)
    }
    return TraceContextTextMapPropagator().extract(carrier)


def _fail(span: Span, code: str) -> None:
    """Only the code: an error's message can quote the input."""
    span.set_status(StatusCode.ERROR)
    span.set_attribute("error.type", code)


def _unix_ns(moment: float) -> int:
    return time.time_ns() + round((moment - time.monotonic()) * 1e9)
