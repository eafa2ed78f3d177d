"""TEI's routes. It serves one model, so they name none; here `?model=` or the body's `model` may."""

from functools import partial
from typing import Any

import numpy as np
from fastapi import Response
from pydantic import BaseModel, RootModel

from busload.kinds.classify import ClassifyBody
from busload.kinds.embed import EmbedBody, from_base64
from busload.kinds.rerank import RerankBody
from busload.producers.gateway.call import Call, model_of
from busload.producers.gateway.http.api import Api
from busload.producers.gateway.http.caller import Caller
from busload.producers.gateway.http.error_forms import TEI_ERRORS
from busload.producers.gateway.http.options import QUEUE_HEADERS
from busload.producers.gateway.http.payloads import JsonReply
from busload.producers.gateway.http.schemas import TEXT, parameter
from busload.producers.gateway.synchronous import Parser, answer, synchronous
from busload.producers.gateway.tei import bodies, info, tokens
from busload.store.catalog.entries import Catalog
from busload.wire.results import Json

api = Api("text-embeddings-inference", TEI_ERRORS)

_MODEL = parameter("query", "model", TEXT, "Unset: the default.")
_EMBED_ONLY = bodies.EmbedRequest.model_fields.keys() - bodies.PredictRequest.model_fields.keys()
_PREDICT_ONLY = bodies.PredictRequest.model_fields.keys() - bodies.EmbedRequest.model_fields.keys()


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


def _model_in_url(caller: Caller) -> Json:
    """As a field to lay over the body's."""
    name = caller.query_params.get("model") if caller.scope["query_string"] else None
    return {"model": name} if name else {}


async def _answer(parse: Parser, caller: Caller) -> Response:
    return await answer(lambda fields: parse(fields | _model_in_url(caller)), caller)


_synchronous = partial(synchronous, api, handler=_answer, parameters=[_MODEL, *QUEUE_HEADERS])


def _embed_body(request: bodies.TeiBody, texts: list[str]) -> EmbedBody:
    own = {"input": texts, "encoding_format": "base64"}
    return EmbedBody.parse({"normalize": True} | request.shared_with(EmbedBody) | own)


@_synchronous("/embed", body=bodies.EmbedRequest.openapi_schema, response_model=TeiEmbedReply)
class TeiEmbedCall(Call):
    """One vector for each text, of unit length unless `normalize` is false."""

    items_field = "inputs"

    def __init__(self, fields: Json) -> None:
        request = bodies.EmbedRequest.parse(fields)
        super().__init__(_embed_body(request, request.inputs), fields)

    def reply(self, result: Json) -> Any:
        return [from_base64(item["embedding"]) for item in result["items"]]


@_synchronous("/similarity", body=bodies.SimilarityRequest.openapi_schema, response_model=TeiSimilarityReply)
class TeiSimilarityCall(Call):
    """The cosine of each sentence's vector with the source's."""

    def __init__(self, fields: Json) -> None:
        request = bodies.SimilarityRequest.parse(fields)
        super().__init__(_embed_body(request, [request.source_sentence, *request.sentences]), fields)

    def item_name(self, index: int) -> str:
        return f"sentences[{index - 1}]" if index else "source_sentence"

    def reply(self, result: Json) -> Any:
        source, *sentences = (from_base64(item["embedding"]) for item in result["items"])
        return np.clip(np.stack(sentences) @ source, -1, 1)


@_synchronous("/rerank", body=bodies.RerankRequest.openapi_schema, response_model=TeiRerankReply)
class TeiRerankCall(Call):
    """Score texts against a query from 0 to 1, best first."""

    items_field = "texts"

    def __init__(self, fields: Json) -> None:
        request = bodies.RerankRequest.parse(fields)
        activation = "none" if request.raw_scores else "sigmoid"
        own = {"documents": request.texts, "activation": activation, "prompt_name": "", "allow_empty": True}
        super().__init__(RerankBody.parse(request.shared_with(RerankBody) | own), fields)
        self._texts = request.texts if request.return_text else None

    def reply(self, result: Json) -> list[Json]:
        ranking = [
            {"index": entry["index"], "score": entry["relevance_score"]} for entry in result["results"]
        ]
        return [rank | {"text": self._texts[rank["index"]]} for rank in ranking] if self._texts else ranking


