"""Generation through the queue, 16 requests at a time, against transformers and beside CTranslate2."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

import numpy as np
import orjson

from benchmarks.checks import WrongAnswer
from benchmarks.endpoint import Endpoint, accepts
from benchmarks.figures import Table
from benchmarks.load import Round, closed_loop, open_loop, percentile_ms
from benchmarks.machine import cores, default_dtype, dtype_note
from benchmarks.ours import Queue, Stream
from benchmarks.peers import ctranslate2
from benchmarks.peers.stock import Stock
from benchmarks.plan import Plan, progress, sweep
from benchmarks.prompts import AT_A_TIME, Prompt, Prompts, Timed, check_lengths
from benchmarks.texts import GENERATOR
from tests.support.processes import Stack

REQUESTS = 48
CONTINUOUS_BATCH_TOKENS = (128, 512)
# Greedy answers part ways at a near tie, which float32 rounding decides now and then.
LEAST_AGREEMENT = 0.9

OURS, STATIC = "busload", f"generate(), static batches of {AT_A_TIME}"
CONTINUOUS, CTRANSLATE2 = "transformers' continuous batching", "CTranslate2"

Generate = Callable[[Sequence[Prompt]], Timed]


class Contest:
    """Gives every side the same prompts round by round, and keeps the answers to compare them."""

    def __init__(self, rounds: list[list[Prompt]]) -> None:
        self._rounds = rounds
        self._answers: dict[str, dict[Prompt, list[int]]] = {}

    def side(self, name: str, generate: Generate, count: int | None = None) -> Callable[[], float]:
        """A side that takes only the first `count` prompts of each round, if that is given."""
        rounds, answers = iter(self._rounds), self._answers.setdefault(name, {})

        def play() -> float:
            timed = _counted(name, generate, prompts := next(rounds)[:count])
            answers.update(zip(prompts, timed.answers, strict=True))
            return timed.rate

        return play

    def agreement(self, name: str, *, exact: bool) -> str:
        """How many of a side's answers equal `generate()`'s, token for token."""
        expected = self._answers[STATIC]
        same = sum(self._answers[name][prompt] == answer for prompt, answer in expected.items())
        if exact and same < LEAST_AGREEMENT * len(expected):
            raise WrongAnswer(f"only {same} of {len(expected)} answers from {name} equal generate()'s")
        return f"{same} of {len(expected)} answers equal generate()'s"


def run(plan: Plan) -> list[Table]:
    dtype, source = default_dtype(), Prompts()
    count, scale = plan.size((REQUESTS, 1.0), (4, 0.1))
    contest = Contest([source.take(count, scale) for _ in range(plan.rounds)])
    sample = source.take(min(count, AT_A_TIME), scale / 4)
    streams: list[Round[Prompt, Stream]] = []
    with Stack(plan.folder) as stack, closing(ctranslate2.CTranslate2()) as library:
        worker = stack.worker(generate=GENERATOR, device="cpu", wait=False)
        stock, queue = Stock(dtype), Queue(stack.url, GENERATOR)
        stack.ready(worker)

        def ours(prompts: Sequence[Prompt]) -> Timed:
            streams.append(measured := closed_loop(queue.generate, iter(prompts), AT_A_TIME))
            answers = dict(measured.answers)
            return Timed(measured.seconds, [answers[prompt].tokens for prompt in prompts])

        closed_loop(queue.generate, iter(source.take(2, 0.05)), 2)
        stock.static(source.take(2, 0.05))
        continuous, note = _best(CONTINUOUS, stock.continuous, CONTINUOUS_BATCH_TOKENS, sample)
        converted, other_note = _best(CTRANSLATE2, library.generate, ctranslate2.candidates(cores()), sample)
        sides = {
            OURS: contest.side(OURS, ours),
            # A batch owes nothing to the one before it, so a round of these slow sides is one batch.
            STATIC: contest.side(STATIC, stock.static, AT_A_TIME),
            CONTINUOUS: contest.side(CONTINUOUS, continuous),
            CTRANSLATE2: contest.side(CTRANSLATE2, converted, AT_A_TIME),
            **_named_peers(plan, count, scale),
        }
        table = Table.of(
            f"Generation, {dtype}", "output tokens/s", plan.alternate(sides), dtype_note(), note, other_note
        )
        rate = 0.5 * count / float(np.median([measured.seconds for measured in streams]))
        progress("open-loop arrivals")
        seconds = plan.seconds(15)
        arrivals = open_loop(
            queue.generate,
            iter(source.take(int(4 * rate * seconds) + 16, scale)),
            rate,
            lambda at: at > seconds,
        )
    check_lengths(
        OURS,
        [prompt for prompt, _ in arrivals.answers],
        [len(stream.tokens) for _, stream in arrivals.answers],
    )
    for name in (OURS, CONTINUOUS, CTRANSLATE2):
        table[name].note = contest.agreement(name, exact=dtype == "float32")
    table[CTRANSLATE2].note += "; float32, in its own process with no server"
    table.compare(OURS, STATIC, 3.5)
    table.compare(OURS, CONTINUOUS, 2.5)
    return [
        table,
        _latency(
            f"Token latency, {AT_A_TIME} at a time",
            streams,
            f"The first {AT_A_TIME} of a round arrive together.",
        ),
        _latency(
            "Token latency at half load",
            [arrivals],
            f"{len(arrivals.answers)} open-loop arrivals at {rate:.2f} a second, timed from when due.",
        ),
    ]


def _counted(name: str, generate: Generate, prompts: Sequence[Prompt]) -> Timed:
    timed = generate(prompts)
    check_lengths(name, prompts, [len(answer) for answer in timed.answers])
    return timed


def _best(
    name: str, generate: Callable[..., Timed], settings: Sequence[object], sample: list[Prompt]
) -> tuple[Generate, str]:
    def trial(setting: object) -> float:
        return _counted(name, partial(generate, setting), sample).rate

    best, note = sweep(f"setting for {name}", {setting: partial(trial, setting) for setting in settings})
    return partial(generate, best), note


def _named_peers(plan: Plan, count: int, scale: float) -> dict[str, Callable[[], float]]:
    """They must honour `ignore_eos`, as vLLM and llama.cpp do. Only their token counts are checked."""

    def body(prompt: Prompt) -> dict[str, object]:
        fields = {"model": plan.peer_model or GENERATOR, "temperature": 0, "ignore_eos": True}
        return {"prompt": prompt.text, "max_tokens": prompt.answer_tokens, **fields}

    def play(endpoint: Endpoint, source: Prompts) -> float:
        measured = closed_loop(endpoint.connect, iter(source.take(count, scale)), AT_A_TIME)
        prompts, replies = zip(*measured.answers, strict=True)
        lengths = [orjson.loads(reply)["usage"]["completion_tokens"] for reply in replies]
        check_lengths(endpoint.url, prompts, lengths)
        return sum(lengths) / measured.seconds

    endpoints = {url: Endpoint(f"{url}/completions", body) for url in plan.peer_urls}
    probe = Prompt("Do you generate?", (), 1)
    return {url: partial(play, each, Prompts()) for url, each in endpoints.items() if accepts(each, probe)}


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
