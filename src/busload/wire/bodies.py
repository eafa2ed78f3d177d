"""What every request's body is made of. Python, Celery and HTTP all validate against the same models."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)

from busload.errors import InvalidRequest, RequestTooLarge
from busload.wire.limits import MAX_ITEMS, MAX_NESTING, MAX_RESULT_BYTES, MAX_TEXT_CHARS
from busload.wire.models import ModelInfo
from busload.wire.tenants import DEFAULT_TENANT
from busload.wire.text import mend

# Fields of OpenAI's bodies that say who is asking or how to reply, and cannot change the answer.
HARMLESS_FIELDS = frozenset({"model", "user", "stream", "stream_options", "metadata"})
IGNORED_FIELD = {"description": "Ignored."}  # the JSON schema of such a field

# What an item takes in a stored result, besides its value.
SLOT_BYTES = 64
_BYTES_PER_TOKEN = 4

_CONTAINERS = (dict, list, tuple)


def _text(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if len(value) > MAX_TEXT_CHARS:
        raise RequestTooLarge(f"the text has {len(value):,} characters; the limit is {MAX_TEXT_CHARS:,}")
    return value if value.isascii() else mend(value)


def as_items(value: Any) -> Any:
    """A request's items as a list, given one text or several."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list | tuple):
        raise ValueError(f"expected a string or a list of strings, got {type(value).__name__}")
    if len(value) > MAX_ITEMS:
        raise RequestTooLarge(f"there are {len(value):,} items; the limit is {MAX_ITEMS:,} a request")
    if value and _is_token_ids(value[0]):
        raise InvalidRequest(
            "these are token ids, which belong to another model's tokenizer; send text instead "
            "(in LangChain, pass check_embedding_ctx_length=False)"
        )
    return list(value)


def _is_token_ids(value: Any) -> bool:
    return type(value) is int or (isinstance(value, list) and bool(value) and type(value[0]) is int)


def check_nesting(value: Any) -> None:
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING):
        level = [
            member
            for parent in level
            for member in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(member, _CONTAINERS) and member
        ]
        if not level:
            return
    raise RequestTooLarge(f"it is nested more than {MAX_NESTING} levels deep")


def one_complaint(message: str) -> WrapValidator:
    """For a union or a map, where pydantic's own complaint would name its types or the caller's keys."""

    def validate(value: Any, validated: Callable[[Any], Any]) -> Any:
        try:
            return validated(value)
        except ValidationError:
            raise ValueError(message) from None

    return WrapValidator(validate)


def with_one_unknown(known: Mapping[str, Any], fields: Any) -> Any:
    """One unknown field is enough to refuse, and pydantic would spend a kilobyte on each."""
    if not isinstance(fields, dict) or fields.keys() <= known.keys():
        return fields
    unknown = next(name for name in fields if name not in known)
    return {name: fields[name] for name in (*known, unknown) if name in fields}


def _all_as_none(count: Any) -> Any:
    return None if type(count) is int and count in (0, -1) else count


# How many of the best to keep. Other servers' callers write 0 or -1 for all of them.
TopCount = Annotated[
    Annotated[int, Field(ge=1, le=2**31)] | None,
    BeforeValidator(_all_as_none, json_schema_input_type=Annotated[int, Field(ge=-1, le=2**31)] | None),
]
Truncate = Annotated[
    bool | None,
    Field(description="Cut a text that is too long, rather than fail it. Unset: the worker's --truncate."),
]
TruncationDirection = Annotated[
    Literal["left", "right"] | None,
    Field(description="The end that a long text loses. Unset: the model's own choice."),
]
Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[
    list[Text],
    Field(min_length=1, max_length=MAX_ITEMS),
    BeforeValidator(as_items, json_schema_input_type=str | Annotated[list[str], Field(min_length=1)]),
]


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _one_unknown_field(cls, fields: Any) -> Any:
        return with_one_unknown(cls.__pydantic_fields__, fields)


class Body(StrictModel):
    """What a request asks for, and what that costs. Each kind has a subclass."""

    kind: ClassVar[str]
    items_field: ClassVar[str] = "input"
    result_copies: ClassVar[int] = 1  # how many times its result stands in Redis
    to_shrink_result: ClassVar[str] = "split the request"

    fingerprint: Text | None = Field(None, description="Run on this version of the model, or fail.")

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Raises `InvalidRequest`. A null field takes its default, and an unknown one is refused by name."""
        given = {
            key: value for key, value in fields.items() if value is not None and key not in HARMLESS_FIELDS
        }
        try:
            body: Self = cls.__pydantic_validator__.validate_python(given)  # as `model_validate`, but quicker
        except ValidationError as error:
            raise explain(error) from None
        return body

    def as_given(self) -> dict[str, Any]:
        """Its fields, without those that have their defaults."""
        fields: dict[str, Any] = self.__pydantic_serializer__.to_python(self, exclude_defaults=True)
        return fields

    @classmethod
    def chained(cls, fields: dict[str, Any], parents_result: Any) -> dict[str, Any]:
        """In a Celery chain, the parent's result stands for the items unless they are given."""
        return fields | {cls.items_field: parents_result} if fields.get(cls.items_field) is None else fields

    @classmethod
    def other_fields(cls) -> dict[str, dict[str, Any]]:
        """What `parse` accepts beside the body's own fields, each with its JSON schema."""
        return dict.fromkeys(sorted(HARMLESS_FIELDS), IGNORED_FIELD)

    def start_check(self, tenant: str = DEFAULT_TENANT) -> Future[None] | None:
        """Begin whatever checking is too slow for `parse`. None if there is none to wait for.

        This, or else the future, raises `InvalidRequest`. A `ConfigurationError` means that this process
        cannot do the check. Tenants take turns, and cancelling the future gives up its place in line.
        """
        return None

    @property
    def is_ordered(self) -> bool:
        """Whether the same keys in another order would make another request."""
        return False

    def identity(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Those of `as_given` that tell a repeat from another request."""
        return fields

    @property
    def item_count(self) -> int:
        return 1

    def expected_result_bytes(self, model: ModelInfo) -> int:
        """Roughly what the result will take; admission charges it in advance."""
        return self.item_count * SLOT_BYTES

    def expected_tokens(self, model: ModelInfo, size: int) -> int:
        """Roughly what a body of `size` bytes will take. Its tenant is charged that in advance."""
        return min(math.ceil(size / _BYTES_PER_TOKEN), self.item_count * (model.max_tokens or size))

    def check_result_size(self, size: int) -> None:
        """Raises `RequestTooLarge` if a result of this size, expected or real, is past the limit."""
        if size > MAX_RESULT_BYTES:
            raise RequestTooLarge(
                f"the result would take {math.ceil(size / 2**20):,} MiB, and the limit is "
                f"{MAX_RESULT_BYTES // 2**20}; {self.to_shrink_result}",
                code="result_too_large",
            )

    def bounded(self, model: ModelInfo) -> Self:
        """The body to run: whatever it leaves open is set so that its result stays within the limit."""
        return self


def explain(error: ValidationError) -> InvalidRequest:
    """The first of pydantic's complaints, with its place and without the caller's text."""
    first = error.errors(include_url=False, include_input=False)[0]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
    param = mend(path.lstrip("."))[:100] or None
    cause = first.get("ctx", {}).get("error")
    if first["type"] == "extra_forbidden":
        return InvalidRequest(f"{param} is not supported", code="unsupported_parameter", param=param)
    message = str(cause or first["msg"])
    refusal = cause if isinstance(cause, InvalidRequest) else InvalidRequest(message)
    return type(refusal)(f"{param}: {message}" if param else message, param=param or refusal.param)
