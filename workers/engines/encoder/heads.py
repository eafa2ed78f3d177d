"""What follows a transformer's layers on a packed batch. Each head is made of the stock model's modules."""

from typing import Any, Protocol

from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor, nn

from busload.workers.engines.encoder.packed import Numbers, PackedBatch
from busload.workers.engines.hardware.devices import upload

EMBEDDING = "sentence_embedding"


class Head(Protocol):
    """Its constructor takes the stock model, and raises `NotImplementedError` if that has another head."""

    def wanted(self, batch: PackedBatch) -> Numbers | None:
        """The tokens whose hidden states it reads, if not all. The last layer may skip the others."""

    def __call__(self, states: Tensor, batch: PackedBatch) -> Tensor:
        """One answer for each item. Where the prompt matters, all the items have the same one."""


class PoolingHead:
    """The model's own modules from its pooling on, which accept packed states as they are."""

    def __init__(self, model: SentenceTransformer) -> None:
        _, pooling, *self._after = model
        if type(pooling) is not Pooling:
            raise NotImplementedError(f"{type(pooling).__name__} cannot read a packed batch")
        self._pooling = pooling
        self._takes_first = pooling.pooling_mode == "cls" and pooling.include_prompt

    def wanted(self, batch: PackedBatch) -> Numbers | None:
        return batch.bounds[:-1] if self._takes_first else None

    def __call__(self, states: Tensor, batch: PackedBatch) -> Tensor:
        features: dict[str, Any] = {EMBEDDING: states} if self._takes_first else self._pooled(states, batch)
        features |= {"modality": "text", **batch.items[0].prompt.arguments}  # for a router
        for module in self._after:
            features = module(features)
        vectors: Tensor = features[EMBEDDING]
        return vectors

    def _pooled(self, states: Tensor, batch: PackedBatch) -> Any:
        features = {
            "token_embeddings": states[None],
            "cu_seq_lens_q": upload(batch.bounds, states.device),
            "seq_idx": upload(batch.owners[None], states.device),
            "prompt_length": batch.items[0].prompt_length,
        }
        return self._pooling(features)


class ClassifierHead:
    """The stock classifier, given each item's first token as if it were a text of its own."""

    def __init__(self, model: CrossEncoder) -> None:
        stock: Any = model.transformers_model
        if len(model) > 1 or not hasattr(stock, "classifier"):
            raise NotImplementedError("its scores do not come from a classifier on the first token")
        if hasattr(stock, "pre_classifier"):  # DistilBERT
            before = [stock.pre_classifier, nn.ReLU()]
        else:  # BERT has a pooler, ModernBERT a head, and RoBERTa's classifier holds its own.
            before = [getattr(stock.base_model, "pooler", None) or getattr(stock, "head", nn.Identity())]
        self._layers = nn.Sequential(*before, stock.classifier)

    def wanted(self, batch: PackedBatch) -> Numbers:
        return batch.bounds[:-1]

    def __call__(self, states: Tensor, batch: PackedBatch) -> Tensor:
        logits: Tensor = self._layers(states[:, None])
        return logits.flatten(1)


def is_classifier(architecture: str) -> bool:
    return architecture.endswith("ForSequenceClassification")
