"""What only the windowed path does. `test_engines.py` has the contract that it shares with the paged one."""

from unittest.mock import Mock

import pytest
import transformers

from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.windowed.stepped import SteppedGenerate
from tests.support.adapters import peft_tokens, save_adapter
from tests.support.generation import PROMPTS, Driver, save_tiny_model, stock_tokens
from tests.sweep.tiny import save_checkpoint

LENGTHS = [3, 12, 6, 9, 1]


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    save_checkpoint(folder, "bart", transformers.AutoModelForSeq2SeqLM, init_std=0.3)
    transformers.GenerationConfig(decoder_start_token_id=2, forced_bos_token_id=0).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def bloom(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("bloom"), "bloom")


@pytest.fixture(scope="module")
def mamba(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("mamba"), "mamba", state_size=4)


def assert_mixed_lengths_equal_generate(driver, model):
    streams = [driver.add(p, max_tokens=n, ignore_eos=True) for p, n in zip(PROMPTS, LENGTHS, strict=True)]
    driver.finish()
    for stream, length in zip(streams, LENGTHS, strict=True):
        assert stream.tokens == stock_tokens(model, stream.prompt_tokens, length, eos_token_id=None)


def decoded_padding(driver):
    return sum(step.padding for step in driver.steps[1:])


@pytest.mark.parametrize("name", ["bart", "bloom", "mamba"])
def test_a_batch_goes_on_without_its_finished_rows(request, name):
    model = request.getfixturevalue(name)
    driver = Driver(model)
    assert driver.engine.info.description.startswith("windowed (our linear layers")
    assert_mixed_lengths_equal_generate(driver, model)
    assert decoded_padding(driver) == 0


@pytest.mark.parametrize("rows", [lambda rows: [0] * len(rows), lambda rows: [99]], ids=["wrong", "raises"])
def test_a_model_that_cannot_drop_rows_carries_them(bloom, monkeypatch, rows):
    keep = SteppedGenerate.keep
    monkeypatch.setattr(SteppedGenerate, "keep", lambda call, kept: keep(call, rows(kept)))
    driver = Driver(bloom)
    assert_mixed_lengths_equal_generate(driver, bloom)
    assert decoded_padding(driver) > 0


def test_the_rows_that_are_left_keep_their_adapters(tmp_path, bart):
    adapters = {name: save_adapter(tmp_path / name, bart, seed, 0.5) for seed, name in enumerate("ab")}
    driver = Driver(bart, adapters=adapters)
    asked = list(zip(PROMPTS, ["a", "b", "", "a", "b"], LENGTHS, strict=True))
    streams = [driver.add(prompt, adapter=name, max_tokens=length) for prompt, name, length in asked]
    driver.finish()
    for stream, (_, name, length) in zip(streams, asked, strict=True):
        assert stream.tokens == peft_tokens(bart, adapters.get(name), stream.prompt_tokens, length)


def test_behind_an_encoder_a_burst_joins_its_first_request(bart):
    driver = Driver(bart)
    first = driver.add(PROMPTS[0], max_tokens=30, ignore_eos=True)
    for _ in range(3):
        driver.step()
    driver.add_all(PROMPTS[1:])
    assert len(driver.step().sequences) == len(PROMPTS)
    driver.finish()
    assert first.tokens == stock_tokens(bart, first.prompt_tokens, 30, eos_token_id=None)


def test_behind_an_encoder_an_answer_resumes(bart):
    driver = Driver(bart)
    whole = driver.answer(PROMPTS[1], ignore_eos=True)
    assert driver.answer(PROMPTS[1], ignore_eos=True, progress=whole.progress(5)).tokens == whole.tokens[5:]


def test_a_tenants_prompts_of_like_length_share_a_batch(bloom):
    driver = Driver(bloom, max_batch_size=2)
    first, _, alike = driver.add_all(["A bus", PROMPTS[1], "A tram"])
    assert driver.step().sequences == [first.number, alike.number]


def test_no_tenant_loses_its_place_for_the_length_of_its_prompt(bloom):
    driver = Driver(bloom, max_batch_size=2)
    first, other, _ = driver.add("A bus"), driver.add(PROMPTS[1], tenant="other"), driver.add("A tram")
    assert driver.step().sequences == [first.number, other.number]


def test_a_model_with_code_of_its_own_is_loaded_once(bloom, monkeypatch):
    monkeypatch.setattr(transformers.BloomForCausalLM, "__module__", "transformers_modules.own_bloom")
    monkeypatch.setattr(ModelCheckpoint, "load_model", load_again := Mock())
    assert Driver(bloom).engine.info.ladder.rung == "windowed"
    load_again.assert_not_called()
