"""The rerank engine: a cross-encoder scores each document against the query."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sentence_transformers import CrossEncoder
from torch import Tensor, nn

from busload.errors import InvalidRequest, ItemError, ModelLoadError
from busload.kinds.rerank import RerankBody
from busload.workers.engines.encoder.activations import score, with_activation
from busload.workers.engines.encoder.checkpoint import EncoderCheckpoint
from busload.workers.engines.encoder.heads import ClassifierHead
from busload.workers.engines.encoder.model import Encoder
from busload.workers.engines.encoder.precision import load_model
from busload.workers.engines.encoder.trial import EncoderSpec
from busload.workers.engines.loading import loading
from busload.workers.engines.protocol import BatchEngine, BatchOutput, EngineOptions, Item


def load(options: EngineOptions) -> BatchEngine:
    with loading(options):
        return RerankEngine(EncoderCheckpoint(CrossEncoder, options, "rerank"), options)


def _open(checkpoint: EncoderCheckpoint, options: EngineOptions) -> Any:
    return load_model(CrossEncoder, checkpoint, options)


class RerankEngine:
    def __init__(self, checkpoint: EncoderCheckpoint, options: EngineOptions) -> None:
        model = _open(checkpoint, options)
        if model.num_labels != 1:
            reason = f"it gives {model.num_labels} scores a pair, not one"
            raise ModelLoadError(f"cannot rerank with {options.model}: {reason}")
        spec = EncoderSpec(
            "scores", texts_per_item=(2,), load=partial(_open, checkpoint), head=ClassifierHead
        )
        self._activation: Callable[[Tensor], Tensor] = model.activation_fn or nn.Identity()
        self._encoder = Encoder(model, spec, checkpoint, options)
        self.info = self._encoder.describe(activation=type(self._activation).__name__)

    def prepare(self, body: RerankBody) -> Sequence[Item | ItemError]:
        if not (body.query or body.allow_empty):
            raise InvalidRequest("the query is empty", code="empty_input", param="query")
        documents = body.documents
        if body.max_tokens_per_doc and body.may_cut_documents:
            documents = self._encoder.shortened(documents, body.max_tokens_per_doc)
        pairs = [(body.query, document) for document in documents]
        slots = self._encoder.prepare(
            pairs,
            body.prompt_name,
            truncate=body.truncate,
            direction=body.truncation_direction,
            allow_empty=body.allow_empty,
        )
        for slot, document, sent in zip(slots, documents, body.documents, strict=True):
            if isinstance(slot, Item) and len(document) < len(sent):
                slot.truncated = True
        return with_activation(slots, body.activation)

    def run(self, items: Sequence[Item]) -> BatchOutput:
        scores, padding = score(self._encoder, items, self._activation)
        return BatchOutput([row[0] for row in scores], padding)

    def close(self) -> None:
        self._encoder.close()
