"""What a generation asks for."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from busload.errors import InvalidRequest, RequestTooLarge
from busload.kinds.generate import checks, constraints, grammars
from busload.kinds.generate.chat import ChatMessage, Function, NamedToolChoice, Tool, ToolChoice
from busload.kinds.generate.constraints import (
    Constraint,
    JsonObject,
    ResponseFormatField,
    StructuredOutputsField,
)
from busload.kinds.generate.spellings import IGNORED_FIELDS, NEUTRAL_VALUES, respelled
from busload.wire.bodies import IGNORED_FIELD, SLOT_BYTES, Body, Text, Texts, one_complaint
from busload.wire.limits import (
    MAX_BIASED_TOKENS,
    MAX_CONSTRAINT_CHARS,
    MAX_ITEMS,
    MAX_RESULT_BYTES,
    MAX_TOOLS,
)
from busload.wire.models import ModelInfo
from busload.wire.results import Json
from busload.wire.tenants import DEFAULT_TENANT

_TOKEN_BYTES = 32
_LOGPROB_BYTES = 64
_USUAL_ANSWER_TOKENS = 1024
_CHARGED_ANSWER_TOKENS = 256  # in advance, for an answer with no `max_tokens`

# These need messages, not a prompt.
CHAT_FIELDS = ("tools", "chat_template_kwargs", "continue_final_message", "reasoning_effort")


def _stops(value: Any) -> Any:
    """An empty string is what a form sends for no stop string."""
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


Stops = Annotated[
    list[Annotated[Text, Field(min_length=1, max_length=256)]],
    Field(max_length=16),
    BeforeValidator(_stops, json_schema_input_type=str | list[str]),
]


TopK = Annotated[int, Field(ge=-1, le=2**31), AfterValidator(lambda count: max(count, 0))]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _token_id(key: Any) -> Any:
    """JSON's keys are strings."""
    return int(key) if isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 11 else key


def _few_biases(biases: Any) -> Any:
    """pydantic counts only the good entries, and would complain of every other."""
    if isinstance(biases, dict) and len(biases) > MAX_BIASED_TOKENS:
        raise ValueError
    return biases


TokenBiases = Annotated[
    dict[
        Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_token_id)],
        Annotated[float, Field(ge=-100, le=100)],
    ],
    Field(max_length=MAX_BIASED_TOKENS),
    BeforeValidator(_few_biases),
    one_complaint(f"it must map up to {MAX_BIASED_TOKENS:,} token ids to numbers from -100 to 100"),
    PlainSerializer(lambda biases: {str(token): bias for token, bias in sorted(biases.items())}),
]


