"""TEI's request bodies. Each is checked as it was sent, so that an error names the caller's own field."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator

from busload.errors import InvalidRequest, RequestTooLarge
from busload.kinds.classify import TextsOrPairs
from busload.producers.gateway.http.schemas import fields_of, object_schema
from busload.wire.bodies import Body, Text, Texts, TopCount
from busload.wire.limits import MAX_ITEMS
from busload.wire.results import Json


def _lower(value: Any) -> Any:
    return value.lower() if value in ("Left", "Right") else value


# TEI's router spells these with a capital, and huggingface_hub without.
_Direction = Annotated[
    Literal["left", "right"] | None,
    BeforeValidator(_lower, json_schema_input_type=Literal["Left", "Right", "left", "right"] | None),
]
_PromptName = Annotated[Text, Field(description="Unset: no prompt. TEI ignores a model's saved default.")]


def flattened(fields: Mapping[str, Any]) -> Json:
    """With its `parameters` at the top. Hugging Face's clients put the options there for some tasks."""
    parameters = fields.get("parameters")
    if not isinstance(parameters, dict | None):
        raise InvalidRequest("parameters must be an object", param="parameters")
    # The Inference API's `options`, such as `wait_for_model`, change no answer.
    others = {name: value for name, value in fields.items() if name not in ("parameters", "options")}
    return (parameters or {}) | others


class TeiBody(Body):
    items_field = "inputs"
    example: ClassVar[Json]

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        if fields.get(cls.items_field) == []:
            raise InvalidRequest(f"{cls.items_field} is empty", code="empty_input", param=cls.items_field)
        return super().parse(flattened(fields))

    @classmethod
    def openapi_schema(cls) -> Json:
        fields = fields_of(cls)
        required = [name for name, field in cls.model_fields.items() if field.is_required()]
        options = object_schema({name: fields[name] for name in cls.model_fields if name not in required})
        return object_schema(fields | {"parameters": options}, *required, example=cls.example)

    def shared_with(self, body: type[Body]) -> Json:
        """The fields that one of busload's own bodies has under the same name."""
        return {name: value for name, value in self if name in body.model_fields}


class _Truncating(TeiBody):
    truncate: bool = True
    truncation_direction: _Direction = None


class EmbedRequest(_Truncating):
    example: ClassVar[Json] = {"inputs": ["kettle", "spoon"]}

    inputs: Texts
    prompt_name: _PromptName = ""
    normalize: bool = Field(True, description="With false, not even the model's own last layer normalises.")
    dimensions: int | None = Field(None, ge=1, le=2**16)
    encoding_format: Literal["float"] = "float"


class SimilarityRequest(_Truncating):
    """Its first two fields arrive inside `inputs`."""

    items_field = "sentences"
    example: ClassVar[Json] = {"inputs": {"source_sentence": "kettle", "sentences": ["teapot", "bus"]}}

    source_sentence: Text
    sentences: Texts
    prompt_name: _PromptName = ""

    @field_validator("sentences")
    @classmethod
    def _leave_room(cls, sentences: list[str]) -> list[str]:
        if len(sentences) >= MAX_ITEMS:
            raise RequestTooLarge(f"the limit is {MAX_ITEMS - 1:,} a request, beside source_sentence")
        return sentences

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        if not isinstance(inputs := fields.get("inputs"), dict):
            raise InvalidRequest(
                "inputs must be an object with source_sentence and sentences", param="inputs"
            )
        return super().parse({**fields, **inputs, "inputs": None})

    @classmethod
    def openapi_schema(cls) -> Json:
        schema = super().openapi_schema()
        inputs = {name: schema["properties"].pop(name) for name in schema["required"]}
        schema["properties"]["inputs"] = object_schema(inputs, *inputs)
        return schema | {"required": ["inputs"]}


class RerankRequest(_Truncating):
    items_field = "texts"
    example: ClassVar[Json] = {
        "query": "What boils water?",
        "texts": ["A spoon stirs tea.", "A kettle boils water."],
    }

    query: Text
    texts: Texts
    raw_scores: bool = Field(False, description="Logits, in place of scores from 0 to 1.")
    return_text: bool = False
    top_n: TopCount = None


class PredictRequest(_Truncating):
    example: ClassVar[Json] = {"inputs": "The bus was on time."}

    inputs: TextsOrPairs = Field(
        description='A text, a pair as ["a", "b"], or a batch as [["a"], ["b", "c"]]. '
        "With `parameters`, a list of strings is a batch of texts."
    )
    raw_scores: bool = Field(False, description="Logits, in place of scores from 0 to 1.")
    top_k: TopCount = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class TokenizeRequest(TeiBody):
    example: ClassVar[Json] = {"inputs": "A kettle boils water."}

    inputs: Texts
    add_special_tokens: bool = True
    prompt_name: _PromptName = ""


def any_request() -> Json:
    """The schema of what `POST /` takes."""
    requests = (EmbedRequest, SimilarityRequest, RerankRequest, PredictRequest)
    return {"anyOf": [request.openapi_schema() for request in requests], "examples": [EmbedRequest.example]}
