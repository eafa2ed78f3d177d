"""The generation engine with drafts and without, on chats that copy their input and on ordinary ones."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from benchmarks import chats
from benchmarks.checks import WrongAnswer
from benchmarks.figures import Table
from benchmarks.in_process import load_without_drafts
from benchmarks.machine import DEVICE, SHARED_KV_CACHE_BYTES, cores
from benchmarks.plan import Plan, progress
from benchmarks.prompts import AT_A_TIME
from benchmarks.texts import GENERATOR
from busload.kinds.generate import GenerateBody
from busload.workers.engines import generation
from busload.workers.engines.protocol import EngineOptions, Item, SavedProgress, StepEngine

WITH, WITHOUT = "with drafts", "without"
LEAST_AGREEMENT = 0.9

METHOD = (
    "Two float32 engines answer the same new chats, and take their steps in turns. A side's time is that of "
    "its own steps, prompts included. Half of the ordinary chats are sampled at 0.8, and the rest are greedy."
)


class Case(NamedTuple):
    copies: bool
    streams: int
    chats: int  # in a round
    max_tokens: int
    target: float


CASES = {
    "One stream of copy-heavy chats": Case(True, 1, 4, 96, 1.8),
    "One stream of ordinary chats": Case(False, 1, 2, 64, 0.97),
    f"{AT_A_TIME} streams of copy-heavy chats": Case(True, AT_A_TIME, AT_A_TIME, 48, 0.97),
    f"{AT_A_TIME} streams of ordinary chats": Case(False, AT_A_TIME, AT_A_TIME, 48, 0.97),
}


@dataclass
class Run:
    """One side's round."""

    answers: dict[int, list[int]] = field(default_factory=dict)
    seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0

    @property
    def tokens(self) -> int:
        return sum(map(len, self.answers.values()))

    def steps(self, engine: StepEngine, bodies: Sequence[dict[str, Any]], streams: int) -> Iterator[bool]:
        waiting, running = enumerate(bodies), 0
        while running or len(self.answers) < len(bodies):
            for number, body in islice(waiting, streams - running):
                (item,) = engine.prepare(GenerateBody.parse(body))
                if not isinstance(item, Item):
                    raise WrongAnswer(f"the engine refused a chat: {item.message}")
                engine.add(number, item, 0, SavedProgress())
                self.answers[number] = []
                running += 1
            start = time.perf_counter()
            step = engine.step()
            self.seconds += time.perf_counter() - start
            self.drafted += step.drafted
            self.accepted += step.accepted
            for delta in step.deltas:
                if delta.error:
                    raise WrongAnswer(delta.error.message)
                self.answers[delta.sequence] += delta.token_ids
                running -= bool(delta.finish_reason)
            yield True


def run(plan: Plan) -> list[Table]:
    # In half precision, a step's shape can decide between two nearly tied tokens, and answers would differ.
    options = EngineOptions(
        GENERATOR, device=DEVICE, dtype="float32", threads=cores(), kv_cache_bytes=SHARED_KV_CACHE_BYTES
    )
    engines = {WITH: generation.load(options), WITHOUT: load_without_drafts(options)}
    sources = {True: chats.copying(), False: chats.ordinary()}
    tables = []
    for title, case in CASES.items():
        rounds = []
        for number in range((plan if case.streams == 1 else plan.for_long_rounds()).rounds):
            progress(f"round {number + 1}: {title}")
            texts = islice(sources[case.copies], plan.size(case.chats, 2))
            bodies = [
                {
                    "messages": [{"role": "user", "content": text}],
                    "max_tokens": plan.size(case.max_tokens, 6),
                    "temperature": 0 if case.copies or at % 2 else 0.8,
                    "seed": at,
                }
                for at, text in enumerate(texts)
            ]
            rounds.append(_race(engines, bodies, case.streams))
        tables.append(_table(title, case, rounds))
    return tables


def _race(engines: dict[str, StepEngine], bodies: Sequence[dict[str, Any]], streams: int) -> dict[str, Run]:
    """The side that is behind takes the next step, so that a drifting host favours neither."""
    runs = {side: Run() for side in engines}
    steps = {side: runs[side].steps(engine, bodies, streams) for side, engine in engines.items()}
    while steps:
        side = min(steps, key=lambda side: (runs[side].tokens, runs[side].seconds))
        if not next(steps[side], False):
            del steps[side]
    return runs


def _table(title: str, case: Case, rounds: list[dict[str, Run]]) -> Table:
    pairs = [
        (answer, runs[WITHOUT].answers[at]) for runs in rounds for at, answer in runs[WITH].answers.items()
    ]
    same = sum(ours == theirs for ours, theirs in pairs)
    if same < LEAST_AGREEMENT * len(pairs):
        raise WrongAnswer(f"only {same} of {len(pairs)} answers are the same with drafts")
    drafted = sum(runs[WITH].drafted for runs in rounds)
    accepted = sum(runs[WITH].accepted for runs in rounds)
    note = (
        f"Answers have up to {case.max_tokens} tokens, and {same} of {len(pairs)} are equal on both sides. "
        f"Of {drafted:,} drafted tokens, {accepted:,} were accepted."
    )
    samples = {side: [runs[side].tokens / runs[side].seconds for runs in rounds] for side in (WITH, WITHOUT)}
    table = Table.of(title, "output tokens/s", samples, METHOD, note)
    table.compare(WITH, WITHOUT, case.target, style="times" if case.target > 1 else "percent")
    return table
