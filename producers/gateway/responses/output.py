"""From a generation's events to a response's items and its own events."""

import orjson

from busload.errors import BusloadError, RequestCancelled, UnknownRequest
from busload.producers.gateway.http.error_forms import status_of
from busload.producers.gateway.openai.completions import token_logprobs
from busload.producers.gateway.openai.schemas import ResponseUsage
from busload.producers.session import Session
from busload.wire.cursor import Cursor
from busload.wire.results import Event, Json, Snapshot

_Step = tuple[str, Json]  # an event's type, after "response.", and its own fields

_MESSAGE = {"type": "message", "role": "assistant"}
_REASONING = {"type": "reasoning", "summary": ()}
# By an item's type, how its id begins and what the events of its text are called.
_NAMES = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
}


class _Item:
    """An output item, whose text grows piece by piece: a call's arguments, or another item's one part."""

    def __init__(self, fields: Json, request_id: str, index: int, steps: list[_Step]) -> None:
        self.type, self.status = fields["type"], "in_progress"
        prefix, self._text_type = _NAMES[self.type]
        self._fields = fields | {"id": f"{prefix}_{request_id}_{index}"}
        self._index, self._steps = index, steps
        self._place = {"item_id": self._fields["id"], "output_index": index}
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        if self.type == "function_call":
            self._emit("output_item.added", {"output_index": index, "item": self.as_json()})
        else:
            self._place["content_index"] = 0
            self._emit("output_item.added", {"output_index": index, "item": self.as_json() | {"content": []}})
            self._emit("content_part.added", self._place | {"part": self._part()})

    def as_json(self) -> Json:
        if self.type == "function_call":
            return self._fields | {"status": self.status, "arguments": "".join(self._pieces)}
        return self._fields | {"status": self.status, "content": [self._part()]}

    def add(self, piece: str, logprobs: list[Json] | None = None) -> None:
        self._pieces.append(piece)
        self._logprobs += logprobs or ()
        self._emit_text("delta", {"delta": piece}, logprobs)

    def close(self, status: str) -> None:
        self.status = status
        if self.type == "function_call":
            self._emit_text("done", {"arguments": "".join(self._pieces)})
        else:
            self._emit_text("done", {"text": "".join(self._pieces)}, self._logprobs)
            self._emit("content_part.done", self._place | {"part": self._part()})
        self._emit("output_item.done", {"output_index": self._index, "item": self.as_json()})

    def _emit(self, name: str, fields: Json) -> None:
        self._steps.append((name, fields))

    def _emit_text(self, change: str, fields: Json, logprobs: list[Json] | None = None) -> None:
        if self.type == "message":
            fields["logprobs"] = logprobs
        self._emit(f"{self._text_type}.{change}", self._place | fields)

    def _part(self) -> Json:
        part: Json = {"type": self._text_type, "text": "".join(self._pieces)}
        if self.type == "message":
            part |= {"annotations": (), "logprobs": token_logprobs(self._logprobs, unknown_bytes=[])}
        return part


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
        self.timing: Json | None = None  # once it has succeeded
        self._echo = echo
        self._state: Json = {
            "status": "queued" if echo.get("background") else "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._items: list[_Item] = []
        self._open_text: _Item | None = None  # the message or reasoning that is open
        # These stay open to the end, since a remote model may interleave its calls.
        self._calls: dict[int, _Item] = {}
        self._unplaced_logprobs: list[Json] = []  # of tokens whose text is yet to come
        self._tokens = 0
        self._reasoning_tokens = 0
        self._finish_reason: str | None = None
        self._steps: list[_Step] = []  # the events that have not been taken
        self._taken = 0
        self._announce("created")
        if echo.get("background"):
            self._announce("queued")

    def response(self) -> Json:
        """The response as it is now."""
        return self._echo | self._state | {"output": [item.as_json() for item in self._items]}

    def take_events(self) -> list[Json]:
        """The events since the last call."""
        events = [
            {"type": f"response.{name}", "sequence_number": number, **fields}
            for number, (name, fields) in enumerate(self._steps, self._taken)
        ]
        self._taken += len(events)
        self._steps.clear()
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
                self.timing = result["timing"]
                self.succeed(result["usage"])
            except UnknownRequest:  # it was deleted meanwhile, events and all
                raise
            except BusloadError as error:
                self._fail(error)
            if self.seam is None:
                self.seam = self._taken + len(self._steps)  # whoever has had more has had another answer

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
            self._text_item(_REASONING).add(event["reasoning"])
        if event["text"]:
            self._text_item(_MESSAGE).add(event["text"], self._unplaced_logprobs)
        for piece in event.get("tool_calls", ()):
            if piece["index"] not in self._calls:
                call = {
                    "type": "function_call",
                    "call_id": piece.get("id", ""),
                    "name": piece.get("name", ""),
                }
                self._calls[piece["index"]] = self._begin(call)
            if piece["arguments"]:
                self._calls[piece["index"]].add(piece["arguments"])
        if event["text"] or "reasoning" in event or "tool_calls" in event:
            self._unplaced_logprobs = []

    def succeed(self, usage: Json) -> None:
        is_cut = self._finish_reason == "length"
        if not (is_cut or self._calls or any(item.type == "message" for item in self._items)):
            self._text_item(_MESSAGE)  # clients look for a message, even if it is empty
        for item in self._items:
            if item.status == "in_progress":
                item.close("incomplete" if is_cut and item is self._items[-1] else "completed")
        self._state["usage"] = ResponseUsage.of(usage, self._reasoning_tokens).model_dump()
        if is_cut:
            self._state["incomplete_details"] = {"reason": "max_output_tokens"}
        self._state["status"] = "incomplete" if is_cut else "completed"
        self._announce(self._state["status"])

    def _note_seam(self, snapshot: Snapshot) -> None:
        if self.offset == snapshot.seam:
            self.seam = self._taken + len(self._steps)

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

    def _text_item(self, fields: Json) -> _Item:
        if not (self._open_text and self._open_text.type == fields["type"]):
            self._open_text = self._begin(fields)
        return self._open_text

    def _begin(self, fields: Json) -> _Item:
        if self._open_text:
            self._open_text.close("completed")
            self._open_text = None
        self._items.append(_Item(fields, self.request_id, len(self._items), self._steps))
        return self._items[-1]

    def _announce(self, change: str) -> None:
        self._steps.append((change, {"response": self.response()}))
