"""POST /v1/rerank, in the form that Cohere, Jina and vLLM share, and Cohere's own /v2/rerank."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import BaseModel

from busload.errors import InvalidRequest
from busload.kinds.rerank import Rerank, RerankBody, RerankResult
from busload.producers.gateway.http.endpoint import (
    ApiCall,
    Endpoint,
    flag_of,
    input_usage,
    model_of,
    truncation,
)
from busload.producers.gateway.http.error_forms import COHERE_PATH
from busload.producers.gateway.http.schemas import FLAG, InputUsage, body_schema, object_schema
from busload.wire.limits import MAX_ITEMS
from busload.wire.results import Json

_COHERE_LAST_PRIORITY = 999
_LAST_PRIORITY = 9


class Document(BaseModel):
    text: str


class Ranked(BaseModel):
    index: int
    relevance_score: float
    truncated: bool | None = False
    document: Document | None = None


class RerankReply(BaseModel):
    id: str
    model: str
    results: list[Ranked]
    usage: InputUsage


class CohereVersion(BaseModel):
    version: str


class CohereUnits(BaseModel):
    search_units: int


class CohereTokens(BaseModel):
    input_tokens: int


class CohereMeta(BaseModel):
    api_version: CohereVersion
    billed_units: CohereUnits
    tokens: CohereTokens


class CohereRerankReply(BaseModel):
    id: str
    results: list[Ranked]
    meta: CohereMeta


def _parse(fields: Json) -> ApiCall:
    given = {name: value for name, value in fields.items() if name != "return_documents"}
    if isinstance(documents := given.get("documents"), list) and len(documents) <= MAX_ITEMS:
        given["documents"] = [_document_text(document) for document in documents]
    body = RerankBody.parse(given)
    return ApiCall(body, model_of(fields), "documents", return_documents=flag_of(fields, "return_documents"))


def _parse_cohere(fields: Json) -> ApiCall:
    priority = fields.get("priority")
    if not (priority is None or (type(priority) is int and 0 <= priority <= _COHERE_LAST_PRIORITY)):
        raise InvalidRequest(f"priority must be 0 (first) to {_COHERE_LAST_PRIORITY}", param="priority")
    call = _parse(fields | {"priority": None, "activation": fields.get("activation") or "sigmoid"})
    return replace(call, priority=min(priority or 0, _LAST_PRIORITY))


def _document_text(document: Any) -> Any:
    return document["text"] if isinstance(document, dict) and document.keys() == {"text"} else document


def _reply(call: ApiCall, result: RerankResult) -> Json:
    return {
        "id": result.id,
        "model": result.model,
        "results": _ranking(call, result),
        "usage": input_usage(result),
    }


def _cohere_reply(call: ApiCall, result: RerankResult) -> Json:
    meta = {
        "api_version": {"version": "2"},
        # Cohere's unit is a query with up to a hundred documents.
        "billed_units": {"search_units": math.ceil(call.body.item_count / 100)},
        "tokens": {"input_tokens": result.usage.prompt_tokens},
    }
    return {"id": result.id, "results": _ranking(call, result), "meta": meta}


def _ranking(call: ApiCall, result: RerankResult) -> list[Json]:
    assert isinstance(call.body, RerankBody)
    scores = result._values()
    ranking = []
    for index in result.ranking:
        score = scores[index]
        entry = {"index": index, "relevance_score": score.relevance_score, **truncation(score.truncated)}
        if call.return_documents:
            entry["document"] = {"text": call.body.documents[index]}
        ranking.append(entry)
    return ranking


def _body_schema(**more_fields: Json) -> Json:
    text = {"type": "string"}
    document = {"anyOf": [text, object_schema({"text": text}, "text")]}
    documents = {"type": "array", "items": document, "minItems": 1, "maxItems": MAX_ITEMS}
    return body_schema(
        RerankBody,
        Rerank.example,
        documents={"anyOf": [text, documents]},
        return_documents=FLAG,
        **more_fields,
    )


ENDPOINT = Endpoint(
    path="/v1/rerank",
    kind="rerank",
    name="rerank",
    summary=Rerank.summary,
    parse=_parse,
    reply=_reply,
    body_schema=_body_schema,
    reply_schema=RerankReply,
)
COHERE_ENDPOINT = Endpoint(
    path=COHERE_PATH,
    kind="rerank",
    name="cohere_rerank",
    summary="Cohere's rerank: score documents against a query from 0 to 1, best first.",
    parse=_parse_cohere,
    reply=_cohere_reply,
    body_schema=partial(
        _body_schema, priority={"type": "integer", "minimum": 0, "maximum": _COHERE_LAST_PRIORITY}
    ),
    reply_schema=CohereRerankReply,
)
