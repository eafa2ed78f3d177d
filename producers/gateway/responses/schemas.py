"""The shapes of a response and of its body, for the OpenAPI document."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from busload.kinds.generate import Function, GenerateBody
from busload.producers.gateway.http.schemas import FLAG, TEXT, fields_of, object_schema, properties_of
from busload.producers.gateway.openai.schemas import ResponseUsage, Token
from busload.producers.gateway.responses.bodies import CHAT_ONLY_FIELDS, ResponseBody
from busload.producers.gateway.responses.items import ITEM_TYPES
from busload.wire.bodies import IGNORED_FIELD
from busload.wire.results import Json


def response_request() -> Json:
    chat = fields_of(GenerateBody)
    function = {"type": {"const": "function"}}
    tool = object_schema(function | properties_of(Function), "type", "name")
    allowed = {
        "type": {"const": "allowed_tools"},
        "mode": {"enum": ["auto", "required"]},
        "tools": {"type": "array", "items": tool},
    }
    choices = [
        {"enum": ["none", "auto", "required"]},
        object_schema(function | {"name": TEXT}, "type", "name"),
        object_schema(allowed, "type", "mode", "tools"),
    ]
    named_schema = {"schema": {"type": "object"}, "name": TEXT, "description": TEXT, "strict": FLAG}
    formats = [
        object_schema({"type": {"enum": ["text", "json_object"]}}, "type"),
        object_schema({"type": {"const": "json_schema"}} | named_schema, "type", "schema"),
    ]
    reference = object_schema({"type": {"const": "item_reference"}, "id": TEXT}, "id")
    items = [*map(_item, ITEM_TYPES), reference | {"title": "item_reference"}]
    reasoning = {
        "effort": chat["reasoning_effort"],
        "context": {"enum": ["auto", "current_turn", "all_turns"]},
        "summary": IGNORED_FIELD,
    }
    own: Json = {
        "input": {"anyOf": [TEXT, {"type": "array", "items": {"anyOf": items}}]},
        "stream": FLAG,
        "top_logprobs": chat["top_logprobs"],
        "max_output_tokens": chat["max_tokens"] | {"title": "Max Output Tokens"},
        "tools": chat["tools"] | {"items": tool},
        "tool_choice": {"anyOf": choices},
        "text": object_schema({"format": {"anyOf": formats}, "verbosity": chat["verbosity"]}),
        "reasoning": object_schema(reasoning),
    }
    shared = {name: field for name, field in chat.items() if name not in CHAT_ONLY_FIELDS}
    return object_schema(
        shared | properties_of(ResponseBody) | own, example={"input": "Hello", "max_output_tokens": 32}
    )


def _item(kind: str) -> Json:
    schema = ITEM_TYPES[kind].model_json_schema()
    required = schema.get("required", []) + ([] if kind == "message" else ["type"])
    fields = schema["properties"] | {"type": {"const": kind}}
    return {"title": kind, "type": "object", "properties": fields, "required": required}


class _OutputItem(BaseModel):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class OutputText(BaseModel):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[Token]


class OutputMessage(_OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningText(BaseModel):
    type: Literal["reasoning_text"]
    text: str


class OutputReasoning(_OutputItem):
    type: Literal["reasoning"]
    summary: list[Any]
    content: list[ReasoningText]


class OutputFunctionCall(_OutputItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResponseError(BaseModel):
    code: Literal["invalid_prompt", "server_error"]
    message: str = Field(description="It begins with busload's own code.")


class IncompleteDetails(BaseModel):
    reason: Literal["max_output_tokens"]


class ResponseReply(BaseModel):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    output: list[OutputReasoning | OutputMessage | OutputFunctionCall]
    usage: ResponseUsage | None
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    # The rest is as it was asked for.
    instructions: str | None
    previous_response_id: str | None
    background: bool
    store: bool
    metadata: dict[str, str]
    max_output_tokens: int | None
    temperature: float
    top_p: float
    top_logprobs: int
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    text: Json
    reasoning: Json
    truncation: Literal["disabled"]


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"]
    deleted: Literal[True]
