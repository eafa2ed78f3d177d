"""On a GPU a step is launched before the last one's tokens are read. That changes no answer."""

import random

import pytest
import torch

from busload.workers.engines.generation import sampling
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.grammar import pacing
from busload.workers.engines.generation.paged.runner import ModelRunner
from tests.support.faulty import inspecting_tokens
from tests.support.generation import (
    END,
    GROUPED,
    PROMPTS,
    Driver,
    running_ahead,
    save_tiny_model,
    spoil_token,
)

SEEDED = {"temperature": 1.2, "seed": 7, "ignore_eos": True, "max_tokens": 30}
EVERYTHING = {"top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 1, "logprobs": 2}
PATTERN = {"regex": "([a-c]{2}, and é[0-9]; ){2}[xy]+z"}
BODIES = [
    SEEDED | EVERYTHING,
    SEEDED | {"max_tokens": 1},
    SEEDED | {"max_tokens": None},  # to the end of the cache
    SEEDED | {"ignore_eos": False, "logit_bias": {END: 4}},
    SEEDED | {"structured_outputs": PATTERN, "frequency_penalty": 0.5},
    SEEDED | {"stop": ["a", "b", "c", "d"]},
    {"max_tokens": 30},  # it repeats itself, and so has drafts
]
SMALL_CACHE = {"kv_cache_bytes": 6 * 4096}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **GROUPED)


@pytest.fixture(scope="module")
def plain(model):
    return Driver(model, **SMALL_CACHE)


@pytest.fixture(scope="module")
def ahead(model):
    with pytest.MonkeyPatch.context() as monkeypatch:
        running_ahead(monkeypatch)
        return Driver(model, max_batch_size=4, max_batch_tokens=24, **SMALL_CACHE)


def joined(stream):
    logprobs = [entry["token"] for delta in stream.deltas for entry in delta.logprobs or ()]
    return stream.text, stream.tokens, logprobs, stream.last.finish_reason, stream.last.completion_tokens


def test_the_next_step_is_launched_before_a_token_is_read_or_turned_into_text(ahead, monkeypatch):
    events = []
    for owner, name in [(ModelRunner, "run"), (ModelCheckpoint, "decode"), (sampling.Samples, "read")]:

        def noted(*arguments, name=name, method=getattr(owner, name)):  # noqa: B008
            events.extend([name] if events[-1:] != [name] else [])
            return method(*arguments)

        monkeypatch.setattr(owner, name, noted)
    stream = ahead.add("Z", **SEEDED | {"max_tokens": 3})
    events.clear()
    ahead.finish()
    assert events == ["run", "read", "decode", "run", "read", "decode", "read", "decode"]
    assert len(stream.tokens) == 3


def test_no_step_is_spent_past_an_answers_limit(ahead):
    ahead.steps.clear()
    ahead.answer("Z", **SEEDED | {"max_tokens": 3})
    assert [len(step.deltas) for step in ahead.steps] == [0, 1, 1, 1]


def test_a_model_call_is_counted_in_the_step_that_waits_for_it(ahead):
    aborted = ahead.add("Z", **SEEDED)  # its last call is never waited for
    ahead.step()
    ahead.abort(aborted)
    ahead.steps.clear()
    stream = ahead.answer("Eight up", **SEEDED | {"max_tokens": 2})
    counts = [(step.tokens, list(step.sequences)) for step in ahead.steps]
    assert counts == [(0, []), (8, [stream.number]), (1, [stream.number])]


@pytest.mark.parametrize("is_slow", [False, True], ids=["quick constraints", "slow ones"])
def test_answers_of_every_kind_are_the_same_among_others_in_a_small_cache(plain, ahead, monkeypatch, is_slow):
    chance = random.Random(is_slow)
    asked = [(chance.choice(PROMPTS), body) for body in chance.sample(BODIES * 2, 2 * len(BODIES))]
    expected = [joined(plain.answer(prompt, **body)) for prompt, body in asked]
    if is_slow:
        monkeypatch.setattr(pacing.PacedGrammar, "is_quick", False)
        monkeypatch.setattr(pacing, "_FREE_SECONDS", 0)
        monkeypatch.setattr(pacing, "_BURST_SECONDS", 0)
    ahead.steps.clear()
    streams = []
    for prompt, body in asked:
        streams.append(ahead.add(prompt, rank=chance.randrange(3), **body))
        for _ in range(chance.randrange(6)):
            ahead.step()
    ahead.finish()
    assert list(map(joined, streams)) == expected
    assert sum(step.preemptions for step in ahead.steps) > 0 == sum(step.retries for step in ahead.steps)
    assert ahead.engine.kv_usage() == 0


def test_the_blocks_that_an_answer_filled_are_shared_with_its_next_turn(ahead):
    letters = {"logit_bias": {ord("a") - ord("!"): 50, ord("b") - ord("!"): 50}}
    first = ahead.answer("Ten stops", **SEEDED | letters)
    assert ahead.answer(f"Ten stops{first.text}?", max_tokens=1).last.cached_tokens == 32


@pytest.mark.parametrize("owner", ["the model", "the sampler"])
def test_an_abort_or_a_failure_loses_no_token_that_was_not_read_yet(plain, ahead, monkeypatch, owner):
    kept, aborted, failing = ahead.add_all(["A bus", "Z", "Now"], **SEEDED)
    for _ in range(4):
        ahead.step()
    ahead.abort(aborted)
    expected = joined(plain.answer("A bus", **SEEDED))
    part, name = (ModelRunner, "run") if owner == "the model" else (sampling.Sampler, "sample")
    method = getattr(part, name)

    def sabotaged(self, first, batch, *others):
        if any(getattr(each, "sequence", each).number == failing.number for each in batch):
            raise ValueError
        return method(self, first, batch, *others)

    monkeypatch.setattr(part, name, sabotaged)
    ahead.finish()
    assert joined(kept) == expected
    assert (len(failing.tokens), failing.last.error.code) == (4, "model_error")


def test_an_answer_is_not_blamed_for_one_that_ended_while_their_step_failed(plain, ahead):
    def poisoned(tokens):
        if len(tokens) > 1:
            raise ValueError

    kept, _ = ahead.add("A bus", **SEEDED), ahead.add("Z", logit_bias={END: 100})
    ahead.step()
    with inspecting_tokens(poisoned):
        ahead.step()
    ahead.finish()
    assert joined(kept) == joined(plain.answer("A bus", **SEEDED))


def test_an_answer_whose_logits_are_nan_fails_alone(tmp_path, monkeypatch):
    running_ahead(monkeypatch)
    driver = Driver(spoil_token(save_tiny_model(tmp_path, "qwen3", **GROUPED), ord("~") - ord("!")))
    alone = driver.answer("A bus", max_tokens=5)
    spoiled, beside = driver.add_all(["~", "A bus"], max_tokens=5)
    driver.finish()
    assert spoiled.last.error.message == "the model's output was NaN or infinite"
    assert beside.tokens == alone.tokens


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [True, False])
def test_a_step_never_waits_for_all_of_a_gpus_work(model, eager):
    driver = Driver(model, device="cuda", dtype="float16", no_cuda_graphs=eager)
    streams = [driver.add("A bus"), driver.add("Z", **SEEDED, **EVERYTHING)]
    torch.cuda.set_sync_debug_mode("error")  # which lets a wait for one event pass
    try:
        driver.finish()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [stream.last.error for stream in streams] == [None, None]
