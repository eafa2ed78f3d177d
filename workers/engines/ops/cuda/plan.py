"""Where a step's rows lie, in the cache and in their sequences."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from busload.workers.engines.hardware.devices import upload
from busload.workers.engines.ops.interface import Segment
from busload.workers.engines.ops.reference import SlotCache

T = TypeVar("T")
Numbers = NDArray[np.int64]


@dataclass
class PagedCache(SlotCache):
    """After the `blocks` that sequences may hold comes a spare one, for the rows that pad a batch."""

    graphs: dict[Hashable, Any] = field(default_factory=dict)  # they hold its addresses, so they go with it


@dataclass(eq=False)
class StepPlan:
    """Each part is made when a layer first needs it, and serves every layer."""

    segments: Sequence[Segment]
    cache: PagedCache | None
    block_size: int
    device: torch.device
    longest: int  # no context ends after this
    _parts: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._parts:
            self._parts[key] = make()
        part: T = self._parts[key]
        return part

    @cached_property
    def largest(self) -> int:
        return max(len(segment.positions) for segment in self.segments)

    @cached_property
    def tensors(self) -> list[Tensor]:
        """All that FlashAttention knows of a step, so a graph serves another once they are overwritten."""
        return [upload(array, self.device) for array in self.arrays()]

    @cached_property
    def positions(self) -> Tensor:
        return self.tensors[0][0]

    @cached_property
    def slots(self) -> Tensor:
        return self.tensors[0][1]

    def arrays(self) -> list[NDArray[Any]]:
        """Each row's position and slot; the bounds of the rows and of the contexts; the block table."""
        bounds, lengths = self._bounds, [segment.context.stop for segment in self.segments]
        owners = np.repeat(np.arange(len(self.segments)), np.diff(bounds))
        shifts = np.array([segment.positions.start for segment in self.segments]) - bounds[:-1]
        positions = np.arange(bounds[-1]) + shifts[owners]
        extents = np.array([bounds, np.cumsum([0, *lengths]), [*lengths, 0]], np.int32)
        return [np.stack([positions, self.slots_of(owners, positions)]), extents, self._table]

    def slots_of(self, segments: Numbers, positions: Numbers) -> Numbers:
        """With no cache, a key stays in its row."""
        if not self.cache:
            return self._bounds[segments] + positions
        blocks: Numbers = self._table[segments, positions // self.block_size].astype(np.int64)
        return blocks * self.block_size + positions % self.block_size

    @cached_property
    def _bounds(self) -> Numbers:
        return np.cumsum([0, *(len(segment.positions) for segment in self.segments)])

    @cached_property
    def _table(self) -> NDArray[np.int32]:
        ends = (self.longest, *(segment.positions.stop for segment in self.segments))
        width = -(-max(ends) // self.block_size) if self.cache else 1
        filler = [self.cache.blocks if self.cache else 0] * width
        return np.array([[*segment.blocks, *filler][:width] for segment in self.segments], np.int32)
