"""One prompt of 4,000 tokens over HTTP: the wait for its first token, and the speed of the later ones."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.endpoint import Endpoint
from benchmarks.figures import Table
from benchmarks.generate_http import DEFAULT, judge, read_stream, serve, text_in
from benchmarks.greedy import Answer
from benchmarks.load import closed_loop
from benchmarks.plan import Plan
from benchmarks.prompts import Prompt, Prompts
from tests.support.processes import Stack

PROMPT_TOKENS, ANSWER_TOKENS = 4000, 64
FIRST_TARGETS = [(DEFAULT, "llama.cpp-f16", 1.5)]
LATER_TARGETS = [(DEFAULT, "llama.cpp-f16", 1.3)]


class Turn(NamedTuple):
    first: float  # seconds to the first token
    later: float  # from then to the last
    answer: Answer


def run(plan: Plan) -> list[Table]:
    source = Prompts(seed=None)
    asked, answered = plan.size((PROMPT_TOKENS, ANSWER_TOKENS), (200, 24))
    prompts = [source.one(asked, answered) for _ in range(plan.rounds)]
    with Stack(plan.folder) as stack:
        sides = serve(plan, stack, source)

        def play(side: str, rounds: Iterator[Prompt]) -> Turn:
            _ask(side, sides[side], source.one(20, 24))  # to warm it up
            return _ask(side, sides[side], next(rounds))

        turns = plan.alternate({side: partial(play, side, iter(prompts)) for side in sides})

    title = f"A prompt of {asked:,} tokens"
    rates = {side: [asked / turn.first for turn in turns[side]] for side in sides}
    first = Table.of(f"{title}, to the first token", "prompt tokens/s", rates)
    first.compare_with_peers(FIRST_TARGETS)
    for row in first.rows:
        row.note = f"{asked / row.median:.2f} s"
    rates = {side: [(answered - 1) / turn.later for turn in turns[side]] for side in sides}
    later = Table.of(f"{title}, later tokens", "output tokens/s", rates)
    later.compare_with_peers(LATER_TARGETS)
    judge(later, {side: [turn.answer for turn in turns[side]] for side in sides})
    return [first, later]


def _ask(side: str, endpoint: Endpoint, prompt: Prompt) -> Turn:
    measured = closed_loop(endpoint.connect_in_full, iter([prompt]), clients=1)
    ((_, reply),) = measured.answers
    parts = reply.parts
    answer = read_stream(side, prompt, reply.body)
    first = next(part.time for part in parts if text_in(part.data))
    return Turn(first - measured.starts[0], parts[-1].time - first, answer)
