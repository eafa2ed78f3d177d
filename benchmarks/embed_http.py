"""The whole stack against Infinity: one text a request, over HTTP, on the same cores."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from benchmarks import texts
from benchmarks.checks import LOWEST_COSINE, check_vectors
from benchmarks.endpoint import accepts, embeddings, vectors_in
from benchmarks.figures import Table, Target
from benchmarks.load import Round, closed_loop, open_loop, percentile_ms
from benchmarks.machine import default_dtype, dtype_note
from benchmarks.ours import start_gateway, start_worker
from benchmarks.peers import infinity
from benchmarks.peers.infinity import DEFAULTS, Setting, candidates
from benchmarks.plan import Plan, sweep
from benchmarks.texts import EMBEDDER
from tests.support.processes import Stack

CLIENTS = 64
BATCH_SIZES = (2, 4, 8, 16)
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

OURS, OURS_INT8 = "busload", "busload int8"
STOCK, TUNED, TUNED_INT8 = "Infinity, defaults", "Infinity, tuned", "Infinity int8, tuned"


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
    dtype, sizes = default_dtype(), plan.size(BATCH_SIZES, (4, 8))
    floats = [each for precision in {dtype, "float32"} for each in candidates(precision, sizes)]
    int8s = candidates("int8", sizes)
    with Stack(plan.folder) as stack:
        workers = [
            start_worker(stack, embed=EMBEDDER),
            start_worker(stack, embed=EMBEDDER, name="int8", dtype="int8"),
        ]
        _, url = start_gateway(stack)
        served = infinity.serve(stack, EMBEDDER, [DEFAULTS, *floats, *int8s])
        for worker in workers:
            stack.ready(worker)
        peers = {setting: Server(*where, setting.dtype, setting) for setting, where in served.items()}
        sides = {OURS: Server(url, EMBEDDER, dtype), STOCK: peers[DEFAULTS], **_named_peers(plan)}
        quantised = {OURS_INT8: Server(url, "int8", "int8")}

        def tuned(workload: str, settings: list[Setting]) -> tuple[Server, str]:
            count = plan.size(WORKLOADS[workload].trial_texts, 4)
            trials = {setting: partial(peers[setting].trial, workload, count) for setting in settings}
            best, note = sweep(f"Infinity setting for {workload}", trials)
            return peers[best], note

        tables = []
        for workload in WORKLOADS:
            sides[TUNED], note = tuned(workload, floats)
            quantised[TUNED_INT8], int8_note = tuned(workload, int8s)
            tables.append(_throughput(plan, workload, sides | quantised, dtype_note(), note, int8_note))
        # What is left is on queries, which Infinity was tuned for last.
        del sides[STOCK]
        return [*tables, _idle(plan, sides), _under_load(plan, sides, 0.7 * tables[-1][TUNED].median)]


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
    table.compare(OURS, STOCK, WORKLOADS[workload].over_defaults)
    table.compare(OURS, TUNED, WORKLOADS[workload].over_tuned)
    for other, bound in {OURS: 1.75, TUNED: 2.2, TUNED_INT8: 1.5}.items():
        table.compare(OURS_INT8, other, bound)
    floors = {OURS: LOWEST_COSINE["bfloat16"], OURS_INT8: LOWEST_INT8_COSINE}
    for side, floor in floors.items():
        table.targets.append(
            Target(claim=f"{side}, lowest cosine", value=cosine[side], bound=floor, style="plain")
        )
    return table


def _idle(plan: Plan, sides: dict[str, Server]) -> Table:
    samples = plan.alternate(
        {name: partial(side.idle_p50, plan.seconds(1.2)) for name, side in sides.items()}
    )
    table = Table.of("Idle p50 for one query", "ms", samples)
    table.compare(OURS, TUNED, 0.7, at_most=True)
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
