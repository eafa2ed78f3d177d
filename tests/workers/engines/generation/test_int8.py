"""Generation in int8: close to float32, the same in any batch, and refused where it would do harm."""

import inspect
import logging
import textwrap

import pytest
import torch
import transformers

from busload.batching.scheduler.sequences import SequenceState, TokenChunk
from busload.errors import ConfigurationError
from busload.workers.engines.generation.paged.runner import ModelRunner
from tests.support.adapters import peft_logprobs, save_adapter
from tests.support.encoders import passages
from tests.support.faulty import audit_every_batch
from tests.support.generation import (
    GROUPED,
    PROMPTS,
    Driver,
    logprobs,
    save_tiny_model,
    spoil_token,
    stock_logits,
    stock_logprobs,
)
from tests.support.scrapes import Scrape

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = GROUPED | {"max_position_embeddings": 700}
FAMILIES = {
    "llama": LONG | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "mistral": LONG | {"sliding_window": 7},
    "qwen2": LONG
    | {
        "sliding_window": 300,
        "use_sliding_window": True,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen3": LONG | {"tie_word_embeddings": True},
    "phi3": LONG,
}
SEEDED = {"temperature": 1, "seed": 1, "ignore_eos": True, "logprobs": 0}
TEXTS = [" ".join(passages(9))[:620], *PROMPTS]


def int8(model, **options):
    return Driver(model, dtype="int8", **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **FAMILIES["qwen3"])


@pytest.mark.parametrize("family", FAMILIES)
def test_answers_are_close_to_float32_and_exactly_the_same_in_any_batch(tmp_path, family):
    model = save_tiny_model(tmp_path, family, **FAMILIES[family])
    driver = int8(model, max_batch_tokens=200)
    assert driver.engine.info.description.endswith("int8, cpu")
    alone = [driver.answer(text, tenant=text, **SEEDED) for text in TEXTS]
    for stream in alone:
        assert logprobs(stream) == pytest.approx(stock_logprobs(model, stream), abs=0.2)
    together = driver.staggered(TEXTS[::-1], **SEEDED)[::-1]
    assert [(s.tokens, logprobs(s)) for s in together] == [(s.tokens, logprobs(s)) for s in alone]
    for stream, text in zip(alone, TEXTS, strict=True):
        resumed = driver.answer(text, tenant="another", progress=stream.progress(3), **SEEDED)
        assert logprobs(resumed) == logprobs(stream)[len(stream.progress(3).token_ids) :]


def test_a_step_may_hold_more_tokens_than_the_context_and_a_nan_fails_only_its_own_answer(tmp_path):
    model = save_tiny_model(tmp_path, "qwen3", **LONG)
    (poison,) = transformers.AutoTokenizer.from_pretrained(model).encode("~")
    driver = int8(spoil_token(model, poison), max_batch_tokens=1000)
    expected = driver.answer(TEXTS[0], tenant="another")
    broken, whole = driver.add("~" * 300), driver.add(TEXTS[0])
    step = driver.step()
    assert (step.tokens, step.retries) == (300 + len(whole.prompt_tokens), 0)
    driver.finish()
    assert "NaN" in str(broken.last.error)
    assert whole.tokens == expected.tokens


def test_adapters_in_one_batch_are_each_close_to_peft(tmp_path, model):
    adapters = {name: save_adapter(tmp_path / name, model, seed, r=4) for seed, name in enumerate("ab")}
    driver = int8(model, adapters=adapters)
    streams = {name: driver.add(PROMPTS[1], adapter=name, **SEEDED) for name in ("a", "", "b")}
    driver.finish()
    assert len({tuple(stream.tokens) for stream in streams.values()}) == 3
    for name, stream in streams.items():
        assert logprobs(stream) == pytest.approx(peft_logprobs(model, adapters.get(name), stream), abs=0.2)


def test_an_adapters_folder_is_a_model_in_int8_too(tmp_path, model):
    adapter = save_adapter(tmp_path, model, r=4)
    stream = int8(adapter).answer(PROMPTS[1], **SEEDED)
    assert logprobs(stream) == pytest.approx(peft_logprobs(model, adapter, stream), abs=0.2)


def test_it_is_the_same_version_as_float32_and_falls_back_to_that_after_a_failed_audit(model, monkeypatch):
    audit_every_batch(monkeypatch.setattr)
    driver = int8(model)
    stream = driver.add(
        PROMPTS[1], structured_outputs={"regex": "([a-z]{2} ){9}end"}, max_tokens=50, **SEEDED
    )
    for _ in range(4):
        driver.step()
    ladder = driver.engine.info.ladder
    assert ladder.audits == {"passed": 3, "failed": 0}
    runner = ladder.path._runner
    runner.run = lambda *call: -ModelRunner.run(runner, *call)
    driver.finish()
    assert ladder.audits["failed"] == 1
    assert ladder.description.endswith("float32, cpu")
    assert (len(stream.text), stream.last.finish_reason) == (30, "stop")
    assert driver.engine.info.fingerprint == Driver(model).engine.info.fingerprint


def test_a_model_that_int8_harms_is_refused(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path, "llama", **GROUPED))
    model.lm_head.weight.data *= 30  # so sure of itself that a small error changes its mind
    model.save_pretrained(tmp_path)
    with pytest.raises(
        ConfigurationError, match=r"perplexity would rise by .* limit is 1%; drop --dtype int8"
    ):
        int8(str(tmp_path))


def test_what_int8_cannot_serve_is_refused_and_never_quietly_run_in_float(tmp_path, model):
    with pytest.raises(ConfigurationError, match="its attention cannot be replaced; drop --dtype int8"):
        int8(save_tiny_model(tmp_path, "bloom"))
    with pytest.raises(ConfigurationError, match="CPU only"):
        int8(model, device="cuda")


@pytest.mark.slow
def test_a_worker_serves_int8_and_exports_its_drafts(stack, client, model):
    worker = stack.worker(generate=model, dtype="int8", threads=1)
    body = {"max_tokens": 40, "temperature": 0, "logit_bias": {5: 100}}  # so the answer repeats itself
    chunks = list(client.generate("A bus", **body).stream(timeout=60))
    assert [token for chunk in chunks for token in chunk.token_ids] == [5] * 40
    assert "int8, cpu" in worker.log
    worker.wait_for(lambda: Scrape(worker.metrics_url)("accepted_draft_tokens_total"), timeout=30)


@pytest.mark.slow
def test_a_real_models_perplexity_stays_within_one_percent(caplog):
    with caplog.at_level(logging.INFO, "busload"):
        driver = int8(SMOL)
    assert "int8 raises the perplexity" in caplog.text
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    assert driver.answer(messages=chat).text == "The capital of France is Paris."

    path = driver.engine.info.ladder.path
    texts = [" ".join(passages(None)[at : at + 20]) for at in range(0, 480, 40)]
    texts += [inspect.getsource(textwrap)[at : at + 3000] for at in range(0, 12000, 3000)]
    rises = []
    for text in texts:
        first, *rest = tokens = path._checkpoint.encode(text)[:512]
        sequence = SequenceState(0, 0, [first], blocks=list(range(128)))
        with torch.inference_mode():
            found = path._runner.run(path._cache, [TokenChunk(sequence, 0, len(tokens), tuple(rest))])
        exact, rough = (
            rows.log_softmax(-1)[range(len(rest)), rest] for rows in (stock_logits(SMOL, tokens), found)
        )
        rises.append(exact - rough)
    rise = float(torch.cat(rises).mean().expm1())
    print(f"perplexity rises by {rise:.2%} over {len(torch.cat(rises))} tokens")
    assert abs(rise) < 0.01