@_synchronous("/predict", body=bodies.PredictRequest.openapi_schema, response_model=TeiPredictReply)
class TeiPredictCall(Call):
    """Labels with scores, best first, for a text, a pair or a batch."""

    items_field = "inputs"

    def __init__(self, fields: Json) -> None:
        # To TEI, a list of strings is one text or one pair, and only a list of lists is a batch.
        # The Inference API's clients, which send `parameters`, expect a list for each text.
        match fields:
            case {"inputs": str() | [str(), *_] as inputs} if fields.get("parameters") is None:
                self._is_batch, fields = False, fields | {"inputs": [inputs]}
            case _:
                self._is_batch = True
        request = bodies.PredictRequest.parse(fields)
        activation = "none" if request.raw_scores else request.function_to_apply
        own = {"input": request.inputs, "top_n": request.top_k, "activation": activation, "allow_empty": True}
        super().__init__(ClassifyBody.parse(request.shared_with(ClassifyBody) | own), fields)

    def reply(self, result: Json) -> Any:
        predictions = [item["labels"] for item in result["items"]]
        return predictions if self._is_batch else predictions[0]


def _any_call(catalog: Catalog, fields: Json) -> Call:
    """The body's own fields say what it asks for. Where they do not, the models that exist do."""
    if "query" in fields or "texts" in fields:
        return TeiRerankCall(fields)
    if isinstance(inputs := fields.get("inputs"), dict) and "text" not in inputs:
        return TeiSimilarityCall(fields)
    options = {name for name, value in bodies.flattened(fields).items() if value is not None}
    if options & _EMBED_ONLY:
        return TeiEmbedCall(fields)
    model = model_of(fields)
    prefers_labels = fields.get("parameters") is not None or not catalog.get("embed", model)
    if options & _PREDICT_ONLY or (prefers_labels and catalog.get("classify", model)):
        return TeiPredictCall(fields)
    return TeiEmbedCall(fields)


@api.route("POST /", body=bodies.any_request, parameters=[_MODEL, *QUEUE_HEADERS], response_model=TeiReply)
async def tei_root(caller: Caller) -> Response:
    """Embed, compare, rerank or classify, as the body and the registered models decide."""
    return await _answer(partial(_any_call, await caller.session.catalog()), caller)


@api.route(
    "POST /tokenize",
    body=bodies.TokenizeRequest.openapi_schema,
    parameters=[_MODEL],
    response_model=tokens.TeiTokenizeReply,
)
async def tei_tokenize(caller: Caller) -> Response:
    """Each text's tokens, with the model's prompt and uncut."""

    def read(fields: Json) -> tuple[bodies.TokenizeRequest, str | None]:
        return bodies.TokenizeRequest.parse(fields), model_of(fields | _model_in_url(caller))

    request, name = await caller.parse(read)
    model = await info.loaded_encoder(caller.session, name)
    if request.fingerprint not in (None, model.fingerprint):
        model = await caller.session.model(model.kind, model.name, request.fingerprint)
    caller.answered_by(model.fingerprint)
    reply = await tokens.tokenize(await caller.session.tokenizer(model), request)
    return JsonReply(reply)


@api.route("GET /info", parameters=[_MODEL])
async def tei_info(caller: Caller) -> info.TeiInfo:
    """One model and its limits."""
    model = await info.loaded_encoder(caller.session, model_of(_model_in_url(caller)))
    caller.answered_by(model.fingerprint)
    return info.describe(model, caller.gateway.limits.connections)
