"""Your own function as a batched task."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from busload.errors import ConfigurationError

Returns = TypeVar("Returns")


class BatchedTask(Generic[Returns]):
    """What `batched` makes of a function. Calling it still calls the function."""

    def __init__(
        self,
        function: Callable[[list[Any]], Returns],
        name: str,
        max_batch_size: int,
        max_wait_ms: float | None,
        key: Callable[[Any], Hashable] | None,
        version: str,
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self.name, self.key, self.version = function, name, key, version
        self.max_batch_size, self.max_wait_ms = max_batch_size, max_wait_ms

    def __call__(self, inputs: list[Any]) -> Returns:
        return self._function(inputs)


def batched(
    *,
    name: str | None = None,
    max_batch_size: int = 32,
    max_wait_ms: float | None = None,
    key: Callable[[Any], Hashable] | None = None,
    version: str = "1",
) -> Callable[[Callable[[list[Any]], Returns]], BatchedTask[Returns]]:
    """Mark a function, plain or async, from a list of inputs to a list of as many outputs.

    `busload worker --task MODULE:FUNCTION` runs it, and `client.submit(name, input)` calls it. An exception
    returned in a slot fails that input alone. Only inputs with an equal `key(input)` share a batch. Without
    `max_wait_ms`, the window tunes itself. A new `version` gives the task a new fingerprint.
    """
    if not (isinstance(max_batch_size, int) and max_batch_size >= 1):
        raise ConfigurationError(f"max_batch_size must be a whole number, 1 or more, not {max_batch_size!r}")
    if not (max_wait_ms is None or (isinstance(max_wait_ms, int | float) and max_wait_ms >= 0)):
        raise ConfigurationError(f"max_wait_ms must be a number, 0 or more, not {max_wait_ms!r}")

    def decorate(function: Callable[[list[Any]], Returns]) -> BatchedTask[Returns]:
        return BatchedTask(function, name or function.__name__, max_batch_size, max_wait_ms, key, version)

    return decorate
