"""What a response's request retains: its chat's body, and a note of the little that the body does not say."""

from contextlib import suppress
from dataclasses import dataclass

from pydantic import BaseModel, Field

from busload.errors import UnknownRequest
from busload.kinds.generate import GenerateBody
from busload.producers.gateway.http.payloads import sized
from busload.producers.session import Session
from busload.wire.messages import NOTE, decode_message
from busload.wire.results import Json

ID_PREFIX = "resp_"  # and then its request's id
WHY_GONE = "it was never stored, was deleted, or has expired with its result (--result-ttl)"

_ECHOED_AS_THEY_ARE = ("temperature", "top_p", "parallel_tool_calls", "tool_choice")
_DEFAULTS = {name: GenerateBody.model_fields[name].default for name in _ECHOED_AS_THEY_ARE}
_REQUIRED_OF_A_TOOL = {"parameters": None, "strict": False}


class Note(BaseModel):
    """A stored format. Readers ignore the fields that they do not know."""

    v: int = 1
    model: str = ""
    created_at: int
    has_instructions: bool  # they are the first message
    background: bool
    store: bool
    metadata: dict[str, str] = Field(default_factory=dict)
    previous_response_id: str | None = None
    as_sent: Json = Field(default_factory=dict)  # `allowed_tools` leaves the body only some of the tools


@dataclass(frozen=True)
class ResponseRequest:
    """What a response was asked. Every gateway derives the same from it, whether or not it took the call."""

    request_id: str
    note: Note
    body: Json  # a `GenerateBody`, without its defaults
    size: int = 0  # in Redis

    @property
    def conversation(self) -> list[Json]:
        """What a later response inherits, which is all but the instructions."""
        messages: list[Json] = self.body["messages"]
        return messages[1:] if self.note.has_instructions else messages

    def echo(self) -> Json:
        """The fields of the response that never change."""
        body = _DEFAULTS | self.body
        choice = body["tool_choice"]
        echo = {
            "id": ID_PREFIX + self.request_id,
            "object": "response",
            **self.note.model_dump(exclude={"v", "has_instructions", "as_sent"}),
            **{name: body[name] for name in _ECHOED_AS_THEY_ARE},
            "instructions": body["messages"][0]["content"] if self.note.has_instructions else None,
            "max_output_tokens": body.get("max_tokens"),
            "top_logprobs": body.get("logprobs", 0),
            "tools": [_flattened(tool, "function") for tool in body.get("tools", ())],
            "tool_choice": choice if isinstance(choice, str) else _flattened(choice, "function"),
            "text": {"format": _format(body.get("response_format", {"type": "text"}))},
            "reasoning": {"effort": body.get("reasoning_effort"), "summary": None},
            "truncation": "disabled",
            **self.note.as_sent,
        }
        return echo | {"tools": [_REQUIRED_OF_A_TOOL | tool for tool in echo["tools"]]}


async def load_request(session: Session, response_id: str) -> ResponseRequest:
    """A stored response's request. Raises `UnknownRequest`."""
    request_id = response_id.removeprefix(ID_PREFIX)
    size = await stored_size(session, request_id) if response_id.startswith(ID_PREFIX) else None
    if not (size and (retained := await session.retained(request_id))):
        raise UnknownRequest(f"no response has the id {response_id[:256]!r}: {WHY_GONE}")
    message = await sized(size, decode_message, retained)
    return ResponseRequest(request_id, Note.model_validate_json(message.headers[NOTE]), message.kwargs, size)


async def stored_size(session: Session, request_id: str) -> int | None:
    """None unless this request is a stored response."""
    with suppress(UnknownRequest):
        return await session.retained_size(request_id)
    return None


def _flattened(nested: Json, inner: str) -> Json:
    return {"type": nested["type"], **nested[inner]}


def _format(wanted: Json) -> Json:
    if "json_schema" not in wanted:
        return wanted
    flat = _flattened(wanted, "json_schema")
    return flat | {"name": flat.get("name") or "response"}  # OpenAI's clients expect one
