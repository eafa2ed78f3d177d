"""The embedding engine beside sentence-transformers, in one process and with no queue."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import texts
from benchmarks.ceilings import arithmetic
from benchmarks.figures import Table
from benchmarks.in_process import embed_all, prepare_texts
from benchmarks.kinds import Embed
from benchmarks.machine import DEVICE, ON_GPU, cores
from benchmarks.plan import Plan
from benchmarks.side_by_side import STOCK, Side, compare, timed
from benchmarks.texts import EMBEDDER, short_name
from busload.workers.engines.encoder import embed
from busload.workers.engines.protocol import EngineOptions

OURS = "busload"
WORKLOADS = {"queries": (texts.queries, 3), "passages": (texts.passages, 1.5)}  # with the targets on a GPU
SECONDS, MOST_TEXTS = 0.25, 2**14  # of our side's round
TOKENISING_THREADS = 2

METHOD = "Both sides' times include tokenising, which busload does on other threads, as a worker does."


def run(plan: Plan) -> list[Table]:
    engine = embed.load(EngineOptions(EMBEDDER, device=DEVICE, threads=cores()))
    kind, tables = Embed(EMBEDDER, max_tokens=0), {}
    with ThreadPoolExecutor(TOKENISING_THREADS) as threads:
        ours = partial(timed, partial(embed_all, engine, spread=threads.map))
        for name, (make, target) in WORKLOADS.items():
            stream = make()
            count = _round_size(plan, ours, stream)
            rounds = (texts.take(stream, count) for _ in itertools.count())
            table = compare(plan, f"{short_name(EMBEDDER)}, {name}", kind, {OURS: ours}, rounds, alone=False)
            table.notes.insert(0, f"A round has {count:,} texts. {METHOD}")
            table[OURS].note = f"{engine.info.current_description()}; {table[OURS].note}"
            if ON_GPU:
                table.compare(OURS, STOCK, target)
            tables[name] = table
    sample = prepare_texts(engine, texts.take(texts.passages(), 1024))
    length = sum(item.tokens for item in sample) / len(sample)
    tokens = {row.side: [length * rate for rate in row.samples] for row in tables["passages"].rows}
    return [*tables.values(), arithmetic(plan, EMBEDDER, f"passages of {length:.0f} tokens", tokens)]


def _round_size(plan: Plan, ours: Side, stream: Iterator[str]) -> int:
    """Devices differ a thousandfold, so it is doubled until a round is long enough."""
    count = plan.size(32, 8)
    while not plan.quick and count < MOST_TEXTS and ours(texts.take(stream, count))[0] < SECONDS:
        count *= 2
    return count
