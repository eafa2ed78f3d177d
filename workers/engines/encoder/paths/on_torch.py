"""The two ways to run an encoder on torch: packed, which is fast, and padded, which suits any model."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers.base.model import BaseModel
from sentence_transformers.util import batch_to_device
from torch import Tensor
from transformers import PreTrainedModel

from busload.batching.packing import longest_first, padded_groups
from busload.workers.engines.encoder.paths.attention import PACKED_ATTENTION, check_kernel
from busload.workers.engines.encoder.paths.row import Head, PackedRow
from busload.workers.engines.encoder.tokens import EncoderTokenizer, Tokenized
from busload.workers.engines.hardware.cores import CoreShare

# The padding that is cheaper to compute than one more model call, in tokens.
_PADDING_ALLOWANCE = {"cpu": 32, "cuda": 2048}


class EncoderOutput(NamedTuple):
    rows: NDArray[np.float32]  # one for each item
    padding: int = 0


class EncoderPath(Protocol):
    name: str
    allowance: int  # the most padding that one more item can add to a batch

    def answer(self, batch: Sequence[Tokenized]) -> EncoderOutput: ...

    def close(self) -> None: ...


class PaddedPath:
    """The model's own forward pass, on groups of similar length; without `pad`, of equal length."""

    def __init__(
        self, model: BaseModel, output: str, tokenizer: EncoderTokenizer, cores: CoreShare, *, pad: bool
    ) -> None:
        self.name = "padded" if pad else "equal lengths only"
        self._model = model
        self._output = output
        self._tokenizer = tokenizer
        self._cores = cores
        self._device = model.device
        self.allowance = _PADDING_ALLOWANCE[self._device.type] if pad else 0

    @torch.inference_mode()
    def answer(self, batch: Sequence[Tokenized]) -> EncoderOutput:
        self._cores.adjust()
        lengths = [len(item.ids) for item in batch]
        groups = self._groups(batch)
        inputs = [batch_to_device(self._tokenizer.pad([batch[i] for i in g]), self._device) for g in groups]
        padding = sum(features["input_ids"].numel() for features in inputs) - sum(lengths)
        forward = partial(self._model, **batch[0].prompt.arguments)
        outputs = [forward(inputs.pop(0))[self._output].reshape(len(group), -1) for group in groups]
        return EncoderOutput(in_item_order(outputs, groups), padding)

    def close(self) -> None:
        pass

    def _groups(self, batch: Sequence[Tokenized]) -> list[list[int]]:
        """An item that brings its own features runs alone."""
        rest = [index for index, item in enumerate(batch) if not item.features]
        groups = padded_groups([len(batch[index].ids) for index in rest], self.allowance)
        alone = [[index] for index, item in enumerate(batch) if item.features]
        return [[rest[place] for place in group] for group in groups] + alone


class PackedPath:
    """The stock model class on one packed row. The model keeps the packed attention."""

    name = "packed"
    allowance = 0

    def __init__(self, backbone: PreTrainedModel, head: Head, cores: CoreShare) -> None:
        if not backbone.is_backend_compatible():
            raise NotImplementedError(f"{type(backbone).__name__} has attention of its own")
        self._backbone = backbone
        self._embeddings = getattr(backbone, "embeddings", None)
        self._head = head
        self._cores = cores
        self._device = backbone.device
        check_kernel(backbone.config, backbone.dtype, backbone.device)
        backbone.set_attn_implementation(PACKED_ATTENTION)

    @torch.inference_mode()
    def answer(self, batch: Sequence[Tokenized]) -> EncoderOutput:
        self._cores.adjust()
        order = longest_first([len(item.ids) for item in batch])
        row = PackedRow.of([batch[index] for index in order], self._embeddings, self._device)
        states = self._backbone(**row.inputs, packed_row=row, use_cache=False).last_hidden_state[0]
        if self._head.reads_first_token_only:
            states = states[row.bounds[:-1]]
        return EncoderOutput(in_item_order([self._head(states, row, batch[0])], [order]))

    def close(self) -> None:
        pass


def in_item_order(outputs: Sequence[Tensor], groups: Sequence[Sequence[int]]) -> NDArray[np.float32]:
    """Undo a grouping. On a GPU, this is the one place where a batch waits for the device."""
    rows: NDArray[np.float32] = torch.cat(list(outputs)).float().cpu().numpy()
    return rows[np.argsort(list(chain.from_iterable(groups)))]
