"""GET /metrics: queues and usage as Redis has them, with or without a worker, and this gateway's replies."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from busload.errors import BusloadError
from busload.producers.gateway.http.guard import is_operator
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.status import FleetStatus, ModelStatus, read_status
from busload.store.usage import Totals, read_totals
from busload.wire.models import kind_of_queue, name_of_queue, queue_name
from busload.wire.results import FINAL_STATES

# Well inside a scrape's timeout, so that an outage is reported as Redis's and not as the gateway's.
_REDIS_TIMEOUT = 2.0
_MODEL = ("kind", "model")

_LANE_GAUGES = {
    "length": ("busload_queue_length", "Requests in line."),
    "items": ("busload_queue_items", "Items in open requests, running ones too."),
    "bytes": ("busload_queue_bytes", "Bytes charged for open requests and their results."),
    "kept_bytes": ("busload_queue_kept_bytes", "Bytes of finished results that Redis keeps."),
    "usage": ("busload_queue_usage_ratio", "The part of its limit that a lane has reached."),
    "oldest_seconds": ("busload_queue_oldest_seconds", "How long the first request in line has waited."),
}
_VERSION_GAUGES = {
    "current": "Whether this version answers the requests that are not pinned.",
    "workers": "Ready workers of this version.",
    "waiting": "Pinned requests that are in line for this version alone.",
}
_REQUEST_COUNTERS = {
    "accepted": "Requests admitted through a busload client or a gateway.",
    "refused": "Requests turned away because their lane, or Redis, was full.",
    "redone": "Requests put back in line because their worker's lease lapsed.",
    "dead_lettered": "Messages moved to the dead letters.",
}
_TOKEN_COUNTERS = {
    "prompt_tokens": "Tokens that a tenant's finished requests had the model read.",
    "completion_tokens": "Tokens that a tenant's finished requests had the model write.",
    "cached_tokens": "Those of a tenant's prompt tokens that came from the cache.",
}

_replies: Counter[tuple[str, int]] = Counter()


def count(route: str, status: int) -> None:
    """Count a reply. `route` is a route's template and never the path asked for, so labels stay bounded."""
    _replies[route, status] += 1


def router(address: Address) -> APIRouter:
    routes = APIRouter()
    scrapes: dict[bool, asyncio.Task[bytes]] = {}

    @routes.get("/metrics", response_class=Response, summary="Prometheus metrics")
    async def metrics(request: Request) -> Response:
        """Once keys are in use, tenants' series are only for a key of the tenant `default`."""
        by_tenant = is_operator(request)
        # Callers share the scrape under way, so a silent Redis ties up two threads however many ask.
        if by_tenant not in scrapes or scrapes[by_tenant].done():
            rendering = asyncio.to_thread(_render, address, dict(_replies), by_tenant=by_tenant)
            scrapes[by_tenant] = asyncio.create_task(rendering)
        return Response(await asyncio.shield(scrapes[by_tenant]), media_type=CONTENT_TYPE_LATEST)

    return routes


def _render(address: Address, replies: Mapping[tuple[str, int], int], *, by_tenant: bool) -> bytes:
    try:
        status = read_status(address, _REDIS_TIMEOUT)
        queues = [queue_name(model.kind, model.name) for model in status.models]
        with closing(Connection(address, _REDIS_TIMEOUT)) as connection:
            usage = read_totals(connection, queues) if by_tenant else {}
    except BusloadError:
        return generate_latest(_Scrape(None, {}, replies))
    return generate_latest(_Scrape(status, usage, replies))


class _Scrape(Collector):
    def __init__(
        self, status: FleetStatus | None, usage: Totals, replies: Mapping[tuple[str, int], int]
    ) -> None:
        self._status = status
        self._usage = usage
        self._replies = replies

    def collect(self) -> Iterator[Metric]:
        yield from REGISTRY.collect()
        replies = CounterMetricFamily("busload_http_replies", "HTTP replies.", labels=("route", "status"))
        for (route, code), number in self._replies.items():
            replies.add_metric((route, str(code)), number)
        yield replies
        yield GaugeMetricFamily("busload_redis_up", "Whether Redis answered.", int(self._status is not None))
        if self._status:
            yield from _lanes(self._status.models)
            yield from _requests(self._status.models)
            yield from _workers(self._status.models)
            yield from _versions(self._status.models)
            yield from _set_aside(self._status)
            yield from _tenants(self._usage)


