"""Rerank over HTTP beside Infinity: a query and eight passages a request."""

from collections.abc import Callable
from functools import partial

import orjson

from benchmarks import texts
from benchmarks.checks import WrongAnswer, check_scores
from benchmarks.endpoint import Endpoint
from benchmarks.figures import Table
from benchmarks.load import closed_loop
from benchmarks.machine import default_dtype, dtype_note
from benchmarks.ours import start_gateway
from benchmarks.peers.infinity import Infinity, candidates
from benchmarks.plan import Plan, sweep
from benchmarks.texts import RERANKER
from tests.support.processes import Stack

CLIENTS = 8
DOCUMENTS = 8
BATCH_SIZES = (2, 8)


def run(plan: Plan) -> list[Table]:
    dtypes, sizes = dict.fromkeys((default_dtype(), "float32")), plan.size(BATCH_SIZES, (8,))
    trial, count = plan.size((8, 32), (1, 2))
    with Stack(plan.folder) as stack:
        peers = {
            each: Infinity(stack, RERANKER, each) for dtype in dtypes for each in candidates(dtype, sizes)
        }
        stack.worker(rerank=RERANKER)
        _, url = start_gateway(stack)
        for peer in peers.values():
            peer.wait()
        ours = _side(url, default_dtype())
        theirs = {setting: _side(peer.url, setting.dtype, raw_scores=True) for setting, peer in peers.items()}
        best, note = sweep(
            "Infinity setting", {setting: partial(side, trial) for setting, side in theirs.items()}
        )
        for setting in peers.keys() - {best}:
            peers[setting].process.kill()
        ours(trial)  # so that the rounds give both sides the same texts
        samples = plan.alternate(
            {"busload": partial(ours, count), "Infinity, tuned": partial(theirs[best], count)}
        )
    table = Table.of(
        f"Rerank, {CLIENTS} clients, {DOCUMENTS} passages a request", "pairs/s", samples, dtype_note(), note
    )
    table["busload"].note, table["Infinity, tuned"].note = default_dtype(), str(best)
    return [table]


def _side(url: str, dtype: str, **extras: object) -> Callable[[int], float]:
    endpoint = Endpoint(
        f"{url}/rerank", lambda ask: {"model": RERANKER, "query": ask[0], "documents": ask[1], **extras}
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
