"""Server-sent events from a backend, however it frames them and wherever the network cuts them."""

import asyncio
import json
from itertools import pairwise

import orjson
import pytest
from hypothesis import strategies as st

from busload.errors import ItemError
from busload.workers.engines.remote.replies import chunks
from tests.fuzz.fuzzing import altered, fuzz, spliced

TOKEN = {"token": "a", "logprob": -0.5}
CHUNKS = [
    {"choices": [{"delta": {"content": "a"}, "logprobs": {"content": [{**TOKEN, "top_logprobs": [TOKEN]}]}}]},
    {
        "choices": [
            {"text": "a", "logprobs": {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"a": -1}]}}
        ]
    },
    {"prompt_token_ids": [1], "choices": [{"delta": {"reasoning": "a"}, "token_ids": [2]}]},
    {"usage": {"prompt_tokens": 1, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 0}}},
    {"choices": [{"finish_reason": "stop"}], "error": {"code": 500}},
]
SYNTAX = [b"\n", b"\r", b"\n\n", b"data:", b":", b"[DONE]", b"\\ud83d", b"\xff", b"[" * 2000]

cuts = st.lists(st.integers(0, 300), max_size=8) | st.just(range(300))


def received(stream, cuts=()):
    """The chunks of a stream that arrives in pieces."""

    async def pieces():
        for start, end in pairwise([0, *sorted(cuts), None]):
            if piece := stream[start:end]:
                yield piece

    async def read():
        return [chunk async for chunk in chunks(pieces())]

    return asyncio.run(read())


def texts_of(stream, cuts=()):
    return [choice.new_text for chunk in received(stream, cuts) for choice in chunk.choices]


def events(*values):
    return "".join(f"data: {json.dumps(value)}\n\n" for value in values).encode()


@fuzz(
    texts=st.lists(st.text() | st.sampled_from(["\u2028", "\r\n\n", "data: [DONE]"]), max_size=3),
    start=st.sampled_from(["", "\ufeff"]),
    field=st.sampled_from(["data: ", "data:"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    aside=st.sampled_from([[], [": ping"], ["event: message", "id: 1"], [":", ""], ["data:", ""]]),
    indent=st.sampled_from([None, 1]),
    cuts=cuts,
)
def test_any_framing_that_the_standard_allows_gives_the_same_texts(
    texts, start, field, line_end, aside, indent, cuts
):
    lines = []
    for text in texts:
        event = json.dumps({"choices": [{"text": text}]}, ensure_ascii=False, indent=indent)
        lines += [*(field + line for line in event.split("\n")), "", *aside]
    stream = start + "".join(line + line_end for line in [*lines, field + "[DONE]", ""])
    assert texts_of(stream.encode(), cuts) == texts


streams = st.lists(altered(st.sampled_from(CHUNKS)), min_size=1, max_size=2).map(
    lambda values: events(*values)
)


@fuzz(stream=streams | spliced(streams, SYNTAX), cuts=cuts)
def test_any_stream_is_refused_or_gives_only_what_can_be_counted_and_stored(stream, cuts):
    try:
        found = received(stream, cuts)
    except ItemError as error:
        assert error.code == "backend_bad_reply"
        return
    for chunk in found:
        if usage := chunk.usage:
            cached = usage.cached_tokens
            assert all(0 <= (n or 0) < 2**53 for n in (usage.prompt_tokens, usage.completion_tokens, cached))
        for choice in chunk.choices or ():
            logprobs = choice.logprobs and choice.logprobs.entries(2)
            kept = [choice.new_text, choice.new_reasoning, choice.token_ids, chunk.prompt_ids, logprobs]
            assert orjson.loads(orjson.dumps(kept)) == kept


def test_a_byte_order_mark_or_a_bare_carriage_return_loses_no_event():
    stream = events({"choices": [{"text": "a"}]})
    assert texts_of("\ufeff".encode() + stream) == texts_of(stream.replace(b"\n", b"\r")) == ["a"]


@pytest.mark.parametrize("count", [-1, 2**64])
def test_a_token_count_that_cannot_be_true_is_taken_as_missing(count):
    (chunk,) = received(events({"usage": {"prompt_tokens": count, "completion_tokens": 2}}))
    assert (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) == (None, 2)


def test_an_impossible_tokens_logprob_stays_a_number_and_one_that_is_no_number_is_refused():
    def with_logprob(logprob):
        return events({"choices": [{"logprobs": {"content": [{"token": "a", "logprob": logprob}]}}]})

    (chunk,) = received(with_logprob(float("-inf")))
    assert chunk.choices[0].logprobs.entries(0)[0]["logprob"] == -9999
    with pytest.raises(ItemError, match="not in OpenAI's format"):
        received(with_logprob(float("nan")))


def test_a_token_id_that_cannot_be_stored_is_refused():
    with pytest.raises(ItemError, match="not in OpenAI's format"):
        received(events({"choices": [{"token_ids": [2**64]}]}))
