"""The routes under /v1/responses."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

import orjson
from fastapi import APIRouter, Query, Request, Response

from busload.errors import BusloadError
from busload.producers.gateway.http.errors import describe
from busload.producers.gateway.http.guard import FINGERPRINT, REQUEST_ID, session_of, tag, tag_timing
from busload.producers.gateway.http.payloads import (
    encode,
    json_reply,
)
from busload.producers.gateway.http.sse import EventStream, frame
from busload.producers.gateway.http.waits import Waits
from busload.producers.gateway.responses.endpoint import ENDPOINT
from busload.producers.gateway.responses.output import ResponseWriter
from busload.producers.gateway.responses.stored import loaded
from busload.producers.gateway.responses.submitting import NewResponse, submit
from busload.wire.cursor import interrupted
from busload.wire.results import Json, Snapshot, decode_item_error


def router(waits: Waits, timeout: float) -> APIRouter:
    routes = APIRouter(tags=["Responses"])

    @routes.post(ENDPOINT.path, name=ENDPOINT.name, description=ENDPOINT.summary)
    async def create(request: Request) -> Response:
        new = await submit(request, timeout)
        if new.call.note.background:
            return follow(request, new.writer, -1) if new.call.stream else json_reply(new.writer.response())
        attended = _AttendedResponse(request, new)
        wait = waits.wait(request.receive, timeout)
        if new.call.stream:
            frames = _Frames(-1)
            return EventStream(attended.stream(frames), wait, error_frame=frames.error)
        with wait:
            return json_reply(await attended.answer())

    @routes.get("/v1/responses/{id}")
    async def retrieve(
        request: Request,
        id: str,
        stream: bool = False,
        starting_after: Annotated[int, Query(ge=-1, description="The last `sequence_number` seen.")] = -1,
    ) -> Response:
        """A stored response as it is now; or with `stream`, its events, from the start or from any point."""
        writer = await load(request, id)
        if stream:
            return follow(request, writer, starting_after)
        return json_reply(await _current(request, writer))

    @routes.post("/v1/responses/{id}/cancel")
    async def cancel(request: Request, id: str) -> Response:
        """Stop a response, and keep what it has written. One that has ended stays as it is."""
        writer = await load(request, id)
        await session_of(request).cancel(writer.request_id)
        return json_reply(await _current(request, writer))

    @routes.delete("/v1/responses/{id}")
    async def delete(request: Request, id: str) -> Response:
        """Stop a response, and drop it from Redis."""
        writer = await load(request, id)
        session = session_of(request)
        await session.cancel(writer.request_id)
        await session.forget(writer.request_id)
        return json_reply({"id": id, "object": "response", "deleted": True})

    async def load(request: Request, response_id: str) -> ResponseWriter:
        async with loaded(session_of(request), response_id) as stored:
            writer = ResponseWriter(stored.request_id, stored.echo())
        tag(request, REQUEST_ID, writer.request_id)
        return writer

    def follow(request: Request, writer: ResponseWriter, after: int) -> Response:
        frames = _Frames(after)
        wait = waits.wait(request.receive, None, resumable=True)
        return EventStream(_followed(request, writer, frames), wait, error_frame=frames.error)

    return routes


class _Frames:
    """One reader's place in a response's stream."""

    def __init__(self, after: int) -> None:
        self._began_after = self._last = after

    def take(self, writer: ResponseWriter) -> bytes:
        if writer.seam is not None and writer.seam <= self._began_after:
            raise interrupted(writer.request_id)
        events = [event for event in writer.take_events() if event["sequence_number"] > self._last]
        if events:
            self._last = events[-1]["sequence_number"]
        return b"".join(frame(encode(event), event["type"].encode()) for event in events)

    def error(self, error: BusloadError) -> bytes:
        """It ends this reading, and is no event of the response's, so it repeats the last one's number."""
        fields = describe(error)
        event = fields | {"type": "error", "sequence_number": self._last, "error": fields}
        return frame(encode(event), b"error")


class _AttendedResponse:
    """A response whose caller waits for it. It is dropped if that caller leaves first, as a chat is."""

    def __init__(self, request: Request, new: NewResponse) -> None:
        self._request = request
        self._session = session_of(request)
        self._call = new.call
        self._writer = new.writer
        self._id = new.writer.request_id
        self._is_kept = not new.is_ours

    async def answer(self) -> Json:
        try:
            self._check(await self._session.wait(self._id, endure=False))
            response = await _current(self._request, self._writer)
            self._is_kept |= self._call.note.store
            return response
        finally:
            self._leave()

    async def stream(self, frames: _Frames) -> AsyncGenerator[bytes]:
        """Nothing is sent before the first token, so that an early failure has an HTTP status."""
        try:
            async with aclosing(self._session.follow(self._id)) as snapshots:
                async for snapshot in snapshots:
                    if not (snapshot.events or snapshot.final):
                        continue
                    if self._writer.offset == 0:
                        self._check(snapshot)
                        tag_timing(self._request, snapshot.timing_of_first_event())
                    _read(self._request, self._writer, snapshot)
                    # Before the last event is sent, since a caller may hang up the moment it has that.
                    self._is_kept |= snapshot.final and self._call.note.store
                    yield frames.take(self._writer)
        finally:
            self._leave()

    def _check(self, snapshot: Snapshot) -> None:
        """Raise the failure that this snapshot begins with, if any."""
        with self._call.callers_names():
            if not snapshot.events:
                self._call.usage(snapshot)
            elif error := orjson.loads(snapshot.events[0]).get("error"):
                raise self._call.item_failure(0, decode_item_error(error))

    def _leave(self) -> None:
        if not self._is_kept:
            self._session.abandon(self._id)


def _read(request: Request, writer: ResponseWriter, snapshot: Snapshot) -> None:
    """Which version answers is known only from its first event on."""
    tag(request, FINGERPRINT, snapshot.fingerprint)
    writer.read(snapshot)


async def _current(request: Request, writer: ResponseWriter) -> Json:
    """The response, once the writer has had every event so far."""
    snapshot = await writer.catch_up(session_of(request))
    tag(request, FINGERPRINT, snapshot.fingerprint)
    tag_timing(request, writer.timing)
    return writer.response()


async def _followed(request: Request, writer: ResponseWriter, frames: _Frames) -> AsyncGenerator[bytes]:
    async with aclosing(session_of(request).follow(writer.request_id)) as snapshots:
        async for snapshot in snapshots:
            _read(request, writer, snapshot)
            yield frames.take(writer)
