"""Batched tasks: one JSON value in and one out, through a function marked with `busload.batched`."""

import math
from typing import Annotated, Any

import orjson
from pydantic import BeforeValidator

from busload.errors import ItemError, RequestTooLarge
from busload.wire.bodies import Body, check_nesting
from busload.wire.json_writer import Written, is_large, pieces, write_json
from busload.wire.kind import Kind
from busload.wire.limits import MAX_RESULT_BYTES
from busload.wire.results import Json, Result, not_finite
from busload.wire.text import mend_all


def _json(value: Any) -> Any:
    check_nesting(value)
    try:
        # The quickest way to learn that no string needs mending.
        orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:
        return mend_all(value)
    return value


def _encode_output(body: Body, value: Any) -> orjson.Fragment | Written:
    if not is_large(value):
        return orjson.Fragment(write_json(value))
    if isinstance(value, str):
        body.check_result_size(len(value))  # before it is copied
    size, written = 0, Written()
    for piece in pieces(value):
        size += len(piece)
        if size > MAX_RESULT_BYTES:
            message = f"the output is past the limit of {MAX_RESULT_BYTES // 2**20} MiB"
            raise RequestTooLarge(f"{message}; {body.to_shrink_result}", code="result_too_large")
        written.pieces.append(piece)
    return written


class TaskBody(Body):
    kind = "task"
    to_shrink_result = "have the task store its output elsewhere, and return where"

    input: Annotated[Any, BeforeValidator(_json)] = None


class TaskResult(Result[Any]):
    @property
    def output(self) -> Any:
        return self._values()[0]


class Task(Kind[TaskBody, TaskResult]):
    body = TaskBody
    result = TaskResult
    item = object
    summary = "Give one input to a batched task."
    serves = "batched function"
    example = {"input": "kettle"}
    engine = "busload.workers.engines.task:TaskEngine"
    since = 1
    unbounded = True

    def encode_item(self, body: TaskBody, value: Any, tokens: int, truncated: bool | None) -> Json:
        if isinstance(value, float) and not math.isfinite(value):
            raise not_finite()
        try:
            return {"output": _encode_output(body, value)}
        except (TypeError, RuntimeError) as error:  # the latter if it is too deep, or changes meanwhile
            message = f"the task's output cannot be stored as JSON: {error}"
            raise ItemError(message, code="bad_output") from None

    def decode_item(self, slot: Json) -> Any:
        return slot["output"]
