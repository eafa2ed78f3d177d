"""Passages through the queue, one a request, against sentence-transformers' `encode` of them all at once."""

import time
from collections.abc import Callable
from functools import partial
from itertools import islice

from sentence_transformers import SentenceTransformer

from benchmarks import texts
from benchmarks.checks import check_vectors
from benchmarks.figures import Table
from benchmarks.load import closed_loop
from benchmarks.machine import dtype_note, float_dtypes
from benchmarks.ours import Queue, start_worker
from benchmarks.plan import Plan, sweep
from benchmarks.texts import EMBEDDER
from tests.support.processes import Stack

BATCH_SIZES = (8, 16, 32)


def run(plan: Plan) -> list[Table]:
    count = plan.size(512, 16)
    dtypes = float_dtypes()
    sides: dict[str, Callable[[], float]] = {}
    notes = [f"Each round gives every side the same {count} passages at once.", dtype_note()]
    with Stack(plan.folder) as stack:
        for dtype in dtypes:
            stack.ready(start_worker(stack, embed=EMBEDDER, name=dtype, dtype=dtype))
            sides[f"busload {dtype}"] = _queued(Queue(stack.url, dtype), count)
            sides[f"encode() {dtype}"], note = _offline(dtype, count, plan.rounds)
            notes.append(note)
        table = Table.of("Passages, one a request", "passages/s", plan.alternate(sides), *notes)
    table.compare("busload float32", "encode() float32", 1.8)
    if "bfloat16" in dtypes:
        table.compare("busload bfloat16", "encode() float32", 3)
    else:
        table.notes.append("The target of 3× with bfloat16 does not apply to this CPU, and was not measured.")
    return [table]


def _queued(queue: Queue, count: int) -> Callable[[], float]:
    passages = texts.ahead(texts.passages, 8 * count)
    closed_loop(queue.embed, islice(texts.queries(), 16), clients=16)

    def side() -> float:
        measured = closed_loop(queue.embed, islice(passages, count), clients=count)
        check_vectors("busload", measured.answers, dtype=queue.model)
        return measured.rate

    return side


def _offline(dtype: str, count: int, rounds: int) -> tuple[Callable[[], float], str]:
    model = SentenceTransformer(EMBEDDER, device="cpu", model_kwargs={"dtype": dtype})

    def encode(passages: list[str], batch_size: int) -> float:
        start = time.perf_counter()
        vectors = model.encode(passages, batch_size=batch_size)
        seconds = time.perf_counter() - start
        check_vectors("encode()", zip(passages, vectors, strict=True), dtype)
        return len(passages) / seconds

    passages = texts.passages()
    model.encode(texts.take(texts.queries(), 8))
    # The sweep reads the texts that come after those of the rounds. Too few would handicap large batches,
    # since encode() sorts them by length to save padding.
    later = islice(texts.passages(), rounds * count, None)
    trials = {size: partial(encode, texts.take(later, count // 2), size) for size in BATCH_SIZES}
    best, note = sweep(f"{dtype} batch size", trials)
    return lambda: encode(texts.take(passages, count), best), note
