"""Makes a backend's layers out of a stock model's."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from busload.workers.engines.ops.interface import (
    Activation,
    Embedding,
    Linear,
    LinearSpec,
    LowRank,
    Norm,
    NormSpec,
    Ops,
)

# By transformers' names for them.
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class LayerMaker:
    """`adapters` and `samples` go by the names that the linear layers have in `model`."""

    def __init__(
        self,
        ops: Ops,
        model: nn.Module,
        adapters: Sequence[Mapping[str, LowRank]] = (),
        samples: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.ops = ops
        # By id, so that a stock layer can be freed once ours is made.
        self._names = {id(layer): name for name, layer in model.named_modules()}
        self._adapters = adapters
        self.adapted = {name for changes in adapters for name in changes}
        self._samples = samples or {}

    def embedding(self, stock: nn.Embedding) -> Embedding:
        return self.ops.embedding(stock.weight.detach())

    def embedding_and_head(self, stock: nn.Embedding, stock_head: Any) -> tuple[Embedding, Linear]:
        """Where the two are tied, they may share their weights."""
        head = self.linear(stock_head)
        tied = head if stock_head.weight is stock.weight and type(stock_head) is nn.Linear else None
        return self.ops.embedding(stock.weight.detach(), tied), head

    def norm(self, stock: nn.Module) -> Norm:
        return self.ops.norm(norm_spec(stock))

    def linear(self, *stock: Any, activation: Activation | None = None, gated: bool = False) -> Linear:
        """One layer for several that read the same rows, with their outputs side by side."""
        if others := [type(layer).__name__ for layer in stock if type(layer) not in (nn.Linear, Conv1D)]:
            raise NotImplementedError(f"it has a {others[0]} in place of a plain linear layer")
        weights = [(layer.weight.T if type(layer) is Conv1D else layer.weight).detach() for layer in stock]
        bias = None
        if any(layer.bias is not None for layer in stock):
            pairs = zip(stock, weights, strict=True)
            bias = torch.cat([w.new_zeros(len(w)) if s.bias is None else s.bias.detach() for s, w in pairs])
        names = [self._names[id(layer)] for layer in stock]
        adapters = [_joined([changes.get(name) for name in names], weights) for changes in self._adapters]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        samples = self._samples.get(names[0])
        return self.ops.linear(LinearSpec(weight, bias, activation, gated, adapters, samples))


def norm_spec(stock: Any) -> NormSpec:
    if isinstance(stock, nn.LayerNorm):
        bias = None if stock.bias is None else stock.bias.detach()
        return NormSpec(stock.weight.detach(), stock.eps, bias, centred=True)
    return NormSpec(stock.weight.detach(), stock.variance_epsilon)


def is_stock(model: nn.Module) -> bool:
    """A model's own code may reuse the name of one of transformers' classes."""
    return type(model).__module__.startswith("transformers.models.")


def sample_inputs(model: nn.Module, run: Callable[[], object]) -> dict[str, Tensor]:
    """The rows that each linear layer is given during `run`, which should use no padding."""
    seen: dict[str, list[Tensor]] = {}

    def note(name: str, _: nn.Module, given: tuple[Tensor, ...]) -> None:
        seen.setdefault(name, []).append(given[0].detach().flatten(0, -2))

    linears = [(name, layer) for name, layer in model.named_modules() if type(layer) in (nn.Linear, Conv1D)]
    hooks = [layer.register_forward_pre_hook(partial(note, name)) for name, layer in linears]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    return {name: torch.cat(rows) for name, rows in seen.items()}


def _joined(changes: Sequence[LowRank | None], weights: Sequence[Tensor]) -> LowRank | None:
    """One adapter's changes to several layers, as a change of a higher rank to the joined one."""
    if not any(changes):
        return None
    parts = [
        change or LowRank(weight[:0], weight.T[:0]) for change, weight in zip(changes, weights, strict=True)
    ]
    return LowRank(torch.cat([part.down for part in parts]), torch.block_diag(*(part.up for part in parts)))
