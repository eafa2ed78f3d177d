"""What `busload status` prints. Names are users' text, so all of it is `Text`, and none is markup."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from pydantic import ByteSize
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from busload.store.status import (
    FleetStatus,
    LaneStatus,
    ListedModel,
    ModelStatus,
    VersionStatus,
    WorkerStatus,
)
from busload.store.stranded import Cause
from busload.store.workers import WorkerSurvey
from busload.wire.models import promotion_advice

_MAX_IN_FULL = 5  # more models than these get a row each
_NEARLY_FULL = 0.9
# Refusals begin short of the limit on results: the new request counts, and a tenant may have four fifths.
_MANY_RESULTS = 0.75
_DROP_RESULTS = "Delete results once collected, or lower --result-ttl."
_OPTION_REMEDY = "no worker reads this list. Take {} out of the caller's broker_transport_options."
_REMEDIES: dict[Cause, str] = {
    "task_routes": "busload tasks that were sent without a queue. Give send_task one, or set task_routes.",
    "callback_queue": "callbacks that no Celery worker has taken. If yours read another queue, "
    "name it with `busload worker --callback-queue`.",
    "sep": _OPTION_REMEDY.format("sep"),
    "priority_steps": _OPTION_REMEDY.format("priority_steps"),
    "global_keyprefix": _OPTION_REMEDY.format("global_keyprefix"),
}


def view(status: FleetStatus, names: Sequence[str] = ()) -> RenderableType:
    """With `names`, only those models, and each of them in full."""
    models = [model for model in status.models if not names or {model.name, *model.aliases} & {*names}]
    parts: list[RenderableType] = []
    if len(models) > _MAX_IN_FULL and not names:
        parts += [_overview(models), Text("`busload status NAME` shows a model in full.", "dim"), Text()]
    else:
        for model in models:
            parts += [_title(model), Padding.indent(Group(*_details(model)), 2), Text()]
    if any(len(worker.models) > 1 for worker in status.workers):
        parts += [_table(("worker", "memory", "unloaded", "loaded"), map(_placement, status.workers)), Text()]
    if status.models:
        parts.append(Text("Rates and latency cover the last minute.", "dim"))
    else:
        parts.append(Text("No model is registered; start one with `busload up` or `busload worker`."))
    return Group(
        *parts,
        *(note for model in models for note in _model_notes(model)),
        *(note for worker in status.workers for note in _worker_notes(worker)),
        *_replication_notes(status),
        *_result_notes(status),
        *_memory_notes(status),
        *_notes(status),
    )


def _overview(models: Sequence[ModelStatus]) -> Table:
    headings = "model", "kind", "workers", "wanted", "in line", "oldest", "items/s", "failed/s", "p99"
    return _table(headings, map(_row, models))


def _row(model: ModelStatus) -> Sequence[str]:
    recent, states = model.recent, Counter(map(model.state_of, model.workers))
    workers = ", ".join(f"{count} {state}" for state, count in sorted(states.items())) or "none"
    in_line = sum(lane.length for lane in model.lanes)
    oldest = max(lane.oldest_seconds or 0 for lane in model.lanes)
    rates = recent.items_per_second, recent.failed_requests_per_second
    return (
        model.name,
        model.kind,
        workers,
        str(model.workers_wanted),
        f"{in_line:,}",
        _duration(oldest) if oldest else "-",
        *map(_number, rates),
        _duration(recent.p99_ms / 1000) if recent.p99_ms else "-",
    )


def _placement(worker: WorkerStatus) -> Sequence[str]:
    sizes = [worker.memory_bytes, *filter(None, [worker.model_memory])]
    memory = " of ".join(ByteSize(size).human_readable(separator=" ") for size in sizes)
    unloaded = sum(model.state == "unloaded" for model in worker.models)
    loaded = [_marked(model) for model in worker.models if model.state not in ("unloaded", "failed")]
    return worker.name, memory, str(unloaded), ", ".join(loaded) or "-"


def _marked(model: ListedModel) -> str:
    if model.state != "ready":
        return f"{model.name} ({model.state})"
    return model.name + " (kept)" * model.keep_loaded


def _title(model: ModelStatus) -> Text:
    base = f", an adapter of {printable(model.base)}" if model.base else ""
    return Text.assemble(
        f"{model.kind} ", (printable(model.name), "bold"), " (default)" * model.default, base
    )


def _details(model: ModelStatus) -> Iterator[RenderableType]:
    yield _summary(model)
    if lanes := [_lane(lane) for lane in model.lanes if lane.length or lane.items or lane.kept_bytes]:
        yield _table(("lane", "in line", "open items", "size", "of limit", "oldest", "results"), lanes)
    if len(model.versions) > 1 or model.pinned:
        versions = [_version(model, version) for version in model.versions]
        yield _table(("version", "role", "workers", "pinned in line"), versions)
    if model.workers:
        workers = [_worker(model, worker) for worker in model.workers]
        yield _table(("worker", "state", "pid", "in hand", "engine"), workers)


def _model_notes(model: ModelStatus) -> Iterator[Text]:
    if model.awaits_promotion:
        yield Text(printable(promotion_advice(model.name, model.awaits_promotion)), "red")
    for worker in model.workers:
        if worker.failed_audits:
            failed = printable(f"Failed audits of {model.name} on {worker.name}: {worker.failed_audits}.")
            yield Text(f"{failed} It has moved to a safer path; run `busload doctor` on its host.", "red")


def _worker_notes(worker: WorkerStatus) -> Iterator[Text]:
    if worker.models_file_error:
        yield Text(
            printable(f"{worker.name} keeps the models that it had: {worker.models_file_error}"), "red"
        )
    for model in worker.models:
        if model.state == "failed":
            yield Text(printable(f"{model.name} has failed on {worker.name}: {model.error}"), "red")
    if crowded_out := ", ".join(model.name for model in worker.models if model.no_room):
        yield Text(printable(f"{worker.name} has no room beside its kept models for {crowded_out}."), "red")


def _summary(model: ModelStatus) -> Table:
    recent = model.recent
    states = Counter(map(model.state_of, model.workers))
    ready, unloaded = states["ready"], states["unloaded"]
    workers = f"{ready} ready, " + f"{unloaded} unloaded, " * bool(unloaded)
    workers += f"{model.workers_wanted} wanted, {recent.busy_workers:.2f} busy"
    in_line = sum(lane.length for lane in model.lanes)
    rates = f"{_number(recent.arrived_items_per_second)} in, {_number(recent.items_per_second)} out"
    if recent.worker_capacity:
        rates += f"; one worker could do {_number(recent.worker_capacity)}"
    requests = (
        f"{_number(recent.requests_per_second)} done, {_number(recent.failed_requests_per_second)} failed"
    )
    totals = ", ".join(
        f"{number:,} {name.replace('_', '-')}" for name, number in model.totals.items() if number
    )

    rows = {
        "workers": Text(workers, "yellow" if ready + unloaded < model.workers_wanted else ""),
        "queue": Text(f"{in_line:,} request{'s' * (in_line != 1)} in line, {model.in_hand:,} in hand"),
        "items/s": Text(rates),
        "requests/s": Text(requests, "red" if recent.failed_requests_per_second else ""),
    }
    if recent.batch_size and recent.batch_fill:
        rows["batches"] = Text(f"{recent.batch_size:.1f} items, {recent.batch_fill:.0%} full")
    latencies = {"p50": recent.p50_ms, "p90": recent.p90_ms, "p99": recent.p99_ms}
    if said := [f"{name} {_duration(ms / 1000)}" for name, ms in latencies.items() if ms is not None]:
        rows["latency"] = Text(", ".join(said))
    if model.aliases:
        rows["aliases"] = Text(printable(", ".join(model.aliases)))
    if totals:
        rows["in all"] = Text(totals)
    grid = Table.grid(Column(style="dim"), Column(), padding=(0, 2))
    for heading, text in rows.items():
        grid.add_row(heading, text)
    return grid


def _lane(lane: LaneStatus) -> Sequence[str]:
    oldest = "-" if lane.oldest_seconds is None else _duration(lane.oldest_seconds)
    length, items = f"{lane.length:,}", f"{lane.items:,}"
    sizes = decimal(lane.bytes), f"{lane.usage:.0%}"
    return str(lane.priority), length, items, *sizes, oldest, decimal(lane.kept_bytes)


def role_of(model: ModelStatus, version: VersionStatus) -> str:
    return ("pinned" if model.pinned else "current") if version.current else "standby"


def _version(model: ModelStatus, version: VersionStatus) -> Sequence[str]:
    return version.fingerprint, role_of(model, version), str(version.workers), f"{version.waiting:,}"


def _worker(model: ModelStatus, worker: WorkerSurvey) -> Sequence[str]:
    return worker.name, model.state_of(worker), str(worker.pid), f"{worker.held:,}", worker.engine


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _replication_notes(status: FleetStatus) -> Iterator[Text]:
    if not (redis := status.replication):
        return
    facts = [f"Redis's primary is {printable(redis.primary)}"]
    if redis.replicas is not None:
        facts.append(f"replicas online: {redis.replicas}")
    if redis.sentinels:
        facts.append(f"Sentinels answering: {redis.sentinels_answering} of {redis.sentinels}")
    is_exposed = redis.replicas == 0 or redis.sentinels_answering < redis.sentinels
    yield Text("; ".join(facts) + ".", "yellow" if is_exposed else "dim")
    if redis.replicas is not None and redis.replicas < redis.min_replicas:
        yield Text(
            f"min_replicas is {redis.min_replicas}, so new requests are refused and results wait.", "red"
        )


def _result_notes(status: FleetStatus) -> Iterator[Text]:
    lanes = [(model, lane) for model in status.models for lane in model.lanes]
    crowded = [(model, lane) for model, lane in lanes if (lane.kept_usage or 0) >= _MANY_RESULTS]
    for model, lane in crowded:
        if model.max_kept_bytes:
            yield Text(
                f"Lane {lane.priority} of {printable(model.name)} refuses requests whose results would pass "
                f"--max-kept-bytes, of which it has used {lane.kept_usage:.0%}. {_DROP_RESULTS}",
                "red",
            )
    if sharing := [lane for model, lane in crowded if not model.max_kept_bytes]:
        first = min(sharing, key=lambda lane: lane.priority)
        model, largest = max(lanes, key=lambda pair: pair[1].kept_bytes + pair[1].bytes)
        yield Text(
            f"From priority {first.priority} on, requests are refused if their results would pass the part "
            f"of Redis's memory that all models share, of which {first.kept_usage:.0%} is used. "
            f"Lane {largest.priority} of {printable(model.name)} has the most: "
            f"{decimal(largest.kept_bytes)} kept, and {decimal(largest.bytes)} on its way. {_DROP_RESULTS}",
            "red",
        )


def _memory_notes(status: FleetStatus) -> Iterator[Text]:
    lanes = [lane for model in status.models for lane in model.lanes]
    memory = status.memory
    if memory and memory.limit and memory.used >= _NEARLY_FULL * memory.limit:
        kept, queued = sum(lane.kept_bytes for lane in lanes), sum(lane.bytes for lane in lanes)
        yield Text(
            f"Redis uses {decimal(memory.used)} of its {decimal(memory.limit)}, and refuses requests when "
            f"full. Kept results take {decimal(kept)}, and open requests up to {decimal(queued)}. "
            + (_DROP_RESULTS if kept > queued else "Raise maxmemory, or lower --max-queued-bytes."),
            "red",
        )


def _notes(status: FleetStatus) -> Iterator[Text]:
    if status.stranded:
        yield Text(f"Stranded messages: {status.stranded:,}.", "red")
    for each in status.stranded_lists:
        yield Text(f"  {each.messages:,} in `{printable(each.name)}`: {_REMEDIES[each.cause]}", "red")
    if status.dead_letters:
        yield Text(f"Dead letters: {status.dead_letters:,}. See `busload dead list`.", "yellow")
    if status.delayed:
        yield Text(f"Requests waiting for their eta: {status.delayed:,}.")
    if status.callbacks:
        yield Text(f"Celery callbacks not yet sent: {status.callbacks:,}.")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    return f"{_number(seconds * 1000)} ms" if seconds < 1 else f"{_number(seconds)} s"


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey instead of showing."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
