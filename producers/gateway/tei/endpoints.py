"""TEI's routes that run a model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, RootModel

from busload.kinds.classify import ClassifyBody, ClassifyResult
from busload.kinds.embed import EmbedBody, EmbedResult
from busload.kinds.rerank import RerankBody, RerankResult
from busload.producers.gateway.http.endpoint import ApiCall, Endpoint, model_of
from busload.producers.gateway.tei.bodies import (
    EmbedRequest,
    PredictRequest,
    RerankRequest,
    SimilarityRequest,
    flattened,
)
from busload.store.registry import Registry
from busload.wire.results import Json


class TeiRank(BaseModel):
    index: int
    score: float
    text: str | None = None


class TeiPrediction(BaseModel):
    label: str
    score: float


class TeiEmbedReply(RootModel[list[list[float]]]): ...


class TeiSimilarityReply(RootModel[list[float]]): ...


class TeiRerankReply(RootModel[list[TeiRank]]): ...


class TeiPredictReply(RootModel[list[TeiPrediction] | list[list[TeiPrediction]]]): ...


class TeiReply(RootModel[TeiEmbedReply | TeiSimilarityReply | TeiRerankReply | TeiPredictReply]): ...


@dataclass(slots=True)
class _Call(ApiCall):
    """It carries the shaping of its own reply, since `POST /` takes every kind of call."""

    shape: Callable[[Any], Any] = field(kw_only=True)


class _SimilarityCall(_Call):
    def item_name(self, index: int) -> str:
        return f"sentences[{index - 1}]" if index else "source_sentence"


def _reply(call: ApiCall, result: Any) -> Any:
    assert isinstance(call, _Call)
    return call.shape(result)


def _embed_body(request: EmbedRequest | SimilarityRequest, texts: list[str]) -> EmbedBody:
    own = {"input": texts, "encoding_format": "base64"}
    return EmbedBody.parse({"normalize": True} | request.shared_with(EmbedBody) | own)


def _parse_embed(fields: Json) -> ApiCall:
    request = EmbedRequest.parse(fields)
    return _Call(
        _embed_body(request, request.inputs), model_of(fields), "inputs", shape=attrgetter("vectors")
    )


def _parse_similarity(fields: Json) -> ApiCall:
    request = SimilarityRequest.parse(fields)

    def shape(result: EmbedResult) -> NDArray[np.float32]:
        vectors = result.vectors
        cosines: NDArray[np.float32] = np.clip(vectors[1:] @ vectors[0], -1, 1)
        return cosines

    body = _embed_body(request, [request.source_sentence, *request.sentences])
    return _SimilarityCall(body, model_of(fields), "sentences", shape=shape)


def _parse_rerank(fields: Json) -> ApiCall:
    request = RerankRequest.parse(fields)

    def shape(result: RerankResult) -> list[Json]:
        scores = result.scores
        return [
            {"index": index, "score": scores[index]}
            | ({"text": request.texts[index]} if request.return_text else {})
            for index in result.ranking
        ]

    activation = "none" if request.raw_scores else "sigmoid"
    own = {"documents": request.texts, "activation": activation, "prompt_name": "", "allow_empty": True}
    body = RerankBody.parse(request.shared_with(RerankBody) | own)
    return _Call(body, model_of(fields), "texts", shape=shape)


def _parse_predict(fields: Json) -> ApiCall:
    # Only the Inference API's clients send `parameters`, and they expect a list for each text.
    inputs = fields.get("inputs")
    is_one = fields.get("parameters") is None and _is_one_sequence(inputs)
    request = PredictRequest.parse(fields | {"inputs": [inputs]} if is_one else fields)

    def shape(result: ClassifyResult) -> Any:
        predictions = [item.labels for item in result._values()]
        return predictions[0] if is_one else predictions

    activation = "none" if request.raw_scores else request.function_to_apply
    own = {"input": request.inputs, "top_n": request.top_k, "activation": activation, "allow_empty": True}
    body = ClassifyBody.parse(request.shared_with(ClassifyBody) | own)
    return _Call(body, model_of(fields), "inputs", shape=shape)


def _is_one_sequence(inputs: Any) -> bool:
    """To TEI, a list of strings is one text or one pair, and only a list of lists is a batch."""
    return isinstance(inputs, str) or (
        isinstance(inputs, list) and bool(inputs) and isinstance(inputs[0], str)
    )


def _parse_any(registry: Registry, fields: Json) -> ApiCall:
    """The body's own fields say what it asks for. Where they do not, the models that exist do."""
    if "query" in fields or "texts" in fields:
        return _parse_rerank(fields)
    if isinstance(inputs := fields.get("inputs"), dict) and "text" not in inputs:
        return _parse_similarity(fields)
    options = {name for name, value in flattened(fields).items() if value is not None}
    if options & (EmbedRequest.model_fields.keys() - PredictRequest.model_fields.keys()):
        return _parse_embed(fields)
    if options & (PredictRequest.model_fields.keys() - EmbedRequest.model_fields.keys()):
        return _parse_predict(fields)
    wanted = model_of(fields)
    kinds = {model.kind for name, model in registry.names() if wanted in (None, name)}
    prefers_labels = fields.get("parameters") is not None or "embed" not in kinds
    return _parse_predict(fields) if "classify" in kinds and prefers_labels else _parse_embed(fields)


ENDPOINTS = (
    Endpoint(
        path="/embed",
        kind="embed",
        name="tei_embed",
        summary="One vector for each text, of unit length unless `normalize` is false.",
        parse=_parse_embed,
        reply=_reply,
        body_schema=EmbedRequest.described,
        reply_schema=TeiEmbedReply,
    ),
    Endpoint(
        path="/similarity",
        kind="embed",
        name="tei_similarity",
        summary="The cosine of each sentence's vector with the source's.",
        parse=_parse_similarity,
        reply=_reply,
        body_schema=SimilarityRequest.described,
        reply_schema=TeiSimilarityReply,
    ),
    Endpoint(
        path="/rerank",
        kind="rerank",
        name="tei_rerank",
        summary="Score texts against a query from 0 to 1, best first.",
        parse=_parse_rerank,
        reply=_reply,
        body_schema=RerankRequest.described,
        reply_schema=TeiRerankReply,
    ),
    Endpoint(
        path="/predict",
        kind="classify",
        name="tei_predict",
        summary="Labels with scores, best first, for a text, a pair or a batch.",
        parse=_parse_predict,
        reply=_reply,
        body_schema=PredictRequest.described,
        reply_schema=TeiPredictReply,
    ),
)
ROOT = Endpoint(
    path="/",
    kind="embed",
    name="tei_root",
    summary="Embed, compare, rerank or classify, as the body and the registered models decide.",
    parse=_parse_embed,
    reply=_reply,
    body_schema=lambda: {
        "anyOf": [endpoint.body_schema() for endpoint in ENDPOINTS],
        "examples": [EmbedRequest.example],
    },
    reply_schema=TeiReply,
)


def root_for(registry: Registry) -> Endpoint:
    """`ROOT`, for a caller who sees these models."""
    return replace(ROOT, parse=partial(_parse_any, registry))
