"""The ways to run an encoder: packed, which is fast, and padded, which suits any model."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers.base.model import BaseModel
from sentence_transformers.util import batch_to_device
from torch import Tensor

from busload.batching.packing import padded_groups
from busload.workers.engines.encoder.heads import Head
from busload.workers.engines.encoder.packed import PackedBatch
from busload.workers.engines.encoder.tokens import EncoderTokenizer, Tokenized
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.hardware.devices import download
from busload.workers.engines.models.bert import Bert
from busload.workers.engines.models.layers import LayerMaker
from busload.workers.engines.models.stock import AttentionBridge
from busload.workers.engines.ops.interface import AttentionSpec, Indices, Numbers, Ops, Plan

# The padding that is cheaper to compute than one more model call, in tokens.
_PADDING_ALLOWANCE = {"cpu": 32, "cuda": 2048}

Columns = tuple[Numbers, Numbers, Numbers | None]  # each token's id, position and type


class EncoderOutput(NamedTuple):
    rows: NDArray[np.float32]  # one for each item
    padding: int = 0


class EncoderPath(Protocol):
    allowance: int  # the most padding that one more item can add to a batch

    @property
    def ops(self) -> Ops | None: ...

    def answer(self, batch: Sequence[Tokenized]) -> EncoderOutput: ...

    def close(self) -> None: ...


class Layers(Protocol):
    """A transformer without its head."""

    attention_specs: Sequence[AttentionSpec]

    def columns(self, batch: PackedBatch) -> Columns: ...

    def __call__(self, plan: Plan, wanted: Indices | None, *columns: Indices | None) -> Tensor:
        """The last hidden states of the tokens `wanted`, or else of all."""


class OurLayers:
    """Our BERT, as one call."""

    def __init__(self, make: LayerMaker, backbone: Any) -> None:
        self._pad_id = _pad_id(backbone)
        bert = Bert(make, backbone)
        self.attention_specs: Sequence[AttentionSpec] = [bert.attention_spec]
        self._forward = make.ops.record(bert)

    def columns(self, batch: PackedBatch) -> Columns:
        type_ids = np.zeros_like(batch.ids) if batch.type_ids is None else batch.type_ids
        return batch.ids, batch.positions(self._pad_id), type_ids

    def __call__(self, plan: Plan, wanted: Indices | None, *columns: Indices | None) -> Tensor:
        return self._forward(*columns, plan, wanted)


class StockLayers:
    """The model's own class, which is given the backend's attention."""

    def __init__(self, ops: Ops, backbone: Any, sample: PackedBatch) -> None:
        self._backbone = backbone
        self._device = ops.device
        self._pad_id = _pad_id(backbone)
        # DistilBERT's tokenizer can give what its model has no use for.
        self._takes_types = "token_type_ids" in inspect.signature(backbone.forward).parameters
        self._bridge = AttentionBridge(ops, backbone, partial(self._forward, self.columns(sample)))
        self.attention_specs: Sequence[AttentionSpec] = self._bridge.specs

    def columns(self, batch: PackedBatch) -> Columns:
        return batch.ids, batch.positions(self._pad_id), batch.type_ids if self._takes_types else None

    def __call__(self, plan: Plan, wanted: Indices | None, *columns: Indices | None) -> Tensor:
        with self._bridge.over(plan):
            states = self._forward(columns)
        return states if wanted is None else states[wanted]

    def _forward(self, columns: Sequence[Indices | None]) -> Tensor:
        inputs = {
            name: torch.as_tensor(column, device=self._device)[None]
            for name, column in zip(("input_ids", "position_ids", "token_type_ids"), columns, strict=True)
            if column is not None
        }
        states: Tensor = self._backbone(**inputs, use_cache=False).last_hidden_state[0]
        return states


class PackedPath:
    """A batch is one captured step, from its tokens to its answers."""

    allowance = 0

    def __init__(self, ops: Ops, layers: Layers, head: Head, cores: CoreShare) -> None:
        self.ops, self._layers, self._head, self._cores = ops, layers, head, cores
        # A router runs other modules for each task, so each has a step of its own.
        self._step_for = cache(lambda task: ops.capture(partial(_step, layers, head, task)))

    @torch.inference_mode()
    def answer(self, batch: Sequence[Tokenized]) -> EncoderOutput:
        self._cores.adjust(for_torch=False)
        packed, step = PackedBatch(batch), self._step_for(batch[0].prompt.task)
        plan = self.ops.plan(packed.segments)
        return EncoderOutput(_on_host(step(plan, *self._head.locate(packed), *self._layers.columns(packed))))

    def close(self) -> None:
        self.ops.close()


def _step(
    layers: Layers,
    head: Head,
    task: str | None,
    plan: Plan,
    wanted: Indices | None,
    spans: Indices | None,
    *columns: Indices | None,
) -> Tensor:
    states = layers(plan, wanted, *columns)
    return head(states, None if spans is None else torch.as_tensor(spans), task)


@dataclass
class PaddedPath:
    """The model's own forward pass, on groups of similar length; without `pad`, of equal length."""

    model: BaseModel
    output: str
    tokenizer: EncoderTokenizer
    cores: CoreShare
    pad: bool
    ops: Ops | None = None  # that its linear layers were moved to

    def __post_init__(self) -> None:
        self._device = self.model.device
        self.allowance = _PADDING_ALLOWANCE[self._device.type] if self.pad else 0

    @torch.inference_mode()
    def answer(self, batch: Sequence[Tokenized]) -> EncoderOutput:
        self.cores.adjust(for_torch=self.ops is None)
        groups = self._groups(batch)
        inputs = [batch_to_device(self.tokenizer.pad([batch[i] for i in g]), self._device) for g in groups]
        computed = sum(features["input_ids"].numel() for features in inputs)
        forward = partial(self.model, **batch[0].prompt.arguments)
        outputs = [forward(inputs.pop(0))[self.output].reshape(len(group), -1) for group in groups]
        rows = _on_host(torch.cat(outputs))[np.argsort(list(chain.from_iterable(groups)))]
        return EncoderOutput(rows, padding=computed - sum(len(item.ids) for item in batch))

    def close(self) -> None:
        if self.ops:
            self.ops.close()

    def _groups(self, batch: Sequence[Tokenized]) -> list[list[int]]:
        """An item that brings its own features runs alone."""
        rest = [index for index, item in enumerate(batch) if not item.features]
        groups = padded_groups([len(batch[index].ids) for index in rest], self.allowance)
        alone = [[index] for index, item in enumerate(batch) if item.features]
        return [[rest[place] for place in group] for group in groups] + alone


def _pad_id(backbone: Any) -> int | None:
    return getattr(getattr(backbone, "embeddings", None), "padding_idx", None)


def _on_host(answers: Tensor) -> NDArray[np.float32]:
    """On a GPU, this is the one place where a batch waits for the device."""
    return download(answers.float())()
