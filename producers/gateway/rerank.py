"""POST /v1/rerank, in the form that Cohere, Jina and vLLM share, and Cohere's own /v2/rerank."""

import math
from typing import Any

from pydantic import BaseModel

from busload.errors import InvalidRequest
from busload.kinds.rerank import Rerank, RerankBody
from busload.producers.gateway.call import Call, InputUsage, flag_of, input_usage, truncation
from busload.producers.gateway.http.api import Api
from busload.producers.gateway.http.error_forms import COHERE_ERRORS
from busload.producers.gateway.http.schemas import FLAG, TEXT, body_schema, object_schema
from busload.producers.gateway.synchronous import synchronous
from busload.wire.limits import MAX_ITEMS
from busload.wire.results import Json

api = Api("Inference")
cohere_api = Api("Inference", COHERE_ERRORS)

_LAST_PRIORITY = 9
_COHERE_LAST_PRIORITY = 999
_COHERE_UNIT = 100  # documents with one query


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


def _request(**more_fields: Json) -> Json:
    document = {"anyOf": [TEXT, object_schema({"text": TEXT}, "text")]}
    documents = {"anyOf": [TEXT, {"type": "array", "items": document, "minItems": 1, "maxItems": MAX_ITEMS}]}
    return body_schema(RerankBody, Rerank.example, documents=documents, return_documents=FLAG, **more_fields)


def _cohere_request() -> Json:
    return _request(priority={"type": "integer", "minimum": 0, "maximum": _COHERE_LAST_PRIORITY})


@synchronous(api, "/v1/rerank", description=Rerank.summary, body=_request, response_model=RerankReply)
class RerankCall(Call):
    body: RerankBody
    items_field = "documents"

    def __init__(self, fields: Json) -> None:
        given = fields | {"return_documents": None}
        if isinstance(documents := fields.get("documents"), list) and len(documents) <= MAX_ITEMS:
            given["documents"] = [_document_text(document) for document in documents]
        super().__init__(RerankBody.parse(given), fields)
        self._return_documents = flag_of(fields, "return_documents")

    def reply(self, result: Json) -> Json:
        ranking = self._ranking(result)
        return {
            "id": result["id"],
            "model": result["model"],
            "results": ranking,
            "usage": input_usage(result),
        }

    def _ranking(self, result: Json) -> list[Json]:
        ranking: list[Json] = result["results"]
        for entry in ranking:
            entry |= truncation(result["items"][entry["index"]])
            if self._return_documents:
                entry["document"] = {"text": self.body.documents[entry["index"]]}
        return ranking


@synchronous(cohere_api, "/v2/rerank", body=_cohere_request, response_model=CohereRerankReply)
class CohereRerankCall(RerankCall):
    """Cohere's rerank: score documents against a query from 0 to 1, best first."""

    def __init__(self, fields: Json) -> None:
        priority = fields.get("priority")
        if not (priority is None or (type(priority) is int and 0 <= priority <= _COHERE_LAST_PRIORITY)):
            raise InvalidRequest(f"priority must be 0 (first) to {_COHERE_LAST_PRIORITY}", param="priority")
        super().__init__(fields | {"priority": None, "activation": fields.get("activation") or "sigmoid"})
        self.priority = min(priority or 0, _LAST_PRIORITY)

    def reply(self, result: Json) -> Json:
        meta = {
            "api_version": {"version": "2"},
            "billed_units": {"search_units": math.ceil(self.body.item_count / _COHERE_UNIT)},
            "tokens": {"input_tokens": result["usage"]["prompt_tokens"]},
        }
        return {"id": result["id"], "results": self._ranking(result), "meta": meta}


def _document_text(document: Any) -> Any:
    return document["text"] if isinstance(document, dict) and document.keys() == {"text"} else document
