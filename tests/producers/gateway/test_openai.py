"""OpenAI's routes and rerank, through the unmodified client and as raw HTTP."""

import base64
import json

import numpy as np
import openai
import pytest

from busload.producers.gateway.openai.completions import ChatCall, CompleteCall, generation_usage
from tests.support.cheap import MAX_TOKENS, answer_of, vector_of
from tests.support.gateway import error_of, events

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"

# OpenAI's client marks text completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def said(text):
    return [{"role": "user", "content": text}]


def test_embeddings_come_in_order_with_true_usage_and_the_fingerprint(gateway):
    texts = ["a kettle", "one more spoon"]
    raw = gateway.openai.embeddings.with_raw_response.create(
        model="embedder", input=texts, encoding_format="float", user="me"
    )
    reply = raw.parse()
    assert [row.embedding for row in reply.data] == [vector_of(text).tolist() for text in texts]
    assert [row.index for row in reply.data] == [0, 1]
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("embedder", 5, 5)
    assert raw.headers["x-busload-fingerprint"] == "cheap-1"
    assert gateway.http.get(f"/v1/requests/{raw.headers['x-request-id']}").json()["status"] == "succeeded"


def test_base64_is_little_endian_float32_of_the_dimensions_asked_for(gateway):
    reply = gateway.http.post(EMBEDDINGS, json={"input": "tea", "encoding_format": "base64", "dimensions": 3})
    assert (
        base64.b64decode(reply.json()["data"][0]["embedding"]) == vector_of("tea", 3).astype("<f4").tobytes()
    )


def test_2048_inputs_are_taken_and_one_more_is_refused(gateway):
    texts = [f"text {number} " + "x" * 200 for number in range(2048)]
    rows = gateway.http.post(EMBEDDINGS, json={"input": texts}).json()["data"]
    assert np.array_equal([row["embedding"] for row in rows], [vector_of(text) for text in texts])
    assert error_of(gateway.http.post(EMBEDDINGS, json={"input": [*texts, "x"]}), 413)["param"] == "input"


@pytest.mark.parametrize(("texts", "index"), [(["kettle", "", "spoon"], 1), ("", 0), (["", ""], 0)])
def test_an_empty_text_is_a_400_that_names_its_index(gateway, texts, index):
    error = error_of(gateway.http.post(EMBEDDINGS, json={"input": texts}), 400)
    assert (error["code"], error["param"]) == ("empty_input", f"input[{index}]")
    assert error["message"].startswith(f"input[{index}]: ")


def test_a_failure_of_the_model_is_a_500_that_names_its_index(gateway):
    error = error_of(gateway.http.post(EMBEDDINGS, json={"input": ["fine", "!nan"]}), 500)
    assert (error["type"], error["code"], error["param"]) == ("server_error", "not_finite", "input[1]")


def test_a_long_text_is_a_400_that_gives_the_limit(gateway):
    with pytest.raises(openai.BadRequestError, match=f"3000.*{MAX_TOKENS}") as refusal:
        gateway.openai.embeddings.create(model="embedder", input=["short", " ".join(["word"] * 3000)])
    error = refusal.value
    assert (error.type, error.code, error.param) == ("invalid_request_error", "input_too_long", "input[1]")


def test_a_long_text_is_cut_and_marked_if_the_call_allows_it(gateway):
    reply = gateway.http.post(EMBEDDINGS, json={"input": ["short", "word " * 3000], "truncate": True}).json()
    assert [row.get("truncated", False) for row in reply["data"]] == [False, True]
    assert reply["usage"]["prompt_tokens"] == 1 + MAX_TOKENS


@pytest.mark.parametrize("ids", [[[9906, 1917]], [9906, 1917]])
def test_token_ids_are_refused_with_the_fix_for_langchain(gateway, ids):
    error = error_of(gateway.http.post(EMBEDDINGS, json={"input": ids}), 400)
    assert "check_embedding_ctx_length=False" in error["message"]


