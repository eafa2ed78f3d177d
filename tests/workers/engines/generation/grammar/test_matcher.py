"""Constrained answers, on both paths."""

import math
import random
import re

import pytest
from llguidance import LLParserLimits

from busload.errors import InvalidRequest
from busload.workers.engines.generation.grammar import matcher
from tests.support.generation import END, PROMPTS, Driver, running_ahead, stock_logits
from tests.support.schemas import check_answer, random_schema

PATTERN = "([a-f]{2}, and then é[0-9]; ){3}[xy]+z"
SEEDED = {"structured_outputs": {"regex": PATTERN}, "temperature": 1.2, "seed": 7, "max_tokens": 90}


def token(letter):
    return ord(letter) - ord("!")


def logprobs(stream):
    return [entry for delta in stream.deltas for entry in delta.logprobs or ()]


def ending(stream):
    return stream.text, stream.last.finish_reason


def random_sampling(chance):
    settings = {
        "temperature": chance.choice([0, 0.3, 2]),
        "top_k": chance.choice([2, 40]),
        "top_p": chance.choice([0.1, 0.9]),
        "min_p": 0.2,
        "repetition_penalty": chance.choice([0.8, 50]),
        "frequency_penalty": 2,
        "ignore_eos": True,
    }
    # It longs for the end tokens and for one that has no text, and must be led to close what it opens.
    biases = {END: 100, token("~"): 100, END + 9: 100} | {token(letter): 4 for letter in '",]}'}
    chosen = dict(chance.sample(sorted(settings.items()), 3))
    return {"temperature": 1, "seed": chance.randrange(99), "logit_bias": biases, **chosen}


