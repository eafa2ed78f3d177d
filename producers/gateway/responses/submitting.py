"""From a call of POST /v1/responses to a queued request."""

from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

import orjson
from fastapi import Request

from busload.errors import InvalidRequest, Overloaded, UnknownModel, UnknownRequest
from busload.kinds.generate import Generate
from busload.producers.gateway.http.guard import REQUEST_ID, session_of, tag
from busload.producers.gateway.http.options import QueueingHeaders, read_options
from busload.producers.gateway.http.payloads import decode_object, parsing_turn, read_body, sized
from busload.producers.gateway.openai.replies import assistant_message
from busload.producers.gateway.responses.bodies import ResponseCall, parse_response
from busload.producers.gateway.responses.output import ResponseWriter
from busload.producers.gateway.responses.references import resolve_references
from busload.producers.gateway.responses.stored import ID_PREFIX, Note, ResponseRequest, loaded
from busload.producers.session import Session
from busload.producers.submission import Submission
from busload.wire.results import Json


class NewResponse(NamedTuple):
    call: ResponseCall
    writer: ResponseWriter
    is_ours: bool  # we made up its id, so nobody will come back for it unless we deliver that


async def submit(request: Request, timeout: float) -> NewResponse:
    session = session_of(request)
    raw = await read_body(request)
    options = read_options(request)
    is_ours = options.request_id is None
    async with AsyncExitStack() as until_queued:
        async with parsing_turn(raw):
            fields = await sized(len(raw), decode_object, raw)
            earlier, size = await _conversation(session, fields.get("previous_response_id"), until_queued)
            size = len(raw) + await resolve_references(session, fields.get("input"), size, until_queued)
            call = await sized(size, parse_response, fields, earlier)
            del fields
            # The first event names the model, so its default is settled here.
            with suppress(UnknownModel):  # `submit` raises that too, unless this is a repeat
                call.note.model = (await session.model(call.body.kind, call.model)).name
            submission, writer = await sized(size, _prepare, call, options, timeout)
        tag(request, REQUEST_ID, submission.id)
        try:
            with call.callers_names():
                is_new = await session.submit(submission)
        except BaseException as error:
            if is_ours and not isinstance(error, Overloaded):
                session.abandon(submission.id)
            raise
    if call.note.store and not is_new:  # a repeat must show the first call's time and metadata
        async with loaded(session, ID_PREFIX + submission.id) as first:
            writer = ResponseWriter(submission.id, first.echo())
    elif not is_new:  # and its model, which an alias or the default may no longer name
        call.note.model = (await session.read(submission.id)).model
        writer = _writer(submission, call.note)
    return NewResponse(call, writer, is_ours)


def _prepare(
    call: ResponseCall, options: QueueingHeaders, timeout: float
) -> tuple[Submission, ResponseWriter]:
    note = call.note
    submission = Submission(
        call.body,
        model=call.model,
        request_id=options.request_id,
        priority=options.priority,
        expires=None if note.background else options.deadline(timeout),
        headers=options.trace,
        transient=options.request_id is None and not note.store,
        note=note.model_dump_json() if note.store else "",
    )
    submission.model = note.model or call.model  # its repeats are still known by the name that was used
    return submission, _writer(submission, note)


def _writer(submission: Submission, note: Note) -> ResponseWriter:
    asked = ResponseRequest(submission.id, note, orjson.loads(submission.kwargs))
    return ResponseWriter(submission.id, asked.echo())


async def _conversation(session: Session, response_id: object, use: AsyncExitStack) -> tuple[list[Json], int]:
    """An earlier response's messages and then its answer, with their size; held until `use` ends."""
    if not (response_id and isinstance(response_id, str)):
        return [], 0
    try:
        previous = await use.enter_async_context(loaded(session, response_id))
        snapshot = await session.read(previous.request_id)
        if snapshot.status != "succeeded":
            message = f"the previous response is {snapshot.status}, so it has no answer to go on from"
            raise InvalidRequest(message, param="previous_response_id")
        (answer,) = Generate().decode(snapshot)._values()
    except UnknownRequest as error:
        code = "previous_response_not_found"  # as at OpenAI
        raise InvalidRequest(error.message, code=code, param="previous_response_id") from None
    return [*previous.conversation, assistant_message(answer)], previous.size + len(answer.text)
