"""The embedding engine: any sentence-transformers model, with its own pooling, layers and prompts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Normalize
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor

from busload.errors import InvalidRequest, ItemError
from busload.kinds.embed import EmbedBody
from busload.workers.engines.encoder.model import Encoder
from busload.workers.engines.encoder.paths.row import PackedRow
from busload.workers.engines.encoder.precision import load_model, take_snapshot
from busload.workers.engines.encoder.tokens import Tokenized
from busload.workers.engines.encoder.trial import EncoderSpec
from busload.workers.engines.loading import loading
from busload.workers.engines.protocol import BatchEngine, BatchOutput, EngineOptions, Item
from busload.workers.engines.snapshot import Snapshot


def load(options: EngineOptions) -> BatchEngine:
    with loading(options):
        return EmbedEngine(take_snapshot(SentenceTransformer, options, "embed"), options)


def _open(snapshot: Snapshot, options: EngineOptions) -> SentenceTransformer:
    return load_model(SentenceTransformer, snapshot, options)


class _Wanted(NamedTuple):
    text: Tokenized
    dimensions: int


class EmbedEngine:
    def __init__(self, snapshot: Snapshot, options: EngineOptions) -> None:
        model = _open(snapshot, options)
        spec = EncoderSpec(
            "sentence_embedding", texts_per_item=(1,), load=partial(_open, snapshot), head=_PoolingHead
        )
        poolings = [module for module in model.modules() if isinstance(module, Pooling)]
        self._prompts = {name: prompt or "" for name, prompt in model.prompts.items()}
        self._normalises = isinstance(model[-1], Normalize)
        self._encoder = Encoder(model, spec, snapshot, options)
        self._dimensions = min(self._encoder.width, model.truncate_dim or self._encoder.width)
        info = self._encoder.describe(
            self._dimensions,
            pooling=[(pooling.pooling_mode, pooling.include_prompt) for pooling in poolings],
            normalisation=self._normalises,
        )
        self.info = replace(info, pooling=str(poolings[0].pooling_mode) if poolings else None)

    def prepare(self, body: EmbedBody) -> Sequence[Item | ItemError]:
        dimensions = body.dimensions or self._dimensions
        if dimensions > self._dimensions:
            message = f"dimensions is {dimensions}, but this model's vectors have only {self._dimensions}"
            raise InvalidRequest(message, param="dimensions")
        sources = [(text,) for text in body.input]
        prompt = self._prompt(body.prompt_name)
        slots = self._encoder.prepare(
            sources, prompt, truncate=body.truncate, direction=body.truncation_direction
        )
        for slot in slots:
            if isinstance(slot, Item):
                slot.payload, slot.identity = _Wanted(slot.payload, dimensions), (slot.identity, dimensions)
        return slots

    def run(self, items: Sequence[Item]) -> BatchOutput:
        wanted: list[_Wanted] = [item.payload for item in items]
        rows, padding = self._encoder.answer([text for text, _ in wanted])
        vectors = [self._finish(row[:size]) for row, (_, size) in zip(rows, wanted, strict=True)]
        return BatchOutput(vectors, padding)

    def _prompt(self, name: str | None) -> str:
        if name is None:
            return self._encoder.default_prompt
        if name not in self._prompts:
            known = ", ".join(sorted(self._prompts)) or "none"
            raise InvalidRequest(f"this model has no such prompt_name (it has: {known})", param="prompt_name")
        return self._prompts[name]

    def _finish(self, vector: NDArray[np.float32]) -> NDArray[np.float32]:
        """A vector that was cut short is no longer of unit length."""
        return vector / max(float(vector @ vector) ** 0.5, 1e-12) if self._normalises else vector


class _PoolingHead:
    """The model's own modules from its pooling on. They accept a packed row as it is."""

    def __init__(self, model: SentenceTransformer) -> None:
        _, pooling, *self._after = model
        if type(pooling) is not Pooling:
            raise NotImplementedError(f"{type(pooling).__name__} cannot read a packed row")
        self._pooling = pooling
        self.reads_first_token_only = bool(pooling.pooling_mode == "cls" and pooling.include_prompt)

    def __call__(self, states: Tensor, row: PackedRow, prompt_length: int) -> Tensor:
        features: dict[str, Any] = {"sentence_embedding": states}
        if not self.reads_first_token_only:
            layout = {
                "cu_seq_lens_q": row.bounds,
                "seq_idx": row.owners[None],
                "prompt_length": prompt_length,
            }
            features = self._pooling({"token_embeddings": states[None], **layout})
        for module in self._after:
            features = module(features)
        vectors: Tensor = features["sentence_embedding"]
        return vectors
