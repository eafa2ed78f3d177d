"""An engine around a function marked with `busload.batched`."""

import asyncio
import importlib
import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from busload.errors import InvalidRequest, ItemError, ModelLoadError
from busload.kinds.task import TaskBody
from busload.tasks import BatchedTask
from busload.wire.tagged import unpack
from busload.workers.engines.protocol import BatchOutput, EngineInfo, EngineOptions, Item, fingerprint


def find_task(reference: str) -> BatchedTask[..., Any]:
    module, _, attribute = reference.partition(":")
    if not (module and attribute):
        raise ModelLoadError(f"--task takes MODULE:FUNCTION, such as app.search:nearest, not {reference!r}")
    # As with `celery -A` and uvicorn, a module in the current folder can be named.
    if (folder := str(Path.cwd())) not in sys.path[:1]:
        sys.path.insert(0, folder)
    try:
        found = reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:
        raise ModelLoadError(f"cannot import {reference}: {type(error).__name__}: {error}") from error
    if not isinstance(found, BatchedTask):
        raise ModelLoadError(f"{reference} is not a batched task; mark it with @busload.batched(...)")
    return found


class TaskEngine:
    def __init__(self, options: EngineOptions) -> None:
        task = self._task = find_task(options.model)
        # One loop for all batches, so that an async task can keep its connections.
        self._runner = asyncio.Runner()
        size = options.max_batch_size or task.max_batch_size
        # An input counts as one token.
        self.info = EngineInfo(fingerprint(task=task.name, version=task.version), size, size, "batched task")

    def prepare(self, body: TaskBody) -> Sequence[Item | ItemError]:
        try:
            key = self._task.key(body.input) if self._task.key else None
        except Exception as error:
            message = f"the task's key function raised {type(error).__name__}: {error}"
            raise InvalidRequest(message, param="input") from None
        return [Item(unpack(body.input), 1, key=key)]

    def run(self, items: Sequence[Item]) -> BatchOutput:
        outputs = self._task([item.payload for item in items])
        if inspect.iscoroutine(outputs):
            outputs = self._runner.run(outputs)
        if isinstance(outputs, str | bytes | Mapping) or not isinstance(outputs, Iterable):
            message = f"{self._task.name} returned {type(outputs).__name__}, not a list of outputs"
            raise ItemError(message, code="bad_output")
        return BatchOutput(list(outputs))

    def close(self) -> None:
        self._runner.close()
