"""The embedding engine: any sentence-transformers model, with its own pooling, layers and prompts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Normalize, Router
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import nn

from busload.errors import InvalidRequest, ItemError
from busload.kinds.embed import EmbedBody, scale_to_unit
from busload.workers.engines.encoder.checkpoint import EncoderCheckpoint
from busload.workers.engines.encoder.heads import EMBEDDING, PoolingHead
from busload.workers.engines.encoder.model import Encoder
from busload.workers.engines.encoder.precision import load_model
from busload.workers.engines.encoder.rungs import EncoderSpec
from busload.workers.engines.protocol import BatchEngine, BatchOutput, EngineOptions, Item
from busload.workers.engines.reloading import load_or_reopen


def load(options: EngineOptions) -> BatchEngine:
    return load_or_reopen(options, EmbedEngine)


def _open(checkpoint: EncoderCheckpoint, options: EngineOptions) -> tuple[SentenceTransformer, bool]:
    """The model up to its last normalisation, and whether it has one."""
    model = load_model(SentenceTransformer, checkpoint, options)
    return model, _take_off_normalize(model)


class EmbedEngine(Encoder):
    def __init__(self, options: EngineOptions) -> None:
        checkpoint = EncoderCheckpoint(SentenceTransformer, options, "embed")
        model, self._normalises = _open(checkpoint, options)
        spec = EncoderSpec(
            EMBEDDING, texts_per_item=(1,), load=lambda again: _open(checkpoint, again)[0], head=PoolingHead
        )
        poolings = [module for module in model.modules() if isinstance(module, Pooling)]
        pooling = [(each.pooling_mode, each.include_prompt) for each in poolings]
        super().__init__(model, spec, checkpoint, options, pooling=pooling, normalisation=self._normalises)
        self._dimensions = min(self._probes.width, model.truncate_dim or self._probes.width)
        mode = str(poolings[0].pooling_mode) if poolings else None
        self.info = replace(self.info, dimensions=self._dimensions, pooling=mode)

    def prepare(self, body: EmbedBody) -> Sequence[Item | ItemError]:
        dimensions = body.dimensions or self._dimensions
        if dimensions > self._dimensions:
            message = f"dimensions is {dimensions}, but this model's vectors have only {self._dimensions}"
            raise InvalidRequest(message, param="dimensions")
        form = (dimensions, self._normalises and body.normalize is not False)
        return self._preprocessing.prepare([(text,) for text in body.input], body, form)

    def run(self, items: Sequence[Item]) -> BatchOutput:
        rows, padding = self._answer(items)
        vectors: list[NDArray[np.float32]] = []
        for (size, normalize), alike in groupby(item.payload.form for item in items):
            block = rows[len(vectors) : len(vectors) + len(list(alike)), :size]
            vectors.extend(scale_to_unit(block) if normalize else block)
        return BatchOutput(vectors, padding)


def _take_off_normalize(layers: nn.Sequential) -> bool:
    """Whether it ended by normalising, on every route. `run` does that, once a vector has its final width."""
    ends = _ends(layers)
    if not all(_normalises(end[-1]) for end in ends):
        return False
    for end in ends:
        end[-1] = nn.Identity()
    return True


def _ends(layers: Any) -> list[nn.Sequential]:
    if not isinstance(last := layers[-1], Router):
        return [layers]
    return [end for route in last.sub_modules.values() for end in _ends(route)]


def _normalises(module: nn.Module) -> bool:
    return (
        isinstance(module, Normalize) and module.module_input_name == module.module_output_name == EMBEDDING
    )