def test_half_a_surrogate_pair_becomes_the_replacement_character(gateway):
    reply = gateway.http.post(EMBEDDINGS, content=json.dumps({"input": "tea \ud83d"}))
    assert reply.json()["data"][0]["embedding"] == vector_of("tea \ufffd").tolist()
    assert (
        error_of(gateway.http.post(EMBEDDINGS, content=rb'{"input": "a", "\ud83d": 1}'), 400)["param"]
        == "\ufffd"
    )


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (EMBEDDINGS, {}, "input"),
        (EMBEDDINGS, {"input": []}, "input"),
        (EMBEDDINGS, {"input": ["a", None]}, "input[1]"),
        (EMBEDDINGS, {"input": "a", "model": 7}, "model"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBEDDINGS, {"input": "a", "dimensions": 9}, "dimensions"),
        (CHAT, {"prompt": "a"}, "messages"),
        (CHAT, {"messages": said("a"), "temperature": 3}, "temperature"),
        (CHAT, {"messages": said("a"), "max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"messages": said("a"), "logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"messages": said("a"), "stream": "yes"}, "stream"),
        (CHAT, {"messages": said([{"type": "image_url", "image_url": {}}])}, "messages[0].content"),
        (COMPLETIONS, {"prompt": "a", "messages": said("a")}, "messages"),
        (COMPLETIONS, {"prompt": ["a", ""], "n": 2}, "prompt[1]"),
        ("/v1/rerank", {"documents": ["a"]}, "query"),
        ("/v1/rerank", {"query": "a", "documents": ["a", ""]}, "documents[1]"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(gateway, path, body, param):
    error = error_of(gateway.http.post(path, json=body), 400)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)


@pytest.mark.parametrize(
    "extra",
    [
        {"echo": True},
        {"best_of": 3},
        {"suffix": "the end"},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_a_parameter_that_would_change_the_answer_is_refused_by_name(gateway, extra):
    error = error_of(gateway.http.post(CHAT, json={"messages": said("a"), **extra}), 400)
    assert (error["code"], [error["param"]]) == ("unsupported_parameter", list(extra))


def test_parameters_that_ask_for_nothing_pass(gateway):
    harmless = {
        "tools": [],
        "logit_bias": {},
        "response_format": {"type": "text"},
        "echo": False,
        "top_k": -1,
    }
    harmless |= {"user": "me", "store": True, "tool_choice": "auto", "audio": None, "stop": None}
    reply = gateway.http.post(CHAT, json={"messages": said("a"), **harmless})
    assert reply.json()["choices"][0]["message"]["content"] == answer_of("a", 8)


def test_every_sampling_field_reaches_the_body():
    sampling = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 5,
        "seed": 7,
        "stop": ["x"],
        "n": 2,
        "max_tokens": 3,
    }
    sampling |= {
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "repetition_penalty": 1.2,
        "ignore_eos": True,
    }
    for ask in (
        ChatCall({"messages": said("a"), **sampling}),
        CompleteCall({"prompt": "a", **sampling}),
    ):
        assert ask.body.model_dump(include=set(sampling)) == sampling


def test_cached_tokens_stand_where_openai_puts_them():
    usage = {"prompt_tokens": 40, "completion_tokens": 2, "total_tokens": 42, "cached_tokens": 32}
    parsed = openai.types.CompletionUsage.model_validate(generation_usage({"usage": usage}))
    assert (parsed.prompt_tokens_details.cached_tokens, parsed.total_tokens) == (32, 42)


def test_a_model_that_nobody_serves_is_a_404_that_lists_those_there_are(gateway):
    with pytest.raises(openai.NotFoundError, match="'embedder'") as refusal:
        gateway.openai.embeddings.create(model="writer", input="a")
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")


def test_a_pinned_fingerprint_that_differs_is_a_409(gateway):
    reply = gateway.http.post(EMBEDDINGS, json={"input": "a", "fingerprint": "older"})
    assert error_of(reply, 409)["code"] == "fingerprint_mismatch"


def test_models_are_listed_and_found_by_a_name_with_a_slash(gateway, shared_stack):
    shared_stack.cheap("rerank", "org/ranker").stop()
    assert {model.id for model in gateway.openai.models.list()} == {
        "embedder",
        "writer",
        "ranker",
        "org/ranker",
    }
    assert gateway.openai.models.retrieve("org/ranker").kind == "rerank"
    assert error_of(gateway.http.get("/v1/models/org/other"), 404)["code"] == "model_not_found"


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_a_chat_takes_text_parts_and_either_name_for_its_limit(gateway, limit):
    parts = [{"type": "text", "text": "sun"}, {"type": "text", "text": "flower"}]
    reply = gateway.openai.chat.completions.create(model="writer", messages=said(parts), n=2, **{limit: 3})
    assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
        (index, answer_of("sun\nflower", 3), "length") for index in range(2)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (1, 6)
    assert reply.system_fingerprint == "cheap-1"


def test_a_reply_can_be_sent_back_as_history(gateway):
    chat = gateway.openai.chat.completions
    earlier = chat.create(model="writer", messages=said("a")).choices[0].message.model_dump()
    reply = chat.create(model="writer", messages=[*said("a"), earlier, *said("b")])
    assert reply.choices[0].message.content == answer_of("b", 8)


def test_a_text_completion_answers_each_prompt_with_16_tokens_by_default(gateway):
    reply = gateway.openai.completions.create(model="writer", prompt=["a", "b"], n=2)
    assert [choice.text for choice in reply.choices] == [answer_of(prompt, 16) for prompt in "aabb"]


def test_a_streamed_chat_equals_the_whole_one_and_ends_with_its_usage(gateway):
    call = {"model": "writer", "messages": said("a"), "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = gateway.openai.chat.completions.create(**call)
    with gateway.openai.chat.completions.stream(**call, stream_options={"include_usage": True}) as stream:
        joined = stream.get_final_completion()
    for got, expected in zip(joined.choices, whole.choices, strict=True):
        assert (got.message.role, got.message.content) == ("assistant", answer_of("a", 8))
        assert (got.finish_reason, got.logprobs) == ("stop", expected.logprobs)
    assert (joined.usage, joined.system_fingerprint) == (whole.usage, "cheap-1")
    first = whole.choices[0].logprobs.content[0]
    assert (first.token, bytes(first.bytes).decode(), first.logprob) == (answer_of("a", 1), first.token, -0.5)
    assert [(rival.token, rival.logprob) for rival in first.top_logprobs] == [("rival0", -1), ("rival1", -2)]


def test_a_streamed_completion_equals_the_whole_one_logprobs_and_all(gateway):
    call = {"model": "writer", "prompt": "a", "max_tokens": 3, "logprobs": 1}
    (whole,) = gateway.openai.completions.create(**call).choices
    assert whole.logprobs.text_offset == [whole.text.index(token) for token in whole.logprobs.tokens]
    assert whole.logprobs.top_logprobs[0] == {"rival0": -1.0, answer_of("a", 1): -0.5}
    with gateway.http.stream("POST", COMPLETIONS, json=call | {"stream": True}) as reply:
        *chunks, done = (event["data"] for event in events(reply))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == whole.text == answer_of("a", 3)
    for field, values in whole.logprobs:
        assert [value for choice in choices for value in choice["logprobs"][field]] == values
    assert [choice["finish_reason"] for choice in choices] == [None, None, "length"]
    assert done == "[DONE]" and not any("usage" in chunk for chunk in chunks)
    assert (reply.headers["x-request-id"], reply.headers["x-busload-fingerprint"]) == (
        chunks[0]["id"],
        "cheap-1",
    )


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"prompt": "word " * 600}, 400, "prompt[0]"),
        ({"prompt": ["a", ""]}, 400, "prompt[1]"),
        ({"prompt": "a", "model": "other"}, 404, "model"),
    ],
)
def test_a_streams_error_before_its_first_token_is_an_http_error(gateway, body, status, param):
    assert error_of(gateway.http.post(COMPLETIONS, json=body | {"stream": True}), status)["param"] == param


