"""Reranking: a score for each document against one query."""

import math
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from busload.wire.bodies import Body, Text, Texts, TopCount, TruncationDirection
from busload.wire.kind import Kind
from busload.wire.results import Json, Result, not_finite


class RerankBody(Body):
    kind = "rerank"
    items_field = "documents"

    query: Text
    documents: Texts
    top_n: TopCount = Field(None, description="Documents to rank. Unset, 0 or -1: all of them.")
    prompt_name: Text | None = Field(None, description='Unset: the model\'s default prompt. "": none.')
    allow_empty: bool = Field(False, description="Score an empty document, or query, rather than fail it.")
    truncate: bool = True
    truncation_direction: TruncationDirection = None
    max_tokens_per_doc: int | None = Field(None, ge=1, le=2**31, description="Cut each document to this.")
    activation: Literal["sigmoid", "none"] | None = Field(
        None, description="In place of the model's own: sigmoid gives 0 to 1, and none gives logits."
    )

    @property
    def item_count(self) -> int:
        return len(self.documents)

    @property
    def may_cut_documents(self) -> bool:
        """Whether `max_tokens_per_doc` could matter. No text has more tokens than bytes plus one."""
        most = self.max_tokens_per_doc
        return most is not None and any(len(document.encode()) >= most for document in self.documents)


@dataclass(frozen=True, slots=True)
class Score:
    relevance_score: float
    tokens: int
    truncated: bool | None  # None if a remote backend does not tell


@dataclass(frozen=True)
class RerankResult(Result[Score]):
    ranking: list[int]  # the best `top_n` of the documents that were scored, by index, best first

    @property
    def scores(self) -> list[float]:
        """One for each document, in the order given. Raises `ItemError` if any failed."""
        return [item.relevance_score for item in self._values()]


class Rerank(Kind[RerankBody, RerankResult]):
    body = RerankBody
    result = RerankResult
    item = Score
    summary = "Score documents against a query, best first."
    serves = "cross-encoder"
    example = {"query": "What boils water?", "documents": ["A spoon stirs tea.", "A kettle boils water."]}
    engine = "busload.workers.engines.encoder.rerank:load"
    remote_engine = "busload.workers.engines.remote.rerank:RemoteReranker"
    default_model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    started_by_up = True
    since = 1

    def encode_item(self, body: RerankBody, value: float, tokens: int, truncated: bool | None) -> Json:
        if not math.isfinite(value):
            raise not_finite()
        return {"relevance_score": float(value), "tokens": tokens, "truncated": truncated}

    def decode_item(self, slot: Json) -> Score:
        return Score(slot["relevance_score"], slot["tokens"], slot["truncated"])

    def encode_extras(self, body: RerankBody, slots: list[Json]) -> Json:
        scored = [
            {"index": index, "relevance_score": slot["relevance_score"]}
            for index, slot in enumerate(slots)
            if "error" not in slot
        ]
        return {"results": sorted(scored, key=lambda entry: -entry["relevance_score"])[: body.top_n]}

    def decode_extras(self, stored: Json) -> Json:
        return {"ranking": [entry["index"] for entry in stored["results"]]}
