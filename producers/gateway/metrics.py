"""The page at /metrics: queues and usage as Redis has them, with or without a worker, and our replies."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import cache

from prometheus_client import generate_latest

from busload.errors import BusloadError
from busload.producers.gateway.http.caller import REPLIES
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.status import FleetStatus, ModelStatus, read_status
from busload.store.usage import Totals, read_totals
from busload.wire.models import kind_of_queue, name_of_queue, queue_name
from busload.wire.results import FINAL_STATES

# Well inside a scrape's timeout, so that an outage is reported as Redis's and not as the gateway's.
_REDIS_TIMEOUT = 2.0

_MODEL = ("kind", "model")
_LANE, _STATE, _TENANT, _VERSION = ((*_MODEL, label) for label in ("lane", "state", "tenant", "fingerprint"))
# Each one's labels and help, by what follows "busload_" in its name. A counter's name ends in "_total".
METRICS: dict[str, tuple[tuple[str, ...], str]] = {
    "http_replies_total": (("route", "status"), "HTTP replies."),
    "redis_up": ((), "Whether Redis answered."),
    "queue_length": (_LANE, "Requests in line."),
    "queue_items": (_LANE, "Items in open requests, running ones too."),
    "queue_bytes": (_LANE, "Bytes charged for open requests and their results."),
    "queue_kept_bytes": (_LANE, "Bytes of finished results that Redis keeps."),
    "queue_usage_ratio": (_LANE, "The part of its limit that a lane has reached."),
    "queue_oldest_seconds": (_LANE, "How long the first request in line has waited."),
    "requests_accepted_total": (_MODEL, "Requests admitted through a busload client or a gateway."),
    "requests_refused_total": (_MODEL, "Requests turned away because their lane, or Redis, was full."),
    "requests_redone_total": (_MODEL, "Requests put back in line because their worker's lease lapsed."),
    "requests_dead_lettered_total": (_MODEL, "Messages moved to the dead letters."),
    "requests_finished_total": (_STATE, "Requests that reached a final state."),
    "workers": (_STATE, "Workers that list the model."),
    "workers_wanted": (_MODEL, "Workers that the load calls for, with that of the models that share them."),
    "workers_reloading": (_MODEL, "Workers that were loading the model again, on average over a minute."),
    "workers_memory_bytes": (_MODEL, "Memory that the model takes, on all workers that have it loaded."),
    "workers_memory_limit_bytes": ((), "The sum of the workers' `--model-memory`."),
    "requests_held": (_MODEL, "Requests in workers' hands."),
    "model_pinned": (_MODEL, "Whether no standby is promoted unasked."),
    "version_current": (_VERSION, "Whether this version answers the requests that are not pinned."),
    "version_workers": (_VERSION, "Workers of this version that are ready or have unloaded it."),
    "version_waiting": (_VERSION, "Pinned requests that are in line for this version alone."),
    "delayed_requests": ((), "Requests waiting for their eta."),
    "pending_callbacks": ((), "Celery callbacks not yet sent."),
    "dead_letters": ((), "Dead letters kept."),
    "stranded_messages": ((), "Celery messages that lie where no worker reads."),
    "tenant_requests_total": ((*_STATE, "tenant"), "A tenant's requests that reached a final state."),
    "tenant_prompt_tokens_total": (_TENANT, "Tokens read for a tenant's finished requests."),
    "tenant_completion_tokens_total": (_TENANT, "Tokens written for a tenant's finished requests."),
    "tenant_cached_tokens_total": (_TENANT, "Those of a tenant's prompt tokens that came from the cache."),
}

_Sample = tuple[str, tuple[str, ...], float]  # its metric, its labels' values, and its value


class Scraper:
    """Callers share the scrape under way, so a silent Redis ties up two threads however many ask."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._scrapes: dict[bool, asyncio.Task[bytes]] = {}

    async def scrape(self, *, by_tenant: bool) -> bytes:
        if by_tenant not in self._scrapes or self._scrapes[by_tenant].done():
            page = asyncio.to_thread(_page, self._samples(dict(REPLIES), by_tenant))
            self._scrapes[by_tenant] = asyncio.create_task(page)
        return await asyncio.shield(self._scrapes[by_tenant])

    def _samples(self, replies: Mapping[tuple[str, int], int], by_tenant: bool) -> Iterator[_Sample]:
        for (route, code), count in replies.items():
            yield "http_replies_total", (route, str(code)), count
        try:
            status = read_status(self._address, _REDIS_TIMEOUT)
            queues = [queue_name(model.kind, model.name) for model in status.models]
            with closing(Connection(self._address, _REDIS_TIMEOUT)) as connection:
                totals = read_totals(connection, queues) if by_tenant else {}
        except BusloadError:
            yield "redis_up", (), 0
            return
        yield "redis_up", (), 1
        yield from _of_fleet(status)
        yield from _of_tenants(totals)


