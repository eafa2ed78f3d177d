"""Every adapter at once: a batch in which each row has its own, in a few operators for a layer.

A layer's adapters are stacked as if they were one of a higher rank. They are added by a hook, so the model
runs as it did in a batch that has none.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from busload.workers.engines.generation.adapters.adapter import Adapter, LowRank
from busload.workers.engines.generation.adapters.products import (
    Layer,
    Numbers,
    Product,
    SparseProduct,
    Stack,
    plan_product,
)

_NO_ADAPTER = -1


class Place(NamedTuple):
    """Where one of the stock model's linear layers is in the model that runs."""

    module: nn.Module
    columns: slice | None = None  # of the module's output, if several layers are joined in it
    reorder: Callable[[Tensor], Tensor] | None = None  # what was done to the order of the layer's outputs
    only_wanted: bool = False  # it sees only the rows that logits are wanted for

    @property
    def first_column(self) -> int:
        return (self.columns and self.columns.start) or 0


@dataclass(slots=True)
class _Batch:
    """Each row's adapter, by number. A row of a padded batch has several tokens."""

    adapters: list[int]
    wanted: list[int]
    _products: dict[object, Product | None] = field(default_factory=dict, compare=False)

    def product(self, stack: Stack, only_wanted: bool, tokens: int) -> Product | None:
        key = (stack.layers, only_wanted, tokens, stack.down.dtype)  # most modules are alike
        if key not in self._products:
            rows = self.wanted if only_wanted else self.adapters
            with torch.inference_mode(False):  # the next batch may run outside it
                self._products[key] = plan_product(stack, np.repeat(rows, tokens // len(rows)))
        return self._products[key]


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)


class StackedAdapters:
    """Made from the stock model, and then attached to the model that runs."""

    def __init__(self, adapters: Sequence[Adapter] = (), stock: nn.Module | None = None) -> None:
        self._numbers = {adapter.name: number for number, adapter in enumerate(adapters)}
        self._unattached = [adapter.read(stock) for adapter in adapters] if stock else []
        self._last = _Batch([], [])
        self._kinds: dict[object, tuple[Stack, bool]] = {}  # a stack of each shape

    def attach(self, find: Callable[[str], Place]) -> None:
        """Call this last: a layer that is swapped for a faster one loses its hooks."""
        by_adapter, self._unattached = self._unattached, []
        places: dict[nn.Module, dict[str, Place]] = {}
        for layer in sorted({layer for changes in by_adapter for layer in changes}):
            place = find(layer)
            places.setdefault(place.module, {})[layer] = place
        for module, layers in places.items():
            only_wanted = any(place.only_wanted for place in layers.values())
            stack = _stacked(layers, by_adapter)
            self._kinds[stack.layers, only_wanted] = stack, only_wanted
            module.register_forward_hook(partial(_add_adapters, stack, only_wanted))

    def any_of(self, names: Iterable[str]) -> bool:
        return bool(self._numbers) and not self._numbers.keys().isdisjoint(names)

    def tensors(self) -> list[Tensor] | None:
        """All that is planned for the packed batch in hand, for a trace. None unless it is all sparse."""
        tensors: list[Tensor] = []
        if batch := _batch.get():
            for stack, only_wanted in self._kinds.values():
                rows = batch.wanted if only_wanted else batch.adapters
                if not isinstance(product := batch.product(stack, only_wanted, len(rows)), SparseProduct):
                    return None
                tensors += product.tensors
        return tensors

    @contextlib.contextmanager
    def applied(
        self, names: Sequence[str], sizes: Sequence[int] | int = 1, wanted: Numbers | None = None
    ) -> Iterator[None]:
        """On this thread, give each run of `sizes` rows the adapter so named."""
        batch = None
        if self.any_of(names):
            rows = np.repeat([self._numbers.get(name, _NO_ADAPTER) for name in names], sizes)
            batch = _Batch(rows.tolist(), (rows if wanted is None else rows[wanted]).tolist())
            if wanted is not None:  # most packed steps have the rows of the one before, and keep its plans
                batch = self._last = self._last if batch == self._last else batch
        reset = _batch.set(batch)
        try:
            yield
        finally:
            _batch.reset(reset)


def are_applied() -> bool:
    """If so, no linear layer may be bypassed."""
    return _batch.get() is not None


def stock_place(model: nn.Module, layer: str) -> Place:
    """For a model that has kept its layers. Only the output layer is spared the unwanted rows."""
    module = model.get_submodule(layer)
    return Place(module, only_wanted=module is model.get_output_embeddings())  # type: ignore[operator]


def _stacked(places: Mapping[str, Place], by_adapter: Sequence[dict[str, LowRank]]) -> Stack:
    """Takes the weights out of `by_adapter`, so that they are never all held twice."""
    layers, downs, ups = [], [], []
    for name, place in sorted(places.items(), key=lambda each: each[1].first_column):
        changes = [each.pop(name, None) for each in by_adapter]
        downs += [change.down for change in changes if change]
        up = torch.cat([change.up for change in changes if change])
        ups.append(place.reorder(up.T).T if place.reorder else up)
        ranks = tuple(len(change.down) if change else 0 for change in changes)
        layers.append(Layer(ranks, range(place.first_column, place.first_column + up.shape[1])))
    return Stack(layers, torch.cat(downs), ups)


def _add_adapters(
    stack: Stack, only_wanted: bool, _: nn.Module, inputs: tuple[Tensor], output: Tensor
) -> None:
    if (batch := _batch.get()) is None:
        return
    (tokens,) = inputs
    if tokens.dim() > 2:
        tokens, output = tokens.flatten(0, -2), output.view(-1, output.shape[-1])
    if product := batch.product(stack, only_wanted, int(tokens.shape[0])):
        product.add(stack, tokens, output)


def one_by_one(adapters: Sequence[Adapter], stock: nn.Module) -> Iterator[str]:
    """Yield each name that is served, "" first, while the stock model has that adapter alone.

    This is LoRA as it is defined, for the checks to compare stacked adapters with.
    """
    if all(adapter.name for adapter in adapters):
        yield ""
    for adapter in adapters:
        with _hooked(adapter.read(stock), stock):
            yield adapter.name


def _hooked(changes: Mapping[str, LowRank], stock: nn.Module) -> contextlib.ExitStack:
    def add(change: LowRank, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + inputs[0] @ change.down.T @ change.up

    hooks = contextlib.ExitStack()
    for layer, change in changes.items():
        hooks.enter_context(stock.get_submodule(layer).register_forward_hook(partial(add, change)))
    return hooks
