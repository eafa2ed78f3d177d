import time
from contextlib import closing

import pytest

from busload.batching.retry import RetryBudget
from busload.errors import ModelLoadError
from busload.kinds.generate import GenerateBody
from busload.workers.engines.protocol import EngineOptions, SavedProgress, StepEngine
from busload.workers.engines.remote.generate import RemoteGenerator
from tests.support.fake_backend import FakeBackend, cut, finish, hold, status, stream, thought, usual, word
from tests.support.remote_answers import add, finished, generate, steps

CHAT = [{"role": "user", "content": "good morning"}]


@pytest.fixture
def backend():
    with FakeBackend() as fake:
        yield fake


@pytest.fixture
def engine(backend):
    with load(backend) as loaded:
        backend.loaded()
        yield loaded


def load(backend, slots=1, attempts=3):
    options = EngineOptions("their-model", backend_url=backend.url, backend_concurrency=slots)
    return closing(RemoteGenerator(options, RetryBudget(attempts=attempts, first_delay=0.001)))


def until_text(engine):
    return next(step.deltas for step in steps(engine) if step.deltas)


@pytest.mark.parametrize(
    ("fields", "path"),
    [({"prompt": "good morning"}, "/v1/completions"), ({"messages": CHAT}, "/v1/chat/completions")],
)
def test_an_answer_arrives_whole_with_the_backends_token_counts(engine, backend, fields, path):
    answer = generate(engine, **fields)
    assert isinstance(engine, StepEngine)
    assert (answer.text, answer.finish_reason, backend.calls[0][0]) == ("good morning ", "stop", path)
    assert (answer.prompt_tokens, answer.completion_tokens, answer.cached_tokens) == (11, 7, 3)


def test_every_sampling_parameter_reaches_the_backend(engine, backend):
    fields = {
        "max_tokens": 9,
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 4,
        "seed": 0,
        "stop": ["\n"],
        "presence_penalty": 0.1,
        "frequency_penalty": 0.2,
        "repetition_penalty": 1.3,
        "logprobs": 0,
        "ignore_eos": True,
        "min_p": 0.1,
        "logit_bias": {"7": -100},
    }
    not_sampling = {
        "prompt",
        "messages",
        "n",
        "fingerprint",
        "chat_template_kwargs",
        "continue_final_message",
        "reasoning_effort",
    }
    constraints = {"response_format", "structured_outputs", "tools", "tool_choice", "parallel_tool_calls"}
    assert GenerateBody.model_fields.keys() - fields.keys() == not_sampling | constraints
    generate(engine, prompt="cup", **fields)
    assert fields.items() <= backend.bodies[0].items()


def test_a_plain_request_uses_only_openais_fields(engine, backend):
    generate(engine, messages=CHAT)
    assert backend.bodies[0].keys() == {
        "model",
        "messages",
        "stream",
        "stream_options",
        "temperature",
        "top_p",
    }


NEUTRAL = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "reasoning_effort": "none"}
THOUGHTFUL = [*CHAT, {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}, *CHAT]


def refusing(*names):
    def reply(call):
        sent = set(call.body).union(*call.body.get("messages", ()))
        (usual if sent.isdisjoint(names) else status(400))(call)

    return reply


def test_values_that_ask_for_nothing_are_sent_lest_the_models_own_apply(engine, backend):
    generate(engine, messages=CHAT, **NEUTRAL)
    assert NEUTRAL.items() <= backend.bodies[0].items()


@pytest.mark.parametrize(
    ("refused", "spellings"),
    [((), ["reasoning_content", "reasoning"]), (("reasoning_content",), ["reasoning"])],
)
def test_a_messages_reasoning_goes_in_each_spelling_that_the_backend_takes(backend, refused, spellings):
    backend.otherwise = refusing(*refused)
    with load(backend) as engine:
        generate(engine, messages=THOUGHTFUL)
    expected = {"role": "assistant", "content": "Yes"} | dict.fromkeys(spellings, "Hm")
    assert backend.bodies[-1]["messages"][1] == expected


def test_a_backend_that_knows_only_openais_fields_still_answers(backend):
    backend.otherwise = refusing(*NEUTRAL, "cache_salt", "repeat_penalty", "reasoning", "reasoning_content")
    with load(backend) as engine:
        assert generate(engine, messages=THOUGHTFUL, tenant="search", **NEUTRAL).text == "good morning "


@pytest.mark.parametrize("refused", [(), ("top_k",)])
def test_a_backend_with_no_tokenize_route_gets_the_tenants_salt(backend, refused):
    backend.otherwise = refusing(*refused)
    with load(backend) as engine:
        generate(engine, messages=CHAT, tenant="search")
    assert backend.bodies[-1]["cache_salt"] == "search"