def _of_fleet(status: FleetStatus) -> Iterator[_Sample]:
    yield "delayed_requests", (), status.delayed
    yield "pending_callbacks", (), status.callbacks
    yield "dead_letters", (), status.dead_letters
    yield "stranded_messages", (), status.stranded
    yield "workers_memory_limit_bytes", (), sum(worker.model_memory or 0 for worker in status.workers)
    # A model that has failed at every load is not among `status.models`.
    failed = Counter((each.kind, each.name) for w in status.workers for each in w.models if each.error)
    for labels in dict.fromkeys([*((model.kind, model.name) for model in status.models), *failed]):
        yield "workers", (*labels, "failed"), failed[labels]
    for model in status.models:
        yield from _of_lanes(model)
        yield from _of_model(model)


def _of_lanes(model: ModelStatus) -> Iterator[_Sample]:
    for lane in model.lanes:
        labels = model.kind, model.name, str(lane.priority)
        for field in ("length", "items", "bytes", "kept_bytes"):
            yield f"queue_{field}", labels, getattr(lane, field)
        yield "queue_usage_ratio", labels, lane.usage
        # Nothing waits in an empty lane, but the age of a stock message is unknown.
        if lane.oldest_seconds is not None or not lane.length:
            yield "queue_oldest_seconds", labels, lane.oldest_seconds or 0


def _of_model(model: ModelStatus) -> Iterator[_Sample]:
    labels = model.kind, model.name
    for total in ("accepted", "refused", "redone", "dead_lettered"):
        yield f"requests_{total}_total", labels, model.totals[total]
    for final_state in FINAL_STATES:
        yield "requests_finished_total", (*labels, final_state), model.totals[final_state]
    workers = Counter(map(model.state_of, model.workers))
    for state in ("unloaded", "loading", "ready", "standby", "stopping"):
        yield "workers", (*labels, state), workers[state]
    yield "workers_wanted", labels, model.workers_wanted
    yield "workers_reloading", labels, model.recent.reloading_workers
    yield "workers_memory_bytes", labels, sum(worker.loaded_bytes for worker in model.workers)
    yield "requests_held", labels, sum(worker.held for worker in model.workers)
    yield "model_pinned", labels, model.pinned
    for version in model.versions:
        for field in ("current", "workers", "waiting"):
            yield f"version_{field}", (*labels, version.fingerprint), getattr(version, field)


def _of_tenants(totals: Totals) -> Iterator[_Sample]:
    for (queue, tenant), counts in totals.items():
        model = kind_of_queue(queue), name_of_queue(queue)
        for state in FINAL_STATES:
            yield "tenant_requests_total", (*model, state, tenant), counts[state]
        for tokens in ("prompt_tokens", "completion_tokens", "cached_tokens"):
            yield f"tenant_{tokens}_total", (*model, tenant), counts[tokens]


def _page(samples: Iterable[_Sample]) -> bytes:
    """Written here, since prometheus_client is so slow with many samples that it holds up calls."""
    lines, templates = {}, {}
    for name, (label_names, description) in METRICS.items():
        kind = "counter" if name.endswith("_total") else "gauge"
        lines[name] = [f"# HELP busload_{name} {description}\n# TYPE busload_{name} {kind}\n"]
        pairs = ",".join(f'{label}="{{{label_names.index(label)}}}"' for label in sorted(label_names))
        templates[name] = "{{" + pairs + "}}" if pairs else ""
    escaped = cache(_escaped)
    for name, labels, value in samples:
        lines[name].append(f"busload_{name}{templates[name].format(*map(escaped, labels))} {float(value)}\n")
    return generate_latest() + "".join("".join(each) for each in lines.values() if len(each) > 1).encode()


def _escaped(label: str) -> str:
    return label.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
