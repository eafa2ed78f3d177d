"""Real text through a real Redis, real workers and real models."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from busload.kinds import DEFAULT_MODELS
from tests.support.pausing import paused_after, pausing_worker
from tests.support.schemas import check_answer
from tests.support.stock import stock_celery
from tests.support.stored import holder_of

pytestmark = pytest.mark.slow

EMBEDDER, GENERATOR = DEFAULT_MODELS["embed"], DEFAULT_MODELS["generate"]
SETTINGS = {"dtype": "float32", "device": "cpu", "threads": 1, "lease": 3}


@pytest.fixture(scope="module")
def stack(shared_stack):
    generators = [pausing_worker(shared_stack, generate=GENERATOR, **SETTINGS) for _ in range(3)]
    for worker in [shared_stack.worker(embed=EMBEDDER, wait=False, **SETTINGS), *generators]:
        shared_stack.ready(worker)
    return shared_stack


def read_through_a_kill(stack, client, **body):
    """A request's chunks, and its result."""

    def redone():
        return stack.survey().queues[f"busload.generate.{GENERATOR}"].totals.get("redone", 0)

    before = redone()
    with paused_after(stack, tokens=16):
        handle = client.generate(**body)
        stream = handle.stream(timeout=120)
        chunks = [next(stream) for _ in range(2)]
        holder_of(stack, handle).kill()
    chunks += stream
    assert redone() == before + 1
    return chunks, handle.result()


def test_separate_requests_share_batches_and_match_sentence_transformers(stack, client):
    texts = [f"The number {n} bus leaves " + "when it is full, or on time. " * (n % 7) for n in range(48)]
    results = [handle.result(120) for handle in [client.embed(text) for text in texts]]
    expected = SentenceTransformer(EMBEDDER, device="cpu").encode(texts)
    assert (np.concatenate([result.vectors for result in results]) * expected).sum(axis=1).min() >= 0.99999
    assert max(result.timing.batch_size for result in results) > 1
    with stock_celery(stack.url) as app:
        stock = app.send_task("busload.embed", kwargs={"input": texts[:1]}, queue=f"busload.embed.{EMBEDDER}")
        assert np.dot(stock.get(60)["items"][0]["embedding"], expected[0]) >= 0.99999


def test_an_answer_whose_worker_is_killed_equals_an_undisturbed_one(stack, client):
    messages = [{"role": "user", "content": "Tell a long story about a night bus."}]
    tokenizer = AutoTokenizer.from_pretrained(GENERATOR)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(GENERATOR, dtype=torch.float32)
    tokens = model.generate(**prompt, max_new_tokens=60, do_sample=False)[0, prompt["input_ids"].shape[1] :]

    chunks, result = read_through_a_kill(stack, client, messages=messages, max_tokens=60, temperature=0)

    assert [token for chunk in chunks for token in chunk.token_ids] == tokens.tolist()
    expected = tokenizer.decode(tokens, skip_special_tokens=True)
    assert "".join(chunk.text for chunk in chunks) == result.text == expected
    assert result.usage.completion_tokens == len(tokens)


def test_a_constrained_stream_whose_worker_is_killed_goes_on_and_is_valid(stack, client):
    fields = {
        "name": {"type": "string", "maxLength": 12},
        "minute": {"type": "integer", "minimum": 0, "maximum": 59},
    }
    stop = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    schema = {"type": "array", "items": stop, "minItems": 8, "maxItems": 8}
    body = {
        "messages": [{"role": "user", "content": "List the stops of a night bus in JSON."}],
        "structured_outputs": {"json": schema},
        "seed": 3,
    }
    undisturbed = client.generate(**body).result(120)

    chunks, result = read_through_a_kill(stack, client, **body)
    text = "".join(chunk.text for chunk in chunks)

    assert (text, result.finish_reason) == (undisturbed.text, "stop")
    check_answer(text, schema)
