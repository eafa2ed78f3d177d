"""No constraint holds up a step, or changes what another answer comes to."""

import threading

import pytest

from busload.workers.engines.generation.grammar import matcher, pacing
from tests.support.generation import GROUPED, PROMPTS, Driver, save_tiny_model

SEEDED = {"temperature": 1, "seed": 3, "max_tokens": 20}
LONG_RUNS = [
    {"regex": "[ab]a{40000}"},
    {"regex": "[ab]a{90000}"},
    {"regex": "[ab]a{9000000}"},
    {"grammar": 'start: /[ab]/ ("a" "b"){90000}'},
    {"json": {"type": "string", "pattern": "^[ab]a{9000000}$"}},
]


def outcome(stream):
    return stream.text, stream.last.finish_reason, stream.last.error


@pytest.mark.parametrize("outputs", LONG_RUNS, ids=str)
@pytest.mark.parametrize("n", [3, pytest.param(32, marks=pytest.mark.slow)])
def test_every_answer_follows_a_long_forced_run_to_its_limit(paged, outputs, n):
    streams = paged.add_all("Z", structured_outputs=outputs, n=n, **SEEDED)
    paged.finish()
    assert {(len(stream.text), stream.last.finish_reason) for stream in streams} == {(20, "length")}


def test_a_forced_run_that_is_spelled_in_pieces_arrives_whole(tmp_path):
    roomy = Driver(save_tiny_model(tmp_path, "llama", **GROUPED | {"max_position_embeddings": 4000}))
    text = "".join(f"é{number} " for number in range(400))
    stream = roomy.answer("Z", structured_outputs={"regex": f"[ab]{text}"}, max_tokens=9999)
    assert (stream.text[1:], stream.last.finish_reason) == (text, "stop")


def test_steps_go_on_while_a_constraint_is_at_work(driver, monkeypatch):
    body = {"structured_outputs": {"grammar": 'start: /[a-f]{3}/ "end"'}, **SEEDED}
    alone = driver.answer("Z", **body)
    may_go_on, advance = threading.Event(), matcher.Matcher.advance

    def held(self, **options):
        assert may_go_on.wait(60)
        advance(self, **options)

    monkeypatch.setattr(matcher.Matcher, "advance", held)
    slow, free = driver.add("Z", **body), driver.add("Z", ignore_eos=True)
    while len(free.tokens) < 12:
        driver.step()
    may_go_on.set()
    driver.finish()
    assert outcome(slow) == outcome(alone)


def test_answers_that_sit_out_steps_come_to_the_same(driver, monkeypatch):
    pattern = {"regex": "([a-c]{2}, and é[0-9]; ){3}[xy]+z"}
    body = SEEDED | {"structured_outputs": pattern, "max_tokens": 60, "frequency_penalty": 0.5}
    expected = driver.staggered(PROMPTS, **body)
    monkeypatch.setattr(pacing.PacedGrammar, "is_quick", False)
    monkeypatch.setattr(pacing, "_FREE_SECONDS", 0)
    monkeypatch.setattr(pacing, "_BURST_SECONDS", 0)
    assert list(map(outcome, driver.staggered(PROMPTS, **body))) == list(map(outcome, expected))


def test_a_wrong_guess_into_a_run_that_exhausts_the_lexer_fails_nothing(paged):
    """The prompt makes "c" the guess to follow any three letters, and the bias makes it wrong."""
    body = {"structured_outputs": {"regex": "[ab]*(cx{9000000})?"}, "logit_bias": {ord("c") - ord("!"): -100}}
    paged.steps.clear()
    stream = paged.answer(
        "".join(f"{a}{b}{c}cx" for a in "ab" for b in "ab" for c in "ab") * 2,
        **body,
        ignore_eos=True,
        max_tokens=40,
    )
    assert sum(step.drafted for step in paged.steps) > 0
    assert (len(stream.text), stream.last.finish_reason) == (40, "length")


def test_an_answer_that_fails_at_a_character_with_no_token_counts_those_before_it(driver):
    stream = driver.answer("Z", structured_outputs={"regex": "[a-z]{9}~"})  # "~" is this model's end token
    assert stream.last.error.message == matcher.CANNOT_FOLLOW
    assert (stream.last.prompt_tokens, stream.last.completion_tokens, len(stream.tokens)) == (1, 9, 9)
