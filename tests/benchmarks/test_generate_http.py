import orjson
import pytest

from benchmarks.checks import WrongAnswer
from benchmarks.generate_http import read_stream
from benchmarks.greedy import Answer, check_greedy
from benchmarks.prompts import Prompt
from benchmarks.texts import GENERATOR, tokenizer

PROMPT = Prompt("", (5, 6, 7), 2)


def tokens(text):
    return tuple(tokenizer(GENERATOR).encode(text).ids)


def stream(*last):
    events = [{"choices": [{"text": " a"}]}, {"choices": [{"text": " kettle"}]}, *last]
    return b"".join(b"data: %b\n\n" % orjson.dumps(event) for event in events) + b"data: [DONE]\n\n"


def usage(read, written):
    return {"choices": [], "usage": {"prompt_tokens": read, "completion_tokens": written}}


def test_a_stream_counts_only_if_it_ends_well_and_did_the_same_work():
    assert read_stream("side", PROMPT, stream(usage(3, 2))).tokens == tokens(" a kettle")
    for last in (usage(3, 1), usage(2, 2), {"error": {"message": "out of memory"}}):
        with pytest.raises(WrongAnswer):
            read_stream("side", PROMPT, stream(last))


@pytest.mark.slow
def test_an_answer_that_the_model_would_not_give_fails_at_any_precision():
    prompt = tokens("Monday, Tuesday, Wednesday,")
    assert check_greedy("right", [Answer(prompt, tokens(" Thursday, Friday,"))], exact=True) == (4, 4)
    for wrong in (" Thursday, then a kettle", ""):
        with pytest.raises(WrongAnswer):
            check_greedy("wrong", [Answer(prompt, tokens(wrong))], exact=False)
