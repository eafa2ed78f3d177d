"""The routes under /v1/responses."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

import orjson
from fastapi import Query, Response

from busload.errors import BusloadError
from busload.producers.gateway.http.api import Api
from busload.producers.gateway.http.caller import Caller
from busload.producers.gateway.http.error_forms import describe
from busload.producers.gateway.http.options import QUEUE_HEADERS
from busload.producers.gateway.http.payloads import json_reply
from busload.producers.gateway.http.sse import EventStream, frame
from busload.producers.gateway.responses.bodies import ResponseCall
from busload.producers.gateway.responses.output import ResponseWriter
from busload.producers.gateway.responses.schemas import DeletedResponse, ResponseReply, response_request
from busload.producers.gateway.responses.stored import load_request
from busload.producers.gateway.responses.submit import submit
from busload.wire.cursor import interrupted
from busload.wire.results import Snapshot, decode_item_error

api = Api("Responses")

_EVENTS = "With `stream`: OpenAI's typed events, each with its `sequence_number`."


@api.route(
    "POST /v1/responses",
    body=response_request,
    parameters=QUEUE_HEADERS,
    response_model=ResponseReply,
    events=_EVENTS,
)
async def respond(caller: Caller) -> Response:
    """Answer a conversation: whole, as a stream of typed events, or in the background."""
    call, writer = await submit(caller)
    if call.note.background:
        return _Stream(caller, writer).resumable() if call.stream else json_reply(writer.response())
    if call.stream:
        return _Stream(caller, writer).awaited(call)
    try:
        with caller.wait(caller.gateway.request_timeout):
            _raise_early_failure(call, await caller.session.wait(writer.request_id))
            reply = await _current(caller, writer)
        call.is_kept |= call.note.store
        return reply
    finally:
        if not call.is_kept:
            caller.session.abandon(writer.request_id)


@api.route("GET /v1/responses/{id}", response_model=ResponseReply, events=_EVENTS, errors=[400, 404, 503])
async def retrieve(
    caller: Caller,
    id: str,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1, description="The last `sequence_number` seen.")] = -1,
) -> Response:
    """A stored response as it is now; or with `stream`, its events, from the start or from any point."""
    writer = await _load(caller, id)
    return _Stream(caller, writer, starting_after).resumable() if stream else await _current(caller, writer)


@api.route("POST /v1/responses/{id}/cancel", response_model=ResponseReply, errors=[404, 503])
async def cancel(caller: Caller, id: str) -> Response:
    """Stop a response, and keep what it has written. One that has ended stays as it is."""
    writer = await _load(caller, id)
    await caller.session.cancel(writer.request_id)
    return await _current(caller, writer)


@api.route("DELETE /v1/responses/{id}", errors=[404, 503])
async def delete(caller: Caller, id: str) -> DeletedResponse:
    """Stop a response, and drop it from Redis."""
    writer = await _load(caller, id)
    await caller.session.cancel(writer.request_id)
    await caller.session.forget(writer.request_id)
    return DeletedResponse(id=id, object="response", deleted=True)


async def _load(caller: Caller, response_id: str) -> ResponseWriter:
    stored = await load_request(caller.session, response_id)
    caller.request_id = stored.request_id
    return ResponseWriter(stored.request_id, stored.echo())


async def _current(caller: Caller, writer: ResponseWriter) -> Response:
    """The response, once the writer has had every event so far."""
    snapshot = await writer.catch_up(caller.session)
    caller.answered_by(snapshot.fingerprint, writer.timing)
    return json_reply(writer.response())


def _raise_early_failure(call: ResponseCall, first: Snapshot) -> None:
    with call.renaming_fields():
        if not first.events:
            call.result(first, with_items=False)
        elif error := orjson.loads(first.events[0]).get("error"):
            raise call.item_failure(0, decode_item_error(error))


class _Stream:
    """One reader's place in a response's events."""

    def __init__(self, caller: Caller, writer: ResponseWriter, after: int = -1) -> None:
        self._caller, self._writer = caller, writer
        self._began_after = self._last = after

    def resumable(self) -> EventStream:
        """Of a response that goes on whatever becomes of this reader."""
        return EventStream(self._follow(), self._caller.wait(None, resumable=True), self._error)

    def awaited(self, call: ResponseCall) -> EventStream:
        """Of a response that is dropped if its caller leaves first, as a chat is."""
        wait = self._caller.wait(self._caller.gateway.request_timeout)
        return EventStream(self._follow_own(call), wait, self._error)

    async def _follow(self) -> AsyncGenerator[bytes]:
        async with aclosing(self._caller.session.follow(self._writer.request_id)) as snapshots:
            async for snapshot in snapshots:
                self._caller.answered_by(snapshot.fingerprint)
                yield self._frames(snapshot)

    async def _follow_own(self, call: ResponseCall) -> AsyncGenerator[bytes]:
        """Nothing is sent before the first token, so that an early failure has an HTTP status."""
        try:
            async with aclosing(self._caller.session.follow(self._writer.request_id)) as snapshots:
                async for snapshot in snapshots:
                    if not (snapshot.events or snapshot.final):
                        continue
                    if not self._caller.has_reply_begun:
                        _raise_early_failure(call, snapshot)
                        self._caller.streamed_by(snapshot)
                    frames = self._frames(snapshot)
                    # Before the last event is sent, since a caller may hang up the moment it has that.
                    call.is_kept |= snapshot.final and call.note.store
                    yield frames
        finally:
            if not call.is_kept:
                self._caller.session.abandon(self._writer.request_id)

    def _frames(self, snapshot: Snapshot) -> bytes:
        self._writer.read(snapshot)
        if self._writer.seam is not None and self._writer.seam <= self._began_after:
            raise interrupted(self._writer.request_id)
        events = [event for event in self._writer.take_events() if event["sequence_number"] > self._last]
        if events:
            self._last = events[-1]["sequence_number"]
        return b"".join(frame(event, event["type"]) for event in events)

    def _error(self, error: BusloadError) -> bytes:
        """It ends this reading, and is no event of the response's, so it repeats the last one's number."""
        fields = describe(error)
        return frame(fields | {"type": "error", "sequence_number": self._last, "error": fields}, "error")
