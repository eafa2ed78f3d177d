"""The shapes of the request API's body and replies."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, WithJsonSchema

from busload.kinds import KINDS, MODEL_KINDS
from busload.producers.gateway.call import InputUsage
from busload.producers.gateway.http.error_forms import Error
from busload.producers.gateway.http.schemas import body_schema, object_schema, properties_of
from busload.producers.submission import REQUEST_ID
from busload.wire.bodies import StrictModel
from busload.wire.limits import MAX_EXPIRES_SECONDS
from busload.wire.results import Json, Status, Timing

MAX_WAIT_SECONDS = 600

# `Submission` checks it, in plainer words than a pattern.
_RequestId = Annotated[str, WithJsonSchema({"type": "string", "pattern": f"^{REQUEST_ID.pattern}$"})]


class WaitQuery(BaseModel):
    wait: float = Field(0, ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for its end.")


WAIT_PARAMETER = {"name": "wait", "in": "query", "schema": properties_of(WaitQuery)["wait"]}


class NewRequest(StrictModel):
    kind: str = Field(min_length=1, description="A kind of request, such as `embed`, or a task's name.")
    body: dict[str, Any] = Field(description='As for that kind\'s own route; for a task, {"input": ...}.')
    request_id: _RequestId | None = Field(None, description="The idempotency key, and the id to poll.")
    priority: int | None = Field(None, ge=0, le=9, description="0 goes first, and is the default.")
    expires: float | None = Field(None, gt=0, le=MAX_EXPIRES_SECONDS, description="Seconds to finish in.")


def new_request() -> Json:
    """A form for each kind, and one for a task."""
    bodies = {name: body_schema(kind.body) for name, kind in MODEL_KINDS.items()}
    forms = [_form({"const": name}, body) for name, body in bodies.items()]
    forms.append(_form({"not": {"enum": [*bodies]}}, body_schema(KINDS["task"].body)))
    example = {"kind": "embed", "body": KINDS["embed"].example}
    return {"title": "NewRequest", "anyOf": forms, "examples": [example]}


def _form(kind: Json, body: Json) -> Json:
    fields = properties_of(NewRequest)
    return object_schema(fields | {"kind": fields["kind"] | kind, "body": body}, "kind", "body")


class ItemError(BaseModel):
    code: str
    message: str


class RequestStatus(BaseModel):
    id: str
    status: Status


class ResultUsage(InputUsage):
    completion_tokens: int
    cached_tokens: int


class Result(BaseModel):
    """As a Celery caller gets it."""

    items: list[dict[str, Any]] = Field(
        description="For each item, what its kind gives, such as `embedding`; or its `error`."
    )
    model: str
    fingerprint: str
    usage: ResultUsage
    timing: Timing
    results: list[dict[str, Any]] | None = Field(None, description="The best items, where they are ranked.")


class RequestError(Error):
    items: list[ItemError] | None = Field(None, description="Why each item failed, if they all did.")


class RequestView(RequestStatus):
    result: Result | None = None
    error: RequestError | None = None