class GenerateBody(Body):
    """Its items are its answers: `n` to the first prompt, then `n` to the second, and so on."""

    kind = "generate"
    items_field = "prompt"
    result_copies = 2  # its stream is the other
    to_shrink_result = "lower max_tokens, n or logprobs, or send fewer prompts"

    prompt: Texts | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1, max_length=MAX_ITEMS)
    max_tokens: int | None = Field(None, ge=1, le=2**31, description="Unset: until the context is full.")
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    # Unset, top_k, min_p and the penalties are off in our engines, and a remote server's to choose.
    top_k: TopK | None = Field(None, description="0 or -1: all tokens.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stops = Field(default_factory=list)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    n: int = Field(1, ge=1, le=128)
    logprobs: int | None = Field(None, ge=0, le=20, description="Report each token, and the top so many.")
    ignore_eos: bool = False
    min_p: float | None = Field(
        None, ge=0, le=1, description="Drop tokens below this part of the likeliest's chance."
    )
    logit_bias: TokenBiases = Field(
        default_factory=dict, description="Added to the logits of these token ids."
    )
    response_format: ResponseFormatField | None = None
    structured_outputs: StructuredOutputsField | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    continue_final_message: bool = False
    reasoning_effort: ReasoningEffort | None = Field(None, description='"none" turns thinking off.')

    @model_validator(mode="before")
    @classmethod
    def _respelled(cls, fields: Any) -> Any:
        return respelled(fields) if isinstance(fields, dict) else fields

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("give either prompt or messages", param="prompt")
        if self.item_count > MAX_ITEMS:
            message = f"that makes {self.item_count:,} answers; the limit is {MAX_ITEMS:,} a request"
            raise RequestTooLarge(message, param="n")
        return self

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.response_format and self.structured_outputs:
            raise InvalidRequest(
                "give either response_format or structured_outputs", param="structured_outputs"
            )
        for name in CHAT_FIELDS:
            if self.messages is None and getattr(self, name):
                raise InvalidRequest(f"{name} needs messages, not a prompt", param=name)
        if self.continue_final_message and self.messages and self.messages[-1].role != "assistant":
            message = "continue_final_message needs the last message to be the assistant's"
            raise InvalidRequest(message, param="continue_final_message")
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise InvalidRequest("two of the tools have the same name", param="tools")
        if self.must_call and not self.callable_functions:
            raise InvalidRequest("tool_choice asks for a tool that is not among tools", param="tool_choice")
        return self

    @property
    def constraint(self) -> Constraint | None:
        """What an answer's text must be, from `response_format` or `structured_outputs`."""
        if self.response_format:
            return constraints.of_response_format(self.response_format)
        return constraints.of_structured_outputs(self.structured_outputs) if self.structured_outputs else None

    @property
    def callable_functions(self) -> list[Function]:
        """Those of the tools that `tool_choice` lets an answer call."""
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, NamedToolChoice):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else functions

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def is_ordered(self) -> bool:
        """An answer has its properties in the order of its schema's."""
        return self._has_constraints

    @property
    def _has_constraints(self) -> bool:
        return bool(self.tools or self.response_format or self.structured_outputs)

    def start_check(self, tenant: str = DEFAULT_TENANT) -> Future[None] | None:
        return checks.start(self._named_constraints(), tenant) if self._has_constraints else None

    def as_enforced(self) -> Self:
        """With its schemas narrowed, and GBNF as Lark. It waits, unless `start_check` came first."""
        own = self.constraint
        is_schema = own and own.kind == "json"
        is_gbnf = own and own.kind == "grammar" and grammars.is_gbnf(own.source)
        if not (self.tools or is_schema or is_gbnf):
            return self
        sources = iter(checks.enforced_sources(self._named_constraints()))
        fields: Json = {"tools": [tool.with_parameters(orjson.loads(next(sources))) for tool in self.tools]}
        if is_schema:
            fields |= {"response_format": None, "structured_outputs": {"json": orjson.loads(next(sources))}}
        elif is_gbnf:
            fields["structured_outputs"] = {"grammar": next(sources)}
        return self.model_copy(update=fields)

    def _named_constraints(self) -> dict[str, Constraint]:
        named = {
            f"tools[{n}].function.parameters": tool.function.constraint for n, tool in enumerate(self.tools)
        }
        if constraint := self.constraint:
            field = next(iter(self.structured_outputs or ()), None)
            named[f"structured_outputs.{field}" if field else "response_format"] = constraint
        if (size := sum(len(each.source) for each in named.values())) > MAX_CONSTRAINT_CHARS:
            param = max(named, key=lambda name: len(named[name].source))
            message = (
                f"the constraints have {size:,} characters; the limit is {MAX_CONSTRAINT_CHARS:,} a request"
            )
            raise InvalidRequest(f"{param}: {message}", param=param)
        return named

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return super().parse(fields)
        except InvalidRequest as error:
            if error.param in ("max_tokens", "logprobs"):
                _ChatSpellings.parse({name: fields.get(name) for name in _ChatSpellings.model_fields})
            raise

    @classmethod
    def other_fields(cls) -> dict[str, Json]:
        spellings: dict[str, Json] = _ChatSpellings.model_json_schema()["properties"]
        neutral = {
            name: {"enum": list(values), "description": "Not supported, beyond these values."}
            for name, values in NEUTRAL_VALUES.items()
        }
        return (
            super().other_fields()
            | spellings
            | neutral
            | dict.fromkeys(sorted(IGNORED_FIELDS), IGNORED_FIELD)
        )

    @classmethod
    def chained(cls, fields: Json, parents_result: Any) -> Json:
        return super().chained(fields, parents_result) if fields.get("messages") is None else fields

    @property
    def item_count(self) -> int:
        return self.n * (len(self.prompt) if self.prompt else 1)

    def expected_result_bytes(self, model: ModelInfo) -> int:
        tokens = min(self.max_tokens or _USUAL_ANSWER_TOKENS, model.max_tokens or 2**31)
        return self.item_count * (SLOT_BYTES + tokens * self._bytes_per_token())

    def expected_tokens(self, model: ModelInfo, size: int) -> int:
        answer = min(self.max_tokens or _CHARGED_ANSWER_TOKENS, model.max_tokens or 2**31)
        return super().expected_tokens(model, size) + self.item_count * answer

    def bounded(self, model: ModelInfo) -> Self:
        # A remote model's context is unknown, and its server would refuse a `max_tokens` past it.
        if self.max_tokens or not model.max_tokens:
            return self
        share = (MAX_RESULT_BYTES // self.item_count - SLOT_BYTES) // self._bytes_per_token()
        return self.model_copy(update={"max_tokens": share}) if share < model.max_tokens else self

    def _bytes_per_token(self) -> int:
        return _TOKEN_BYTES + (0 if self.logprobs is None else self.logprobs + 1) * _LOGPROB_BYTES


class _ChatSpellings(Body):
    """A chat's names for two fields, under the same rules. An error should name the field that was sent."""

    max_completion_tokens: Annotated[int | None, GenerateBody.model_fields["max_tokens"]] = None
    top_logprobs: Annotated[int | None, GenerateBody.model_fields["logprobs"]] = None
