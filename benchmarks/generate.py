"""Generation through the queue, 16 requests at a time, against transformers and beside CTranslate2."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from statistics import median

import numpy as np

from benchmarks.contest import Contest, Generate, counted
from benchmarks.figures import Table
from benchmarks.load import Round, closed_loop, open_loop, percentile_ms
from benchmarks.machine import cores, default_dtype, dtype_note
from benchmarks.ours import Queue, Stream, start_worker
from benchmarks.peers import ctranslate2
from benchmarks.peers.stock import Stock
from benchmarks.plan import Plan, progress, sweep
from benchmarks.prompts import AT_A_TIME, Prompt, Prompts, Timed, check_lengths
from benchmarks.texts import GENERATOR
from tests.support.processes import Stack

REQUESTS = 32
CONTINUOUS_BATCH_TOKENS = (128, 512)

OURS, STATIC = "busload", f"generate(), static batches of {AT_A_TIME}"
CONTINUOUS, CTRANSLATE2 = "transformers' continuous batching", "CTranslate2"


def run(plan: Plan) -> list[Table]:
    source, streams = Prompts(), []
    count, scale = plan.size((REQUESTS, 1.0), (4, 0.1))
    with Stack(plan.folder) as stack, closing(ctranslate2.CTranslate2()) as library:
        worker = start_worker(stack, generate=GENERATOR)
        stock, queue = Stock(default_dtype()), Queue(stack.url, GENERATOR)
        stack.ready(worker)

        def ours(prompts: Sequence[Prompt]) -> Timed:
            streams.append(measured := closed_loop(queue.generate, iter(prompts), AT_A_TIME))
            answers = dict(measured.answers)
            return Timed(measured.seconds, [answers[prompt].tokens for prompt in prompts])

        closed_loop(queue.generate, iter(source.take(2, 0.05)), clients=2)  # to warm it up
        throughput = _throughput(plan.for_long_rounds(), ours, stock, library, source, count, scale)
        rate = 0.5 * median(measured.rate for measured in streams)
        burst = f"The first {AT_A_TIME} requests of a round arrive together."
        return [
            throughput,
            _latency(f"Token latency, {AT_A_TIME} at a time", streams, burst),
            _open_arrivals(queue, source.take(count // 2, scale), rate),
        ]


def _throughput(
    plan: Plan,
    ours: Generate,
    stock: Stock,
    library: ctranslate2.CTranslate2,
    source: Prompts,
    count: int,
    scale: float,
) -> Table:
    dtype = default_dtype()
    sample = partial(source.take, min(count, AT_A_TIME), scale / 4)
    stock.static(source.take(2, 0.05))  # to warm it up
    continuous, note = _best(CONTINUOUS, stock.continuous, CONTINUOUS_BATCH_TOKENS, sample)
    converted, other_note = _best(CTRANSLATE2, library.generate, ctranslate2.candidates(cores()), sample)
    contest = Contest([source.take(count, scale) for _ in range(plan.rounds)])
    sides = {
        OURS: contest.side(OURS, ours),
        # A batch owes nothing to the one before it, so one batch is a round for these two.
        STATIC: contest.side(STATIC, stock.static, AT_A_TIME),
        CTRANSLATE2: contest.side(CTRANSLATE2, converted, AT_A_TIME),
        CONTINUOUS: contest.side(CONTINUOUS, continuous),
    }
    notes = dtype_note(), note, other_note
    table = Table.of(f"Generation, {dtype}", "output tokens/s", plan.alternate(sides), *notes)
    for name in (OURS, CONTINUOUS, CTRANSLATE2):
        same, compared = contest.agreement(name, STATIC, exact=dtype == "float32")
        table[name].note = f"{same} of {compared} answers equal generate()'s"
    table[CTRANSLATE2].note += "; float32, as a library with no server"
    table.compare(OURS, STATIC, 3.5)
    table.compare(OURS, CONTINUOUS, 2.5)
    return table


def _open_arrivals(queue: Queue, prompts: list[Prompt], rate: float) -> Table:
    progress("open-loop arrivals")
    measured = open_loop(queue.generate, iter(prompts), rate)
    asked, streams = zip(*measured.answers, strict=True)
    check_lengths(OURS, asked, [len(stream.tokens) for stream in streams])
    note = f"{len(prompts)} open-loop arrivals at {rate:.2f} a second, timed from when each was due."
    return _latency("Token latency at half load", [measured], note)


def _best(
    name: str, generate: Callable[..., Timed], settings: Sequence[object], sample: Callable[[], list[Prompt]]
) -> tuple[Generate, str]:
    def trial(setting: object) -> float:
        return counted(name, partial(generate, setting), sample()).rate

    best, note = sweep(f"setting for {name}", {setting: partial(trial, setting) for setting in settings})
    return partial(generate, best), note


def _latency(title: str, rounds: list[Round[Prompt, Stream]], note: str) -> Table:
    def first(measured: Round[Prompt, Stream]) -> list[float]:
        return [
            stream.times[0] - start
            for (_, stream), start in zip(measured.answers, measured.starts, strict=True)
        ]

    def between(measured: Round[Prompt, Stream]) -> list[float]:
        return [gap for _, stream in measured.answers for gap in np.diff(stream.times)]

    samples = {
        f"{name}, p{percent}": [percentile_ms(waits(measured), percent) for measured in rounds]
        for name, waits in {"to the first token": first, "between tokens": between}.items()
        for percent in (50, 99)
    }
    return Table.of(title, "ms", samples, note)
