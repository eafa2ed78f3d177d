"""The model of the windowed path: transformers' own, and what probes show of the batches that it can take."""

import logging
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from busload.workers.engines.failures import is_fatal
from busload.workers.engines.generation.adapters.adapter import apply_each
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.reference import agree, distance, probe_texts
from busload.workers.engines.generation.windowed.stepped import SteppedGenerate, keep_only_start_tokens
from busload.workers.engines.models.layers import LayerMaker, is_stock, sample_inputs
from busload.workers.engines.models.stock import RowAdapters, swap_linears, widen
from busload.workers.engines.ops.interface import Ops
from busload.workers.engines.ops.reference import TorchOps

log = logging.getLogger(__name__)


def may_swap_linears(model: Any) -> bool:
    """A swapped layer keeps no weights, and Reformer reads them only once a text is longer than any probe."""
    return is_stock(model) and model.config.model_type != "reformer"


class PaddedModel:
    """Its linear layers are those of `ops`, if that is given.

    `expected` are the logits that follow the short probe, if they were taken before now.
    """

    def __init__(
        self, checkpoint: ModelCheckpoint, model: Any, ops: Ops | None = None, expected: Tensor | None = None
    ) -> None:
        keep_only_start_tokens(model)
        self._checkpoint = checkpoint
        self._model = model
        self._row_adapters = RowAdapters()
        self._long, self.probe = probe_texts(checkpoint)
        alone = {name: self._probe_logits([name])[0] for name in apply_each(checkpoint.adapters, model)}
        self.expected = alone if expected is None else alone | {"": expected}
        adapters = [adapter.read(model) for adapter in checkpoint.adapters]
        make = LayerMaker(ops or TorchOps(checkpoint.device, checkpoint.dtype), model, adapters)
        self.ops = make.ops
        called = sample_inputs(model, lambda: self._probe_logits([""])) if ops else ()
        self._row_adapters = swap_linears(make, model, {*called, *make.adapted}, keep_weights=not ops)
        self.needs_torch_threads = not (ops and widen(model))
        self.name = f"windowed (our linear layers, {ops.name})" if ops else "windowed"
        self.may_pad = self._ignores_padding()
        self.may_shrink = self._can_drop_rows()

    def generate(self, inputs: list[list[int]], adapters: list[str], steps: int) -> SteppedGenerate:
        numbers = self._checkpoint.adapter_numbers(adapters)
        return SteppedGenerate(self._model, inputs, steps, self._row_adapters, numbers)

    def probe_distance(self, adapters: Collection[str] = ()) -> float:
        """How far it strays from the stock model under these adapters, or else under all."""
        names = list(adapters or self.expected)
        return distance(self._probe_logits(names), torch.stack([self.expected[name] for name in names]))

    def _probe_logits(self, adapters: list[str], texts: list[list[int]] | None = None) -> Tensor:
        """What follows each text, or else the short one, when its final token is fed as a decode step."""
        texts = texts or [self.probe] * len(adapters)
        call = self.generate([text[:-1] for text in texts], adapters, 2)
        call.start()
        return call.feed([text[-1] for text in texts])

    def _ignores_padding(self) -> bool:
        """Some recurrent models read their padding; those batch only prompts of one length."""
        padded = self._probe_logits(["", ""], [self._long, self.probe])[-1]
        if not (ignores := agree(padded, self.expected[""], self._checkpoint.dtype)):
            log.warning("padding changes this model's output, so only prompts of equal length share a batch")
        return ignores

    def _can_drop_rows(self) -> bool:
        """A model that keeps some of its state outside its cache must carry finished rows to the end."""
        other = self._long if self.may_pad else self.probe[::-1]
        call = self.generate([other[:-1], other[:-1], self.probe[:-1]], [""] * 3, 2)
        call.start()
        try:
            call.keep([0, 2])
            _, found = call.feed([other[-1], self.probe[-1]])
        except Exception as error:
            if is_fatal(error):
                raise
            return False
        return agree(found, self.expected[""], self._checkpoint.dtype)
