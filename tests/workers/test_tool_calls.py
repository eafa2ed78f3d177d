"""Thinking and tool calls through real workers, with a tiny model that has Qwen's format."""

import json

import pytest
import transformers

from tests.support.chats import QUESTION, save_chat_model, tool
from tests.support.pausing import paused_after, pausing_worker
from tests.support.stored import holder_of

pytestmark = pytest.mark.slow

LETTERS = 1000


def test_a_thought_and_a_call_go_on_through_a_killed_worker(stack, client, tmp_path):
    model = save_chat_model(tmp_path / "model", "qwen")
    settings = {"dtype": "float32", "device": "cpu", "threads": 1, "lease": 3}
    workers = [pausing_worker(stack, generate=model, **settings) for _ in range(2)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for worker in workers:
        stack.ready(worker)

    with paused_after(stack, tokens=150):
        handle = client.generate(
            messages=QUESTION,
            tools=[tool("note", text={"type": "string", "pattern": f"^[a-z]{{{LETTERS}}}$"})],
            tool_choice="required",
            parallel_tool_calls=False,
            chat_template_kwargs={"opens": True},
            logit_bias={tokenizer.convert_tokens_to_ids("</think>"): 3},
            seed=1,
        )
        stream, chunks = handle.stream(timeout=120), []
        while not (chunks and chunks[-1].tool_calls):
            chunks.append(next(stream))
        holder_of(stack, handle).kill()
    chunks += stream

    result = handle.result()
    (call,) = result.tool_calls
    pieces = [piece for chunk in chunks for piece in chunk.tool_calls]
    written = tokenizer.decode([token for chunk in chunks for token in chunk.token_ids])
    thought, _, calls = written.partition("</think>\n\n")
    assert sum(queue.totals.get("redone", 0) for queue in stack.survey().queues.values()) == 1
    assert (result.finish_reason, result.text) == ("tool_calls", "")
    assert "".join(chunk.reasoning for chunk in chunks) == result.reasoning == thought.strip() != ""
    assert [piece.id for piece in pieces if piece.id] == [call.id]
    assert "".join(piece.arguments for piece in pieces) == call.arguments
    assert calls == f'<tool_call>\n{{"name": "note", "arguments": {call.arguments}}}\n</tool_call>'
    assert len(json.loads(call.arguments)["text"]) == LETTERS
