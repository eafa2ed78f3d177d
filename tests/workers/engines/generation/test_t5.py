"""The T5 family on the paged path, where a prompt's slots hold the keys and values of cross-attention."""

import pytest
import torch
import transformers

from busload.workers.engines.generation.paged.runner import T5Runner
from busload.workers.engines.ladder import NoSafePath
from busload.workers.engines.models import t5
from tests.support.adapters import peft_tokens, save_adapter
from tests.support.faulty import break_every_model
from tests.support.generation import PROMPTS, Driver, running_ahead, stock_tokens
from tests.sweep.tiny import save_checkpoint

# Short texts reach past the last bucket, and the heads are not as wide as the model.
SHAPE = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10, "num_heads": 3}
VARIANTS = {
    "t5": ("t5", {"num_decoder_layers": 3}),
    "flan": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", {}),
}
SEEDED = {"temperature": 1.2, "seed": 7, "ignore_eos": True}
TASKS = [
    "translate English to German: The bus leaves when it is full.",
    "summarize: The ferry company has published its winter timetable. Crossings before seven will end, and "
    "islanders say that nurses on the early shift will have to sleep on the mainland.",
    "translate English to French: Seven stops to go.",
]


def save(folder, variant):
    model_type, settings = VARIANTS[variant]
    save_checkpoint(folder, model_type, transformers.AutoModelForSeq2SeqLM, **SHAPE, **settings)
    return str(folder)


def paged(model, **options):
    driver = Driver(model, **options)
    assert driver.engine.info.description.startswith("paged")
    return driver


def assert_equal_to_generate(model, streams, max_tokens):
    assert [s.tokens for s in streams] == [stock_tokens(model, s.prompt_tokens, max_tokens) for s in streams]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("flan"), "flan")


@pytest.fixture(scope="module")
def driver(model):
    return paged(model)


@pytest.mark.parametrize("as_on_a_gpu", [False, True], ids=["our kernels", "torch's"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_staggered_prompts_longer_than_a_step_equal_generate(tmp_path, monkeypatch, variant, as_on_a_gpu):
    if as_on_a_gpu:
        running_ahead(monkeypatch)
    model = save(tmp_path, variant)
    streams = paged(model, max_batch_tokens=24).staggered(PROMPTS, max_tokens=20)
    assert_equal_to_generate(model, streams, 20)


def test_a_prompt_takes_nothing_from_one_that_begins_the_same(driver, model):
    streams = [driver.answer(prompt) for prompt in (PROMPTS[1], PROMPTS[3])]
    assert_equal_to_generate(model, streams, 12)


def test_the_start_token_is_in_no_count(driver):
    last = driver.answer("A bus", **SEEDED).last
    assert (last.prompt_tokens, last.cached_tokens, last.completion_tokens) == (len("<A bus>"), 0, 12)


def test_the_longest_prompt_may_have_the_longest_answer(model):
    last = paged(model, max_batch_size=1).answer("x" * 198, **SEEDED, max_tokens=None).last
    assert (last.prompt_tokens, last.completion_tokens) == (200, 200)


def test_a_small_cache_cuts_an_answer_where_it_is_full(model):
    driver = paged(model, kv_cache_bytes=50_000)
    last = driver.answer("A bus", **SEEDED, max_tokens=None).last
    assert last.prompt_tokens + last.completion_tokens == driver.engine.info.ladder.path.capacity


def test_preempted_answers_go_on_unchanged(driver, model):
    tight = paged(model, kv_cache_bytes=100_000)
    expected, found = (each.staggered(PROMPTS, **SEEDED, max_tokens=45) for each in (driver, tight))
    assert sum(step.preemptions for step in tight.steps) > 0
    assert [stream.tokens for stream in found] == [stream.tokens for stream in expected]


@pytest.mark.parametrize("sent", [1, 7, 19])
def test_an_answer_resumes(driver, sent):
    whole = driver.answer(PROMPTS[4], **SEEDED, max_tokens=20)
    progress = whole.progress(sent)
    rest = driver.answer(PROMPTS[4], **SEEDED, max_tokens=20, progress=progress)
    assert [*progress.token_ids, *rest.tokens] == whole.tokens


def test_drafts_change_no_token(model):
    driver = paged(model)
    stream = driver.answer(PROMPTS[1], max_tokens=80)
    assert sum(step.accepted for step in driver.steps) > 0
    assert_equal_to_generate(model, [stream], 80)


def test_forced_tokens_may_open_an_answer(driver):
    stream = driver.answer(PROMPTS[0], max_tokens=30, structured_outputs={"choice": ["is late", "is early"]})
    assert stream.text in ("is late", "is early")


def test_each_adapter_in_a_batch_equals_peft(tmp_path, model):
    adapters = {
        "all": save_adapter(tmp_path / "all", model, 1, 0.5, r=4),
        "some": save_adapter(tmp_path / "some", model, 2, 0.5, r=6, target_modules=["v", "wi_1"]),
    }
    driver, names = paged(model, adapters=adapters), ["some", "", "all", "some"]
    streams = [driver.add(prompt, adapter=name) for prompt, name in zip(PROMPTS, names, strict=False)]
    driver.finish()
    for name, stream in zip(names, streams, strict=True):
        assert stream.tokens == peft_tokens(model, adapters.get(name), stream.prompt_tokens, 12), name


def test_a_prompt_that_does_not_fit_in_memory_fails_alone(model, monkeypatch):
    driver, run = paged(model), T5Runner.run

    def short_of_memory(runner, cache, chunks):
        if max(chunk.size for chunk in chunks) > 60:
            raise torch.OutOfMemoryError
        return run(runner, cache, chunks)

    monkeypatch.setattr(T5Runner, "run", short_of_memory)
    streams = driver.add_all(PROMPTS[:3])
    driver.finish()
    assert [stream.last.error is not None for stream in streams] == [False, True, False]


def test_a_wrong_bias_is_caught_at_load(model, monkeypatch):
    bias = t5._position_bias
    monkeypatch.setattr(t5, "_position_bias", lambda stock: bias(stock).flip(1).contiguous())
    driver = Driver(model)
    assert driver.engine.info.ladder.findings[0].outcome == "wrong"
    assert_equal_to_generate(model, driver.staggered(PROMPTS[:2]), 12)


def test_on_a_device_that_has_gone_wrong_the_windowed_path_does_not_pass_itself(model):
    ladder = paged(model).engine.info.ladder
    with break_every_model(lambda: True), pytest.raises(NoSafePath):
        ladder.descend()


def test_an_encoder_that_goes_wrong_fails_its_audit(model):
    driver = paged(model)
    path = driver.engine.info.ladder.path
    encode = path._runner._encode
    path._runner._encode = lambda tokens, *rest: encode(tokens[::-1].copy(), *rest)
    path.audit.requested = True
    stream = driver.answer(PROMPTS[1])
    assert driver.engine.info.ladder.audits["failed"] == 1
    assert_equal_to_generate(model, [stream], 12)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["google/flan-t5-small", "google-t5/t5-small"])
def test_a_real_model_equals_generate(model):
    assert_equal_to_generate(model, paged(model).staggered(TASKS, max_tokens=24), 24)


@pytest.mark.slow
def test_a_real_model_with_many_silent_channels_is_within_int8s_limit_on_loss():
    assert "int8" in paged("google-t5/t5-small", dtype="int8").engine.info.description
