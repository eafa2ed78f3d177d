"""The embedding engine: any sentence-transformers model, with its own pooling, layers and prompts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Normalize, Router
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import nn

from busload.errors import InvalidRequest, ItemError
from busload.kinds.embed import EmbedBody, unit
from busload.workers.engines.encoder.checkpoint import EncoderCheckpoint
from busload.workers.engines.encoder.heads import EMBEDDING, PoolingHead
from busload.workers.engines.encoder.model import Encoder
from busload.workers.engines.encoder.precision import load_model
from busload.workers.engines.encoder.tokens import Tokenized
from busload.workers.engines.encoder.trial import EncoderSpec
from busload.workers.engines.loading import loading
from busload.workers.engines.protocol import BatchEngine, BatchOutput, EngineOptions, Item


def load(options: EngineOptions) -> BatchEngine:
    with loading(options):
        return EmbedEngine(EncoderCheckpoint(SentenceTransformer, options, "embed"), options)


def _open(checkpoint: EncoderCheckpoint, options: EngineOptions) -> tuple[SentenceTransformer, bool]:
    """The model up to its last normalisation, and whether it has one."""
    model = load_model(SentenceTransformer, checkpoint, options)
    return model, _take_off_normalize(model)


class _Wanted(NamedTuple):
    text: Tokenized
    dimensions: int
    normalize: bool


class EmbedEngine:
    def __init__(self, checkpoint: EncoderCheckpoint, options: EngineOptions) -> None:
        model, self._normalises = _open(checkpoint, options)
        spec = EncoderSpec(
            EMBEDDING, texts_per_item=(1,), load=lambda again: _open(checkpoint, again)[0], head=PoolingHead
        )
        poolings = [module for module in model.modules() if isinstance(module, Pooling)]
        self._encoder = Encoder(model, spec, checkpoint, options)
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
        form = (dimensions, self._normalises and body.normalize is not False)
        slots = self._encoder.prepare(
            sources, body.prompt_name, truncate=body.truncate, direction=body.truncation_direction
        )
        for slot in slots:
            if isinstance(slot, Item):
                slot.payload, slot.identity = _Wanted(slot.payload, *form), (slot.identity, form)
        return slots

    def run(self, items: Sequence[Item]) -> BatchOutput:
        wanted: list[_Wanted] = [item.payload for item in items]
        rows, padding = self._encoder.answer([one.text for one in wanted])
        vectors = [
            unit(row[:size]) if normalize else row[:size]
            for row, (_, size, normalize) in zip(rows, wanted, strict=True)
        ]
        return BatchOutput(vectors, padding)

    def close(self) -> None:
        self._encoder.close()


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
