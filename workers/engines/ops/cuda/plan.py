"""Where a step's rows lie, in the cache and in their sequences."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from busload.workers.engines.ops.interface import Segment
from busload.workers.engines.ops.reference import SlotCache


class StepPlan(NamedTuple):
    """Its arrays are int64, and become tensors before a layer sees them. A graph pads them with zeros."""

    cache: SlotCache | None
    block_table: Any


class Planner:
    def __init__(self, device: torch.device) -> None:
        pass

    def plan(self, segments: Sequence[Segment], cache: SlotCache | None) -> StepPlan:
        return StepPlan(cache, np.zeros(1, np.int64))
