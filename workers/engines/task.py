"""An engine around a function marked with `busload.batched`."""

import asyncio
import contextlib
import importlib
import inspect
import logging
import math
import numbers
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from busload.errors import InvalidRequest, ItemError, ModelLoadError
from busload.kinds.task import TaskBody
from busload.logs import without_text
from busload.tasks import BatchedTask
from busload.wire.limits import MAX_TASK_COST
from busload.wire.tagged import is_plain, unpack
from busload.workers.engines.failures import first_line
from busload.workers.engines.memory import bytes_in_use, release_memory
from busload.workers.engines.protocol import BatchOutput, EngineInfo, EngineOptions, Item, fingerprint

log = logging.getLogger(__name__)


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
    if not _takes(found.function, 2 if found.setup else 1):
        wanted = "what its setup returns, and a list of inputs" if found.setup else "a list of inputs"
        raise ModelLoadError(f"{reference} must take {wanted}")
    return found


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in that does not say
        pass
    return True


class TaskEngine:
    def __init__(self, options: EngineOptions) -> None:
        task = self._task = find_task(options.model)
        # One loop for the setup and all batches, so that an async task can keep its connections.
        self._runner = asyncio.Runner()
        self._teardown = contextlib.ExitStack()
        self._made: list[Any] = []  # what the setup returned, if there is one
        memory_bytes = self._load(task.setup) if task.setup else 0
        size = options.max_batch_size or task.max_batch_size
        no_limit = size * MAX_TASK_COST if task.cost else size
        self.info = EngineInfo(
            fingerprint(task=task.name, version=task.version),
            max_batch_size=size,
            max_batch_tokens=options.max_batch_tokens or task.max_batch_tokens or no_limit,
            description="batched task",
            max_tokens=None if task.cost else 1,  # so that admission does not charge for an input's bytes
            memory_bytes=memory_bytes,
        )

    def prepare(self, body: TaskBody) -> Sequence[Item | ItemError]:
        task, packed = self._task, body.input
        value = packed if is_plain(packed) else unpack(packed)
        tokens = _as_tokens(_ask("cost", task.cost, value)) if task.cost else 1
        key = _ask("key", task.key, value) if task.key else None
        return [Item(_attempts(value, packed), tokens, key=key)]

    def run(self, items: Sequence[Item]) -> BatchOutput:
        outputs = self._awaited(self._task(*self._made, [next(item.payload) for item in items]))
        if isinstance(outputs, str | bytes | Mapping) or not isinstance(outputs, Iterable):
            message = f"{self._task.name} returned {type(outputs).__name__}, not a list of outputs"
            raise ItemError(message, code="bad_output")
        return BatchOutput(list(outputs))

    def close(self) -> None:
        self._made.clear()
        try:
            self._teardown.close()
        except Exception as error:
            log.warning("the teardown of %s raised %s", self._task.name, without_text(error))
        self._runner.close()
        if self._task.setup:
            release_memory()

    def _load(self, setup: Callable[[], Any]) -> int:
        """Returns the bytes that the setup took: of the GPU if any, and otherwise of the host."""
        gpu, host = bytes_in_use()
        try:
            self._made.append(self._enter(setup))
        except (Exception, SystemExit) as error:
            traceback.clear_frames(error.__traceback__)  # they hold what it had loaded so far
            self.close()
            reason = f"{without_text(error)}: {first_line(error)}"
            raise ModelLoadError(f"cannot load {self._task.name}: its setup raised {reason}") from error
        gpu_after, host_after = bytes_in_use()
        return gpu_after - gpu if gpu_after > gpu else max(host_after - host, 0)

    def _enter(self, setup: Callable[[], Any]) -> Any:
        """Only a setup that yields has a teardown. A model may be a context manager for its own reasons."""
        if inspect.isgeneratorfunction(setup):
            setup = contextlib.contextmanager(setup)
        elif inspect.isasyncgenfunction(setup):
            setup = contextlib.asynccontextmanager(setup)
        made = setup()
        if inspect.isgeneratorfunction(inspect.unwrap(setup)):
            return self._teardown.enter_context(made)
        if inspect.isasyncgenfunction(inspect.unwrap(setup)):
            stack = contextlib.AsyncExitStack()
            self._teardown.callback(lambda: self._runner.run(stack.aclose()))
            return self._runner.run(stack.enter_async_context(made))
        return self._awaited(made)

    def _awaited(self, returned: Any) -> Any:
        return self._runner.run(returned) if inspect.iscoroutine(returned) else returned


def _attempts(value: Any, packed: Any) -> Iterator[Any]:
    """An input, for each call that it is in. A call that failed may have changed its arrays in place."""
    yield value
    while True:
        yield unpack(packed)


def _ask(name: str, function: Callable[[Any], Any], value: Any) -> Any:
    try:
        return function(value)
    except Exception as error:
        message = f"the task's {name} function raised {type(error).__name__}: {error}"
        raise InvalidRequest(message[:2000], param="input") from None


def _as_tokens(cost: Any) -> int:
    """Rounded up, and at least 1, since an input that is free would escape its tenant's share."""
    is_number = isinstance(cost, numbers.Real) and not isinstance(cost, bool)
    if not (is_number and 0 <= cost <= MAX_TASK_COST):
        given = cost if is_number else type(cost).__name__
        message = f"the task's cost function returned {given}, not a number from 0 to {MAX_TASK_COST:,}"
        raise InvalidRequest(message, param="input")
    return max(math.ceil(cost), 1)
