"""The routes under /v1/requests."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated

import orjson
from fastapi import Header, Query, Response
from pydantic import ValidationError

from busload.errors import BusloadError, InvalidRequest, RequestFailed, ResultTimeout
from busload.kinds import KINDS, MODEL_KINDS, AnyKind
from busload.producers.gateway.call import model_of
from busload.producers.gateway.http.api import Api
from busload.producers.gateway.http.caller import Caller
from busload.producers.gateway.http.error_forms import describe
from busload.producers.gateway.http.options import QUEUE_HEADERS, QueueOptions, read_options
from busload.producers.gateway.http.payloads import decode_object, json_reply, parsing_turn, read_body, sized
from busload.producers.gateway.http.sse import EventStream, error_frame, frame
from busload.producers.gateway.http.waits import ShuttingDown
from busload.producers.gateway.request_api.schemas import (
    WAIT_PARAMETER,
    NewRequest,
    RequestStatus,
    RequestView,
    WaitQuery,
    new_request,
)
from busload.producers.session import Session
from busload.producers.submission import Submission
from busload.wire.bodies import explain
from busload.wire.results import Json, Offset, Snapshot, without_timing

api = Api("Requests")

# Past a stream's seam, a number alone could stand for either of two events, so the id says which.
_EVENT_ID = r"^[0-9]{1,10}(-[0-9a-f]{8}|-done)?$"


@api.route(
    "POST /v1/requests",
    body=new_request,
    parameters=[WAIT_PARAMETER, *QUEUE_HEADERS],
    status_code=202,
    response_model=RequestStatus,
    responses={200: {"model": RequestView, "description": "It ended within `wait`."}},
    errors=[400, 404, 409, 413, 429, 503],
)
async def submit(caller: Caller) -> Response:
    """Queue a request, and with `?wait=`, wait for its end. The same id and body again queue nothing."""
    wait = _wait_of(caller)
    request_id, is_new = await _queue(caller)
    snapshot = await _read(caller, request_id, wait) if wait or not is_new else None
    if wait and snapshot and snapshot.final:
        reply = _reply_with(caller, snapshot)
    else:
        reply = json_reply({"id": request_id, "status": snapshot.status if snapshot else "queued"}, 202)
    reply.headers["location"] = f"/v1/requests/{request_id}"
    return reply


@api.route("GET /v1/requests/{id}", response_model=RequestView, errors=[400, 404, 503])
async def poll(caller: Caller, id: str, query: Annotated[WaitQuery, Query()]) -> Response:
    """A request's status, and once it is final, its result or error."""
    snapshot = await _read(caller, id, query.wait)
    caller.request_id = id
    return _reply_with(caller, snapshot)


@api.route(
    "GET /v1/requests/{id}/events",
    response_class=Response,
    events="`status`, `chunk` and `done` events; or `error`, if the subscription itself is cut short.",
    responses={204: {"description": "`Last-Event-ID` is that of the last event."}},
    errors=[400, 404, 503],
)
async def subscribe(
    caller: Caller,
    id: str,
    last_event_id: Annotated[str, Header(pattern=_EVENT_ID, description="Send only what follows.")] = "0",
) -> Response:
    """A `status` event, a `chunk` for each step of a generation, and at last `done`."""
    number, _, checksum = last_event_id.partition("-")
    has_had_done = await _is_done(caller.session, id, int(number)) or checksum == "done"
    caller.request_id = id
    if has_had_done:
        return Response(status_code=204)  # this stops an EventSource reconnecting
    seen = Offset(int(number), int(checksum, 16)) if checksum else int(number)
    frames = _frames(caller.session, id, seen)
    return EventStream(frames, caller.wait(None, resumable=True), partial(error_frame, event="error"))


@api.route("DELETE /v1/requests/{id}", errors=[404, 503])
async def cancel(caller: Caller, id: str) -> RequestStatus:
    """Cancel a request, queued or running. One that has ended keeps its status, and loses its result."""
    if (status := await caller.session.cancel(id)) != "cancelled":
        await caller.session.forget(id)
    caller.request_id = id
    return RequestStatus(id=id, status=status)


def _wait_of(caller: Caller) -> float:
    if not caller.scope["query_string"]:
        return 0
    try:
        return WaitQuery.model_validate(caller.query_params).wait
    except ValidationError as error:
        raise explain(error) from None


async def _queue(caller: Caller) -> tuple[str, bool]:
    """The request's id, and whether it is new. Its body, which may be large, is not kept for a wait."""
    session, options = caller.session, read_options(caller.raw_headers)
    raw = await read_body(caller)
    async with parsing_turn(raw):
        new = await sized(len(raw), _new_request, raw, options)
        submission = await sized(len(raw), _submission, await _kind_named(session, new.kind), new, options)
    caller.request_id = submission.id
    return submission.id, await session.submit(submission)


async def _read(caller: Caller, request_id: str, wait: float) -> Snapshot:
    """A request at its end, or as it is after `wait` seconds."""
    if wait:
        with suppress(ResultTimeout, ShuttingDown), caller.wait(wait, resumable=True):
            return await caller.session.wait(request_id)
    return await caller.session.read(request_id)


def _reply_with(caller: Caller, snapshot: Snapshot) -> Response:
    view = _view(snapshot)
    if result := view.get("result"):
        caller.answered_by(result["fingerprint"], result["timing"])
    return json_reply(view)


def _new_request(raw: bytes, options: QueueOptions) -> NewRequest:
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
    if kind is None or (kind.since > 1 and (await session.catalog()).get("task", name)):
        return KINDS["task"]
    return kind


def _submission(kind: AnyKind, new: NewRequest, options: QueueOptions) -> Submission:
    return Submission(
        kind.body.parse(new.body),
        model=model_of(new.body) if kind.name in MODEL_KINDS else new.kind,
        request_id=options.request_id if new.request_id is None else new.request_id,
        priority=options.priority if new.priority is None else new.priority,
        expires=new.expires,
        headers=options.trace,
    )


def _view(snapshot: Snapshot) -> Json:
    """A `RequestView`."""
    view: Json = {"id": snapshot.id, "status": snapshot.status}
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
    """Chunks are numbered from 1, and `done` takes the number after the last. An id leads its frame."""
    status = None
    async with aclosing(session.follow(request_id, seen)) as snapshots:
        async for snapshot in snapshots:
            frames = []
            catching_up = snapshot.look_again_in == 0  # such a page says "running" even of a final request
            if not (snapshot.final or catching_up) and snapshot.status != status:
                status = snapshot.status
                frames.append(frame(_view(snapshot), "status"))
            for offset, event in zip(snapshot.offsets, snapshot.events, strict=True):
                suffix = b"-%08x" % offset.checksum if isinstance(offset, Offset) else b""
                chunk = orjson.Fragment(without_timing(event) if offset == 1 else event)
                frames += b"id: %d%b\n" % (offset, suffix), frame(chunk, "chunk")
            seen += len(snapshot.events)
            if snapshot.final:
                suffix = b"" if snapshot.is_before_seam(seen + 1) else b"-done"
                frames += b"id: %d%b\n" % (seen + 1, suffix), frame(_view(snapshot), "done")
            yield b"".join(frames)
