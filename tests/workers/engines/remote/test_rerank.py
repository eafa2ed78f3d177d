import math
from contextlib import closing

import pytest

from busload.errors import InvalidRequest, ItemError
from busload.kinds.rerank import RerankBody
from busload.workers.engines.protocol import EngineOptions
from busload.workers.engines.remote.rerank import RemoteReranker
from tests.support.cheap import sigmoid
from tests.support.fake_backend import FakeBackend, score_of, status, usual

DOCUMENTS = ["a spoon", "a kettle", "a fork"]


@pytest.fixture
def backend():
    with FakeBackend() as fake:
        yield fake


def load(backend):
    return closing(RemoteReranker(EngineOptions("their-model", backend_url=backend.url)))


def rerank(engine, documents=DOCUMENTS, **fields):
    return engine.run(engine.prepare(RerankBody(query="boils", documents=documents, **fields)))


def strict(call):
    (usual if call.body.keys() == {"model", "query", "documents"} else status(422))(call)


def text_embeddings_inference(call):
    if call.path != "/rerank":
        return call.reply(404, {})
    assert call.body["truncate"] is True
    scores = [score_of(call.body["query"], text) for text in call.body["texts"]]
    return call.reply(200, [{"index": index, "score": score} for index, score in enumerate(scores)][::-1])


@pytest.mark.parametrize("server", [usual, strict, text_embeddings_inference])
def test_each_document_gets_its_own_score_from_one_call_in_the_servers_own_form(backend, server):
    backend.otherwise = server
    with load(backend) as engine:
        backend.loaded()
        assert rerank(engine, top_n=1).values == [score_of("boils", text) for text in DOCUMENTS]
    assert len(backend.calls) == 1


def test_only_documents_with_the_same_query_share_a_call(backend):
    with load(backend) as engine:
        keys = [engine.prepare(RerankBody(query=query, documents=["a"]))[0].key for query in "xyx"]
    assert keys[0] == keys[2] != keys[1]


def test_the_backends_token_count_is_shared_out(backend):
    with load(backend) as engine:
        assert sum(rerank(engine).tokens) == 15


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (status(200, {"results": [{"index": 0, "relevance_score": 1}]}), "backend_bad_reply"),
        (status(200, [{"index": 0, "score": 1}] * 3), "backend_bad_reply"),
        (status(200, [{"index": index} for index in range(3)]), "backend_bad_reply"),
        (status(500, {"error": "input is too large to process"}), "input_too_long"),
    ],
)
def test_a_reply_without_a_score_for_each_document_fails_the_call(backend, reply, code):
    with load(backend) as engine, pytest.raises(ItemError) as failure:
        backend.script.append(reply)
        rerank(engine)
    assert failure.value.code == code


def test_a_null_score_is_not_a_number_and_spoils_no_other(backend):
    with load(backend) as engine:
        backend.script.append(status(200, [{"index": 0, "score": None}, {"index": 1, "score": 2}]))
        bad, good = rerank(engine, ["a", "b"]).values
    assert (math.isnan(bad), good) == (True, 2)


def test_a_score_does_not_claim_that_its_document_was_whole(backend):
    with load(backend) as engine:
        assert [item.truncated for item in engine.prepare(RerankBody(query="a", documents=["b"]))] == [None]


def test_truncate_false_is_refused_by_name(backend):
    with load(backend) as engine, pytest.raises(InvalidRequest, match="truncate=false"):
        rerank(engine, truncate=False)


def scoring(on_scale):
    """A backend whose logit is 3 for a text about Paris or a kettle, and otherwise -2."""

    def reply(call):
        logits = [3 if "Paris" in text or "kettle" in text else -2 for text in call.body["documents"]]
        results = [{"index": index, "relevance_score": on_scale(logit)} for index, logit in enumerate(logits)]
        call.reply(200, {"results": results})

    return reply


@pytest.mark.parametrize("on_scale", [float, sigmoid])
def test_an_activation_gives_the_same_scores_whichever_scale_the_backend_has(backend, on_scale):
    backend.otherwise = scoring(on_scale)
    with load(backend) as engine:
        backend.loaded()
        assert rerank(engine, activation="sigmoid").values == pytest.approx([sigmoid(x) for x in (-2, 3, -2)])
        assert rerank(engine, activation="none").values == pytest.approx([-2, 3, -2])
        assert rerank(engine).values == [on_scale(x) for x in (-2, 3, -2)]
    assert len(backend.calls) == 4  # one to learn the scale


def test_a_cut_that_the_backend_cannot_be_told_to_make_is_refused_by_name(backend):
    with load(backend) as engine:
        assert len(rerank(engine, max_tokens_per_doc=4000, truncation_direction="right").values) == 3
        for name, value in {"max_tokens_per_doc": 2, "truncation_direction": "left"}.items():
            with pytest.raises(InvalidRequest, match=name):
                rerank(engine, **{name: value})
