"""A lone query's latency over HTTP, less the time that the reply's `Server-Timing` gives to the model."""

import re
from collections.abc import Callable

from benchmarks import texts
from benchmarks.checks import check_vectors
from benchmarks.endpoint import Reply, embeddings, vector_in
from benchmarks.figures import Table
from benchmarks.load import Round, closed_loop, percentile_ms
from benchmarks.machine import fast_float
from benchmarks.ours import start_gateway, start_worker
from benchmarks.plan import Plan
from benchmarks.texts import EMBEDDER
from benchmarks.versions import RELEASE, TODAY, Version, both_versions

PAUSE_SECONDS = 0.02


def run(plan: Plan) -> list[Table]:
    with both_versions(plan.folder) as versions:
        workers = {version: start_worker(version, embed=EMBEDDER) for version in versions.values()}
        sides = {name: _side(version, plan.seconds(2)) for name, version in versions.items()}
        for version, worker in workers.items():
            version.ready(worker)
        rounds = plan.alternate(sides)
    for name, side in rounds.items():
        answers = [(text, vector_in(reply.body)) for each in side for text, reply in each.answers]
        check_vectors(name, answers, fast_float())

    note = f"The median of one caller's queries to MiniLM, {1000 * PAUSE_SECONDS:.0f} ms apart."
    samples = {name: [_outside_the_model_ms(each) for each in side] for name, side in rounds.items()}
    table = Table.of("A lone query's time outside the model", "ms", samples, note)
    for name, side in rounds.items():
        whole = percentile_ms((latency for each in side for latency in each.latencies), 50)
        table[name].note = f"{whole:.2f} ms with the model"
    table.compare(RELEASE, TODAY, 1.8)
    return [table]


def _side(version: Version, seconds: float) -> Callable[[], Round[str, Reply]]:
    connect = embeddings(start_gateway(version)[1], EMBEDDER).connect_in_full
    queries = texts.ahead(texts.queries, 1024)
    return lambda: closed_loop(connect, queries, 1, seconds, PAUSE_SECONDS)


def _outside_the_model_ms(measured: Round[str, Reply]) -> float:
    outside = []
    for (_, reply), latency in zip(measured.answers, measured.latencies, strict=True):
        [compute_ms] = re.findall(rb"compute;dur=([\d.]+)", reply.headers[b"server-timing"])
        outside.append(latency - float(compute_ms) / 1000)
    return percentile_ms(outside, 50)
