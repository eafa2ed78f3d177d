"""POST /v1/responses as an `Endpoint`, for a batch's lines and for the OpenAPI document."""

from dataclasses import asdict

from busload.kinds.generate import GenerateResult
from busload.producers.gateway.http.endpoint import ApiCall, Endpoint
from busload.producers.gateway.responses import schemas
from busload.producers.gateway.responses.bodies import ResponseCall, parse_response
from busload.producers.gateway.responses.output import ResponseWriter
from busload.producers.gateway.responses.stored import ResponseRequest
from busload.wire.results import Event, Json


def _reply(call: ApiCall, result: GenerateResult) -> Json:
    """A batch keeps neither a request nor its events, so the whole answer stands as one event."""
    assert isinstance(call, ResponseCall)
    (answer,) = result._values()
    event = Event(index=0, text=answer.text, token_ids=(), finish_reason=answer.finish_reason)
    event["logprobs"] = answer.logprobs or []
    event["tool_calls"] = [{"index": index, **asdict(made)} for index, made in enumerate(answer.tool_calls)]
    if answer.reasoning:
        event["reasoning"] = answer.reasoning
    note = call.note.model_copy(update={"model": result.model, "background": False, "store": False})
    asked = ResponseRequest(result.id, note, call.body.model_dump(exclude_defaults=True))
    writer = ResponseWriter(result.id, asked.echo())
    writer.add(event)
    writer.succeed(asdict(result.usage))
    return writer.response()


ENDPOINT = Endpoint(
    path="/v1/responses",
    kind="generate",
    name="respond",
    summary="Answer a conversation: whole, as a stream of typed events, or in the background.",
    parse=parse_response,
    reply=_reply,
    body_schema=schemas.response_request,
    reply_schema=schemas.ResponseReply,
)
