"""What follows a transformer's layers on a packed batch. Each head is made of the stock model's modules."""

from typing import Any, NamedTuple, Protocol

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor, nn

from busload.workers.engines.encoder.packed import PackedBatch
from busload.workers.engines.encoder.pooling import PICKED, Pooler, spans_of
from busload.workers.engines.ops.interface import Numbers

EMBEDDING = "sentence_embedding"


class HeadInput(NamedTuple):
    """Where a head finds each item. It gives one of the two."""

    wanted: Numbers | None = None  # the one token that it reads. The last layer may skip the others
    spans: Numbers | None = None  # of the tokens that it pools


class Head(Protocol):
    """Its constructor takes the stock model, and raises `NotImplementedError` if that has another head."""

    def locate(self, batch: PackedBatch) -> HeadInput: ...

    def __call__(self, states: Tensor, spans: Tensor | None, task: str | None) -> Tensor:
        """One answer for each item, by the route for `task`. To be captured, it must read no value."""


class PoolingHead:
    """The model's pooling, and then its own modules."""

    def __init__(self, model: SentenceTransformer) -> None:
        pooling: Any
        _, pooling, *self._after = model
        if type(pooling) is not Pooling:
            raise NotImplementedError(f"{type(pooling).__name__} cannot read a packed batch")
        mode = pooling.pooling_mode
        self._modes = (mode,) if isinstance(mode, str) else mode
        self._picked = PICKED.get(mode) if isinstance(mode, str) else None
        self._include_prompt = pooling.include_prompt

    def locate(self, batch: PackedBatch) -> HeadInput:
        spans = spans_of(batch, self._include_prompt)
        return HeadInput(spans=spans) if self._picked is None else HeadInput(spans[:, self._picked].copy())

    def __call__(self, states: Tensor, spans: Tensor | None, task: str | None) -> Tensor:
        states = states.float()
        features: dict[str, Any] = {EMBEDDING: states, "modality": "text", "task": task}
        if spans is not None:
            pooled = list(map(Pooler(states, spans).pool, self._modes))
            features |= {EMBEDDING: torch.cat(pooled, dim=1), "token_embeddings": states[None]}
        for module in self._after:
            features = module(features)
        vectors: Tensor = features[EMBEDDING]
        return vectors


class ClassifierHead:
    """The stock classifier, given each item's first token as if it were a text of its own."""

    def __init__(self, model: CrossEncoder) -> None:
        stock: Any = model.transformers_model
        if len(model) > 1 or not hasattr(stock, "classifier"):
            raise NotImplementedError("its scores do not come from a classifier on the first token")
        if hasattr(stock, "pre_classifier"):  # DistilBERT
            before = [stock.pre_classifier, nn.ReLU()]
        elif hasattr(stock.base_model, "pooler_activation"):  # ALBERT
            before = [stock.base_model.pooler, stock.base_model.pooler_activation]
        else:  # BERT has a pooler, ModernBERT a head, and RoBERTa's classifier holds its own.
            before = [getattr(stock.base_model, "pooler", None) or getattr(stock, "head", nn.Identity())]
        self._layers = nn.Sequential(*before, stock.classifier)

    def locate(self, batch: PackedBatch) -> HeadInput:
        return HeadInput(batch.starts)

    def __call__(self, states: Tensor, spans: Tensor | None, task: str | None) -> Tensor:
        logits: Tensor = self._layers(states[:, None])
        return logits.flatten(1)


def is_classifier(architecture: str) -> bool:
    return architecture.endswith("ForSequenceClassification")
