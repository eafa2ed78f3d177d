"""A generation's answers, as callers see them: whole, or in the chunks of a stream."""

import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Self

import orjson
from pydantic import BaseModel

from busload.errors import ItemError
from busload.wire.results import Event, Json, Result, decode_item_error


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run one of the caller's functions."""

    id: str
    name: str
    arguments: str  # a JSON object; unfinished only in the last call of an answer that ends with "length"


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A piece of a tool call. Only a call's first piece has its `id` and `name`."""

    index: int  # which of its answer's calls it belongs to, from 0
    id: str | None = None
    name: str | None = None
    arguments: str = ""  # a piece of JSON text

    def as_dict(self) -> Json:
        names = {} if self.id is None else {"id": self.id, "name": self.name}
        return {"index": self.index, **names, "arguments": self.arguments}

    @classmethod
    def from_dict(cls, stored: Json) -> Self:
        return cls(stored["index"], stored.get("id"), stored.get("name"), stored["arguments"])


def new_call_id() -> str:
    """A worker that takes over need not know it: it is sent once, in the call's first piece."""
    return f"call_{secrets.token_hex(12)}"


def join_tool_calls(deltas: Iterable[ToolCallDelta]) -> list[ToolCall]:
    """The calls that one answer's deltas add up to."""
    pieces: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        pieces.setdefault(delta.index, []).append(delta)
    return [
        ToolCall(call[0].id or "", call[0].name or "", "".join(piece.arguments for piece in call))
        for call in pieces.values()
    ]


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    finish_reason: str  # "stop", "length" or "tool_calls"
    logprobs: list[dict[str, Any]] | None
    reasoning: str = ""  # what the model thought before its text, if the engine tells the two apart
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def parsed(self) -> Any:
        """The text as JSON, or None if it calls tools. Raises `ItemError` if it was cut or is not JSON."""
        if self.finish_reason == "tool_calls":
            return None
        if self.finish_reason != "stop":
            message = "the answer was cut short, so it is not parsed; raise max_tokens, or see .text"
            raise ItemError(message, code="answer_cut")
        return self._parse()

    @property
    def message(self) -> Json:
        """The answer as a chat's next message."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        others = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {
            name: each for name, each in others.items() if each
        }

    def _parse(self) -> Any:
        try:
            return json.loads(self.text)  # orjson would round a long integer
        except (ValueError, RecursionError):
            raise ItemError("the answer is not JSON; see .text", code="not_json") from None


@dataclass(frozen=True, slots=True)
class _ModelCompletion(Completion):
    """An answer whose `parsed` is an instance of a pydantic model."""

    model: type[BaseModel] = field(kw_only=True, repr=False)

    def _parse(self) -> BaseModel:
        return self.model.model_validate_json(self.text)


class GenerateResult(Result[Completion]):
    @property
    def text(self) -> str:
        """The first answer. Raises `ItemError` if any failed."""
        return self._values()[0].text

    @property
    def finish_reason(self) -> str:
        return self._values()[0].finish_reason

    @property
    def reasoning(self) -> str:
        return self._values()[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._values()[0].tool_calls

    @property
    def parsed(self) -> Any:
        return self._values()[0].parsed

    @property
    def message(self) -> Json:
        return self._values()[0].message


def parsed_into(model: type[BaseModel], result: GenerateResult) -> GenerateResult:
    """The same result, but that each answer's `parsed` is an instance of the model."""
    values = attrgetter(*Completion.__match_args__)
    items: list[Any] = [
        item if isinstance(item, ItemError) else _ModelCompletion(*values(item), model=model)
        for item in result.items
    ]
    return replace(result, items=items)


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of a streamed answer. Its text is empty while a character or a stop string is undecided."""

    offset: int  # how many chunks there have been, this one included; `stream(offset=...)` goes on from here
    index: int  # which of the request's answers it belongs to
    text: str
    token_ids: list[int]
    logprobs: list[dict[str, Any]] | None
    finish_reason: str | None
    error: ItemError | None
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


def read_chunk(offset: int, encoded: bytes) -> Chunk:
    event: Event = orjson.loads(encoded)
    return Chunk(
        offset,
        event["index"],
        event["text"],
        list(event["token_ids"]),
        event.get("logprobs"),
        event.get("finish_reason"),
        decode_item_error(event["error"]) if "error" in event else None,
        event.get("reasoning", ""),
        [ToolCallDelta.from_dict(call) for call in event.get("tool_calls", ())],
    )
