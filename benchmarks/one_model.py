"""A worker that lists one model, over HTTP. The last release's worker could serve no more than that."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from benchmarks import texts
from benchmarks.checks import check_vectors
from benchmarks.endpoint import embeddings, vectors_in
from benchmarks.figures import Table
from benchmarks.generate_http import completions, read_stream
from benchmarks.greedy import Answer, check_greedy
from benchmarks.load import Round, closed_loop, percentile_ms
from benchmarks.machine import fast_float
from benchmarks.ours import start_gateway, start_worker
from benchmarks.plan import Plan
from benchmarks.prompts import AT_A_TIME, Prompt, Prompts
from benchmarks.texts import EMBEDDER, GENERATOR
from benchmarks.versions import RELEASE, TODAY, both_versions

CLIENTS, PROMPT_TOKENS, ANSWER_TOKENS = 64, 32, 32


def run(plan: Plan) -> list[Table]:
    with both_versions(plan.folder) as versions:
        workers = [
            (version, start_worker(version, **model))
            for version in versions.values()
            for model in ({"embed": EMBEDDER}, {"generate": GENERATOR})
        ]
        urls = {name: start_gateway(version)[1] for name, version in versions.items()}
        for version, worker in workers:
            version.ready(worker)
        return [*_embed(plan, urls), *_generate(plan, urls)]


def _embed(plan: Plan, urls: dict[str, str]) -> list[Table]:
    queries = {name: texts.ahead(texts.queries, plan.size(8192, 256)) for name in urls}

    def side(name: str, clients: int) -> Callable[[], Round[str, bytes]]:
        connect = embeddings(urls[name], EMBEDDER).connect
        closed_loop(connect, queries[name], clients, 0.3)  # to warm it up
        return partial(closed_loop, connect, queries[name], clients, plan.seconds(1.5))

    many, lone = (plan.alternate({name: side(name, clients) for name in urls}) for clients in (CLIENTS, 1))
    for name in urls:
        sample = [answer for each in many[name] + lone[name] for answer in vectors_in(each)[:64]]
        check_vectors(name, sample, fast_float())
    rates = {name: [each.rate for each in rounds] for name, rounds in many.items()}
    return _no_loss(
        Table.of(f"Queries from {CLIENTS} clients", "texts/s", rates),
        Table.of("A lone query", "ms", _medians(lone)),
    )


def _generate(plan: Plan, urls: dict[str, str]) -> list[Table]:
    tokens = plan.size(ANSWER_TOKENS, 8)
    sources = {name: Prompts() for name in urls}
    answers: dict[str, list[Answer]] = {name: [] for name in urls}

    def play(name: str, streams: int, count: int) -> Round[Prompt, bytes]:
        prompts = [sources[name].one(PROMPT_TOKENS, tokens) for _ in range(count)]
        measured = closed_loop(completions(urls[name], GENERATOR).connect, iter(prompts), streams)
        answers[name] += [read_stream(name, prompt, reply) for prompt, reply in measured.answers]
        return measured

    for name in urls:  # to warm it up
        play(name, 2, 2)
    many = plan.alternate({name: partial(play, name, AT_A_TIME, AT_A_TIME) for name in urls})
    lone = plan.alternate({name: partial(play, name, 1, 3) for name in urls})
    for name in urls:
        check_greedy(name, answers[name], exact=False)
    rates = {name: [each.rate * tokens for each in rounds] for name, rounds in many.items()}
    return _no_loss(
        Table.of(f"{AT_A_TIME} streams", "output tokens/s", rates),
        Table.of(f"A lone answer of {tokens} tokens", "ms", _medians(lone)),
    )


def _medians(played: Mapping[str, Sequence[Round[Any, bytes]]]) -> dict[str, list[float]]:
    return {name: [percentile_ms(each.latencies, 50) for each in rounds] for name, rounds in played.items()}


def _no_loss(throughput: Table, latency: Table) -> list[Table]:
    throughput.compare(TODAY, RELEASE, 1)
    latency.compare(TODAY, RELEASE, 1, at_most=True)
    return [throughput, latency]
