"""Engines in one process, each on a thread of its own, answer as they do alone."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import transformers
from transformers import modeling_utils

from busload.workers.engines import default_dtype, weights
from tests.support import encoders
from tests.support.generation import GROUPED, PROMPTS, Driver, logprobs, save_tiny_model
from tests.sweep.tiny import tiny_config

TEXTS = ["a b c", "h g f e d c b a", "d"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama", **GROUPED)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return encoders.save_tiny_embedder(tmp_path_factory.mktemp("bert"))


def load_and_close(model, **options):
    Driver(model, **options).engine.close()


@contextlib.contextmanager
def halfway_through_loading(model, monkeypatch):
    """Another thread has begun to build the model in bfloat16, and goes on when this ends."""
    began, may_go_on, build = threading.Event(), threading.Event(), transformers.LlamaModel.__init__

    def held(self, config):
        began.set()
        may_go_on.wait()
        build(self, config)

    monkeypatch.setattr(transformers.LlamaModel, "__init__", held)
    with ThreadPoolExecutor(1) as thread:
        load = thread.submit(load_and_close, model, dtype="bfloat16")
        try:
            assert began.wait(60)
            yield
        finally:
            may_go_on.set()
        load.result()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_encoder_and_a_generator_answer_as_before_while_a_third_model_comes_and_goes(llama, bert, device):
    shared = {"device": device, "threads": 2}
    encoder = encoders.load(bert, dtype="float32", **shared)
    generator = Driver(llama, dtype="bfloat16", kv_cache_bytes=2**20, **shared)
    tenants = map(str, itertools.count())  # so that no prompt is cached
    encoder.info.ladder.audit_is_due = generator.engine.info.ladder.audit_is_due = lambda *_: False

    def embed():
        return encoders.vectors(encoder, TEXTS).tobytes()

    def generate():
        stream = generator.answer(PROMPTS[1], tenant=next(tenants), temperature=1, seed=7, logprobs=0)
        return tuple(stream.tokens), tuple(map(float, logprobs(stream)))

    def until_done(ask):
        answers = {ask()}
        while not wait([third], timeout=0.01).done:
            answers.add(ask())
        return answers

    alone = [{embed()}, {generate()}]
    with ThreadPoolExecutor(3) as threads:
        third = threads.submit(load_and_close, llama, dtype="bfloat16", kv_cache_bytes=2**20, **shared)
        assert list(threads.map(until_done, [embed, generate])) == alone
        third.result()


@pytest.mark.gpu
def test_a_closed_engine_gives_a_gpu_its_memory_back(llama):
    options = {"device": "cuda", "dtype": "bfloat16", "kv_cache_bytes": 2**30}
    load_and_close(llama, **options)
    before = torch.cuda.memory_reserved()
    load_and_close(llama, **options)
    assert torch.cuda.memory_reserved() - before < 2**27


def test_a_load_leaves_other_threads_their_default_dtype(llama, monkeypatch):
    with halfway_through_loading(llama, monkeypatch):
        assert torch.tensor(0.1).dtype == torch.get_default_dtype() == torch.float32


def test_a_load_does_not_hold_up_another_models_calls(llama, bert, monkeypatch):
    encoder = encoders.load(bert)
    with halfway_through_loading(llama, monkeypatch):
        assert len(encoders.vectors(encoder, TEXTS)) == len(TEXTS)


def test_a_fall_back_beside_a_load_leaves_transformers_as_it_was(llama, monkeypatch):
    def patched():
        return modeling_utils.log_state_dict_report, transformers.PreTrainedModel.tie_weights, torch.linspace

    ladder, before = Driver(llama).engine.info.ladder, patched()
    is_loading, load_checked = threading.Event(), weights.load_checked
    with ThreadPoolExecutor(1) as thread:
        with halfway_through_loading(llama, monkeypatch):
            monkeypatch.setattr(
                "busload.workers.engines.snapshot.load_checked",
                lambda *given, **options: is_loading.set() or load_checked(*given, **options),
            )
            fall = thread.submit(ladder.descend)
            assert is_loading.wait(60)
        fall.result()
    assert patched() == before


# They get dtypes from factories, from integers, by name, from `normal` and from `get_default_dtype`.
@pytest.mark.parametrize("model_type", ["llama", "jamba", "mamba", "diffllama", "xglm"])
def test_a_model_is_built_in_the_dtypes_that_transformers_would_give_it(model_type, monkeypatch):
    def dtypes(building_in):
        monkeypatch.setattr(modeling_utils, "local_torch_dtype", building_in)
        config = tiny_config(transformers.CONFIG_MAPPING[model_type], {})
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return {name: tensor.dtype for name, tensor in (*model.named_parameters(), *model.named_buffers())}

    assert dtypes(default_dtype.building_in) == dtypes(default_dtype.local_torch_dtype)
