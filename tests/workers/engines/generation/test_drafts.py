"""Drafts change no answer, whether they are accepted or rejected."""

import random

import pytest

from busload.batching.scheduler.drafter import Drafter
from tests.support.adapters import save_adapter
from tests.support.faulty import audit_every_batch, inspecting_tokens
from tests.support.generation import (
    END,
    GROUPED,
    PROMPTS,
    Driver,
    running_ahead,
    save_tiny_model,
    spoil_token,
    stock_tokens,
)
from tests.support.schemas import random_schema

LONG = {"max_tokens": 40, "ignore_eos": True}
SEEDED = LONG | {"temperature": 1.2, "seed": 7}
PATTERN = "([a-f]{2}, and then é[0-9]; ){2}[xy]+z"
BODIES = {
    "greedy": LONG,
    "seeded": SEEDED | {"top_p": 0.9, "top_k": 30, "min_p": 0.01, "logprobs": 2},
    "repetition": LONG | {"repetition_penalty": 1.5},
    "presence and frequency": LONG | {"presence_penalty": -2, "frequency_penalty": 0.7},
    "biases": SEEDED | {"logit_bias": {5: 6, 9: 5}, "frequency_penalty": 1, "logprobs": 0},
    "an end token": SEEDED | {"ignore_eos": False, "logit_bias": {END: 4}, "max_tokens": 60},
    "a full context": SEEDED | {"max_tokens": None},
    "a pattern": SEEDED | {"structured_outputs": {"regex": PATTERN}, "max_tokens": 60, "logprobs": 2},
    "choices": SEEDED
    | {"structured_outputs": {"choice": [a + b + c for a in "xy" for b in "xy" for c in "xy"]}},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **GROUPED)


@pytest.fixture(scope="module", params=["float32", "int8"])
def driver(model, request):
    return Driver(model, dtype=request.param)


class Oracle:
    """Stands in for the drafters. It guesses nothing, until it has been told the answers."""

    def __init__(self):
        self.texts = []
        self.wrong = 0.2  # the part of its guesses
        self.mistake = None  # the token that a wrong guess is, or else any
        self._chance = random.Random(0)

    def learn(self, streams):
        self.texts = [stream.prompt_tokens + stream.tokens for stream in streams]

    def guesses(self, drafter):
        known = drafter._tokens
        text = next((text for text in self.texts if text[: len(known)] == known), None)
        for at in range(len(known), drafter._max_length - 1 if text else 0):
            is_right = at < len(text) and self._chance.random() >= self.wrong
            mistake = self._chance.randrange(END + 1) if self.mistake is None else self.mistake
            yield text[at] if is_right else mistake, 0.9 ** (at - len(known) + 1)


@pytest.fixture
def oracle(monkeypatch):
    oracle = Oracle()
    monkeypatch.setattr(Drafter, "guesses", lambda drafter: oracle.guesses(drafter))
    return oracle


def logprobs(stream):
    entries = [entry for delta in stream.deltas for entry in delta.logprobs or ()]
    return [each["logprob"] for entry in entries for each in (entry, *entry["top_logprobs"])]


def outcome(stream):
    return stream.text, stream.tokens, stream.last.finish_reason, stream.last.completion_tokens


def assert_unchanged(driver, oracle, ask):
    """Ask without drafts and then with them. Returns the second time's streams."""
    oracle.learn([])
    expected = ask()
    driver.finish()
    oracle.learn(expected)
    driver.steps.clear()
    found = ask()
    driver.finish()
    for ours, theirs in zip(found, expected, strict=True):
        assert outcome(ours) == outcome(theirs)
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=1e-4)
    assert driver.engine.kv_usage() == 0
    return found


def totals(driver):
    return sum(step.drafted for step in driver.steps), sum(step.accepted for step in driver.steps)


def assert_some_were_right_and_some_wrong(driver):
    drafted, accepted = totals(driver)
    assert drafted > accepted > 0


def every_kind(driver, names):
    return [driver.add(f"{name[:9]}:", **BODIES[name]) for name in names]


@pytest.mark.parametrize("name", BODIES)
def test_drafts_change_no_answer(driver, oracle, name):
    assert_unchanged(driver, oracle, lambda: driver.add_all(PROMPTS[:2], **BODIES[name]))
    assert_some_were_right_and_some_wrong(driver)


def test_nor_in_a_mixed_batch_beside_a_prompt_that_is_still_being_read(model, oracle):
    driver = Driver(model, max_batch_tokens=14)
    names = ["greedy", "a pattern", "biases", "repetition"]
    assert_unchanged(driver, oracle, lambda: [*every_kind(driver, names), driver.add(PROMPTS[1], rank=3)])
    assert_some_were_right_and_some_wrong(driver)


