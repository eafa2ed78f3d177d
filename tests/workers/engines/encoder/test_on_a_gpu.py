"""Real encoders on a real GPU, with the budget and the dtype that a worker would choose."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder

from busload.kinds.rerank import RerankBody
from busload.workers.engines.encoder import rerank
from tests.support.encoders import (
    MINILM,
    OUR_LAYERS,
    STOCK_LAYERS,
    cosines,
    load,
    passages,
    stock_model,
    vectors,
)
from tests.support.recording import note_replays

pytestmark = pytest.mark.gpu

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Tea", *passages(40), "word " * 600]


@pytest.fixture(scope="module", params=[OUR_LAYERS, STOCK_LAYERS])
def embedder(request):
    engine = load(MINILM, device="cuda", dtype=None, path=request.param)
    yield engine
    engine.close()


def test_one_graph_gives_the_stock_models_vectors(embedder, monkeypatch):
    replays = note_replays(monkeypatch)
    assert cosines(vectors(embedder, TEXTS), stock_model(MINILM).encode(TEXTS)).min() >= 0.999
    assert len(replays) == 1


def test_a_batch_always_gives_the_same_bits(embedder):
    assert len({vectors(embedder, TEXTS).tobytes() for _ in range(10)}) == 1


def test_the_largest_batch_is_one_graph(embedder, monkeypatch):
    replays, info = note_replays(monkeypatch), embedder.info
    text = "a " * (info.max_batch_tokens // info.max_batch_size - 2)
    found = vectors(embedder, [text] * info.max_batch_size)
    assert cosines(found, stock_model(MINILM).encode([text])).min() >= 0.999
    assert len(replays) == 1


def test_one_graph_gives_the_stock_rerankers_scores(monkeypatch):
    engine, query = load(RERANKER, engine=rerank, device="cuda", dtype=None), "What is a loop?"
    replays = note_replays(monkeypatch)
    found = engine.run(engine.prepare(RerankBody(query=query, documents=TEXTS))).values
    expected = CrossEncoder(RERANKER, device="cpu").predict([(query, text) for text in TEXTS])
    np.testing.assert_allclose(found, expected, atol=0.1)
    assert len(replays) == 1
