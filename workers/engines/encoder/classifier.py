"""The layers that turn a sequence classifier's first token into logits."""

from typing import Any

from sentence_transformers import CrossEncoder
from torch import Tensor, nn

from busload.workers.engines.encoder.paths.row import PackedRow
from busload.workers.engines.encoder.tokens import Tokenized


class ClassifierHead:
    """The stock classifier, given each item's first token as if it were a text of its own."""

    reads_first_token_only = True

    def __init__(self, model: CrossEncoder) -> None:
        stock: Any = model.transformers_model
        if len(model) > 1 or not hasattr(stock, "classifier"):
            raise NotImplementedError("its scores do not come from a classifier on the first token")
        if hasattr(stock, "pre_classifier"):  # DistilBERT
            before = [stock.pre_classifier, nn.ReLU()]
        else:  # BERT has a pooler, ModernBERT a head, and RoBERTa's classifier holds its own.
            before = [getattr(stock.base_model, "pooler", None) or getattr(stock, "head", nn.Identity())]
        self._layers = nn.Sequential(*before, stock.classifier)

    def __call__(self, states: Tensor, row: PackedRow, first: Tokenized) -> Tensor:
        logits: Tensor = self._layers(states[:, None])
        return logits.flatten(1)


def is_classifier(architecture: str) -> bool:
    return architecture.endswith("ForSequenceClassification")
