"""Generation: answers to prompts or to a chat, whole or as a stream."""

from dataclasses import asdict

from busload.kinds.generate.answers import (
    Chunk,
    Completion,
    GenerateResult,
    ToolCall,
    ToolCallDelta,
    read_chunk,
)
from busload.kinds.generate.body import CHAT_FIELDS, GenerateBody, ReasoningEffort
from busload.kinds.generate.chat import ChatMessage, Function, NamedToolChoice, Tool
from busload.kinds.generate.constraints import Constraint
from busload.wire.kind import Kind
from busload.wire.results import Json

__all__ = [
    "CHAT_FIELDS",
    "ChatMessage",
    "Chunk",
    "Completion",
    "Constraint",
    "Function",
    "Generate",
    "GenerateBody",
    "GenerateResult",
    "NamedToolChoice",
    "ReasoningEffort",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "read_chunk",
]


class Generate(Kind[GenerateBody, GenerateResult]):
    body = GenerateBody
    result = GenerateResult
    item = Completion
    summary = "Continue each prompt, or answer a conversation."
    serves = "language model"
    example = {"prompt": "A kettle is"}
    engine = "busload.workers.engines.generation:load"
    remote_engine = "busload.workers.engines.remote.generate:RemoteGenerator"
    default_model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    started_by_up = True
    streams = True
    since = 1

    def encode_item(self, body: GenerateBody, value: Completion, tokens: int, truncated: bool | None) -> Json:
        slot: Json = {"text": value.text, "finish_reason": value.finish_reason}
        if value.reasoning:
            slot["reasoning"] = value.reasoning
        if value.tool_calls:
            slot["tool_calls"] = [asdict(call) for call in value.tool_calls]
        return slot if body.logprobs is None else {**slot, "logprobs": value.logprobs or []}

    def decode_item(self, slot: Json) -> Completion:
        calls = [ToolCall(call["id"], call["name"], call["arguments"]) for call in slot.get("tool_calls", ())]
        return Completion(
            slot["text"], slot["finish_reason"], slot.get("logprobs"), slot.get("reasoning", ""), calls
        )
