"""Any model of transformers, with a backend's linear layers or its attention in place of the stock ones."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.activations import NewGELUActivation

from busload.workers.engines.models.layers import LayerMaker
from busload.workers.engines.ops.interface import Attention, AttentionSpec, Indices, Ops, Plan, Rows

_IMPLEMENTATION = "busload"
_SINKS = "s_aux"

# Not every model hands its keyword arguments down to its attention.
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


@dataclass(slots=True)
class RowAdapters:
    """Each row's adapter in the model's next call, or each sequence's in a padded batch."""

    numbers: Indices | None = None
    in_head: Indices | None = None  # the output layer sees only the rows that logits are wanted for


def swap_linears(
    make: LayerMaker, model: Any, names: Iterable[str], *, keep_weights: bool = False
) -> RowAdapters:
    """Put the backend's layers in place of those named, and return what tells them their adapters.

    Name only layers that are called, as `sample_inputs` finds them: some models compute with a layer's
    `.weight`. Unless it is kept, that then holds NaN, and still has its shape, dtype and device.
    """
    adapters, head = RowAdapters(), id(model.get_output_embeddings())
    for name in names:
        stock = model.get_submodule(name)
        # Another layer may see only some of the rows, as an expert does.
        layer = _Linear(make, stock, adapters if name in make.adapted else RowAdapters(), id(stock) == head)
        if not keep_weights:
            layer.weight = stock.weight.new_full((), torch.nan).expand_as(stock.weight)
        model.set_submodule(name, layer)
    return adapters


def widen(model: nn.Module) -> bool:
    """If most of a model has been swapped, run the rest in float32, which a CPU does faster, and say so."""
    swapped = [layer for layer in model.modules() if isinstance(layer, _Linear)]
    if sum(weight.numel() for weight in model.parameters()) > sum(layer.weight.numel() for layer in swapped):
        return False
    model.float()
    for layer in swapped:  # a model may cast its rows to the dtype of `.weight`
        layer.weight = torch.tensor(torch.nan).expand_as(layer.weight)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module) is NewGELUActivation:  # the same function, in eight operators
            model.set_submodule(name, nn.GELU("tanh"))
    return True


def freeze_ropes(model: nn.Module) -> None:
    """For a model that is kept within its context, and so never rescales its rope.

    Such a rope reads each step's last position to find that out, which no graph may wait to do.
    """
    for module in model.modules():
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            vars(module)["rope_type"] = "default"


class _Linear(nn.Module):
    def __init__(self, make: LayerMaker, stock: Any, adapters: RowAdapters, is_head: bool) -> None:
        super().__init__()
        self.weight = stock.weight.detach()
        self.register_buffer("bias", None if stock.bias is None else stock.bias.detach())
        self._product = make.ops.record(make.linear(stock))
        self._adapters = adapters
        self._is_head = is_head

    def forward(self, hidden: Tensor) -> Tensor:
        *leading, width = hidden.shape
        rows = hidden.reshape(-1, width)
        numbers = self._adapters.in_head if self._is_head else self._adapters.numbers
        if numbers is not None and len(numbers) != len(rows):
            numbers = numbers.repeat(len(rows) // len(numbers))
        output: Tensor = self._product(rows, numbers)
        return _like(hidden, output).view(*leading, output.shape[1])


def _like(given: Tensor, output: Tensor) -> Tensor:
    """Even a cast that does nothing takes a noticeable part of a small step."""
    return output if output.dtype == given.dtype else output.to(given.dtype)


class AttentionBridge:
    """Gives a model the backend's attention. Its input is then one row of packed tokens, with no mask.

    `run` calls the model once, to show what each layer asks for. `causal` overrules what they say.
    """

    def __init__(self, ops: Ops, model: Any, run: Callable[[], object], causal: bool | None = None) -> None:
        if not model._can_set_attn_implementation():
            raise NotImplementedError("its attention cannot be replaced")
        model.set_attn_implementation(_IMPLEMENTATION)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):  # it reads the tokens, which no graph may wait to do
                vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_, **__: None
        asked: list[AttentionSpec] = []

        def note(module: nn.Module, query: Tensor, *others: Tensor, **options: Any) -> Tensor:
            asked.append(spec := _spec(len(asked), module, query, *others, **options))
            return query.new_zeros(query.shape[2], spec.heads * spec.value_size)

        with _attending(note):
            run()
        self.specs = asked if causal is None else [replace(spec, causal=causal) for spec in asked]
        self._layers = [ops.record(partial(_store_and_attend, ops.attention(spec))) for spec in self.specs]

    def over(self, plan: Plan) -> contextlib.AbstractContextManager[None]:
        """Call the model once inside this."""
        layers = iter(self._layers)

        def attend(_: nn.Module, *states: Tensor, **__: object) -> Tensor:
            rows = torch.cat([heads.transpose(1, 2).reshape(heads.shape[2], -1) for heads in states], dim=1)
            return next(layers)(rows, plan)

        return _attending(attend)


def _store_and_attend(attention: Attention, rows: Rows, plan: Plan) -> Rows:
    return attention.attend(attention.store(rows, plan), plan)


def _spec(layer: int, module: nn.Module, *states: Tensor, **options: Any) -> AttentionSpec:
    query, key, value = states
    scale, causal, sinks = options.get("scaling"), options.get("is_causal"), options.get(_SINKS)
    return AttentionSpec(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        key_size=key.shape[3],
        value_size=value.shape[3],
        scale=key.shape[3] ** -0.5 if scale is None else scale,
        layer=layer,
        causal=getattr(module, "is_causal", False) if causal is None else causal,
        window=options.get("sliding_window"),
        cap=options.get("softcap"),
        sinks=None if sinks is None else sinks.detach(),
    )


@contextlib.contextmanager
def _attending(attend: Callable[..., Tensor]) -> Iterator[None]:
    reset = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(reset)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    """Takes tensors shaped (1, heads, tokens, size), and gives one shaped (1, tokens, heads, size)."""
    tensors = {name for name, option in options.items() if isinstance(option, Tensor)}
    if attention_mask is not None or tensors - {_SINKS}:
        raise NotImplementedError("its attention has a mask or a bias of its own")
    mixed = _attend.get()(module, query, key, value, **options)
    return _like(query, mixed).view(1, query.shape[2], query.shape[1], -1), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
