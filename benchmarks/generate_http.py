"""Generation over HTTP, streamed: busload in each dtype, against any OpenAI-compatible servers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import orjson

from benchmarks.callers import Queue
from benchmarks.ceilings import THROUGH_THE_QUEUE, lone_step
from benchmarks.checks import WrongAnswer
from benchmarks.endpoint import Endpoint, accepts
from benchmarks.figures import Table
from benchmarks.greedy import Answer, check_greedy
from benchmarks.load import closed_loop
from benchmarks.ours import start_gateway, start_workers
from benchmarks.plan import Plan
from benchmarks.prompts import AT_A_TIME, Prompt, Prompts, check_lengths, repeated_share
from benchmarks.texts import GENERATOR, LICENCES, MANUAL, tokenizer
from tests.support.processes import Stack

DEFAULT, INT8 = "busload default", "busload int8"
# By the number of streams: our side, the peer's label, and the least ratio.
TARGETS = {
    AT_A_TIME: [(INT8, "llama.cpp-q8_0", 3), (DEFAULT, "llama.cpp-f16", 1.9), (DEFAULT, "vllm", 1.5)],
    1: [(INT8, "llama.cpp-q8_0", 1.8), (DEFAULT, "llama.cpp-f16", 1.4)],
}
MEAN_LENGTHS = 110, 43  # of a prompt and of an answer, in `Prompts.take`

METHOD = "Greedy and streamed. Every side gets the same new prompts, and reading them is part of its time."


def run(plan: Plan) -> list[Table]:
    sources = {corpus: Prompts(corpus, seed=None) for corpus in (MANUAL, LICENCES)}
    with Stack(plan.folder) as stack:
        sides = serve(plan, stack, sources[MANUAL])
        for side, endpoint in sides.items():  # to warm it up
            _play(side, endpoint, sources[MANUAL].take(plan.size(AT_A_TIME, 2), 0.1), AT_A_TIME, [])
        tables = [
            _compare(plan, sides, streams, source, corpus)
            for streams in TARGETS
            for corpus, source in sources.items()
        ]
        # The model was published in 16 bits, and is kept so in any float dtype.
        served = {
            f"busload {dtype}": (Queue(stack.url, dtype).token_times, 1 if dtype == "int8" else 2)
            for dtype in plan.dtypes
        }
        return [*tables, lone_step(plan, GENERATOR, served, THROUGH_THE_QUEUE)]


def serve(plan: Plan, stack: Stack, source: Prompts) -> dict[str, Endpoint]:
    """Start busload's sides, and add the peers that take such requests."""
    workers = start_workers(stack, plan.dtypes, generate=GENERATOR)
    _, url = start_gateway(stack)
    for worker in workers:
        stack.ready(worker)
    sides = {f"busload {dtype}": completions(url, dtype) for dtype in plan.dtypes}
    for label, url in plan.peers.items():
        if accepts(peer := completions(url, plan.peer_model or GENERATOR), source.one(4, 1)):
            sides[label] = peer
    return sides


def completions(base_url: str, model: str) -> Endpoint:
    """The server must honour `ignore_eos`, as vLLM and llama.cpp do."""
    fields = {"model": model, "temperature": 0, "ignore_eos": True}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return Endpoint(
        f"{base_url}/completions",
        lambda prompt: {"prompt": prompt.text, "max_tokens": prompt.answer_tokens, **fields, **streamed},
    )


def read_stream(side: str, prompt: Prompt, reply: bytes) -> Answer:
    """A stream's answer, provided that the server read and wrote as many tokens as every other side."""
    events = _events(reply)
    if not events or not (usage := events[-1].get("usage")):
        raise WrongAnswer(f"{side}'s stream did not end with its usage: {reply[-300:]!r}")
    check_lengths(side, [prompt], [usage["completion_tokens"]])
    if usage["prompt_tokens"] != len(prompt.tokens):
        raise WrongAnswer(f"{side} read {usage['prompt_tokens']} tokens in a prompt of {len(prompt.tokens)}")
    return Answer(
        prompt.tokens, tuple(tokenizer(GENERATOR).encode(text_in(reply), add_special_tokens=False).ids)
    )


def text_in(reply: bytes) -> str:
    return "".join(choice["text"] for event in _events(reply) for choice in event["choices"])


def judge(table: Table, answers: dict[str, list[Answer]]) -> None:
    """Check each side's answers, and note in its row how they fared."""
    for row in table.rows:
        same, checked = check_greedy(row.side, answers[row.side], exact=row.side.endswith("float32"))
        repeated = repeated_share(answers[row.side])
        row.note = f"{same} of {checked} tokens are float32's choice; {repeated:.0%} repeat earlier text"


def _events(reply: bytes) -> list[dict[str, Any]]:
    lines = reply.splitlines()
    return [orjson.loads(line[5:]) for line in lines if line.startswith(b"data:") and b"{" in line]


def _rounds(plan: Plan, source: Prompts, streams: int) -> list[list[Prompt]]:
    if streams == 1:
        count, lengths = plan.size((3, MEAN_LENGTHS), (1, (40, 24)))
        return [[source.one(*lengths) for _ in range(count)] for _ in range(plan.rounds)]
    return [source.take(*plan.size((2 * streams, 1), (4, 0.3))) for _ in range(plan.for_long_rounds().rounds)]


def _compare(plan: Plan, sides: dict[str, Endpoint], streams: int, source: Prompts, corpus: str) -> Table:
    rounds = _rounds(plan, source, streams)
    answers: dict[str, list[Answer]] = {side: [] for side in sides}

    def play(side: str, prompts: Iterator[list[Prompt]]) -> float:
        # A server that has watched another one use the cores is not at its usual speed at once.
        _play(side, sides[side], [source.one(20, plan.size(24, 1))], 1, [])
        return _play(side, sides[side], next(prompts), streams, answers[side])

    samples = replace(plan, rounds=len(rounds)).alternate(
        {side: partial(play, side, iter(rounds)) for side in sides}
    )
    table = Table.of(f"{streams} at a time, {corpus}", "output tokens/s", samples, METHOD)
    judge(table, answers)
    table.compare_with_peers(TARGETS[streams])
    return table


def _play(side: str, endpoint: Endpoint, prompts: list[Prompt], streams: int, answers: list[Answer]) -> float:
    """Output tokens a second for these prompts, whose answers are added to `answers`."""
    measured = closed_loop(endpoint.connect, iter(prompts), streams)
    replies = dict(measured.answers)
    answers += [read_stream(side, prompt, replies[prompt]) for prompt in prompts]
    return sum(prompt.answer_tokens for prompt in prompts) / measured.seconds
