"""The embedding engine on real models, against sentence-transformers in float32."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from busload.errors import InvalidRequest, ItemError
from busload.kinds.embed import EmbedBody
from tests.support.encoders import (
    E5,
    MINILM,
    MPNET,
    OUR_LAYERS,
    OUR_LINEARS,
    STOCK_LAYERS,
    cosines,
    load,
    passages,
    shared,
    stock_model,
    vectors,
)
from tests.support.varied import LOWEST_COSINE, top_ten_overlap, varied_texts

MIXED = ["kettle", *passages(2), "spoon", " Ünïcode, 東京 and 🚌\n", "a literal <pad> or [PAD] token"]
LONG = "word " * 3000


@functools.cache
def expected(model):
    return stock_model(model).encode(MIXED)


def minilm(path=OUR_LAYERS, dtype="float32"):
    return shared(MINILM, path=path, dtype=dtype)


@pytest.fixture
def engine():
    return minilm()


@pytest.mark.parametrize(("dtype", "lowest"), [("float32", 0.99999), ("bfloat16", 0.999)])
@pytest.mark.parametrize(
    ("model", "path"),
    [
        (MINILM, OUR_LAYERS),
        (MINILM, STOCK_LAYERS),
        *(pytest.param(model, OUR_LAYERS, marks=pytest.mark.slow) for model in (E5, MPNET)),
        pytest.param(MPNET, OUR_LINEARS, marks=pytest.mark.slow),
    ],
)
def test_mixed_lengths_match_sentence_transformers(model, path, dtype, lowest):
    found = vectors((shared if model == MINILM else load)(model, path=path, dtype=dtype), MIXED)
    assert found.dtype == np.float32
    assert cosines(found, expected(model)).min() >= lowest
    assert np.linalg.norm(found, axis=1) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"path": STOCK_LAYERS}, {"dtype": "int8"}])
def test_a_text_has_the_same_vector_alone_and_among_longer_ones(options):
    engine = minilm(**options)
    alone = np.concatenate([vectors(engine, [text]) for text in MIXED])
    assert cosines(alone, vectors(engine, [LONG, *MIXED])[1:]).min() >= 0.99999


@pytest.mark.parametrize(
    "model", [MINILM, *(pytest.param(each, marks=pytest.mark.slow) for each in (E5, MPNET))]
)
def test_int8_stays_close_and_finds_the_same_neighbours_in_any_kind_of_text(model):
    texts = list(itertools.chain(*varied_texts(10).values()))
    opened = minilm if model == MINILM else functools.partial(load, model)
    exact, rough = vectors(opened(), texts), vectors(opened(dtype="int8"), texts)
    assert cosines(exact, rough).min() >= LOWEST_COSINE[model]
    # Each CPU rounds in its own way, which moves this by half a point. The benchmark has the 97% target.
    assert top_ten_overlap(exact, rough).mean() >= 0.95


def test_several_threads_give_the_same_vectors():
    engine = load(MINILM, threads=3)
    assert cosines(vectors(engine, MIXED * 3), np.tile(expected(MINILM), (3, 1))).min() >= 0.99999
    assert cosines(vectors(engine, MIXED[:1]), expected(MINILM)[:1]).min() >= 0.99999


def test_an_empty_text_fails_alone(engine):
    kettle, empty, spoon = engine.prepare(EmbedBody(input=["kettle", "", "spoon"]))
    assert isinstance(empty, ItemError)
    assert empty.code == "empty_input"
    assert np.allclose(engine.run([kettle, spoon]).values, expected(MINILM)[[0, 3]], atol=1e-5)


def test_a_long_text_is_cut_to_the_limit_and_says_so(engine):
    short, exact, long = engine.prepare(EmbedBody(input=["word", "word " * 254, LONG]))
    assert [(item.tokens, item.truncated) for item in (short, exact, long)] == [
        (3, False),
        (256, False),
        (256, True),
    ]
    assert np.allclose(*engine.run([exact, long]).values, atol=1e-5)


def test_without_truncation_a_long_text_fails_with_the_limit_and_its_length_if_that_was_counted(engine):
    fits, long, longer = engine.prepare(EmbedBody(input=["word " * 254, "word " * 300, LONG], truncate=False))
    assert fits.tokens == 256
    assert long.code == "input_too_long"
    assert "302 tokens and the model takes 256" in long.message
    assert "more than 256 tokens and the model takes 256" in longer.message


def test_requests_for_different_dimensions_share_a_batch_and_are_renormalised(engine):
    (short,), (full,) = (engine.prepare(EmbedBody(input="kettle", dimensions=size)) for size in (64, None))
    cut, whole = engine.run([short, full]).values
    assert short.key == full.key
    assert whole.shape == (384,)
    assert np.allclose(cut, whole[:64] / np.linalg.norm(whole[:64]), atol=1e-6)


def test_only_items_with_the_same_answer_have_the_same_identity(engine):
    first, other, again = engine.prepare(EmbedBody(input=["kettle", "spoon", "kettle"]))
    (shorter,) = engine.prepare(EmbedBody(input="kettle", dimensions=8))
    assert first.identity == again.identity
    assert len({first.identity, other.identity, shorter.identity}) == 3


@pytest.mark.parametrize(("field", "value"), [("dimensions", 385), ("prompt_name", "my secret")])
def test_what_the_model_does_not_have_is_refused_by_name(engine, field, value):
    with pytest.raises(InvalidRequest, match=field) as refusal:
        engine.prepare(EmbedBody(input="kettle", **{field: value}))
    assert refusal.value.param == field
    assert "secret" not in refusal.value.message


def test_preparing_is_safe_beside_a_running_batch(engine):
    bodies = [EmbedBody(input=text, truncate=bool(turn % 2)) for turn, text in enumerate(MIXED * 30)]
    alone = [engine.prepare(body) for body in bodies]
    with ThreadPoolExecutor(3) as pool:
        running = pool.submit(vectors, engine, MIXED)
        assert list(pool.map(engine.prepare, bodies)) == alone
        assert cosines(running.result(), expected(MINILM)).min() >= 0.99999


def test_a_short_name_is_the_same_model(engine):
    assert load("all-MiniLM-L6-v2").info.fingerprint == engine.info.fingerprint


def test_the_fingerprint_follows_quantisation_but_not_the_path_or_float_dtype(engine):
    assert minilm(STOCK_LAYERS).info.fingerprint == engine.info.fingerprint
    assert minilm(dtype="bfloat16").info.fingerprint == engine.info.fingerprint
    assert minilm(dtype="int8").info.fingerprint != engine.info.fingerprint
