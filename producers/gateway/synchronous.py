"""A synchronous route: it queues one request, and holds its caller until the answer."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from fastapi import Response
from pydantic.alias_generators import to_snake

from busload.errors import Overloaded
from busload.producers.gateway.call import Call
from busload.producers.gateway.http.api import Api
from busload.producers.gateway.http.caller import Caller
from busload.producers.gateway.http.options import QUEUE_HEADERS, read_options
from busload.producers.gateway.http.payloads import json_reply, sized
from busload.producers.gateway.http.sse import EventStream
from busload.producers.submission import Submission
from busload.wire.results import Json, Snapshot

Parser = Callable[[Json], Call]
P = TypeVar("P", bound=Parser)


async def answer(parse: Parser, caller: Caller) -> Response:
    options, timeout = read_options(caller.raw_headers), caller.gateway.request_timeout

    def prepare(fields: Json) -> tuple[Call, Submission]:
        call = parse(fields)
        return call, call.submission(options, timeout)

    call, submission = await caller.parse(prepare)
    caller.request_id = submission.id
    if call.stream:
        return EventStream(_stream(caller, call, submission), caller.wait(timeout))
    try:
        with caller.wait(timeout):
            snapshot = await caller.session.call(submission)
    except BaseException as error:
        if submission.transient and not isinstance(error, Overloaded):
            caller.session.abandon(submission.id)
        raise
    return await sized(len(snapshot.stored or b""), _reply, caller, call, snapshot)


def synchronous(
    api: Api, path: str, handler: Callable[[Parser, Caller], Awaitable[Response]] = answer, **options: Any
) -> Callable[[P], P]:
    """Declare the route of a `Call`, which takes its name and description. `options` are `Api.route`'s."""

    def declare(call: P) -> P:
        defaults: Json = {
            "name": to_snake(call.__name__.removesuffix("Call")),
            "description": call.__doc__,
            "parameters": QUEUE_HEADERS,
        }
        api.route(f"POST {path}", **(defaults | options))(partial(handler, call))
        return call

    return declare


def _reply(caller: Caller, call: Call, snapshot: Snapshot) -> Response:
    result = call.result(snapshot)
    caller.answered_by(result["fingerprint"], result["timing"])
    return json_reply(call.reply(result))


async def _stream(caller: Caller, call: Call, submission: Submission) -> AsyncGenerator[bytes]:
    try:
        await caller.session.submit(submission)
        async with aclosing(caller.session.follow(submission.id)) as snapshots:
            async for snapshot in snapshots:
                if not caller.has_reply_begun:
                    caller.streamed_by(snapshot)
                frames: list[bytes] = []
                try:
                    frames.extend(call.frames(snapshot))
                finally:  # what came before a failure is sent too
                    if frames:
                        yield b"".join(frames)
    finally:
        if submission.transient:
            caller.session.abandon(submission.id)
