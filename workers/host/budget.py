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

# A KV cache is sized by what the other models leave. It waits this long for those that are still downloading.
_WEIGHING_SECONDS = 30.0


class Budget:
    def __init__(self, settings: WorkerSettings) -> None:
        limits = settings.model_memory, settings.max_loaded_models, settings.idle_unload
        self.room = Room(*(limit or math.inf for limit in limits))
        self._stated = settings.model_memory
        self._is_known = self._stated is not None

    def measure(self, models: Sequence[ListedModel]) -> bool:
        """Ask the device what it has, before the first model for it loads. Returns whether `room` is new."""
        local = [(model.options, model.loader.budget) for model in models if model.loader.budget]
        if self._is_known or not local:
            return False
        self._is_known = True
        options, ask = min(local, key=lambda each: each[0].dtype == "int8")  # which is always on the CPU
        with suppress(Exception):  # a load will say what is wrong
            self.room = replace(self.room, memory=ask(options))
        return True

    def sizes(self, models: Sequence[ListedModel], now: float) -> dict[ListedModel, int]:
        """What each would take if it were loaded now, unless that cannot be said yet."""
        footprints = {
            model: Footprint(model.weights, model.settings.kind.streams, model.keep)
            for model in models
            if model.weights is not None and not model.is_resident
        }
        awaits_others = any(each.weights is None and now < each.since + _WEIGHING_SECONDS for each in models)
        sizes = {}
        for model, own in footprints.items():
            if not own.generates or model.settings.kv_cache_bytes or self.room.memory == math.inf:
                sizes[model] = own.weights + (model.settings.kv_cache_bytes or 0)
            elif model.phase != "unloaded" or not awaits_others:
                others = [footprint for other, footprint in footprints.items() if other is not model]
                sizes[model] = grant(own, others, self.room)
        return sizes

    def refusal(self, model: ListedModel) -> ModelLoadError | None:
        """Only by a stated limit. Without one it may try, since an estimate can be wrong."""
        needed = (model.weights or 0) + (model.settings.kv_cache_bytes or 0)
        if self._stated is None or needed <= self._stated:
            return None
        sizes = f"it needs {needed / 2**20:,.0f} MiB, and --model-memory is {self._stated / 2**20:,.0f} MiB"
        return ModelLoadError(f"cannot load {model.settings.source}: {sizes}")
