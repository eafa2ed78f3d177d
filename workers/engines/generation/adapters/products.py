"""Two ways to add a module's adapters to its output. Each is planned for a batch, for all modules alike."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from busload.workers.engines.hardware.devices import upload

Numbers = NDArray[np.int64]

# The masked product does more arithmetic, about three times as fast. That pays only with many rows.
_FEW_ROWS, _FEW_ADAPTERS = 32, 2
_WIDEST_TILE = 256  # so that a layer has enough tiles to divide among threads


class Layer(NamedTuple):
    """One of the stock model's linear layers, in the module that it may share with others."""

    ranks: tuple[int, ...]  # how many each adapter has
    columns: range  # of the module's output

    def owners(self) -> Numbers:
        """The adapter that each rank belongs to."""
        return np.repeat(np.arange(len(self.ranks)), self.ranks)


class Stack:
    """A module's adapters. `down` and `ups` have a row for each rank, by layer and then by adapter.

    The layers are in the order of their columns.
    """

    def __init__(self, layers: Sequence[Layer], down: Tensor, ups: Sequence[Tensor]) -> None:
        self.layers, self.down = tuple(layers), down
        # Cut to one width, the rows of all the layers make one table, which one operator can read.
        width = math.gcd(*(edge for _, columns in layers for edge in (columns.start, columns.stop)))
        while width > _WIDEST_TILE and width % 2 == 0:
            width //= 2
        self.tiles = torch.cat([up.reshape(-1, width) for up in ups])
        parts = self.tiles.split([up.numel() // width for up in ups])
        self.ups = [part.view_as(up) for part, up in zip(parts, ups, strict=True)]


class MaskedProduct:
    """Multiplies every row by all the ranks that any row uses, and zeroes those that are not its own."""

    def __init__(self, stack: Stack, rows: Numbers) -> None:
        send = partial(upload, device=stack.down.device)
        owners = [layer.owners() for layer in stack.layers]
        used = [np.isin(each, rows) for each in owners]
        all_used = np.concatenate(used)
        self._foreign = send(rows)[:, None] != send(np.concatenate(owners)[all_used])
        self._counts = [int(each.sum()) for each in used]
        self._down, *self._ups = (None if u.all() else send(np.flatnonzero(u)) for u in (all_used, *used))

    def add(self, stack: Stack, tokens: Tensor, output: Tensor) -> None:
        # Not a product with zero, which would keep another adapter's overflow as NaN.
        low = nn.functional.linear(tokens, _chosen(stack.down, self._down)).masked_fill_(self._foreign, 0)
        lows = low.split_with_sizes(self._counts, 1)
        for part, up, ranks, layer in zip(lows, stack.ups, self._ups, stack.layers, strict=True):
            if part.shape[1]:
                output[:, layer.columns.start : layer.columns.stop].addmm_(part, _chosen(up, ranks))


class SparseProduct:
    """Multiplies each row by its own ranks alone, on a CPU in float32.

    The way down is a sampled matrix product, and the way up an embedding bag. Both go through the weights in
    order, and not through the batch, so that the threads divide the weights and each is fetched once.
    """

    def __init__(self, stack: Stack, rows: Numbers) -> None:
        is_own = [layer.owners()[:, None] == rows for layer in stack.layers]
        low = _sparse_like(np.concatenate(is_own))
        # There is a bag for each row of each of the output's tiles. It sums that tile of the row's own ranks.
        self._width = width = stack.tiles.shape[1]
        self._tiles_across = stack.layers[-1].columns.stop // width
        tiles, places, bags = [], [], []
        first_tile = first_place = 0
        for layer, own in zip(stack.layers, is_own, strict=True):
            row, rank = np.nonzero(own.T)
            nth = np.arange(len(layer.columns) // width)[:, None]
            tiles.append(first_tile + rank * len(nth) + nth)
            places.append(np.tile(first_place + own.cumsum().reshape(own.shape)[rank, row] - 1, len(nth)))
            bags.append((layer.columns.start // width + nth) * len(rows) + row)
            first_tile += len(own) * len(nth)
            first_place += len(row)
        starts = np.concatenate(bags, axis=None).searchsorted(np.arange(self._tiles_across * len(rows)))
        # A place is that of a tile's weight, among the values.
        indices = np.concatenate(tiles, axis=None), np.concatenate(places, axis=None), starts
        self.tensors = low, low.values(), *map(torch.from_numpy, indices)

    def add(self, stack: Stack, tokens: Tensor, output: Tensor) -> None:
        low, values, tiles, places, starts = self.tensors
        values.zero_()  # a beta of zero would keep an earlier row's NaN
        torch.sparse.sampled_addmm(low, stack.down, tokens.t(), beta=0.0, out=low)
        weights = values.index_select(0, places)
        sums, *_ = torch.embedding_bag(stack.tiles, tiles, starts, per_sample_weights=weights)
        (rows, outputs), width = output.shape, self._width
        shape = self._tiles_across, rows, width
        output.as_strided(shape, (width, outputs, 1)).add_(sums.view(shape))


Product = MaskedProduct | SparseProduct


def plan_product(stack: Stack, rows: Numbers) -> Product | None:
    """The faster product for rows of these adapters, or None if none of them changes the module."""
    present = set(rows.tolist())
    used = {each for layer in stack.layers for each, rank in enumerate(layer.ranks) if rank} & present
    if not used:
        return None
    can_be_sparse = stack.down.is_cpu and stack.down.dtype == torch.float32
    if can_be_sparse and (len(rows) <= _FEW_ROWS or len(used) > _FEW_ADAPTERS):
        return SparseProduct(stack, rows)
    return MaskedProduct(stack, rows)


def _sparse_like(mask: NDArray[np.bool_]) -> Tensor:
    row, column = np.nonzero(mask)
    indices = torch.tensor(np.searchsorted(row, np.arange(len(mask) + 1))), torch.tensor(column.copy())
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "sparse tensors are in beta"
        return torch.sparse_csr_tensor(*indices, torch.zeros(len(row)), mask.shape, check_invariants=False)


def _chosen(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor.index_select(0, rows)
