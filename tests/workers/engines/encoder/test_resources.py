"""What an encoder takes from its machine, and gives back."""

import gc
import threading

import psutil
import pytest

from busload.workers.engines import reloading
from busload.workers.engines.encoder.model import gpu_token_budget
from busload.workers.engines.memory import return_freed_memory
from tests.support.encoders import (
    OUR_LAYERS,
    OUR_LINEARS,
    PADDED,
    STOCK_LAYERS,
    TINY_TEXTS,
    load,
    save_tiny_embedder,
    vectors,
)

WEIGHT_BYTES = 2**25  # of the model below, in its embeddings alone and in its layers alone


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    sizes = {"vocab_size": WEIGHT_BYTES // (4 * 32), "intermediate_size": 2**16}
    return save_tiny_embedder(tmp_path_factory.mktemp("heavy"), initializer_range=0.02, **sizes)


def resident_bytes():
    gc.collect()
    return_freed_memory()
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize(
    ("path", "kept"), [(OUR_LAYERS, 0), (STOCK_LAYERS, 0), (OUR_LAYERS, 2**30), (PADDED, 2**30)]
)
def test_a_closed_engine_holds_no_weights(heavy, path, kept, monkeypatch):
    monkeypatch.setattr(reloading, "_entries", [])
    engine = load(heavy, path=path, reload_cache_bytes=kept)
    before = resident_bytes()
    engine.close()
    assert before - resident_bytes() > 1.8 * WEIGHT_BYTES


@pytest.mark.parametrize("path", [OUR_LAYERS, OUR_LINEARS])
def test_a_closed_engine_holds_no_thread(tmp_path, path):
    folder = save_tiny_embedder(tmp_path)
    before = set(threading.enumerate())
    engine = load(folder, path=path, threads=2)
    vectors(engine, TINY_TEXTS)
    assert set(threading.enumerate()) - before
    engine.close()
    assert not set(threading.enumerate()) - before


@pytest.mark.parametrize(("gibibytes", "tokens"), [(0, 1024), (3, 8192), (70, 32768)])
def test_the_token_budget_grows_with_the_gpus_free_memory(gibibytes, tokens):
    assert gpu_token_budget(gibibytes * 2**30, state_bytes=2048) == tokens