@pytest.mark.parametrize("schemas", [8, pytest.param(160, marks=pytest.mark.slow)])
def test_an_answer_that_says_stop_fits_its_schema_however_it_is_sampled(driver, schemas):
    chance, whole = random.Random(schemas), 0
    for _ in range(schemas // 8):
        cases = []
        for schema in [random_schema(chance) for _ in range(8)]:
            body = {
                "structured_outputs": {"json": schema},
                "n": 2,
                "max_tokens": 64,
                **random_sampling(chance),
            }
            cases += [(schema, stream) for stream in driver.add_all(chance.choice(PROMPTS), **body)]
        driver.finish()
        for schema, stream in cases:
            if stream.last.finish_reason == "stop":
                check_answer(stream.text, schema)
                whole += 1
            else:
                assert (stream.last.finish_reason, len(stream.tokens)) == ("length", 64), schema
    assert whole > schemas


def test_constrained_and_free_answers_share_steps_and_change_nothing_for_each_other(driver):
    bodies = [
        SEEDED | {"max_tokens": 24},
        {"ignore_eos": True},
        {"structured_outputs": {"choice": ["on", "off"]}},
    ]
    alone = [driver.answer("A bus", **body).tokens for body in bodies]
    together = [driver.add("A bus", **body) for body in bodies]
    assert len(driver.step().sequences) == 3
    driver.finish()
    assert [stream.tokens for stream in together] == alone


def test_an_answer_goes_on_from_any_delta_as_it_would_have(driver):
    whole = driver.answer("A bus", **SEEDED, logit_bias={token("z"): 9})
    assert re.fullmatch(PATTERN, whole.text)
    sent = [whole.progress(count) for count in range(len(whole.deltas) + 1)]
    rests = [driver.add("A bus", **SEEDED, logit_bias={token("z"): 9}, progress=each) for each in sent]
    driver.finish()
    for progress, rest in zip(sent, rests, strict=True):
        assert (progress.text + rest.text, rest.last.finish_reason) == ending(whole)
        assert [*progress.token_ids, *rest.tokens] == whole.tokens


def test_preemption_and_a_step_that_runs_ahead_of_the_host_change_no_answer(llama, paged, monkeypatch):
    expected = paged.staggered(PROMPTS, **SEEDED)
    running_ahead(monkeypatch)
    tight = Driver(llama, kv_cache_bytes=11 * 4096)
    assert list(map(ending, tight.staggered(PROMPTS, **SEEDED))) == list(map(ending, expected))
    assert sum(step.preemptions for step in tight.steps) > 0
    assert tight.engine.kv_usage() == 0


def test_forced_tokens_take_no_steps_and_the_model_still_reads_them(llama, paged):
    paged.steps.clear()
    pattern = "Stop [ab], or rather stop [cd], or at the very last, stop [ef]!"
    stream = paged.answer("A bus", structured_outputs={"regex": pattern}, max_tokens=99, logprobs=5)
    assert (len(paged.steps), stream.last.finish_reason) == (3, "stop")
    assert stream.last.completion_tokens == len(stream.tokens) == len(stream.text)
    logits = stock_logits(llama, stream.prompt_tokens + stream.tokens)[len(stream.prompt_tokens) - 1 :]
    choices = iter(["ab", "cd", "ef"])
    for row, entry in zip(logits, logprobs(stream), strict=False):
        found = {rival["token"]: rival["logprob"] for rival in entry["top_logprobs"]}
        letters = next(choices) if len(found) > 1 else entry["token"]
        expected = row[list(map(token, letters))].log_softmax(0).tolist()
        assert found == pytest.approx(dict(zip(letters, expected, strict=True)), abs=1e-4)
    assert next(choices, None) is None


def test_the_chances_of_all_the_choices_add_up_to_one(driver):
    labels = ["bus", "bus stop", "boat", "tram"]
    chances = {}
    for label in labels:
        # A bias picks the label, and is no part of its log probability.
        letters = {"bus": "u~", "bus stop": "u", "boat": "o", "tram": "t"}[label]
        biases = {END: -100, token("~"): -100, token("b"): 50} | dict.fromkeys(map(token, letters), 100)
        stream = driver.answer("Z", structured_outputs={"choice": labels}, logit_bias=biases, logprobs=3)
        chances[stream.text] = math.exp(sum(entry["logprob"] for entry in logprobs(stream)))
    other_end = driver.answer(
        "Z",
        structured_outputs={"choice": labels},
        logit_bias={token("b"): 99, token("u"): 99, END: 99},
        logprobs=0,
    )
    assert list(chances) == labels
    assert sum(chances.values()) + math.exp(sum(e["logprob"] for e in logprobs(other_end))) == pytest.approx(
        1
    )


@pytest.mark.parametrize(
    ("pattern", "body", "text", "reason"),
    [
        ("all of it", {}, "all of it", "stop"),
        ("all of it", {"max_tokens": 9}, "all of it", "stop"),
        ("all of it", {"max_tokens": 8}, "all of i", "length"),
        ("a{0}", {}, "", "stop"),
        ("[ab]ll of it", {"stop": " of", "logit_bias": {token("a"): 100}}, "all", "length"),
        ("a{1,5}", {"logit_bias": {END: 100}}, "a", "stop"),
        ("a{1,5}", {"logit_bias": {END: 100}, "ignore_eos": True}, "aaaaa", "stop"),
        ("[}~]a", {"logit_bias": {token("~"): 100}}, "}a", "stop"),
    ],
)
def test_an_answer_says_stop_only_when_it_is_whole(driver, pattern, body, text, reason):
    stream = driver.answer("Z", structured_outputs={"regex": pattern}, **body)
    assert ending(stream) == (text, reason)
    assert stream.last.completion_tokens == len(stream.tokens) <= len(text + body.get("stop", "~"))


@pytest.mark.parametrize("rest", ['"~"', '/~+/ "!"', '<|endoftext|> "more"'])
def test_an_answer_that_cannot_go_on_fails_alone(driver, rest):
    stuck = driver.add("Z", structured_outputs={"grammar": f"start: /[ab]/ {rest}"})
    other = driver.add("Z", structured_outputs={"regex": "[ab]{4}"})
    driver.finish()
    assert (stuck.last.finish_reason, stuck.last.error.message) == (None, matcher.CANNOT_FOLLOW)
    assert other.last.finish_reason == "stop"


def test_an_answer_that_exhausts_the_lexer_fails_no_other_answer_to_its_grammar(paged, monkeypatch):
    monkeypatch.setattr(matcher, "_LIMITS", LLParserLimits(max_lexer_states=80))
    body = {"structured_outputs": {"regex": "[ab]*a[ab]{12}c|x+"}, "max_tokens": 99, "ignore_eos": True}
    mixing = {"temperature": 2, "seed": 0, "logit_bias": {token("x"): -100, token("c"): -100}}
    plain = {"logit_bias": {token("x"): 100}}
    greedy, beside = paged.add("Z", **body, **mixing), paged.add("Z", **body, **plain)
    paged.finish()
    assert greedy.last.error.message == matcher.CANNOT_FOLLOW
    assert ending(beside) == ending(paged.answer("Z", **body, **plain)) == ("x" * 99, "length")


def test_a_bias_for_a_token_that_the_model_lacks_is_refused(paged):
    assert paged.answer("Z", logit_bias={END + 44: 100}, max_tokens=1).tokens == [END + 44]
    with pytest.raises(
        InvalidRequest, match="names the token 301, but this model's ids end at 300"
    ) as caught:
        paged.prepare(prompt="Z", logit_bias={"301": 1})
    assert caught.value.param == "logit_bias"
