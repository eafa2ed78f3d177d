"""The classify engine: a sequence classifier, with the scores of transformers' pipeline."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sentence_transformers import CrossEncoder
from torch import nn

from busload.errors import ItemError, ModelLoadError
from busload.kinds.classify import ClassifyBody, Label
from busload.workers.engines.encoder.checkpoint import EncoderCheckpoint
from busload.workers.engines.encoder.heads import ClassifierHead, is_classifier
from busload.workers.engines.encoder.model import Encoder
from busload.workers.engines.encoder.precision import load_model
from busload.workers.engines.encoder.rungs import EncoderSpec
from busload.workers.engines.encoder.scores import scores
from busload.workers.engines.protocol import BatchEngine, BatchOutput, EngineOptions, Item
from busload.workers.engines.reloading import load_or_reopen


def load(options: EngineOptions) -> BatchEngine:
    return load_or_reopen(options, ClassifyEngine)


def _open(checkpoint: EncoderCheckpoint, options: EngineOptions) -> Any:
    # A classifier that was tuned from a chat model keeps that model's template, and never used it.
    return load_model(CrossEncoder, checkpoint, options, processor_kwargs={"chat_template": None})


class ClassifyEngine(Encoder):
    def __init__(self, options: EngineOptions) -> None:
        checkpoint = EncoderCheckpoint(CrossEncoder, options, "classify")
        model = _open(checkpoint, options)
        stock: Any = model.transformers_model
        if not is_classifier(architecture := type(stock).__name__):
            raise ModelLoadError(f"{options.model} is a {architecture}, not a sequence classifier")
        self._labels = [str(stock.config.id2label[index]) for index in range(stock.config.num_labels)]
        self._activation = _activation(stock.config)
        spec = EncoderSpec(
            "scores", texts_per_item=(1, 2), load=partial(_open, checkpoint), head=ClassifierHead
        )
        activation = type(self._activation).__name__
        super().__init__(model, spec, checkpoint, options, labels=self._labels, activation=activation)
        self.info = replace(self.info, dimensions=len(self._labels), labels=self._labels)

    def prepare(self, body: ClassifyBody) -> Sequence[Item | ItemError]:
        return self._preprocessing.prepare([tuple(texts) for texts in body.input], body, body.activation)

    def run(self, items: Sequence[Item]) -> BatchOutput:
        logits, padding = self._answer(items)
        rows = scores(logits, items, self._activation)
        return BatchOutput([list(map(Label, self._labels, row)) for row in rows], padding)


def _activation(config: Any) -> nn.Module:
    if config.problem_type == "regression":
        return nn.Identity()
    if config.problem_type == "multi_label_classification" or config.num_labels == 1:
        return nn.Sigmoid()
    return nn.Softmax(dim=-1)
