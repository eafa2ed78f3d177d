"""Reranking by a backend: one HTTP call for each batch, whose documents share a query."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from busload.errors import InvalidRequest, ItemError
from busload.kinds.rerank import RerankBody
from busload.workers.engines.protocol import EngineOptions, Item
from busload.workers.engines.remote.backend import PROBE_TEXT, estimate_tokens
from busload.workers.engines.remote.batch import Form, RemoteBatchEngine, check_truncation, in_order
from busload.workers.engines.remote.replies import ScoresReply

CONCURRENCY = 16  # more than for embedding, since two queries cannot share a call

# No API says whether its scores are logits. If so, a perfect match or a hopeless one is outside 0 to 1.
_SCALE_QUERY = "What is the capital of France?"
_SCALE_DOCUMENTS = ["Paris is the capital of France.", "Stir the soup, and add salt.", "zq 7 xv"]
_LEAST_PROBABILITY = 1e-15

_FORMS = (
    Form("rerank", "documents", {"truncate_prompt_tokens": -1}),  # vLLM; llama.cpp ignores the extra
    Form("rerank", "documents", {}),  # the same, for a server that refuses unknown fields
    Form("/rerank", "texts", {"truncate": True}),  # text-embeddings-inference
)


class _Document(NamedTuple):
    text: str
    activation: str | None


class RemoteReranker(RemoteBatchEngine):
    def __init__(self, options: EngineOptions) -> None:
        self._gives_logits: bool | None = None  # found out when a request first needs to know
        super().__init__(options, _FORMS, CONCURRENCY)

    def prepare(self, body: RerankBody) -> list[Item | ItemError]:
        check_truncation(body, can_refuse_long_texts=False)
        if body.prompt_name:
            message = "a remote reranker has no named prompts; put the prompt in front of the query yourself"
            raise InvalidRequest(message, code="unsupported_parameter", param="prompt_name")
        if body.may_cut_documents:
            message = (
                "a remote model's tokens cannot be counted, and a document may be over max_tokens_per_doc"
            )
            raise InvalidRequest(message, code="unsupported_parameter", param="max_tokens_per_doc")
        query_tokens = estimate_tokens(body.query)
        documents = [_Document(text, body.activation) for text in body.documents]
        return [
            Item(one, query_tokens + estimate_tokens(one.text), truncated=None, key=body.query, identity=one)
            for one in documents
        ]

    async def _probe(self, form: Form) -> None:
        await self._score(form, PROBE_TEXT, [PROBE_TEXT])

    async def _call(self, items: Sequence[Item]) -> tuple[list[float], int | None]:
        documents: list[_Document] = [item.payload for item in items]
        if self._gives_logits is None and any(one.activation for one in documents):
            probed, _ = await self._score(self._form, _SCALE_QUERY, _SCALE_DOCUMENTS)
            self._gives_logits = self._gives_logits or _are_logits(probed)
        scores, tokens = await self._score(self._form, str(items[0].key), [one.text for one in documents])
        if _are_logits(scores):
            self._gives_logits = True
        activations = (one.activation for one in documents)
        return list(map(self._activated, scores, activations)), tokens

    def _activated(self, score: float, activation: str | None) -> float:
        if not math.isfinite(score):
            return score
        if activation == "sigmoid" and self._gives_logits:
            return math.exp(min(score, 0)) / (1 + math.exp(-abs(score)))
        if activation == "none" and not self._gives_logits:
            return math.log(max(score, _LEAST_PROBABILITY) / max(1 - score, _LEAST_PROBABILITY))
        return score

    async def _score(self, form: Form, query: str, texts: list[str]) -> tuple[list[float], int | None]:
        fields = {"query": query, form.texts_field: texts, **form.extras}
        answer = await self._backend.post(form.route, fields, ScoresReply)
        rows = [(row.index, math.nan if row.score is None else row.score) for row in answer.results]
        return in_order(rows, len(texts)), answer.usage.prompt_tokens if answer.usage else None


def _are_logits(scores: list[float]) -> bool:
    return any(score < 0 or score > 1 for score in scores)