def test_each_answer_is_its_own_call_with_its_own_seed(engine, backend):
    answers = finished(engine, add(engine, prompt=["cup", "mug"], n=2, seed=2**63 - 1))
    assert [answer.text for answer in answers] == ["cup ", "cup ", "mug ", "mug "]
    assert [body["seed"] for body in backend.bodies] == [2**63 - 1, -(2**63)] * 2


def test_an_empty_prompt_fails_alone(engine):
    slots = engine.prepare(GenerateBody(prompt=["", "cup"]))
    assert [getattr(slot, "code", None) for slot in slots] == ["empty_input", None]


def test_a_backend_that_wants_max_completion_tokens_gets_it(backend):
    backend.script.append(status(400))
    with load(backend) as engine:
        generate(engine, messages=CHAT, max_tokens=5)
    assert backend.bodies[-1]["max_completion_tokens"] == 5
    assert "max_tokens" not in backend.bodies[-1]


def test_a_reasoning_model_that_refuses_a_one_token_call_still_loads(backend):
    refusal = status(400, {"error": {"message": "the output limit was reached"}})
    backend.otherwise = lambda call: (usual if call.body.get("max_completion_tokens", 0) > 99 else refusal)(
        call
    )
    with load(backend) as engine:
        assert generate(engine, messages=CHAT, max_tokens=500).text == "good morning "


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_passed_on_apart_from_the_text(engine, backend, field):
    backend.script.append(stream(thought("Two and ", field), thought("two.", field), word("4"), finish()))
    answer = generate(engine, messages=CHAT)
    assert (answer.reasoning, answer.text, answer.completion_tokens) == ("Two and two.", "4", 3)


def test_reasoning_that_was_sent_is_not_sent_again(engine, backend):
    backend.script.append(stream(thought("Two and "), then=cut))
    answer = generate(engine, messages=CHAT)
    assert (answer.reasoning, answer.error.code) == ("Two and ", "stream_interrupted")


def test_a_model_that_cannot_chat_still_loads(backend):
    backend.otherwise = lambda call: (status(400) if "messages" in call.body else usual)(call)
    with load(backend) as engine:
        assert generate(engine, prompt="cup").text == "cup "


def test_a_wrong_key_stops_the_load(backend):
    backend.otherwise = status(401)
    with pytest.raises(ModelLoadError, match="API_KEY"):
        load(backend)


def test_events_survive_any_framing_and_any_character(engine, backend):
    text = "é\u2028🚌\x85"
    raw = f': ping\r\n\r\nevent: x\r\ndata:{{"choices":\r\ndata: [{{"text": "{text}"}}]}}\r\n\r\n'.encode()
    backend.script.append(stream(*(bytes([byte]) for byte in raw), finish("length")))
    answer = generate(engine, prompt="cup")
    assert (answer.text, answer.finish_reason) == (text, "length")


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (stream(word("a EN"), word("D b"), finish("length")), "a "),
        (stream(word("a END"), word(" on and on"), then=hold), "a "),
        (stream(word("a EN"), word("Z E"), finish()), "a ENZ E"),
    ],
)
def test_a_stop_string_ends_the_answer_unsent_whatever_the_backend_does(engine, backend, reply, text):
    backend.script.append(reply)
    answer = generate(engine, prompt="cup", stop="END")
    assert (answer.text, answer.finish_reason) == (text, "stop")


ENTRY = {"token": "a", "logprob": -2.0, "top_logprobs": [{"token": "b", "logprob": -1.0}]}


@pytest.mark.parametrize(
    "logprobs",
    [{"content": [ENTRY]}, {"tokens": ["a"], "token_logprobs": [-2], "top_logprobs": [{"a": -2, "b": -1}]}],
)
def test_both_forms_of_logprobs_come_out_alike(engine, backend, logprobs):
    backend.script.append(stream(word("a", logprobs=logprobs), word("a", logprobs=logprobs), finish()))
    assert generate(engine, prompt="cup", logprobs=1).logprobs == [ENTRY, ENTRY]


def test_a_backend_that_ignores_logprobs_is_caught_before_any_text(engine):
    answer = generate(engine, prompt="cup", logprobs=1)
    assert (answer.text, answer.error.code, answer.error.param) == ("", "unsupported_parameter", "logprobs")


COMPLAINT = {"error": {"code": 400, "message": "top_k is not allowed with 'my diary'"}}


