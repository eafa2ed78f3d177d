"""Classification: labels with scores, for each text or pair of texts."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from busload.wire.bodies import (
    SLOT_BYTES,
    Body,
    StrictModel,
    Text,
    TopCount,
    Truncate,
    TruncationDirection,
    as_items,
)
from busload.wire.kind import Kind
from busload.wire.limits import MAX_ITEMS
from busload.wire.models import ModelInfo
from busload.wire.results import Json, Result, not_finite


class TextPair(StrictModel):
    """A pair as transformers' pipeline spells it."""

    text: str
    text_pair: str | None = None


def _texts(item: Any) -> Any:
    if isinstance(item, dict):
        pair = TextPair.model_validate(item)
        return [pair.text] if pair.text_pair is None else [pair.text, pair.text_pair]
    return list(item) if isinstance(item, list | tuple) else [item]


def _items(value: Any) -> Any:
    return as_items([value] if isinstance(value, dict) else value)


_Item = str | Annotated[list[str], Field(min_length=1, max_length=2)] | TextPair
TextsOrPairs = Annotated[
    list[Annotated[list[Text], Field(min_length=1, max_length=2), BeforeValidator(_texts)]],
    Field(min_length=1, max_length=MAX_ITEMS),
    BeforeValidator(
        _items, json_schema_input_type=str | TextPair | Annotated[list[_Item], Field(min_length=1)]
    ),
]


class ClassifyBody(Body):
    kind = "classify"
    to_shrink_result = "lower top_n, or split the request"

    input: TextsOrPairs = Field(description='A text, or a list of texts and of pairs such as [["a", "b"]].')
    top_n: TopCount = Field(None, description="Labels for each item. Unset, 0 or -1: all of them.")
    allow_empty: bool = Field(
        False, description="Classify a pair whose second text is empty, rather than fail it."
    )
    truncate: Truncate = None
    truncation_direction: TruncationDirection = None
    activation: Literal["sigmoid", "softmax", "none"] | None = Field(
        None, description="In place of the model's own; none gives logits."
    )

    @property
    def item_count(self) -> int:
        return len(self.input)

    def expected_result_bytes(self, model: ModelInfo) -> int:
        labels = model.dimensions or 16
        return self.item_count * SLOT_BYTES * (1 + min(self.top_n or labels, labels))


@dataclass(frozen=True, slots=True)
class Label:
    label: str
    score: float


@dataclass(frozen=True, slots=True)
class Classification:
    labels: list[Label]  # best first
    tokens: int
    truncated: bool


class ClassifyResult(Result[Classification]):
    @property
    def labels(self) -> list[str]:
        """The best label for each item. Raises `ItemError` if any failed."""
        return [item.labels[0].label for item in self._values()]

    @property
    def scores(self) -> list[float]:
        """The score of each of those labels."""
        return [item.labels[0].score for item in self._values()]


class Classify(Kind[ClassifyBody, ClassifyResult]):
    body = ClassifyBody
    result = ClassifyResult
    item = Classification
    summary = "Labels with scores, best first, for each text or pair of texts."
    serves = "classifier"
    example = {"input": ["The bus was on time.", "The tea was cold."]}
    engine = "busload.workers.engines.encoder.classify:load"
    default_model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    since = 2

    def encode_item(
        self, body: ClassifyBody, value: list[Label], tokens: int, truncated: bool | None
    ) -> Json:
        if not all(math.isfinite(label.score) for label in value):
            raise not_finite()
        best = sorted(value, key=lambda label: -label.score)[: body.top_n]
        labels = [{"label": label.label, "score": label.score} for label in best]
        return {"labels": labels, "tokens": tokens, "truncated": truncated}

    def decode_item(self, slot: Json) -> Classification:
        labels = [Label(label["label"], label["score"]) for label in slot["labels"]]
        return Classification(labels, slot["tokens"], slot["truncated"])
