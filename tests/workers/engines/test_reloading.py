"""A second load, from what the first one prepared."""

import errno
import os
import shutil
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from transformers import AutoModelForSequenceClassification

from busload.kinds.classify import ClassifyBody
from busload.kinds.embed import EmbedBody
from busload.kinds.rerank import RerankBody
from busload.workers.engines import offload, reloading
from busload.workers.engines.encoder import classify, embed, rerank
from busload.workers.engines.generation.paged.runner import LlamaRunner
from busload.workers.engines.ladder import NoSafePath
from busload.workers.engines.ops.cpu import backend
from busload.workers.engines.snapshot import Snapshot
from tests.support import encoders
from tests.support.adapters import COMMIT, put_in_hub_cache, save_adapter
from tests.support.encoders import (
    OUR_LAYERS,
    OUR_LINEARS,
    PADDED,
    STOCK_LAYERS,
    TINY_TEXTS,
    save_tiny_embedder,
    save_tiny_transformer,
    vectors,
)
from tests.support.faulty import audit_every_batch, break_every_model
from tests.support.faulty_encoder import break_attention
from tests.support.generation import GROUPED, Driver, save_tiny_model

BOUND = 2**30
BODIES = {
    embed: EmbedBody(input=TINY_TEXTS),
    rerank: RerankBody(query="a b", documents=TINY_TEXTS),
    classify: ClassifyBody.parse({"input": TINY_TEXTS}),
}


@pytest.fixture(autouse=True)
def entries(monkeypatch):
    monkeypatch.setattr(reloading, "_entries", [])
    return reloading._entries


@pytest.fixture
def reads(monkeypatch):
    """Each model whose own weights were read."""
    models, read = [], Snapshot.load
    monkeypatch.setattr(
        Snapshot, "load", lambda self, *given: models.append(self.options.model) or read(self, *given)
    )
    return models


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    auto = AutoModelForSequenceClassification
    return save_tiny_transformer(tmp_path_factory.mktemp("scorer"), "bert", auto=auto, num_labels=1)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama", **GROUPED)


def load(model, **options):
    return encoders.load(model, **{"reload_cache_bytes": BOUND} | options)


def served(model, engine=embed, **options):
    """The fingerprint and the answers of an engine that is then closed."""
    loaded = load(model, engine=engine, **options)
    values = loaded.run(loaded.prepare(BODIES[engine])).values
    loaded.close()
    return loaded.info.fingerprint, [each.tolist() if engine is embed else each for each in values]


def generated(model, adapter="", **options):
    driver = Driver(model, reload_cache_bytes=BOUND, **options)
    stream = driver.answer("A bus", adapter=adapter, logprobs=1, structured_outputs={"regex": "[a-z]{9}"})
    driver.engine.close()
    info = driver.engine.info
    return info.fingerprint, info.adapters, [delta.logprobs for delta in stream.deltas]


@pytest.mark.parametrize(
    "options",
    [
        *({"path": path} for path in (OUR_LAYERS, STOCK_LAYERS, OUR_LINEARS, PADDED)),
        {"dtype": "int8"},
        {"engine": rerank},
        {"engine": classify},
    ],
    ids=["our layers", "stock layers", "our linears", "padded", "int8", "rerank", "classify"],
)
def test_an_encoder_comes_back_the_same_without_its_files_being_read(embedder, scorer, reads, options):
    model = scorer if "engine" in options else embedder
    first = served(model, **options)
    assert [served(model, **options) for _ in range(2)] == [first] * 2
    assert len(reads) == 1


