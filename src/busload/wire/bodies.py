"""What a request asks for. Python, Celery and HTTP all validate against these models."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from busload.errors import InvalidRequest, RequestTooLarge
from busload.wire.limits import MAX_ITEMS, MAX_NESTING, MAX_TEXT_CHARS
from busload.wire.models import Kind, ModelInfo
from busload.wire.text import mend, mend_all

# Fields of OpenAI's bodies that say who is asking or how to reply, and cannot change the answer.
HARMLESS_FIELDS = frozenset({"model", "user", "stream", "stream_options", "metadata"})

_SLOT_BYTES = 64
_STREAMED_TOKEN_BYTES = 64
_LOGPROB_BYTES = 128
_USUAL_ANSWER_TOKENS = 1024


def _text(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if len(value) > MAX_TEXT_CHARS:
        raise RequestTooLarge(f"the text has {len(value):,} characters; the limit is {MAX_TEXT_CHARS:,}")
    return mend(value)


def _texts(value: Any) -> Any:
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


def _content(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    for part in value:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')
    return "".join(part["text"] for part in value)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _json(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            member
            for parent in level
            if isinstance(parent, dict | list | tuple)
            for member in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return mend_all(value)
    raise RequestTooLarge(f"it is nested more than {MAX_NESTING} levels deep")


Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[
    list[Text],
    Field(min_length=1, max_length=MAX_ITEMS),
    BeforeValidator(_texts, json_schema_input_type=str | Annotated[list[str], Field(min_length=1)]),
]
Stops = Annotated[
    list[Annotated[Text, Field(min_length=1, max_length=256)]],
    Field(max_length=16),
    BeforeValidator(_listed, json_schema_input_type=str | list[str]),
]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)


class Body(_Strict):
    kind: ClassVar[Kind]
    # The field that a parent's result fills in a Celery chain.
    chained_field: ClassVar[str] = "input"

    fingerprint: Text | None = Field(None, description="Fail unless the model has this fingerprint.")

    @property
    def item_count(self) -> int:
        return 1

    def expected_result_bytes(self, model: ModelInfo) -> int:
        """Roughly what the result will take in Redis; admission charges it in advance."""
        return self.item_count * _SLOT_BYTES


class EmbedBody(Body):
    kind = "embed"

    input: Texts
    dimensions: int | None = Field(None, ge=1, le=2**16)
    prompt_name: Text | None = None
    truncate: bool = True
    encoding_format: Literal["float", "base64"] = "float"

    @property
    def item_count(self) -> int:
        return len(self.input)

    def expected_result_bytes(self, model: ModelInfo) -> int:
        full = model.dimensions or 1024
        per_number = 6 if self.encoding_format == "base64" else 13
        return self.item_count * (_SLOT_BYTES + per_number * min(self.dimensions or full, full))


class RerankBody(Body):
    kind = "rerank"
    chained_field = "documents"

    query: Text
    documents: Texts
    top_n: int | None = Field(None, ge=1, le=2**31)
    truncate: bool = True

    @property
    def item_count(self) -> int:
        return len(self.documents)


class ChatMessage(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text, BeforeValidator(_content, json_schema_input_type=str | list[dict[str, str]])]
    name: Text | None = None


class GenerateBody(Body):
    """Its items are its answers: `n` to the first prompt, then `n` to the second, and so on."""

    kind = "generate"
    chained_field = "prompt"

    prompt: Texts | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1, max_length=MAX_ITEMS)
    max_tokens: int | None = Field(None, ge=1, le=2**31, description="Unset: until the context is full.")
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int | None = Field(None, ge=1, le=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stops = Field(default_factory=list)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    n: int = Field(1, ge=1, le=128)
    logprobs: int | None = Field(None, ge=0, le=20, description="Report each token and this many rivals.")
    ignore_eos: bool = False

    @model_validator(mode="before")
    @classmethod
    def _chat_spellings(cls, fields: Any) -> Any:
        """Take `max_completion_tokens`, and `logprobs` as a flag with `top_logprobs`, as chat bodies do."""
        if not isinstance(fields, dict):
            return fields
        fields = dict(fields)
        if "max_completion_tokens" in fields:
            fields["max_tokens"] = fields.pop("max_completion_tokens")
        if fields.get("logprobs") is True:
            fields["logprobs"] = fields.pop("top_logprobs", 0)
        elif fields.pop("top_logprobs", 0):
            raise InvalidRequest("top_logprobs needs logprobs=true", param="top_logprobs")
        elif fields.get("logprobs") is False:
            del fields["logprobs"]
        return fields

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("give either prompt or messages", param="prompt")
        if self.item_count > MAX_ITEMS:
            message = f"that makes {self.item_count:,} answers; the limit is {MAX_ITEMS:,} a request"
            raise RequestTooLarge(message, param="n")
        return self

    @property
    def item_count(self) -> int:
        return self.n * (len(self.prompt) if self.prompt else 1)

    def expected_result_bytes(self, model: ModelInfo) -> int:
        tokens = min(self.max_tokens or _USUAL_ANSWER_TOKENS, model.max_tokens or 2**31)
        logprobs = 0 if self.logprobs is None else self.logprobs + 1
        return self.item_count * (_SLOT_BYTES + tokens * (_STREAMED_TOKEN_BYTES + logprobs * _LOGPROB_BYTES))


class TaskBody(Body):
    kind = "task"

    input: Annotated[Any, BeforeValidator(_json)] = None


BODIES: dict[Kind, type[Body]] = {body.kind: body for body in (EmbedBody, GenerateBody, RerankBody, TaskBody)}


def parse_body(kind: Kind, fields: Mapping[str, Any], *, admitted: bool = False) -> Body:
    """Validate a body, or raise `InvalidRequest`. A null field takes its default.

    An unknown field is refused by name, unless the body was already `admitted` by a newer release.
    """
    given = {key: value for key, value in fields.items() if value is not None and key not in HARMLESS_FIELDS}
    try:
        return BODIES[kind].model_validate(given, extra="ignore" if admitted else None)
    except ValidationError as error:
        raise explain(error) from None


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
