"""Batched tasks: one value in and one out, through a function marked with `busload.batched`."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field

from busload.errors import InvalidRequest, ItemError, RequestTooLarge
from busload.wire.bodies import Body, check_nesting
from busload.wire.json_writer import Written, is_large, pieces, write_json
from busload.wire.kind import Kind
from busload.wire.limits import MAX_NESTING, MAX_REQUEST_BYTES, MAX_RESULT_BYTES
from busload.wire.results import Json, Result, not_finite
from busload.wire.tagged import Packer, TooLarge, is_plain, unpack
from busload.wire.text import mend_all


def pack_input(value: Any) -> Any:
    """A Python value as a body's `input`. Raises `InvalidRequest`."""
    try:
        return value if is_plain(value) else Packer(MAX_REQUEST_BYTES).pack(value)
    except TooLarge:
        message = (
            f"input: its bytes and arrays are past the limit of {MAX_REQUEST_BYTES:,} bytes, so split it"
        )
        raise RequestTooLarge(message, param="input") from None
    except RecursionError:
        message = f"input: it is nested more than {MAX_NESTING} levels deep"
        raise RequestTooLarge(message, param="input") from None
    except ValueError as error:
        raise InvalidRequest(f"input: {error}", param="input") from None


def _checked(value: Any) -> Any:
    if not is_plain(value):
        check_nesting(value)
        value = mend_all(value)
        unpack(value)  # so that a bad tag is refused before it is queued
        return value
    try:
        # The quickest way to learn that no string needs mending.
        orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:
        return mend_all(value)
    return value


class TaskBody(Body):
    kind = "task"
    to_shrink_result = "have the task store its output elsewhere, and return where"

    input: Annotated[Any, BeforeValidator(_checked)] = Field(
        None, description="Any JSON value, in which tags may stand for bytes and NumPy arrays."
    )
    encoding_format: Literal["float", "base64"] | None = Field(
        None, description="With `base64`, the output's arrays are written as tags, and not as lists."
    )

    def as_given(self) -> Json:
        """Pydantic would copy the whole input."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def identity(self, fields: Json) -> Json:
        """Without the format, so that the same input is the same request from Python and over HTTP."""
        return {name: value for name, value in fields.items() if name != "encoding_format"}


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
            return _slot(body, value)
        except TooLarge:
            message = f"the output is past the limit of {MAX_RESULT_BYTES // 2**20} MiB"
            raise RequestTooLarge(f"{message}; {body.to_shrink_result}", code="result_too_large") from None
        except (TypeError, ValueError, RuntimeError) as error:  # the last if it is too deep, or changes
            message = f"the task's output cannot be stored as JSON: {error}"
            raise ItemError(message, code="bad_output") from None

    def decode_item(self, slot: Json) -> Any:
        return unpack(slot["output"]) if "tagged" in slot else slot["output"]


def _slot(body: TaskBody, output: Any) -> Json:
    """An output that is plain JSON is stored as it is, even if part of it looks like a tag."""
    try:
        return {"output": _write(body, output, orjson.dumps)}
    except TypeError:
        packer = Packer(MAX_RESULT_BYTES, arrays_as_lists=body.encoding_format != "base64")
    written = _write(body, packer.pack(output), write_json)
    return {"output": written, "tagged": True} if packer.has_tagged else {"output": written}


def _write(body: TaskBody, value: Any, write: Callable[[Any], bytes]) -> orjson.Fragment | Written:
    if not is_large(value):
        return orjson.Fragment(write(value))
    if isinstance(value, str):
        body.check_result_size(len(value))  # before it is copied
    size, written = 0, Written()
    for piece in pieces(value, write):
        size += len(piece)
        if size > MAX_RESULT_BYTES:
            raise TooLarge
        written.pieces.append(piece)
    return written
