"""The shapes of OpenAI's bodies and replies for generation. Most serve only the OpenAPI document."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import BaseModel, Field

from busload.kinds.generate import CHAT_FIELDS, ChatMessage, GenerateBody
from busload.producers.gateway.call import InputUsage
from busload.producers.gateway.http.schemas import (
    FLAG,
    TEXT,
    fields_of,
    object_schema,
    properties_of,
    reference,
)
from busload.wire.results import Json

COMPLETION_MAX_TOKENS = 16  # OpenAI's default, for text completions only

_STREAMING: dict[str, Json] = {
    "stream": FLAG,
    "stream_options": {"type": "object", "properties": {"include_usage": {"type": ["boolean", "null"]}}},
}
_OLDER = {"deprecated": True, "description": "The older spelling of `tools` and `tool_choice`."}


def chat_request() -> Json:
    fields = fields_of(GenerateBody) | _STREAMING | {"logprobs": FLAG}
    del fields["prompt"]
    fields["functions"] = {"type": "array", "items": reference("Function")} | _OLDER
    fields["function_call"] = {"anyOf": [{"enum": ["none", "auto"]}, reference("FunctionName")]} | _OLDER
    example = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
    return object_schema(fields, "messages", example=example)


def completion_request() -> Json:
    fields = fields_of(GenerateBody) | _STREAMING
    for name in ("messages", *CHAT_FIELDS):
        del fields[name]
    limit = {"default": COMPLETION_MAX_TOKENS, "description": "The most tokens in an answer."}
    fields["max_tokens"] = fields["max_tokens"] | limit
    return object_schema(fields, "prompt", example={"prompt": "A kettle is"})


def chat_message() -> Json:
    part = object_schema({"type": {"const": "text"}, "text": TEXT}, "type", "text")
    content = {
        "anyOf": [TEXT, {"type": "array", "items": part}],
        "description": "Parts are joined by newlines. Only an assistant's turn may have none.",
    }
    fields = properties_of(ChatMessage) | {"content": content}
    return object_schema(fields, "role") | {"additionalProperties": True}


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class GenerationUsage(InputUsage):
    completion_tokens: int
    prompt_tokens_details: PromptTokensDetails


class ResponseUsage(BaseModel):
    """As responses and batches spell it."""

    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int

    @classmethod
    def of(cls, usage: Mapping[str, int], reasoning_tokens: int = 0) -> Self:
        return cls(
            input_tokens=usage["prompt_tokens"],
            input_tokens_details={"cached_tokens": usage["cached_tokens"], "cache_write_tokens": 0},
            output_tokens=usage["completion_tokens"],
            output_tokens_details={"reasoning_tokens": reasoning_tokens},
            total_tokens=usage["prompt_tokens"] + usage["completion_tokens"],
        )


class TopLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int] | None


class Token(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    content: list[Token]
    refusal: None


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class FunctionCall(BaseModel):
    name: str
    arguments: str = Field(description="A JSON object, unless the answer was cut in the middle of it.")


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None = Field(description="Null if the answer is only tool calls.")
    tool_calls: list[ToolCall] = Field([], description="Absent if there are none.")
    function_call: FunctionCall | None = Field(None, description="Their stand-in, if given `functions`.")
    reasoning: str = Field("", description="What the model thought first. Absent if there is none.")
    refusal: None


class _Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"]


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None


class _Generation(BaseModel):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: GenerationUsage


class ChatReply(_Generation):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class CompletionReply(_Generation):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