def test_nor_under_a_schema(driver, oracle):
    chance = random.Random(1)
    for number in range(8):
        body = SEEDED | {"structured_outputs": {"json": random_schema(chance)}, "ignore_eos": number % 2 == 0}
        assert_unchanged(driver, oracle, lambda body=body: driver.add_all(["A", "Z"], **body))


def test_right_drafts_leave_few_steps_and_an_answer_resumes_from_each(driver, oracle):
    oracle.wrong = 0
    body = BODIES["biases"]
    (whole,) = assert_unchanged(driver, oracle, lambda: [driver.add("Z", **body)])
    assert len(driver.steps) == len(whole.deltas) == 40 - totals(driver)[1] < 8
    for sent in range(len(whole.deltas)):
        progress = whole.progress(sent)
        rest = driver.answer("Z", **body, progress=progress)
        assert (progress.text + rest.text, [*progress.token_ids, *rest.tokens]) == (whole.text, whole.tokens)


def test_no_accepted_token_is_sent_or_counted_past_a_stop_string(driver, oracle):
    whole = driver.answer("Z", **SEEDED)
    expected = driver.answer("Z", **SEEDED, stop=whole.text[4:7])
    oracle.learn([whole])
    oracle.wrong = 0
    driver.steps.clear()
    found = driver.answer("Z", **SEEDED, stop=whole.text[4:7])
    assert outcome(found) == outcome(expected)
    assert len(driver.steps) + totals(driver)[1] > len(found.tokens)


def test_a_later_prompt_shares_the_accepted_tokens_and_never_a_rejected_one(model, oracle):
    driver = Driver(model)
    expected = driver.answer("Z", **LONG, tenant="another")
    oracle.learn([expected])
    assert driver.answer("Z", **LONG).tokens == expected.tokens
    assert_some_were_right_and_some_wrong(driver)
    for sent in (18, 27, 36):  # a resumed answer finds its own tokens in the cache
        rest = driver.add("Z", **LONG, progress=expected.progress(sent))
        assert driver.step().tokens <= 16 + driver.steps[-1].drafted
        driver.finish()
        assert rest.tokens == expected.tokens[sent:]


def test_drafts_change_no_answer_in_a_full_cache_with_audits_and_adapters(
    model, oracle, tmp_path, monkeypatch
):
    audit_every_batch(monkeypatch.setattr)
    driver = Driver(model, kv_cache_bytes=7 * 4096, adapters={"a": save_adapter(tmp_path, model, 1)})

    def ask():
        return [driver.add(PROMPTS[at], **SEEDED, adapter=name) for at, name in [(0, "a"), (2, ""), (4, "a")]]

    assert_unchanged(driver, oracle, ask)
    assert_some_were_right_and_some_wrong(driver)
    assert sum(step.preemptions for step in driver.steps) > 0
    assert driver.engine.info.ladder.audits["failed"] == 0 < driver.engine.info.ladder.audits["passed"]


def test_an_engine_that_runs_ahead_still_drafts_and_changes_no_answer(model, oracle, monkeypatch):
    running_ahead(monkeypatch)
    driver = Driver(model, max_batch_size=2)
    assert_unchanged(driver, oracle, lambda: every_kind(driver, ["a pattern", "biases"]))
    assert_some_were_right_and_some_wrong(driver)


def assert_no_answer_fails(driver, oracle):
    oracle.mistake = END
    streams = assert_unchanged(
        driver, oracle, lambda: driver.add_all(["A", "Z"], **LONG, logit_bias={END: -100})
    )
    assert [stream.last.finish_reason for stream in streams] == ["length"] * 2


@pytest.mark.parametrize("error", [ValueError, MemoryError])
def test_a_drafted_token_that_makes_the_model_raise_fails_no_answer(model, oracle, error):
    def poisoned(tokens):
        if END in tokens:
            raise error

    driver = Driver(model)
    with inspecting_tokens(poisoned):
        assert_no_answer_fails(driver, oracle)
    assert sum(step.retries for step in driver.steps) > 0


def test_nor_does_one_that_meets_nan(tmp_path, oracle):
    driver = Driver(spoil_token(save_tiny_model(tmp_path, "qwen3", **GROUPED), END))
    oracle.wrong = 0.5
    assert_no_answer_fails(driver, oracle)


@pytest.mark.slow
def test_a_real_model_that_copies_its_prompt_takes_few_steps_and_equals_generate():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = (
        "The night bus goes from the harbour at a quarter past eleven, calls at the market and the hospital, "
        "and waits at the railway station until the last train from the coast has come in."
    )
    driver = Driver(model)
    messages = [{"role": "user", "content": f"Repeat this text word for word.\n\n{text}"}]
    stream = driver.answer(messages=messages, max_tokens=60)
    assert stream.tokens == stock_tokens(model, stream.prompt_tokens, 60)
    assert len(driver.steps) < len(stream.tokens) * 0.6
    assert_some_were_right_and_some_wrong(driver)