def _lanes(models: list[ModelStatus]) -> Iterator[Metric]:
    for field, (name, description) in _LANE_GAUGES.items():
        gauge = GaugeMetricFamily(name, description, labels=(*_MODEL, "lane"))
        for model in models:
            for lane in model.lanes:
                # Nothing waits in an empty lane, but the age of a stock message is unknown.
                if (value := getattr(lane, field)) is not None or not lane.length:
                    gauge.add_metric((model.kind, model.name, str(lane.priority)), value or 0)
        yield gauge


def _requests(models: list[ModelStatus]) -> Iterator[Metric]:
    for total, description in _REQUEST_COUNTERS.items():
        counter = CounterMetricFamily(f"busload_requests_{total}", description, labels=_MODEL)
        for model in models:
            counter.add_metric((model.kind, model.name), model.totals[total])
        yield counter
    finished = CounterMetricFamily(
        "busload_requests_finished", "Requests that reached a final state.", labels=(*_MODEL, "state")
    )
    for model in models:
        for state in FINAL_STATES:
            finished.add_metric((model.kind, model.name, state), model.totals[state])
    yield finished


def _tenants(usage: Totals) -> Iterator[Metric]:
    names = (*_MODEL, "tenant")
    requests = CounterMetricFamily(
        "busload_tenant_requests", "A tenant's requests that reached a final state.", labels=(*names, "state")
    )
    tokens = {
        what: CounterMetricFamily(f"busload_tenant_{what}", description, labels=names)
        for what, description in _TOKEN_COUNTERS.items()
    }
    for (queue, tenant), counts in usage.items():
        labels = (kind_of_queue(queue), name_of_queue(queue), tenant)
        for state in FINAL_STATES:
            requests.add_metric((*labels, state), counts[state])
        for what, counter in tokens.items():
            counter.add_metric(labels, counts[what])
    yield requests
    yield from tokens.values()


def _workers(models: list[ModelStatus]) -> Iterator[Metric]:
    live = GaugeMetricFamily("busload_workers", "Workers with a live lease.", labels=(*_MODEL, "state"))
    wanted = GaugeMetricFamily("busload_workers_wanted", "Workers that the load calls for.", labels=_MODEL)
    held = GaugeMetricFamily("busload_requests_held", "Requests in workers' hands.", labels=_MODEL)
    for model in models:
        labels = (model.kind, model.name)
        states = Counter(map(model.state_of, model.workers))
        for state in ("loading", "ready", "standby", "stopping"):
            live.add_metric((*labels, state), states[state])
        wanted.add_metric(labels, model.workers_wanted)
        held.add_metric(labels, sum(worker.held for worker in model.workers))
    yield from (live, wanted, held)


def _versions(models: list[ModelStatus]) -> Iterator[Metric]:
    pinned = GaugeMetricFamily(
        "busload_model_pinned", "Whether no standby is promoted unasked.", labels=_MODEL
    )
    for model in models:
        pinned.add_metric((model.kind, model.name), model.pinned)
    yield pinned
    for field, description in _VERSION_GAUGES.items():
        gauge = GaugeMetricFamily(f"busload_version_{field}", description, labels=(*_MODEL, "fingerprint"))
        for model in models:
            for version in model.versions:
                gauge.add_metric((model.kind, model.name, version.fingerprint), getattr(version, field))
        yield gauge


def _set_aside(status: FleetStatus) -> Iterator[Metric]:
    yield GaugeMetricFamily("busload_delayed_requests", "Requests waiting for their eta.", status.delayed)
    yield GaugeMetricFamily("busload_pending_callbacks", "Celery callbacks not yet sent.", status.callbacks)
    yield GaugeMetricFamily("busload_dead_letters", "Dead letters kept.", status.dead_letters)
    yield GaugeMetricFamily(
        "busload_stranded_messages", "Celery messages that lie where no worker reads.", status.stranded
    )
