"""transformers' `generate()`, one token at a time and with the tokens chosen from outside.

It is left to prepare the encoder's output, the cache and the positions, each as its model needs them. Then it
calls its decoding loop, and that is where we take over.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from busload.workers.engines.models.stock import RowAdapters
from busload.workers.engines.ops.interface import Indices


def keep_only_start_tokens(model: Any) -> None:
    """Drop the model's own preferences for beams, lengths and penalties: the request decides those."""
    names = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id")
    starts = {name: getattr(model.generation_config, name, None) for name in names}
    pad = model.generation_config.pad_token_id or 0
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=pad, **starts)


class SteppedGenerate:
    _ids: Tensor  # all that the decoder has read
    _state: dict[str, Any]  # its other arguments

    def __init__(
        self, model: Any, inputs: list[list[int]], steps: int, rows: RowAdapters, adapters: Indices | None
    ) -> None:
        """`adapters` has a number for each input, which the model's layers learn through `rows`."""
        self._model = model
        self._inputs = inputs
        self._steps = steps
        self._rows = rows
        self._adapters = adapters

    def start(self) -> Tensor:
        """The logits for each input's first token."""
        ids, mask = self._padded()
        self._rows.numbers = self._adapters  # for the encoder
        self._model.generate(
            ids, attention_mask=mask, max_new_tokens=self._steps, custom_generate=self._take_over
        )
        return self._forward(is_first_iteration=True)

    def feed(self, tokens: list[int]) -> Tensor:
        """The logits that follow these tokens."""
        self._ids = torch.cat([self._ids, self._ids.new_tensor(tokens)[:, None]], dim=1)
        return self._forward(next_sequence_length=1 if self._state["use_cache"] else None)

    def keep(self, rows: list[int]) -> None:
        """Drop all other rows."""
        index, state = self._ids.new_tensor(rows), self._state
        self._ids = self._ids[index]
        self._adapters = None if self._adapters is None else self._adapters[rows]
        for name, value in state.items():
            if hasattr(value, "reorder_cache"):
                value.reorder_cache(index)
            elif name == "encoder_outputs":
                state[name] = BaseModelOutput(value.last_hidden_state[index])
            elif isinstance(value, Tensor):  # masks and positions, which may come in several planes
                state[name] = value.index_select(-2, index)

    def _take_over(self, model: Any, input_ids: Tensor, logits_processor: Any, **state: Any) -> Tensor:
        del state["stopping_criteria"], state["generation_config"]  # the rest is for the model
        self._ids, self._state, self._force_first_token = input_ids, state, logits_processor
        return input_ids

    def _forward(self, **how: Any) -> Tensor:
        model = self._model
        self._rows.numbers = self._rows.in_head = self._adapters
        inputs = model.prepare_inputs_for_generation(self._ids, **how, **self._state)
        outputs = model(**inputs, return_dict=True)
        self._state = model._update_model_kwargs_for_generation(
            outputs, self._state, is_encoder_decoder=model.config.is_encoder_decoder
        )
        logits: Tensor = self._force_first_token(self._ids, outputs.logits[:, -1].float().contiguous())
        return logits

    def _padded(self) -> tuple[Tensor, Tensor]:
        width = max(map(len, self._inputs))
        ids = torch.full((len(self._inputs), width), self._model.generation_config.pad_token_id)
        mask = torch.zeros_like(ids)
        for row, tokens in enumerate(self._inputs):
            start = 0 if self._model.config.is_encoder_decoder else width - len(tokens)
            ids[row, start : start + len(tokens)] = torch.tensor(tokens)
            mask[row, start : start + len(tokens)] = 1
        return ids.to(self._model.device), mask.to(self._model.device)
