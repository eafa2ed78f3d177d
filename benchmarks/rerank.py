"""Rerank over HTTP beside Infinity: a query and eight passages a request."""

from collections.abc import Callable
from functools import partial

import orjson

from benchmarks import texts
from benchmarks.checks import WrongAnswer, check_scores
from benchmarks.endpoint import Endpoint
from benchmarks.figures import Table
from benchmarks.load import closed_loop
from benchmarks.machine import fast_float, float_dtypes
from benchmarks.ours import start_gateway, start_worker
from benchmarks.peers import infinity
from benchmarks.plan import Plan, sweep
from benchmarks.texts import RERANKER
from tests.support.processes import Stack

CLIENTS = 8
DOCUMENTS = 8
NO_ONNX = "Infinity's ONNX engine is left out: it drops this model's token types, and its scores are wrong."


def run(plan: Plan) -> list[Table]:
    sizes = plan.size(infinity.BATCH_SIZES, (8,))
    settings = [infinity.Setting("torch", dtype, size) for dtype in float_dtypes() for size in sizes]
    trial, count = plan.size((8, 32), (1, 2))
    with Stack(plan.folder) as stack:
        worker = start_worker(stack, rerank=RERANKER)
        _, url = start_gateway(stack)
        served = infinity.serve(stack, RERANKER, settings)
        stack.ready(worker)
        ours = _side(url, RERANKER, fast_float())
        theirs = {each: _side(*where, each.dtype, raw_scores=True) for each, where in served.items()}
        best, note = sweep("Infinity setting", {each: partial(side, trial) for each, side in theirs.items()})
        ours(trial)  # so that the rounds give both sides the same texts
        samples = plan.alternate(
            {"busload": partial(ours, count), "Infinity, tuned": partial(theirs[best], count)}
        )
    table = Table.of(
        f"Rerank, {CLIENTS} clients, {DOCUMENTS} passages a request",
        "pairs/s",
        samples,
        note,
        NO_ONNX,
    )
    table["Infinity, tuned"].note = str(best)
    return [table]


def _side(url: str, model: str, dtype: str, **extras: object) -> Callable[[int], float]:
    endpoint = Endpoint(
        f"{url}/rerank", lambda ask: {"model": model, "query": ask[0], "documents": ask[1], **extras}
    )
    queries, passages = texts.queries(), texts.passages()

    def pairs_per_second(count: int) -> float:
        asks = [(next(queries), texts.take(passages, DOCUMENTS)) for _ in range(count)]
        measured = closed_loop(endpoint.connect, iter(asks), CLIENTS)
        pairs, scores = [], []
        for (query, documents), reply in measured.answers:
            scored = {entry["index"]: entry["relevance_score"] for entry in orjson.loads(reply)["results"]}
            if sorted(scored) != list(range(DOCUMENTS)):
                raise WrongAnswer(f"{url} scored the documents {sorted(scored)} of {DOCUMENTS}")
            pairs += [(query, documents[index]) for index in scored]
            scores += scored.values()
        check_scores(url, pairs, scores, dtype)
        return measured.rate * DOCUMENTS

    pairs_per_second(1)  # to warm it up
    return pairs_per_second
