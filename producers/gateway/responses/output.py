"""From a generation's events to a response's items and its own events."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import orjson

from busload.errors import BusloadError, RequestCancelled, UnknownRequest
from busload.producers.gateway.http.error_forms import status_of
from busload.producers.gateway.openai.completions import token_logprobs
from busload.producers.session import Session
from busload.wire.cursor import Cursor
from busload.wire.results import Event, Json, Snapshot, Timing, decode_timing

# An event's type, after "response.", and its own fields.
_Step = tuple[str, Json]


class _Item(ABC):
    """An output item, which grows piece by piece."""

    id_prefix: ClassVar[str]

    def __init__(self, request_id: str, index: int) -> None:
        self.id = f"{self.id_prefix}_{request_id}_{index}"
        self.status = "in_progress"
        self._index = index
        self._pieces: list[str] = []
        self._place: Json = {"item_id": self.id, "output_index": index}

    @abstractmethod
    def shown(self) -> Json:
        """The item as it is now."""

    def open(self) -> Iterator[_Step]:
        yield "output_item.added", {"output_index": self._index, "item": self.shown()}

    def close(self) -> Iterator[_Step]:
        yield "output_item.done", {"output_index": self._index, "item": self.shown()}


class _FunctionCall(_Item):
    id_prefix = "fc"

    def __init__(self, request_id: str, index: int, first: Json) -> None:
        super().__init__(request_id, index)
        self._names = {"call_id": first.get("id", ""), "name": first.get("name", "")}

    def shown(self) -> Json:
        state = {"arguments": "".join(self._pieces), "status": self.status}
        return {"type": "function_call", "id": self.id, **self._names, **state}

    def add(self, piece: str) -> _Step:
        self._pieces.append(piece)
        return "function_call_arguments.delta", self._place | {"delta": piece}

    def close(self) -> Iterator[_Step]:
        yield "function_call_arguments.done", self._place | {"arguments": "".join(self._pieces)}
        yield from super().close()


class _Prose(_Item):
    """An item whose content is one part of text."""

    part_type: ClassVar[str]
    own_fields: ClassVar[Json]

    def __init__(self, request_id: str, index: int) -> None:
        super().__init__(request_id, index)
        self._place["content_index"] = 0
        self._has_part = False

    def shown(self) -> Json:
        content = [self._part()] if self._has_part else []
        return {**self.own_fields, "id": self.id, "status": self.status, "content": content}

    def open(self) -> Iterator[_Step]:
        yield from super().open()
        self._has_part = True
        yield "content_part.added", self._place | {"part": self._part()}

    def close(self) -> Iterator[_Step]:
        yield f"{self.part_type}.done", self._place | self._whole()
        yield "content_part.done", self._place | {"part": self._part()}
        yield from super().close()

    def add(self, piece: str, **more: Any) -> _Step:
        self._pieces.append(piece)
        return f"{self.part_type}.delta", {**self._place, "delta": piece, **more}

    def _whole(self) -> Json:
        return {"text": "".join(self._pieces)}

    def _part(self) -> Json:
        return {"type": self.part_type, **self._whole()}


class _Reasoning(_Prose):
    id_prefix = "rs"
    part_type = "reasoning_text"
    own_fields: ClassVar[Json] = {"type": "reasoning", "summary": ()}


class _Message(_Prose):
    id_prefix = "msg"
    part_type = "output_text"
    own_fields: ClassVar[Json] = {"type": "message", "role": "assistant"}

    def __init__(self, request_id: str, index: int) -> None:
        super().__init__(request_id, index)
        self._logprobs: list[Json] = []

    def add_tokens(self, piece: str, logprobs: list[Json]) -> _Step:
        self._logprobs += logprobs
        return self.add(piece, logprobs=logprobs)

    def _whole(self) -> Json:
        return super()._whole() | {"logprobs": self._logprobs}

    def _part(self) -> Json:
        return super()._part() | {
            "annotations": (),
            "logprobs": token_logprobs(self._logprobs, unknown_bytes=[]),
        }


P = TypeVar("P", bound=_Prose)


class ResponseWriter:
    """Builds a response, and the events of its stream, from its request's events and final state.

    Nothing else goes into them, not even the time or how the events were paged. So any gateway gives each
    event the same number, and a stream can be resumed without being stored.
    """

    def __init__(self, request_id: str, echo: Json) -> None:
        """`echo` is the fields of the response that never change."""
        self.request_id = request_id
        self.offset = 0  # how many of the request's events it has had
        self.seam: int | None = None  # the first number that another event may have had, which Redis lost
        self.timing: Timing | None = None  # once it has succeeded
        self._echo = echo
        self._state: Json = {
            "status": "queued" if echo.get("background") else "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._items: list[_Item] = []
        self._prose: _Prose | None = None  # the one that is open
        # These stay open to the end, since a remote model may interleave its calls.
        self._calls: dict[int, _FunctionCall] = {}
        self._unplaced_logprobs: list[Json] = []  # of tokens whose text is yet to come
        self._tokens = 0
        self._reasoning_tokens = 0
        self._finish_reason: str | None = None
        self._events: list[Json] = []
        self._count = 0
        self._announce("created")
        if echo.get("background"):
            self._announce("queued")

    def response(self) -> Json:
        """The response as it is now."""
        return self._echo | self._state | {"output": [item.shown() for item in self._items]}

    def take_events(self) -> list[Json]:
        """The events since the last call."""
        events, self._events = self._events, []
        return events

    def read(self, snapshot: Snapshot) -> None:
        """Go on with a snapshot that was read from `offset`."""
        self._note_seam(snapshot)
        for encoded in snapshot.events:
            self.add(orjson.loads(encoded))
            self._note_seam(snapshot)
        if snapshot.status == "running":
            self._state["status"] = "in_progress"
        elif snapshot.final:
            try:
                result = snapshot.result_with_raw_items()
                self.timing = decode_timing(result["timing"])
                self.succeed(result["usage"])
            except UnknownRequest:  # it was deleted meanwhile, events and all
                raise
            except BusloadError as error:
                self._fail(error)
            if self.seam is None:
                self.seam = self._count  # whoever has had more has had another answer

    async def catch_up(self, session: Session) -> Snapshot:
        """Take in all events so far, for a new reader that wants no stream. Returns the last snapshot."""
        cursor = Cursor()
        while True:
            snapshot = cursor.advance(await session.read(self.request_id, cursor.offset))
            self.read(snapshot)
            self.take_events()
            if snapshot.look_again_in != 0:
                return snapshot

    def add(self, event: Event) -> None:
        if self.offset == 0:
            self._state["status"] = "in_progress"
            self._announce("in_progress")
        self.offset += 1
        self._tokens += len(event["token_ids"])
        self._finish_reason = event.get("finish_reason")
        self._unplaced_logprobs += event.get("logprobs", ())
        if "reasoning" in event:
            self._reasoning_tokens = self._tokens
            self._emit(self._prose_of(_Reasoning).add(event["reasoning"]))
        if event["text"]:
            self._emit(self._prose_of(_Message).add_tokens(event["text"], self._unplaced_logprobs))
        for piece in event.get("tool_calls", ()):
            call = self._calls.get(piece["index"]) or self._begin_call(piece)
            if piece["arguments"]:
                self._emit(call.add(piece["arguments"]))
        if event["text"] or "reasoning" in event or "tool_calls" in event:
            self._unplaced_logprobs = []

    def succeed(self, usage: Json) -> None:
        is_cut = self._finish_reason == "length"
        if not (is_cut or self._calls or any(isinstance(item, _Message) for item in self._items)):
            self._prose_of(_Message)  # clients look for a message, even if it is empty
        for item in self._items:
            if item.status == "in_progress":
                self._close(item, "incomplete" if is_cut and item is self._items[-1] else "completed")
        self._state["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": usage["cached_tokens"], "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage["total_tokens"],
        }
        if is_cut:
            self._state["incomplete_details"] = {"reason": "max_output_tokens"}
        self._state["status"] = "incomplete" if is_cut else "completed"
        self._announce(self._state["status"])

    def _note_seam(self, snapshot: Snapshot) -> None:
        if self.offset == snapshot.seam:
            self.seam = self._count

    def _fail(self, error: BusloadError) -> None:
        """Open items get no `done` events, on which a client would parse half an answer or a call."""
        for item in self._items:
            if item.status == "in_progress":
                item.status = "incomplete"
        if isinstance(error, RequestCancelled):
            self._state["status"] = "cancelled"
            self._announce("incomplete")  # OpenAI's clients know no event for a cancel
        else:
            # They know only OpenAI's codes here, so ours leads the message.
            code = "invalid_prompt" if status_of(error) in (400, 413) else "server_error"
            self._state["status"] = "failed"
            self._state["error"] = {"code": code, "message": f"{error.code}: {error.message}"}
            self._announce("failed")

    def _prose_of(self, kind: type[P]) -> P:
        if isinstance(self._prose, kind):
            return self._prose
        self._begin(item := kind(self.request_id, len(self._items)))
        self._prose = item
        return item

    def _begin_call(self, first: Json) -> _FunctionCall:
        call = self._calls[first["index"]] = _FunctionCall(self.request_id, len(self._items), first)
        self._begin(call)
        return call

    def _begin(self, item: _Item) -> None:
        if self._prose:
            self._close(self._prose, "completed")
            self._prose = None
        self._items.append(item)
        self._emit(*item.open())

    def _close(self, item: _Item, status: str) -> None:
        item.status = status
        self._emit(*item.close())

    def _announce(self, change: str) -> None:
        self._emit((change, {"response": self.response()}))

    def _emit(self, *steps: _Step) -> None:
        for name, fields in steps:
            self._events.append({"type": f"response.{name}", "sequence_number": self._count, **fields})
            self._count += 1
