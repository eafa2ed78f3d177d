"""The embedding engine on real models, against sentence-transformers in float32."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from busload.errors import InvalidRequest, ItemError
from busload.kinds.embed import EmbedBody
from tests.support.encoders import E5, MINILM, MPNET, cosines, load, passages, shared, stock_model, vectors
from tests.support.varied import LOWEST_COSINE, top_ten_overlap, varied_texts

MIXED = ["kettle", *passages(2), "spoon", " Ünïcode, 東京 and 🚌\n", "a literal <pad> or [PAD] token"]
LONG = "word " * 3000


@functools.cache
def expected(model):
    return stock_model(model).encode(MIXED)


@pytest.fixture
def engine():
    return shared(MINILM)


@pytest.mark.parametrize(
    ("model", "options", "description", "lowest"),
    [
        (MINILM, {}, "packed on ONNX Runtime, float32, cpu", 0.99999),
        (MINILM, {"onnx": False}, "packed, float32, cpu", 0.99999),
        (MINILM, {"dtype": "bfloat16"}, "packed, bfloat16, cpu", 0.999),
        pytest.param(E5, {}, "packed on ONNX Runtime, float32, cpu", 0.99999, marks=pytest.mark.slow),
        pytest.param(E5, {"dtype": "bfloat16"}, "packed, bfloat16, cpu", 0.999, marks=pytest.mark.slow),
        pytest.param(MPNET, {}, "packed on ONNX Runtime, float32, cpu", 0.99999, marks=pytest.mark.slow),
        pytest.param(MPNET, {"dtype": "bfloat16"}, "padded, bfloat16, cpu", 0.999, marks=pytest.mark.slow),
    ],
)
def test_mixed_lengths_match_sentence_transformers(model, options, description, lowest):
    engine = (shared if model == MINILM else load)(model, **options)
    found = vectors(engine, MIXED)
    assert engine.info.description == description
    assert found.dtype == np.float32
    assert cosines(found, expected(model)).min() >= lowest
    assert np.linalg.norm(found, axis=1) == pytest.approx(1, abs=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_gpu_runs_packed_in_half_precision(dtype):
    engine = load(MINILM, device=None, dtype=dtype)
    assert engine.info.description.startswith("packed, ")
    assert engine.info.device.startswith("cuda:")
    assert cosines(vectors(engine, MIXED), expected(MINILM)).min() >= 0.999


@pytest.mark.parametrize("options", [{}, {"onnx": False}, {"dtype": "int8"}])
def test_a_text_has_the_same_vector_alone_and_among_longer_ones(options):
    engine = shared(MINILM, **options)
    alone = np.concatenate([vectors(engine, [text]) for text in MIXED])
    assert cosines(alone, vectors(engine, [LONG, *MIXED])[1:]).min() >= 0.99999


@pytest.mark.parametrize(
    "model", [MINILM, *(pytest.param(each, marks=pytest.mark.slow) for each in (E5, MPNET))]
)
def test_int8_stays_close_and_finds_the_same_neighbours_in_any_kind_of_text(model):
    texts = list(itertools.chain(*varied_texts(10).values()))
    opened = shared if model == MINILM else load
    exact, rough = vectors(opened(model), texts), vectors(opened(model, dtype="int8"), texts)
    assert cosines(exact, rough).min() >= LOWEST_COSINE[model]
    # Each CPU rounds in its own way, which moves this by half a point. The benchmark has the 97% target.
    assert top_ten_overlap(exact, rough).mean() >= 0.95


@pytest.mark.slow
def test_int8_gives_a_text_the_same_vector_whether_its_batch_is_split_or_shared():
    engine = load(MINILM, dtype="int8", threads=2)
    alone = np.concatenate([vectors(engine, [text]) for text in MIXED])
    assert cosines(alone, vectors(engine, MIXED * 2)[: len(MIXED)]).min() >= 0.99999


def test_several_threads_give_the_same_vectors_whether_a_batch_is_split_or_shared():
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
    assert shared(MINILM, onnx=False).info.fingerprint == engine.info.fingerprint
    assert shared(MINILM, dtype="bfloat16").info.fingerprint == engine.info.fingerprint
    assert shared(MINILM, dtype="int8").info.fingerprint != engine.info.fingerprint
