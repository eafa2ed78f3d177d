"""The routes under /v1/requests."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import ValidationError

from busload.errors import BusloadError, InvalidRequest, RequestFailed, ResultTimeout
from busload.kinds import KINDS, MODEL_KINDS, AnyKind
from busload.producers.gateway.http.endpoint import model_of
from busload.producers.gateway.http.errors import describe
from busload.producers.gateway.http.guard import FINGERPRINT, REQUEST_ID, session_of, tag, tag_timing
from busload.producers.gateway.http.options import QueueingHeaders, read_options
from busload.producers.gateway.http.payloads import (
    decode_object,
    encode,
    json_reply,
    parsing_turn,
    read_body,
    sized,
)
from busload.producers.gateway.http.sse import EventStream, error_frame, frame
from busload.producers.gateway.http.waits import ShuttingDown, Waits
from busload.producers.gateway.request_api.schemas import NewRequest
from busload.producers.session import Session
from busload.producers.submission import Submission
from busload.wire.bodies import explain
from busload.wire.results import Offset, Snapshot, decode_timing, without_timing

MAX_WAIT_SECONDS = 600
# Past a stream's seam, a number alone could stand for either of two events, so the id says which.
_EVENT_ID = r"^[0-9]{1,10}(-[0-9a-f]{8}|-done)?$"


def router(waits: Waits) -> APIRouter:
    routes = APIRouter(tags=["Requests"])

    @routes.post("/v1/requests", status_code=202)
    async def submit(request: Request) -> Response:
        """Queue a request. Sending the same id and body again queues nothing."""
        session = session_of(request)
        raw = await read_body(request)
        options = read_options(request)
        async with parsing_turn(raw):
            new = await sized(len(raw), _new_request, raw, options)
            kind = await _kind_named(session, new.kind)
            submission = await sized(len(raw), _submission, kind, new, options)
        tag(request, REQUEST_ID, submission.id)
        status = "queued" if await session.submit(submission) else (await session.read(submission.id)).status
        reply = json_reply({"id": submission.id, "status": status}, 202)
        reply.headers["location"] = f"/v1/requests/{submission.id}"
        return reply

    @routes.get("/v1/requests/{id}")
    async def poll(
        request: Request,
        id: str,
        wait: Annotated[
            float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for its end.")
        ] = 0,
    ) -> Response:
        """A request's status, and once it is final, its result or error."""
        session = session_of(request)
        snapshot = None
        if wait:
            with suppress(ResultTimeout, ShuttingDown), waits.wait(request.receive, wait, resumable=True):
                snapshot = await session.wait(id, endure=False)
        view = _view(snapshot or await session.read(id))
        tag(request, REQUEST_ID, id)
        if result := view.get("result"):
            tag(request, FINGERPRINT, result["fingerprint"])
            tag_timing(request, decode_timing(result["timing"]))
        return json_reply(view)

    @routes.get("/v1/requests/{id}/events")
    async def subscribe(
        request: Request,
        id: str,
        last_event_id: Annotated[str, Header(pattern=_EVENT_ID, description="Send only what follows.")] = "0",
    ) -> Response:
        """A `status` event, a `chunk` for each step of a generation, and at last `done`."""
        session = session_of(request)
        number, _, proof = last_event_id.partition("-")
        has_had_done = await _is_done(session, id, int(number)) or proof == "done"
        tag(request, REQUEST_ID, id)
        if has_had_done:
            return Response(status_code=204)  # this stops an EventSource reconnecting
        seen = Offset(int(number), int(proof, 16)) if proof else int(number)
        wait = waits.wait(request.receive, None, resumable=True)
        return EventStream(_frames(session, id, seen), wait, error_frame=partial(error_frame, event=b"error"))

    @routes.delete("/v1/requests/{id}")
    async def cancel(request: Request, id: str) -> Response:
        """Cancel a request, queued or running. One that has ended keeps its status, and loses its result."""
        session = session_of(request)
        if (status := await session.cancel(id)) != "cancelled":
            await session.forget(id)
        tag(request, REQUEST_ID, id)
        return json_reply({"id": id, "status": status})

    return routes


def _new_request(raw: bytes, options: QueueingHeaders) -> NewRequest:
    try:
        new = NewRequest.model_validate(decode_object(raw))
    except ValidationError as error:
        raise explain(error) from None
    if new.request_id is not None and options.request_id not in (None, new.request_id):
        raise InvalidRequest("request_id and Idempotency-Key differ; send only one", param="request_id")
    return new


async def _kind_named(session: Session, name: str) -> AnyKind:
    """Any name but a kind's is a task's. A task also keeps a name that a later kind has taken."""
    kind = MODEL_KINDS.get(name)
    if kind is None or (kind.since > 1 and (await session.registry()).get("task", name)):
        return KINDS["task"]
    return kind


def _submission(kind: AnyKind, new: NewRequest, options: QueueingHeaders) -> Submission:
    body = kind.body.parse(new.body)
    model = model_of(new.body)
    return Submission(
        body,
        model=model if kind.name in MODEL_KINDS else new.kind,
        request_id=options.request_id if new.request_id is None else new.request_id,
        priority=options.priority if new.priority is None else new.priority,
        expires=new.expires,
        headers=options.trace,
    )


def _view(snapshot: Snapshot) -> dict[str, Any]:
    view: dict[str, Any] = {"id": snapshot.id, "status": snapshot.status}
    if snapshot.final:
        try:
            view["result"] = snapshot.result_with_raw_items()
        except BusloadError as error:
            view["error"] = describe(error)
            if isinstance(error, RequestFailed) and error.items:
                view["error"]["items"] = [item.as_dict() for item in error.items]
    return view


async def _is_done(session: Session, request_id: str, number: int) -> bool:
    """Whether `done` has this number. Raises `UnknownRequest`."""
    offset = max(0, number - 2)
    snapshot = await session.read(request_id, offset)
    is_last = number == offset + len(snapshot.events) + 1 or (number > 0 and not snapshot.stored)
    return snapshot.final and is_last and snapshot.is_before_seam(number)


async def _frames(session: Session, request_id: str, seen: int) -> AsyncGenerator[bytes]:
    """Chunks are numbered from 1, and `done` takes the number after the last."""
    status = None
    async with aclosing(session.follow(request_id, seen)) as snapshots:
        async for snapshot in snapshots:
            frames = []
            catching_up = snapshot.look_again_in == 0  # such a page says "running" even of a final request
            if not (snapshot.final or catching_up) and snapshot.status != status:
                status = snapshot.status
                frames.append(frame(encode(_view(snapshot)), b"status"))
            for offset, event in zip(snapshot.offsets, snapshot.events, strict=True):
                proof = b"-%08x" % offset.checksum if isinstance(offset, Offset) else b""
                frames.append(b"id: %d%b\n" % (offset, proof))
                frames.append(frame(without_timing(event) if offset == 1 else event, b"chunk"))
            seen += len(snapshot.events)
            if snapshot.final:
                proof = b"" if snapshot.is_before_seam(seen + 1) else b"-done"
                frames += b"id: %d%b\n" % (seen + 1, proof), frame(encode(_view(snapshot)), b"done")
            yield b"".join(frames)
