"""The rerank engine: a cross-encoder scores each document against the query."""

from collections.abc import Callable, Sequence
from functools import partial

from sentence_transformers import CrossEncoder
from torch import Tensor, nn

from busload.errors import InvalidRequest, ItemError, ModelLoadError
from busload.kinds.rerank import RerankBody
from busload.workers.engines.encoder.checkpoint import EncoderCheckpoint
from busload.workers.engines.encoder.heads import ClassifierHead
from busload.workers.engines.encoder.model import Encoder
from busload.workers.engines.encoder.precision import load_model
from busload.workers.engines.encoder.rungs import EncoderSpec
from busload.workers.engines.encoder.scores import scores
from busload.workers.engines.protocol import BatchEngine, BatchOutput, EngineOptions, Item
from busload.workers.engines.reloading import load_or_reopen


def load(options: EngineOptions) -> BatchEngine:
    return load_or_reopen(options, RerankEngine)


class RerankEngine(Encoder):
    def __init__(self, options: EngineOptions) -> None:
        checkpoint = EncoderCheckpoint(CrossEncoder, options, "rerank")
        model = load_model(CrossEncoder, checkpoint, options)
        if model.num_labels != 1:
            reason = f"it gives {model.num_labels} scores a pair, not one"
            raise ModelLoadError(f"cannot rerank with {options.model}: {reason}")
        spec = EncoderSpec(
            "scores",
            texts_per_item=(2,),
            load=partial(load_model, CrossEncoder, checkpoint),
            head=ClassifierHead,
        )
        self._activation: Callable[[Tensor], Tensor] = model.activation_fn or nn.Identity()
        super().__init__(model, spec, checkpoint, options, activation=type(self._activation).__name__)

    def prepare(self, body: RerankBody) -> Sequence[Item | ItemError]:
        if not (body.query or body.allow_empty):
            raise InvalidRequest("the query is empty", code="empty_input", param="query")
        documents = body.documents
        if body.max_tokens_per_doc and body.may_cut_documents:
            documents = self._preprocessing.shortened(documents, body.max_tokens_per_doc)
        slots = self._preprocessing.prepare([(body.query, each) for each in documents], body, body.activation)
        for slot, document, sent in zip(slots, documents, body.documents, strict=True):
            if isinstance(slot, Item) and len(document) < len(sent):
                slot.truncated = True
        return slots

    def run(self, items: Sequence[Item]) -> BatchOutput:
        logits, padding = self._answer(items)
        return BatchOutput([score for (score,) in scores(logits, items, self._activation)], padding)