@pytest.mark.parametrize("reply", [status(400, COMPLAINT), stream(COMPLAINT)])
def test_a_refused_parameter_is_named_and_not_retried(engine, backend, reply):
    backend.script.append(reply)
    error = generate(engine, prompt="my diary", top_k=3).error
    assert (error.code, error.param, len(backend.calls)) == ("backend_refused", "top_k", 1)
    assert "diary" not in error.message


@pytest.mark.parametrize("fault", [status(429), status(502), cut, stream(word(""), then=cut), stream()])
def test_a_fault_before_the_first_text_is_retried(engine, backend, fault):
    backend.script.extend([fault, fault])
    add(engine, prompt="cup")
    text, retries = "", 0
    for step in steps(engine):
        text, retries = text + "".join(delta.text for delta in step.deltas), retries + step.retries
        if any(delta.finish_reason or delta.error for delta in step.deltas):
            break
    assert (text, retries) == ("cup ", 2)


def test_retries_end_with_the_budget_if_the_backend_serves_other_calls(engine, backend):
    backend.otherwise = status(503)
    assert generate(engine, prompt="cup").error.code == "backend_unavailable"
    assert len(backend.calls) == 3


@pytest.mark.parametrize("attempts", [1, 2], ids=["the next answer", "the same answer"])
def test_retry_after_holds_back(backend, attempts):
    with load(backend, attempts=attempts) as engine:
        backend.loaded()
        backend.script.append(status(429, retry_after="0.3"))
        start = time.monotonic()
        answers = finished(engine, add(engine, prompt="cup", n=3 - attempts))
    assert answers[-1].text == "cup "
    assert time.monotonic() - start >= 0.3


@pytest.mark.parametrize(
    "reply",
    [
        stream(word("half"), then=cut),
        stream(word("half"), b'data: {"choi', then=cut),
        stream(word("half")),
        stream(word("half"), {"error": "out of memory"}),
        stream(word("half"), finish("abort")),
    ],
)
def test_a_stream_that_breaks_in_the_middle_ends_in_an_error_and_is_not_redone(engine, backend, reply):
    backend.script.append(reply)
    answer = generate(engine, prompt="cup")
    assert (answer.text, answer.finish_reason, answer.error.code) == ("half", None, "stream_interrupted")
    assert len(backend.calls) == 1


def test_a_cut_after_the_finish_reason_loses_only_the_counts(engine, backend):
    backend.script.append(stream(word("all"), finish(), then=cut))
    answer = generate(engine, prompt="cup")
    assert (answer.text, answer.finish_reason, answer.completion_tokens) == ("all", "stop", 1)


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (stream(finish("content_filter")), "content_filter"),
        (stream(b"data: <html>\n\n"), "backend_bad_reply"),
        (status(200, {"choices": []}), "backend_bad_reply"),
    ],
)
def test_an_answer_that_went_wrong_is_never_called_done(engine, backend, reply, code):
    backend.script.append(reply)
    assert generate(engine, prompt="cup").error.code == code


@pytest.mark.parametrize(
    "progress", [SavedProgress(text="Once"), SavedProgress([7], "Once"), SavedProgress(reasoning="Hm")]
)
def test_an_answer_that_another_worker_began_is_not_spliced(engine, backend, progress):
    (item,) = engine.prepare(GenerateBody.parse({"prompt": "cup"}))
    answer = engine.add(0, item, 0, progress)
    assert (answer.text, answer.error.code, backend.calls) == ("", "stream_interrupted", [])


def test_aborting_closes_the_stream_and_frees_the_slot(engine, backend):
    backend.script.append(stream(word("first"), then=hold))
    add(engine, prompt=["held", "dropped", "served"])
    assert until_text(engine)[0].text == "first"
    assert (engine.waiting(0), len(backend.calls)) == (2, 1)
    for sequence in (0, 1, 99):
        engine.abort(sequence)
    assert backend.hung_up.wait(30)
    assert [(answer.sequence, answer.text) for answer in finished(engine, 1)] == [(2, "served ")]


def test_answers_stream_side_by_side_up_to_the_concurrency(backend):
    with load(backend, slots=3) as engine:
        backend.otherwise = stream(word("first"), then=hold)
        add(engine, prompt="cup", n=5)
        heard = set()
        while len(heard) < 3:
            heard |= {delta.sequence for delta in until_text(engine)}
        assert (heard, engine.waiting(0)) == ({0, 1, 2}, 2)


def test_urgent_answers_go_first_and_the_lower_lane_keeps_its_share(engine, backend):
    add(engine, first=100, rank=3, prompt="low", n=5)
    add(engine, prompt="top", n=20)
    finished(engine, 25)
    order = [body["prompt"] for body in backend.bodies]
    assert order[:9] == ["top"] * 9
    assert order[:22].count("low") == 2
