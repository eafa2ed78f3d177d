"""From a call of POST /v1/responses to a queued request."""

from contextlib import suppress

import orjson

from busload.errors import InvalidRequest, Overloaded, UnknownModel, UnknownRequest
from busload.producers.gateway.http.caller import Caller
from busload.producers.gateway.http.options import QueueOptions, read_options
from busload.producers.gateway.http.payloads import decode_object, parsing_turn, read_body, sized
from busload.producers.gateway.openai.completions import assistant_message
from busload.producers.gateway.responses.bodies import ResponseCall
from busload.producers.gateway.responses.output import ResponseWriter
from busload.producers.gateway.responses.references import resolve_references
from busload.producers.gateway.responses.stored import ID_PREFIX, Note, ResponseRequest, load_request
from busload.producers.session import Session
from busload.producers.submission import Submission
from busload.wire.results import Json


async def submit(caller: Caller) -> tuple[ResponseCall, ResponseWriter]:
    session, options = caller.session, read_options(caller.raw_headers)
    raw = await read_body(caller)
    async with parsing_turn(raw):
        fields = await sized(len(raw), decode_object, raw)
        earlier, size = await _conversation(session, fields.get("previous_response_id"))
        size = len(raw) + await resolve_references(session, fields.get("input"), size)
        call = await sized(size, ResponseCall, fields, earlier)
        del fields
        call.is_kept = options.request_id is not None
        # The first event names the model, so its default is settled here.
        with suppress(UnknownModel):  # `submit` raises that too, unless this is a repeat
            call.note.model = (await session.model(call.body.kind, call.model)).name
        submission, writer = await sized(size, _prepare, call, options, caller.gateway.request_timeout)
    caller.request_id = submission.id
    try:
        with call.renaming_fields():
            is_new = await session.submit(submission)
    except BaseException as error:
        if not (call.is_kept or isinstance(error, Overloaded)):
            session.abandon(submission.id)
        raise
    if call.note.store and not is_new:  # a repeat must show the first call's time and metadata
        first = await load_request(session, ID_PREFIX + submission.id)
        writer = ResponseWriter(submission.id, first.echo())
    elif not is_new:  # and its model, which an alias or the default may no longer name
        call.note.model = (await session.read(submission.id)).model
        writer = _writer(submission, call.note)
    return call, writer


def _prepare(call: ResponseCall, options: QueueOptions, timeout: float) -> tuple[Submission, ResponseWriter]:
    note = call.note
    kept_note = note.model_dump_json() if note.store else ""
    submission = call.submission(options, None if note.background else timeout, kept_note)
    submission.model = note.model or call.model  # its repeats are still known by the name that was used
    return submission, _writer(submission, note)


def _writer(submission: Submission, note: Note) -> ResponseWriter:
    asked = ResponseRequest(submission.id, note, orjson.loads(submission.kwargs))
    return ResponseWriter(submission.id, asked.echo())


async def _conversation(session: Session, response_id: object) -> tuple[list[Json], int]:
    """An earlier response's messages and then its answer, with their size."""
    if not (response_id and isinstance(response_id, str)):
        return [], 0
    try:
        previous = await load_request(session, response_id)
        snapshot = await session.read(previous.request_id)
        if snapshot.status != "succeeded":
            message = f"the previous response is {snapshot.status}, so it has no answer to go on from"
            raise InvalidRequest(message, param="previous_response_id")
        (answer,) = snapshot.result()["items"]
    except UnknownRequest as error:
        code = "previous_response_not_found"  # as at OpenAI
        raise InvalidRequest(error.message, code=code, param="previous_response_id") from None
    return [*previous.conversation, assistant_message(answer)], previous.size + len(answer["text"])
