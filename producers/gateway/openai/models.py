"""OpenAI's /v1/models."""

from typing import Literal, Self

from pydantic import BaseModel, Field

from busload.errors import UnknownModel
from busload.kinds import MODEL_KINDS
from busload.producers.gateway.http.api import Api
from busload.producers.gateway.http.caller import Caller
from busload.store.workers import Workers
from busload.wire.models import ModelInfo

api = Api("Models")


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    kind: str = Field(json_schema_extra={"enum": [*MODEL_KINDS]})
    fingerprint: str | None = Field(description="Null until a worker has loaded the model.")
    loaded: bool = Field(description="Whether a worker has it loaded now. If not, a request waits for that.")
    base: str | None = Field(description="For an adapter, the model that it runs on.")
    dimensions: int | None
    max_tokens: int | None
    alias_of: str | None = Field(description="The model's own name, if `id` is an alias.")

    @classmethod
    def of(cls, name: str, model: ModelInfo, workers: Workers) -> Self:
        facts = model.model_dump(include=set(cls.model_fields))
        alias_of = None if name == model.name else model.name
        loaded = workers.is_loaded(model)
        return cls(id=name, object="model", owned_by="busload", alias_of=alias_of, loaded=loaded, **facts)


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]


@api.route("GET /v1/models", errors=[503])
async def list_models(caller: Caller) -> ModelList:
    """Every model and alias that the caller may use, whether or not a worker is serving it now."""
    catalog, workers = await caller.session.catalog(), await caller.session.workers()
    data = [Model.of(name, model, workers) for name, model in catalog.names() if model.kind in MODEL_KINDS]
    return ModelList(object="list", data=data)


@api.route("GET /v1/models/{model:path}", errors=[404, 503])
async def get_model(caller: Caller, model: str) -> Model:
    """One model, by its name."""
    catalog = await caller.session.catalog()
    for kind in sorted(MODEL_KINDS):
        if known := catalog.get(kind, model):
            return Model.of(model, known, await caller.session.workers())
    raise UnknownModel(f"there is no model named {model[:256]!r}; /v1/models lists them", param="model")
