"""A stock transformers model, run on one row of packed tokens with our attention in place of its own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from busload.batching.scheduler.sequences import TokenChunk
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.paged.runner import ModelRunner, Packed
from busload.workers.engines.models.layers import LayerMaker, sample_inputs
from busload.workers.engines.models.llama import layer_windows
from busload.workers.engines.models.stock import (
    AttentionBridge,
    RowAdapters,
    freeze_ropes,
    swap_linears,
    widen,
)
from busload.workers.engines.ops.interface import KVCache

_KNOWN_LAYERS = {"full_attention", "sliding_attention"}


def refusal(model: Any) -> str | None:
    """Why it cannot be paged, unless keys and values are all that it remembers of earlier tokens."""
    if model.config.is_encoder_decoder:
        return "it has an encoder"
    if unknown := set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _KNOWN_LAYERS:
        return f"it has {' and '.join(sorted(unknown))} layers"
    if getattr(model, "_is_stateful", False):
        return "it has recurrent layers"
    return None if model._can_set_attn_implementation() else "its attention cannot be replaced"


class StockRunner(ModelRunner):
    name = "stock layers"

    def __init__(self, checkpoint: ModelCheckpoint, make: LayerMaker, model: Any) -> None:
        super().__init__(checkpoint, make, model)
        freeze_ropes(model)
        zero = torch.zeros(1, dtype=torch.long, device=checkpoint.device)
        one_token = partial(_call, model, zero, zero, zero)
        called = set(sample_inputs(model, one_token))
        bridge = AttentionBridge(self.ops, model, one_token, causal=True)
        self.layers = bridge.specs
        # A window is usually far longer than the texts that are checked, which could not reveal a wrong one.
        if [layer.window for layer in self.layers] != layer_windows(checkpoint.config.get_text_config()):
            raise NotImplementedError("its layers do not attend as its configuration says")
        if self.ops.has_faster_linear:
            adapters = swap_linears(make, model, called | make.adapted)
            self.needs_torch_threads = not widen(model)
        else:
            adapters = swap_linears(make, model, make.adapted, keep_weights=True)
        self._forward = self._captured(partial(_forward, model, bridge, adapters))

    def _logits(self, cache: KVCache, chunks: Sequence[TokenChunk], packed: Packed) -> Tensor:
        positions = np.array([at for chunk in chunks for at in range(chunk.start, chunk.end)])
        return self._forward(*packed, positions, self._plan(cache, chunks))


def _forward(model: Any, bridge: AttentionBridge, adapters: RowAdapters, *given: Any) -> Tensor:
    tokens, wanted, adapters.numbers, adapters.in_head, positions, plan = given
    with bridge.over(plan):
        return _call(model, *map(torch.as_tensor, (tokens, positions, wanted)))


def _call(model: Any, tokens: Tensor, positions: Tensor, wanted: Tensor) -> Tensor:
    output = model(
        input_ids=tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=wanted
    )
    logits: Tensor = output.logits[0]
    return logits
