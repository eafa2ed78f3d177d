"""A synchronous call: queue one request, and hold its caller until the answer."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from functools import partial

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from busload.errors import BusloadError, Overloaded
from busload.producers.gateway.endpoints import SYNCHRONOUS
from busload.producers.gateway.http import errors
from busload.producers.gateway.http.endpoint import ApiCall, Endpoint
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
from busload.producers.gateway.http.sse import EventStream, frame
from busload.producers.gateway.http.waits import Waits
from busload.producers.gateway.openai.replies import Chunker
from busload.producers.submission import Submission
from busload.wire.results import Snapshot


class SyncCalls:
    """Answers the routes that run a model.

    A request under an id that we made up lives only as long as its call. One under an Idempotency-Key
    outlives a hang-up, up to the timeout, and keeps its result: the caller has said that it may be back.
    """

    def __init__(self, waits: Waits, timeout: float) -> None:
        self._waits, self._timeout = waits, timeout

    def router(self) -> APIRouter:
        routes = APIRouter(tags=["Inference"])
        for endpoint in SYNCHRONOUS:
            answer = partial(self.answer, endpoint)
            routes.post(endpoint.path, name=endpoint.name, description=endpoint.summary)(answer)
        return routes

    async def answer(self, endpoint: Endpoint, request: Request) -> Response:
        session = session_of(request)
        raw = await read_body(request)
        options = read_options(request)
        async with parsing_turn(raw):
            call, submission = await sized(len(raw), self._prepare, endpoint, raw, options)
        del raw  # the wait may be long
        tag(request, REQUEST_ID, submission.id)
        ours = options.request_id is None
        wait = self._waits.wait(request.receive, self._timeout)
        if call.stream:
            return EventStream(self._stream(request, call, submission, ours), wait)
        try:
            with wait:
                snapshot = await session.call_for_http(submission)
        except BaseException as error:
            if ours and not isinstance(error, Overloaded):
                session.abandon(submission.id)
            raise
        return await sized(len(snapshot.stored or b""), _reply, request, endpoint, call, snapshot)

    def _prepare(
        self, endpoint: Endpoint, raw: bytes, options: QueueingHeaders
    ) -> tuple[ApiCall, Submission]:
        call = endpoint.parse(decode_object(raw))
        return call, Submission(
            call.body,
            model=call.model,
            request_id=options.request_id,
            priority=max(options.priority, call.priority),
            expires=options.deadline(self._timeout),
            headers=options.trace,
            transient=options.request_id is None,
        )

    async def _stream(
        self, request: Request, call: ApiCall, submission: Submission, ours: bool
    ) -> AsyncGenerator[bytes]:
        session = session_of(request)
        chunker = None
        try:
            await session.submit(submission)
            async with aclosing(session.follow(submission.id)) as snapshots:
                async for snapshot in snapshots:
                    if not (snapshot.events or snapshot.final):
                        continue
                    if chunker is None:
                        tag(request, FINGERPRINT, snapshot.fingerprint)
                        tag_timing(request, snapshot.timing_of_first_event())
                        chunker = Chunker(call, submission.id, snapshot.model, snapshot.fingerprint)
                    frames, failure = _frames(call, chunker, snapshot)
                    if frames:
                        yield frames
                    if failure:
                        raise failure
        finally:
            if ours:
                session.abandon(submission.id)


class Shortcut:
    """Takes a call straight through the guard to its route, and leaves all else to the app.

    FastAPI's middleware, router and dependency solver cost as much as queueing a request does. These routes
    take only the request, so they need none of that; they stay in the router for OpenAPI, and for its 405.
    """

    def __init__(
        self, app: ASGIApp, routers: Iterable[APIRouter], guard: Callable[[ASGIApp], ASGIApp]
    ) -> None:
        self._app = app
        self._direct = guard(self._answer)
        self._routes = {
            route.path: route
            for router in routers
            for route in router.routes
            if isinstance(route, APIRoute) and "POST" in (route.methods or ())
        }

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        is_direct = scope.get("method") == "POST" and scope["path"] in self._routes
        return (self._direct if is_direct else self._app)(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["route"] = self._routes[scope["path"]]
        request = Request(scope, receive)
        try:
            reply = await route.endpoint(request)
            await reply(scope, receive, send)
        except errors.HANDLED as error:
            reply = await errors.handle(request, error)
            await reply(scope, receive, send)


def _reply(request: Request, endpoint: Endpoint, call: ApiCall, snapshot: Snapshot) -> Response:
    result = call.result(snapshot)
    tag(request, FINGERPRINT, result.fingerprint)
    tag_timing(request, result.timing)
    return json_reply(endpoint.reply(call, result))


def _frames(call: ApiCall, chunker: Chunker, snapshot: Snapshot) -> tuple[bytes, BusloadError | None]:
    """What to send, in one write, and the error that follows it, if any."""
    frames: list[bytes] = []
    try:
        for event in snapshot.events:
            frames += [frame(encode(chunk)) for chunk in chunker.chunks(orjson.loads(event))]
        if snapshot.final:
            usage = call.usage(snapshot)
            if call.include_usage:
                frames.append(frame(encode(chunker.usage(usage))))
            frames.append(frame(b"[DONE]"))
    except BusloadError as failure:
        return b"".join(frames), failure
    return b"".join(frames), None
