"""The step engine's contract, on both paths."""

import shutil
import threading

import pytest
import torch
import transformers

from busload.errors import InvalidRequest
from tests.support.faulty import inspecting_tokens
from tests.support.generation import (
    END,
    GROUPED,
    PROMPTS,
    Driver,
    save_tiny_model,
    spoil_token,
    stock_logits,
    stock_tokens,
)

TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'assistant' %}{{ raise_exception('One turn only') }}{% endif %}"
    "{% if m.name %}{{ raise_exception('Who is ' + m.name) }}{% endif %}"
    "{{ m.role }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)
SEEDED = {"temperature": 1.2, "seed": 7, "ignore_eos": True}
BLOCK_BYTES = 4096  # of 16 tokens, in the tiny Llama


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama", TEMPLATE, **GROUPED)


@pytest.fixture(scope="module")
def bloom(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("bloom"), "bloom", max_position_embeddings=128)


@pytest.fixture(params=["llama", "bloom"], ids=["paged", "windowed"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def driver(model):
    return Driver(model, max_batch_size=4)


def test_a_bad_prompt_fails_its_own_slots(driver):
    slots = driver.prepare(prompt=["kettle", "", "x" * 128, "x" * 127], n=2)
    codes = [getattr(slot, "code", None) for slot in slots]
    assert codes == [
        None,
        None,
        "empty_input",
        "empty_input",
        "prompt_too_long",
        "prompt_too_long",
        None,
        None,
    ]


def test_a_prompt_that_could_never_fit_is_told_both_sizes(llama):
    (past_context,) = Driver(llama).prepare(prompt="x" * 200)
    assert "has 200 tokens, but the model's context holds 128" in past_context.message
    (past_cache,) = Driver(llama, kv_cache_bytes=2 * BLOCK_BYTES).prepare(prompt="x" * 40)
    assert "has 40 tokens, but the worker's KV cache holds 32" in past_cache.message


def test_messages_go_through_the_template_with_developer_as_system(llama):
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    driver = Driver(llama)
    assert driver.answer(messages=messages).tokens == driver.answer("system:Be brief;user:Hi;>").tokens


def test_messages_that_cannot_be_rendered_are_refused_without_quoting_them(llama, bloom):
    user, assistant = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
    with pytest.raises(InvalidRequest, match="no chat template"):
        Driver(bloom).prepare(messages=[user])
    driver = Driver(llama)
    with pytest.raises(InvalidRequest, match="One turn only"):
        driver.prepare(messages=[user, assistant, user])
    with pytest.raises(InvalidRequest, match=r"check their roles and order$"):
        driver.prepare(messages=[{**user, "name": "Private"}])


def test_an_answer_without_a_limit_fills_the_context_whatever_it_rides_with(driver):
    streams = driver.add_all(["x" * 120, "x" * 60], max_tokens=None, ignore_eos=True)
    driver.finish()
    assert [(s.last.finish_reason, s.last.completion_tokens) for s in streams] == [
        ("length", 8),
        ("length", 68),
    ]


def test_the_models_own_end_tokens_stop_an_answer_unless_they_are_ignored(driver, model, tmp_path):
    tokens = driver.answer("Z", **SEEDED).tokens
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    transformers.GenerationConfig(eos_token_id=[END, tokens[5]]).save_pretrained(tmp_path)
    driver = Driver(str(tmp_path))
    ignoring, heeding = driver.answer("Z", **SEEDED), driver.answer("Z", **{**SEEDED, "ignore_eos": False})
    assert (ignoring.tokens, ignoring.last.finish_reason) == (tokens, "length")
    assert (heeding.tokens, heeding.last.finish_reason) == (tokens[: tokens.index(tokens[5]) + 1], "stop")
    assert heeding.text == transformers.AutoTokenizer.from_pretrained(model).decode(heeding.tokens[:-1])


def test_the_joined_stream_is_the_text_of_all_its_tokens(driver, model):
    stream = driver.answer("Z", **SEEDED, max_tokens=100)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    assert stream.text == tokenizer.decode(stream.tokens, skip_special_tokens=True)
    assert all(len(delta.token_ids) == 1 for delta in stream.deltas)
    assert any(not delta.text for delta in stream.deltas)


def test_a_stop_string_that_spans_tokens_is_never_sent_and_a_false_start_is(driver):
    whole = driver.answer("Z", **SEEDED, max_tokens=30).text
    stop = whole[12:16]
    stream = driver.answer("Z", **SEEDED, max_tokens=30, stop=[whole[3:6] + "never", stop])
    assert (stream.text, stream.last.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert driver.answer("Z", **SEEDED, max_tokens=30, stop=whole[-3:] + "never").text == whole


@pytest.mark.parametrize("stopped", [False, True], ids=["to its limit", "to a stop string"])
def test_an_answer_resumes_from_any_point_with_nothing_repeated_or_missing(driver, model, stopped):
    body = {**SEEDED, "max_tokens": 20, "top_p": 0.9, "frequency_penalty": 1, "repetition_penalty": 1.2}
    text = driver.answer(PROMPTS[0], **body).text
    body["stop"] = [text[2:5] + "never", *([text[9:13]] if stopped else [])]
    whole = driver.answer(PROMPTS[0], **body)
    successor = Driver(model)
    for sent in range(len(whole.deltas) + 1):
        progress = whole.progress(sent)
        rest = successor.answer(PROMPTS[0], **body, progress=progress)
        assert (progress.text + rest.text, [*progress.token_ids, *rest.tokens]) == (whole.text, whole.tokens)
        assert rest.last.finish_reason == ("stop" if stopped else "length")
        assert rest.last.completion_tokens == len(whole.tokens)


def test_each_request_keeps_its_own_sampling_in_a_mixed_batch(driver):
    bodies = [
        {},
        SEEDED,
        {**SEEDED, "top_k": 5, "logprobs": 2},
        {**SEEDED, "top_p": 0.5, "presence_penalty": 2},
        {"repetition_penalty": 1.5},
    ]
    alone = [driver.answer(PROMPTS[0], **body).tokens for body in bodies]
    together = [driver.add(PROMPTS[0], **body) for body in bodies]
    driver.finish()
    assert [stream.tokens for stream in together] == alone


def test_answers_differ_from_each_other_and_without_a_seed(driver):
    streams = driver.add_all("Z", **SEEDED, n=3) + driver.add_all(["Z", "Z"], temperature=1, ignore_eos=True)
    driver.finish()
    assert len({tuple(stream.tokens) for stream in streams}) == 5


def test_the_repetition_penalty_is_generates(driver, model):
    stream = driver.answer(PROMPTS[1], repetition_penalty=3, max_tokens=30)
    assert stream.tokens == stock_tokens(model, stream.prompt_tokens, 30, repetition_penalty=3.0)
    assert stream.tokens != stock_tokens(model, stream.prompt_tokens, 30)


def test_presence_and_frequency_penalties_count_the_answers_tokens(driver, model):
    stream = driver.answer(
        PROMPTS[1], presence_penalty=-1, frequency_penalty=0.4, max_tokens=40, ignore_eos=True
    )
    logits = stock_logits(model, stream.prompt_tokens + stream.tokens[:-1])[-40:]
    counts = torch.zeros(END + 1)
    for row, token in zip(logits, stream.tokens, strict=True):
        assert token == (row + (counts > 0) - 0.4 * counts).argmax()
        counts[token] += 1


def test_logprobs_are_the_models_own(driver, model):
    stream = driver.answer(PROMPTS[0], **SEEDED, logprobs=3, presence_penalty=2)
    expected = stock_logits(model, stream.prompt_tokens + stream.tokens[:-1])[-12:].log_softmax(-1)
    for delta, row in zip(stream.deltas, expected, strict=True):
        (entry,) = delta.logprobs
        assert entry["logprob"] == pytest.approx(row[delta.token_ids[0]].item(), abs=1e-4)
        rivals = [rival["logprob"] for rival in entry["top_logprobs"]]
        assert rivals == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)


def test_an_urgent_answer_passes_a_full_batch_of_bulk_ones_which_resume_unchanged(driver):
    expected = [driver.answer(prompt, **SEEDED).tokens for prompt in PROMPTS]
    bulk = driver.add_all(PROMPTS, **SEEDED, rank=3)
    driver.step()
    assert driver.engine.waiting(3) == 1
    urgent = driver.add("Now")
    driver.step()
    assert urgent.tokens
    driver.finish()
    assert [stream.tokens for stream in bulk] == expected


def test_bulk_answers_finish_under_an_urgent_backlog(driver):
    bulk = driver.add("Z", rank=3, ignore_eos=True)
    driver.add_all("Now", n=100, ignore_eos=True)
    while not (bulk.deltas and bulk.last.finish_reason):
        driver.step()
    assert bulk.last.completion_tokens == 12
    assert driver.engine.waiting(0) > 20
    driver.finish()


def test_a_few_long_answers_do_not_hold_up_the_line(driver):
    long = driver.add("Z", max_tokens=100, ignore_eos=True)
    driver.step()
    short = driver.add("A bus", max_tokens=2)
    for _ in range(20):
        driver.step()
    assert short.last.finish_reason
    driver.finish()
    assert long.tokens == driver.answer("Z", max_tokens=100, ignore_eos=True).tokens


def test_an_aborted_answer_leaves_nothing_behind_and_its_batch_mates_finish(driver, model):
    threads = set(threading.enumerate())
    gone, kept = driver.add_all(PROMPTS[:2])
    driver.step()
    driver.abort(gone)
    driver.engine.abort(10**6)
    driver.finish()
    assert kept.tokens == stock_tokens(model, kept.prompt_tokens, 12)
    last = driver.add(PROMPTS[1])
    driver.step()
    driver.abort(last)
    assert not driver.engine.kv_usage()
    assert set(threading.enumerate()) <= threads


def assert_fails_alone(driver, model):
    first, bad, third = driver.add_all(["A bus", "A poisoned tram, # and more", "Z"])
    driver.finish()
    assert bad.last.error.code == "model_error"
    assert "private" not in bad.last.error.message
    for stream in (first, third, driver.answer("A bus")):
        assert stream.tokens == stock_tokens(model, stream.prompt_tokens, 12)


@pytest.mark.parametrize("error", [ValueError("private words"), MemoryError()], ids=repr)
def test_a_sequence_that_makes_the_model_raise_fails_alone(driver, model, error):
    (poison,) = driver.prepare(prompt="#")[0].payload.tokens

    def poisoned(tokens):
        if poison in tokens:
            raise error

    with inspecting_tokens(poisoned):
        assert_fails_alone(driver, model)


@pytest.mark.parametrize(
    ("model_type", "config"), [("llama", GROUPED), ("bloom", {})], ids=["paged", "windowed"]
)
def test_a_sequence_that_meets_nan_fails_alone(tmp_path, model_type, config):
    model = save_tiny_model(tmp_path, model_type, **config, tie_word_embeddings=False)
    (poison,) = transformers.AutoTokenizer.from_pretrained(model).encode("#")
    assert_fails_alone(Driver(spoil_token(model, poison)), model)


def test_running_out_of_memory_lowers_the_budget_and_loses_nothing(driver, model):
    def short_of_memory(tokens):
        if len(tokens) > 80:
            raise torch.OutOfMemoryError

    streams = driver.add_all(PROMPTS)
    with inspecting_tokens(short_of_memory):
        driver.finish()
    assert [s.tokens for s in streams] == [stock_tokens(model, s.prompt_tokens, 12) for s in streams]
    assert sum(step.retries for step in driver.steps) > 0


def test_a_broken_device_ends_the_engine_instead_of_failing_every_request(driver):
    def broken(tokens):
        raise torch.AcceleratorError("device-side assert triggered")

    with inspecting_tokens(broken), pytest.raises(torch.AcceleratorError):
        driver.answer("Z")


def test_a_full_kv_cache_preempts_and_never_cuts_a_text_short(llama):
    roomy, tight = Driver(llama), Driver(llama, kv_cache_bytes=7 * BLOCK_BYTES)
    expected, found = (driver.staggered(PROMPTS, **SEEDED, max_tokens=45) for driver in (roomy, tight))
    assert sum(step.preemptions for step in tight.steps) > 0
    assert [(s.text, s.last.completion_tokens) for s in found] == [(s.text, 45) for s in expected]
    assert tight.engine.kv_usage() == 0
    assert tight.answer("Z", max_tokens=None, ignore_eos=True).last.completion_tokens == 7 * 16 - 1


def test_tenants_never_share_a_cached_prefix(llama):
    driver = Driver(llama)
    cached = [
        driver.answer(PROMPTS[1], tenant=name).last.cached_tokens > 0 for name in ("a", "b", "default", "a")
    ]
    assert cached == [False, False, False, True]


def test_a_common_prefix_is_computed_once_and_reported(llama):
    driver = Driver(llama)
    assert driver.answer(PROMPTS[1]).last.cached_tokens == 0
    second, shared = driver.add(PROMPTS[3]), len("The kettle is on, and the spoons are in the d")
    assert driver.step().tokens == len(PROMPTS[3]) - shared
    driver.finish()
    assert (second.last.prompt_tokens, second.last.cached_tokens) == (len(PROMPTS[3]), shared)
    assert second.tokens == stock_tokens(llama, second.prompt_tokens, 12)
