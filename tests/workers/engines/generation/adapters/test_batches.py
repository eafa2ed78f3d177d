"""Adapters share every step, and each answers as it does alone in peft."""

import json

import pytest

from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.ladder import NoSafePath
from busload.workers.engines.models import layers
from tests.support.adapters import peft_tokens, save_adapter
from tests.support.faulty import audit_every_batch
from tests.support.generation import GROUPED, PROMPTS, Driver, save_tiny_model

LLAMA_ADAPTERS = {
    "wide": {"r": 16, "lora_alpha": 8},
    "stable": {
        "r": 4,
        "lora_alpha": 3,
        "use_rslora": True,
        "target_modules": ["k_proj", "up_proj", "lm_head"],
    },
    "uneven": {"r": 2, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"layers\.0\..*": 1}},
    "shallow": {"r": 3, "target_modules": ["q_proj", "down_proj"], "layers_to_transform": 1},
    "picky": {"target_modules": r".*\.(o|gate)_proj", "exclude_modules": ["0.mlp.gate_proj"]},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **GROUPED)


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    return {
        name: save_adapter(tmp_path_factory.mktemp(name), model, seed, **config)
        for seed, (name, config) in enumerate(LLAMA_ADAPTERS.items())
    }


@pytest.fixture(scope="module")
def driver(model, adapters):
    return Driver(model, adapters=adapters, max_batch_tokens=24)


def assert_each_equals_peft(driver, model, adapters, prompts=PROMPTS[:1], staggered=True):
    streams = []
    for prompt in prompts:
        for name in ["", *adapters]:
            streams.append((name, driver.add(prompt, adapter=name, max_tokens=8)))
            if staggered:
                driver.step()
    driver.finish()
    for name, stream in streams:
        assert stream.tokens == peft_tokens(model, adapters.get(name), stream.prompt_tokens, 8), name
    assert len({tuple(stream.tokens) for _, stream in streams[: len(adapters) + 1]}) > (len(adapters) + 1) / 2
    assert max(len(step.sequences) for step in driver.steps) > len(adapters) / 2


def test_on_our_layers_every_adapter_equals_peft_whatever_shares_its_steps(driver, model, adapters):
    assert [finding.outcome for finding in driver.engine.info.ladder.findings] == ["passed"]
    assert_each_equals_peft(driver, model, adapters, PROMPTS[:2])


@pytest.mark.parametrize(
    ("model_type", "config", "targets", "path"),
    [
        pytest.param("gpt2", {}, ["c_attn", "lm_head"], "paged", marks=pytest.mark.slow),  # fan_in_fan_out
        ("bloom", {}, ["dense"], "windowed"),
        pytest.param(
            "opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}, ["fc1"], "paged", marks=pytest.mark.slow
        ),
    ],
)
def test_so_it_does_with_other_models_layers(tmp_path, model_type, config, targets, path):
    base = save_tiny_model(tmp_path / "base", model_type, **config)
    adapters = {
        "all": save_adapter(tmp_path / "all", base, 1, 0.5, r=4),
        "some": save_adapter(tmp_path / "some", base, 2, 0.5, r=6, target_modules=targets),
    }
    driver = Driver(base, adapters=adapters)
    assert driver.engine.info.description.startswith(path)
    assert_each_equals_peft(driver, base, adapters, PROMPTS[:2], staggered=path == "paged")


def test_a_prefix_is_shared_only_within_an_adapter(driver):
    prompt = "No two adapters leave the same keys and values behind."
    first = [driver.answer(prompt, adapter=name, max_tokens=1) for name in ("", "wide", "stable")]
    assert [stream.last.cached_tokens for stream in first] == [0, 0, 0]
    assert driver.answer(prompt, adapter="wide", max_tokens=1).last.cached_tokens >= 48


def test_an_answer_resumes_and_keeps_to_a_schema(driver):
    schema = {"type": "object", "properties": {"late": {"enum": ["yes", "no"]}}, "required": ["late"]}
    body = {"adapter": "wide", "max_tokens": 60, "structured_outputs": {"json": schema}}
    driver.add(PROMPTS[0], adapter="uneven")
    assert json.loads(driver.answer(PROMPTS[0], **body).text)["late"] in ("yes", "no")
    whole = driver.answer(PROMPTS[4], adapter="wide")
    assert driver.answer(PROMPTS[4], adapter="wide", progress=whole.progress(5)).tokens == whole.tokens[5:]


@pytest.mark.slow
def test_if_our_layers_misplace_an_adapter_the_stock_ones_take_over(model, adapters, monkeypatch):
    joined = layers._joined
    monkeypatch.setattr(layers, "_joined", lambda changes, weights: joined(changes[::-1], weights[::-1]))
    driver = Driver(model, adapters=adapters)
    assert [finding.outcome for finding in driver.engine.info.ladder.findings] == ["wrong", "passed"]
    assert_each_equals_peft(driver, model, adapters)


@pytest.mark.slow
def test_an_audit_sees_adapters_go_wrong_and_no_token_of_theirs_is_given(model, adapters, monkeypatch):
    audit_every_batch(monkeypatch.setattr)
    driver = Driver(model, adapters={"wide": adapters["wide"]})
    driver.answer(PROMPTS[0], adapter="wide", max_tokens=8, ignore_eos=True)
    assert driver.engine.info.ladder.audits == {"passed": 7, "failed": 0}
    monkeypatch.setattr(ModelCheckpoint, "adapter_numbers", lambda *_: None)
    stream = driver.add(PROMPTS[0], adapter="wide")
    with pytest.raises(NoSafePath):
        driver.finish()
    assert stream.tokens == []


def test_an_adapters_folder_is_a_model_with_the_same_fingerprint(driver, model, adapters):
    alone = Driver(adapters["uneven"])
    stream = alone.answer(PROMPTS[0], max_tokens=8)
    assert stream.tokens == peft_tokens(model, adapters["uneven"], stream.prompt_tokens, 8)
    info = driver.engine.info
    assert (alone.engine.info.fingerprint, alone.engine.info.adapters) == (info.adapters["uneven"], {})
    assert len({info.fingerprint, *info.adapters.values()}) == len(adapters) + 1