def test_weights_that_onednn_has_packed_come_back(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(backend, "onednn_wins", lambda dtype: True)
    monkeypatch.setattr(backend, "LARGE", 1)
    model = save_tiny_embedder(tmp_path, intermediate_size=2**13, initializer_range=0.02)
    assert served(model) == served(model)
    assert len(reads) == 1


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bloom"], ids=["ours", "stock", "windowed"])
def test_a_generator_comes_back_the_same_with_its_adapters(tmp_path, reads, model_type):
    model = save_tiny_model(tmp_path / "base", model_type, **(GROUPED if model_type == "llama" else {}))
    adapters = {"tuned": save_adapter(tmp_path / "tuned", model)}
    first = generated(model, "tuned", adapters=adapters)
    assert generated(model, "tuned", adapters=adapters) == first
    assert len(reads) == 1


def test_a_hub_model_comes_back_under_the_commit_of_its_first_load(embedder, tmp_path, reads, monkeypatch):
    put_in_hub_cache(tmp_path, "acme/tiny", embedder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert served("acme/tiny") == served("acme/tiny", revision=COMMIT)
    assert len(reads) == 1


def test_the_kv_cache_follows_the_new_grant(llama, reads):
    capacities = []
    for granted in (2**20, 2**19):
        engine = Driver(llama, reload_cache_bytes=BOUND, memory_bytes=granted, max_batch_size=64).engine
        capacities.append(engine.info.ladder.path.capacity)
        engine.close()
    assert capacities[1] < capacities[0] / 2
    assert len(reads) == 1


def test_other_options_give_another_model(embedder):
    assert served(embedder)[0] != served(embedder, dtype="int8")[0]


def test_new_weights_in_the_folder_give_the_new_model(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "served")
    old = served(folder)
    new = save_tiny_embedder(tmp_path, seed=1)
    shutil.copy(new / "model.safetensors", folder)
    assert served(folder) == served(new) != old


def test_a_new_adapter_in_the_folder_gives_the_new_one(llama, tmp_path):
    def tuned(folder, seed):
        return generated(llama, "tuned", adapters={"tuned": save_adapter(tmp_path / folder, llama, seed)})

    assert tuned("served", 0) != tuned("served", 1) == tuned("other", 1)


def test_two_open_engines_share_no_weights(embedder):
    expected = served(embedder)[1]
    one, other = load(embedder), load(embedder)
    one.close()
    assert vectors(other, TINY_TEXTS).tolist() == expected


def test_after_a_reload_a_failed_audit_still_falls_back(embedder, monkeypatch):
    broken = False
    audit_every_batch(monkeypatch.setattr)
    break_attention(monkeypatch.setattr, lambda lengths: broken)
    _, right = served(embedder)
    engine = load(embedder)
    broken = True
    np.testing.assert_allclose(vectors(engine, TINY_TEXTS), right, atol=1e-4)
    assert engine.info.ladder.audits["failed"] == 1


def test_a_path_that_failed_an_audit_does_not_come_back(llama, monkeypatch):
    audit_every_batch(monkeypatch.setattr)
    generated(llama)
    driver = Driver(llama, reload_cache_bytes=BOUND)
    with monkeypatch.context() as fault:
        run = LlamaRunner.run
        fault.setattr(LlamaRunner, "run", lambda *call: run(*call).flip(-1))
        driver.answer("A bus", ignore_eos=True)
    driver.engine.close()
    assert "stock layers" in Driver(llama, reload_cache_bytes=BOUND).engine.info.description


def test_an_engine_with_no_safe_path_is_not_kept(embedder, entries, monkeypatch):
    audit_every_batch(monkeypatch.setattr)
    served(embedder, path=PADDED)
    engine = load(embedder, path=PADDED)
    with break_every_model(lambda: True), pytest.raises(NoSafePath):
        vectors(engine, TINY_TEXTS)
    engine.close()
    assert not entries


def test_a_path_that_has_gone_wrong_while_it_was_closed_is_not_taken(embedder, monkeypatch):
    broken = False
    break_attention(monkeypatch.setattr, lambda lengths: broken)
    served(embedder)
    broken = True
    assert load(embedder).info.description == f"{OUR_LINEARS}, float32, cpu"


@pytest.mark.parametrize(
    "damage",
    [lambda file: os.pwrite(file, b"\x01", 1001), lambda file: os.ftruncate(file, 1001)],
    ids=["changed", "cut short"],
)
def test_a_damaged_file_means_a_whole_load(embedder, entries, reads, damage):
    first = served(embedder)
    damage(entries[0].file._file.fileno())
    assert served(embedder) == first
    assert len(reads) == 2


def test_a_full_disk_means_a_whole_load(embedder, reads, monkeypatch):
    full = Mock(**{"write.side_effect": OSError(errno.ENOSPC, "No space left on device")})
    monkeypatch.setattr(offload.tempfile, "TemporaryFile", Mock(return_value=full))
    assert served(embedder) == served(embedder)
    assert len(reads) == 2


def test_a_disk_that_is_nearly_full_is_left_to_others(embedder, entries, monkeypatch):
    served(embedder)
    just_enough = entries.pop().closed[1].nbytes + 1
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: Mock(free=just_enough))
    served(embedder)
    assert not entries


def test_weights_are_written_only_once(embedder, entries):
    served(embedder)
    file = entries[0].file
    served(embedder)
    assert entries[0].file is file


def test_the_least_recently_used_model_leaves_at_the_bound(embedder, tmp_path, entries, reads):
    served(embedder)
    room_for_two = entries.pop().nbytes * 5 // 2
    reads.clear()
    for name in "abacab":
        if not (tmp_path / name).exists():
            shutil.copytree(embedder, tmp_path / name)
        served(tmp_path / name, reload_cache_bytes=room_for_two)
    assert [Path(model).name for model in reads] == list("abcb")


@pytest.mark.parametrize("bound", [0, 1000])
def test_a_model_over_the_bound_is_not_kept(embedder, entries, bound):
    served(embedder, reload_cache_bytes=bound)
    assert not entries


@pytest.mark.slow
def test_200_swaps_leave_no_memory_thread_or_descriptor_behind(embedder, llama):
    def swap(times):
        for _ in range(times):
            served(embedder, threads=2)
            generated(llama)

    def held_after(times):
        thread = threading.Thread(target=swap, args=(times,))
        thread.start()
        thread.join()
        return process.memory_info().rss, threading.active_count(), process.num_fds()

    process = psutil.Process()
    growth = -np.subtract(held_after(5), held_after(100))
    assert (growth <= [8 * 2**20, 0, 0]).all()
