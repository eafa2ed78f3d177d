"""Which names an embedding model takes as `prompt_name`, and what each does."""

import numpy as np
import pytest
from sentence_transformers.base.modules import Dense, Router

from busload.errors import InvalidRequest
from busload.kinds.embed import EmbedBody
from busload.producers.tokenizer import ServedTokenizer
from tests.support.encoders import (
    OUR_LAYERS,
    TINY_TEXTS,
    load,
    save_tiny_embedder,
    shared,
    stock_model,
    vectors,
)

GIVEN = {"query": "a b "}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def prompted(plain):
    return load(plain, prompts=GIVEN)


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    router = Router.for_query_document([Dense(32, 8)], [Dense(32, 8)])
    return save_tiny_embedder(tmp_path_factory.mktemp("routed"), after=[router])


@pytest.mark.parametrize("name", ["query", "document"])
def test_a_model_with_no_saved_prompts_refuses_a_name(plain, name):
    with pytest.raises(InvalidRequest, match=r"it has: none.*--prompt NAME=TEXT"):
        vectors(shared(plain), "c", prompt_name=name)


def test_its_published_tokenizer_refuses_the_name_too(plain):
    with pytest.raises(InvalidRequest, match="--prompt NAME=TEXT"):
        ServedTokenizer(shared(plain).info.tokenizer).prompt("query")


def test_a_model_that_prompts_only_its_queries_takes_documents_as_they_are(tmp_path):
    folder = save_tiny_embedder(tmp_path, prompts={"prompts": GIVEN})
    expected = stock_model(folder).encode_document(TINY_TEXTS)
    np.testing.assert_allclose(vectors(load(folder), TINY_TEXTS, prompt_name="document"), expected, atol=1e-4)


def test_a_model_that_prompts_passages_does_not_take_documents_bare(tmp_path):
    engine = load(save_tiny_embedder(tmp_path, prompts={"prompts": {**GIVEN, "passage": "h "}}))
    with pytest.raises(InvalidRequest, match="it has: passage, query"):
        vectors(engine, "c", prompt_name="document")


def test_a_given_prompt_goes_before_the_text(plain, prompted):
    expected = stock_model(plain).encode(TINY_TEXTS, prompt=GIVEN["query"])
    np.testing.assert_allclose(vectors(prompted, TINY_TEXTS, prompt_name="query"), expected, atol=1e-4)


def test_a_given_prompt_vouches_for_no_other_name(prompted):
    with pytest.raises(InvalidRequest, match="it has: query"):
        vectors(prompted, "c", prompt_name="document")


def test_a_given_prompt_is_published(prompted):
    assert ServedTokenizer(prompted.info.tokenizer).prompt("query") == GIVEN["query"]


def test_given_prompts_count_in_the_fingerprint(plain, prompted):
    engines = (shared(plain), prompted, load(plain, prompts={"query": "b a "}))
    assert len({engine.info.fingerprint for engine in engines}) == 3


@pytest.mark.parametrize("name", ["query", "document"])
def test_a_name_takes_a_routers_route(routed, name):
    expected = getattr(stock_model(routed), f"encode_{name}")(TINY_TEXTS)
    np.testing.assert_allclose(vectors(shared(routed), TINY_TEXTS, prompt_name=name), expected, atol=1e-4)


def test_a_last_router_keeps_the_fastest_path(routed):
    assert shared(routed).info.description.startswith(OUR_LAYERS)


def test_two_routes_never_share_a_batch(routed):
    bodies = (EmbedBody(input="c", prompt_name=name) for name in ("query", "document"))
    (query,), (document,) = map(shared(routed).prepare, bodies)
    assert query.key != document.key
