"""The memory that a worker's models share, and what each of them is given."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from busload.batching.grants import Footprint, grant
from busload.batching.placement import Room
from busload.errors import ModelLoadError
from busload.settings import WorkerSettings
from busload.workers.host.listed import ListedModel

# A first load waits this long for the other models to be weighed, so that they load in their listed order. A
# KV cache is sized by what they leave, and so it waits longer for those that are still downloading.
_ORDER_SECONDS, _CACHE_SECONDS = 2.0, 30.0


class Budget:
    def __init__(self, settings: WorkerSettings) -> None:
        limits = settings.model_memory, settings.max_loaded_models, settings.idle_unload
        self.room = Room(*(limit or math.inf for limit in limits))
        self._stated = settings.model_memory
        self._is_known = self._stated is not None

    def measure(self, models: Sequence[ListedModel]) -> bool:
        """Ask the device what it has, before the first model for it loads. Returns whether `room` is new."""
        if self._is_known:
            return False
        local = [(model.options, model.loader.budget) for model in models if model.loader.budget]
        if not local:
            return False
        self._is_known = True
        options, ask = min(local, key=lambda each: each[0].dtype == "int8")  # which is always on the CPU
        with suppress(Exception):  # a load will say what is wrong
            self.room = replace(self.room, memory=ask(options))
        return True

    def sizes(self, models: Sequence[ListedModel], now: float) -> dict[ListedModel, int]:
        """What each would take if it were loaded now, unless that cannot be said yet."""
        footprints = {
            model: _footprint(model, model.weights) for model in models if model.weights is not None
        }
        weighing = min((now - model.since for model in models if model.weights is None), default=math.inf)
        sizes = {}
        for model, own in footprints.items():
            takes_the_rest = own.generates and not model.fixed_cache and self.room.memory < math.inf
            patience = _CACHE_SECONDS if takes_the_rest else _ORDER_SECONDS
            if weighing < patience and not (model.has_thread or model.info):
                continue
            if takes_the_rest:
                others = [footprints[other] for other in footprints if other is not model]
                sizes[model] = grant(own, others, self.room)
            else:
                sizes[model] = own.weights + model.fixed_cache
        return sizes

    def refusal(self, model: ListedModel) -> ModelLoadError | None:
        """Only by a stated limit. Without one it may try, since an estimate can be wrong."""
        needed = (model.weights or 0) + model.fixed_cache
        if self._stated is None or needed <= self._stated:
            return None
        sizes = f"it needs {needed / 2**20:,.0f} MiB, and --model-memory is {self._stated / 2**20:,.0f} MiB"
        return ModelLoadError(f"cannot load {model.settings.source}: {sizes}")


def _footprint(model: ListedModel, estimate: int) -> Footprint:
    """A generating model's measured size has its cache in it. Any other's is better than the estimate."""
    generates = model.settings.kind.streams
    weights = model.info.memory_bytes if model.info and not generates else estimate
    return Footprint(weights, generates, model.keep)