def test_a_failure_in_mid_stream_is_raised_by_openais_client(gateway):
    pieces = []
    with pytest.raises(openai.APIError, match="the model raised"):
        for chunk in gateway.openai.chat.completions.create(
            model="writer", messages=said("!raise"), stream=True
        ):
            pieces.append(chunk.choices[0].delta.content)
    assert "".join(pieces) == answer_of("!raise", 3)


def test_rerank_gives_the_best_documents_first(gateway):
    body = {
        "model": "ranker",
        "query": "hot tea",
        "documents": ["cold", "hot tea", {"text": "tea"}],
        "top_n": 2,
    }
    assert gateway.http.post("/v1/rerank", json=body).json()["results"] == [
        {"index": 1, "relevance_score": 2.0},
        {"index": 2, "relevance_score": 1.0},
    ]
    results = gateway.http.post("/v1/rerank", json=body | {"return_documents": True}).json()["results"]
    assert [entry["document"] for entry in results] == [{"text": "hot tea"}, {"text": "tea"}]


@pytest.mark.parametrize(
    "key", ["order-17", 'busload:models/ *"é', "x" * 500], ids=["safe", "unsafe", "long"]
)
def test_calls_with_one_idempotency_key_share_one_request(gateway, key):
    def post(text):
        return gateway.http.post(EMBEDDINGS, json={"input": text}, headers={"idempotency-key": key.encode()})

    first, again = post("a"), post("a")
    assert first.json() == again.json()
    request_id = first.headers["x-request-id"]
    assert again.headers["x-request-id"] == request_id
    assert (request_id == key) == (key == "order-17")
    assert "result" in gateway.http.get(f"/v1/requests/{request_id}").json()
    assert error_of(post("b"), 409)["code"] == "conflict"


def test_a_stream_is_replayed_under_its_idempotency_key(gateway):
    def text():
        stream = gateway.openai.chat.completions.create(
            model="writer", messages=said("a"), stream=True, extra_headers={"Idempotency-Key": "replayed"}
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    assert text() == text() == answer_of("a", 8)
