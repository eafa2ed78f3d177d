"""The whole stack against Infinity: one text a request, over HTTP, on the same cores."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from benchmarks import texts
from benchmarks.checks import LOWEST_COSINE, check_vectors
from benchmarks.endpoint import accepts, embeddings, vectors_in
from benchmarks.figures import Table, Target
from benchmarks.load import Round, closed_loop, open_loop, percentile_ms
from benchmarks.machine import fast_float, float_dtypes, has_vnni
from benchmarks.ours import start_gateway, start_workers
from benchmarks.peers import infinity
from benchmarks.peers.infinity import BATCH_SIZES, DEFAULTS, candidates
from benchmarks.plan import Plan, sweep
from benchmarks.texts import EMBEDDER
from tests.support.processes import Stack

CLIENTS = 64
LOWEST_INT8_COSINE = 0.998


class Workload(NamedTuple):
    make: Callable[[], Iterator[str]]
    trial_texts: int
    seconds: float  # of a round
    over_defaults: float  # the targets for busload against Infinity
    over_tuned: float


WORKLOADS = {
    "passages": Workload(texts.passages, 96, 2.5, 4, 2.5),
    "licence paragraphs": Workload(partial(texts.passages, texts.LICENCES), 64, 2.5, 4, 2.5),
    "queries": Workload(texts.queries, 256, 1.5, 3, 2),
}

STOCK = "Infinity, defaults"


def ours(dtype: str) -> str:
    return f"busload {dtype}"


def tuned(dtype: str) -> str:
    return f"Infinity {dtype}, tuned"


class Server:
    """An embedding server, with its place in each stream of texts and its worst answer so far."""

    def __init__(
        self, url: str, model: str, dtype: str, setting: object = "", *, lasting: bool = False
    ) -> None:
        self._endpoint = embeddings(url, model)
        self._dtype = dtype
        self._streams = {name: texts.ahead(workload.make, 2**15) for name, workload in WORKLOADS.items()}
        if lasting:  # it may remember an earlier run
            self._streams = {name: texts.unseen(stream) for name, stream in self._streams.items()}
        self.setting = str(setting or dtype)
        self.cosine = dict.fromkeys(WORKLOADS, 1.0)
        self.trial("queries", 16)  # to warm it up

    def trial(self, workload: str, count: int) -> float:
        stream = islice(self._streams[workload], count)
        return self._checked(workload, closed_loop(self._endpoint.connect, stream, CLIENTS)).rate

    def throughput(self, workload: str, seconds: float) -> float:
        measured = closed_loop(self._endpoint.connect, self._streams[workload], CLIENTS, seconds)
        return self._checked(workload, measured).rate

    def idle_p50(self, seconds: float) -> float:
        measured = closed_loop(self._endpoint.connect, self._streams["queries"], 1, seconds, pause=0.02)
        return percentile_ms(self._checked("queries", measured).latencies, 50)

    def latencies(self, rate: float, seconds: float) -> list[float]:
        measured = open_loop(self._endpoint.connect, self._streams["queries"], rate, lambda at: at > seconds)
        return self._checked("queries", measured).latencies

    def _checked(self, workload: str, measured: Round[str, bytes]) -> Round[str, bytes]:
        cosine = check_vectors(f"{self._endpoint.url} ({self.setting})", vectors_in(measured), self._dtype)
        self.cosine[workload] = min(self.cosine[workload], cosine)
        return measured


def run(plan: Plan) -> list[Table]:
    sizes = plan.size(BATCH_SIZES, (4, 8))
    settings = {d: found for d in (*float_dtypes(), "int8") if (found := candidates(EMBEDDER, d, sizes))}
    with Stack(plan.folder) as stack:
        workers = start_workers(stack, plan.dtypes, embed=EMBEDDER)
        _, url = start_gateway(stack)
        served = infinity.serve(stack, EMBEDDER, [DEFAULTS, *chain(*settings.values())])
        for worker in workers:
            stack.ready(worker)
        peers = {setting: Server(*where, setting.dtype, setting) for setting, where in served.items()}
        sides = {
            ours(dtype): Server(url, dtype, fast_float() if dtype == "default" else dtype, dtype)
            for dtype in plan.dtypes
        }
        named = _named_peers(plan)
        sides |= {STOCK: peers[DEFAULTS], **named}
        tables = []
        for workload in WORKLOADS:
            count, notes = plan.size(WORKLOADS[workload].trial_texts, 4), []
            for dtype, choices in settings.items():
                trials = {setting: partial(peers[setting].trial, workload, count) for setting in choices}
                best, note = sweep(f"Infinity {dtype} setting for {workload}", trials)
                sides[tuned(dtype)] = peers[best]
                notes.append(note)
            tables.append(_throughput(plan, workload, sides, *notes))
        # What is left is on queries, which Infinity was tuned for last.
        rival = _fastest_float(tables[-1])
        sides = {side: sides[side] for side in (*map(ours, plan.dtypes), rival, *named)}
        return [*tables, _idle(plan, sides, rival), _under_load(plan, sides, 0.7 * tables[-1][rival].median)]


def _fastest_float(table: Table) -> str:
    return max(map(tuned, float_dtypes()), key=lambda side: table[side].median)


def _named_peers(plan: Plan) -> dict[str, Server]:
    """Their precision is unknown, so they are held to the lowest floor, and their cosine is shown."""
    model, probe = plan.peer_model or EMBEDDER, next(texts.unseen(texts.queries()))
    serving = {label: url for label, url in plan.peers.items() if accepts(embeddings(url, model), probe)}
    return {label: Server(url, model, "int8", "as found", lasting=True) for label, url in serving.items()}


def _throughput(plan: Plan, workload: str, sides: dict[str, Server], *notes: str) -> Table:
    seconds = plan.seconds(WORKLOADS[workload].seconds)
    samples = plan.alternate(
        {name: partial(side.throughput, workload, seconds) for name, side in sides.items()}
    )
    table = Table.of(f"{workload.capitalize()}, {CLIENTS} clients", f"{workload}/s", samples, *notes)
    cosine = {name: side.cosine[workload] for name, side in sides.items()}
    for row in table.rows:
        row.note = f"{sides[row.side].setting}; lowest cosine {cosine[row.side]:.5f}"
    default, int8 = ours("default"), ours("int8")
    table.compare_with_peers(
        [
            (default, STOCK, WORKLOADS[workload].over_defaults),
            (default, _fastest_float(table), WORKLOADS[workload].over_tuned),
            (int8, tuned("float32"), 3.5 if has_vnni() else 2.3),
            (int8, tuned("int8"), 1.5),
        ]
    )
    floors = {default: LOWEST_COSINE["bfloat16"], int8: LOWEST_INT8_COSINE}
    for side in sorted(floors.keys() & sides.keys()):
        table.targets.append(
            Target(claim=f"{side}, lowest cosine", value=cosine[side], bound=floors[side], style="plain")
        )
    return table


def _idle(plan: Plan, sides: dict[str, Server], rival: str) -> Table:
    samples = plan.alternate(
        {name: partial(side.idle_p50, plan.seconds(1.2)) for name, side in sides.items()}
    )
    table = Table.of("Idle p50 for one query", "ms", samples)
    if ours("default") in sides:
        table.compare(ours("default"), rival, 0.7, at_most=True)
    return table


def _under_load(plan: Plan, sides: dict[str, Server], rate: float) -> Table:
    rounds = plan.alternate(
        {name: partial(side.latencies, rate, plan.seconds(2)) for name, side in sides.items()}
    )
    samples = {
        f"{name}, p{percent}": [percentile_ms(latencies, percent) for latencies in rounds[name]]
        for percent in (50, 99)
        for name in sides
    }
    note = f"Open-loop arrivals of {rate:,.0f} queries/s, which is 70% of what tuned Infinity can take."
    return Table.of("Latency under load", "ms", samples, note)
