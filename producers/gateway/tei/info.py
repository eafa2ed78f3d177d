"""GET /info, and the choice of a model for the routes that take one of any kind."""

from importlib.metadata import version

from pydantic import BaseModel, Field

from busload.errors import BusloadError, UnknownModel
from busload.producers.session import Session
from busload.wire.limits import MAX_ITEMS
from busload.wire.models import ModelInfo

_TYPES = {"embed": "embedding", "rerank": "reranker", "classify": "classifier"}
_UNKNOWN = "unknown"
_VERSION = version("busload")


class TeiEmbeddingModel(BaseModel):
    pooling: str


class TeiClassifierModel(BaseModel):
    id2label: dict[str, str]
    label2id: dict[str, int]


class TeiInfo(BaseModel):
    model_id: str
    model_sha: None = None
    model_dtype: str
    served_model_name: str
    model_type: dict[str, TeiEmbeddingModel | TeiClassifierModel] = Field(
        description="Its one key is embedding, reranker or classifier."
    )
    max_concurrent_requests: int
    max_input_length: int
    max_batch_tokens: int
    max_batch_requests: int | None
    max_client_batch_size: int = MAX_ITEMS
    auto_truncate: bool = True
    tokenization_workers: int = 1
    version: str = Field(_VERSION, description="busload's own.")
    sha: None = None
    docker_label: None = None


async def loaded_encoder(session: Session, name: str | None) -> ModelInfo:
    """The named model, or else the default of the first of embed, rerank and classify that has one."""
    catalog = await session.catalog()
    model = next(filter(None, (catalog.get(kind, name) for kind in _TYPES)), None)
    if model is None:
        missing = "is the default" if name is None else f"is named {name[:256]!r}"
        known = ", ".join(repr(other) for kind, other in catalog.models if kind in _TYPES)
        advice = f"the known ones are {known}" if known else "start one with `busload worker --embed MODEL`"
        raise UnknownModel(f"no embed, rerank or classify model {missing}; {advice}", param="model")
    if model.fingerprint is None:
        await session.wake(model)
        raise BusloadError(f"{model.name!r} has not loaded yet; try again", code="model_loading")
    return model


def describe(model: ModelInfo, connections: int) -> TeiInfo:
    """A remote engine leaves some facts out, and TEI's form has no null."""
    batch_tokens = model.max_batch_tokens or (model.max_tokens or 0) * (model.max_batch_size or 1)
    return TeiInfo(
        model_id=model.name,
        served_model_name=model.name,
        model_dtype=model.dtype or _UNKNOWN,
        model_type={_TYPES[model.kind]: _head(model)},
        max_concurrent_requests=connections,
        max_input_length=model.max_tokens or batch_tokens,
        max_batch_tokens=batch_tokens,
        max_batch_requests=model.max_batch_size,
    )


def _head(model: ModelInfo) -> TeiEmbeddingModel | TeiClassifierModel:
    if model.kind == "embed":
        return TeiEmbeddingModel(pooling=model.pooling or _UNKNOWN)
    labels = dict(enumerate(model.labels or ["LABEL_0"]))  # transformers' name for a reranker's one score
    return TeiClassifierModel(
        id2label={str(number): label for number, label in labels.items()},
        label2id={label: number for number, label in labels.items()},
    )
