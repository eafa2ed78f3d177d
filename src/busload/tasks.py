"""Your own function as a batched task."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, SupportsFloat, TypeVar

from busload.errors import ConfigurationError

Parameters = ParamSpec("Parameters")
Returns = TypeVar("Returns")


@dataclass(eq=False, repr=False)
class BatchedTask(Generic[Parameters, Returns]):
    """What `batched` makes of a function. Calling it still calls the function, with the same arguments."""

    function: Callable[Parameters, Returns]
    name: str
    setup: Callable[[], object] | None
    cost: Callable[[Any], SupportsFloat] | None
    key: Callable[[Any], Hashable] | None
    max_batch_size: int
    max_batch_tokens: int | None
    max_wait_ms: float | None
    version: str

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.function, updated=())

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Returns:
        return self.function(*args, **kwargs)


def batched(
    *,
    name: str | None = None,
    setup: Callable[[], object] | None = None,
    cost: Callable[[Any], SupportsFloat] | None = None,
    key: Callable[[Any], Hashable] | None = None,
    max_batch_size: int = 32,
    max_batch_tokens: int | None = None,
    max_wait_ms: float | None = None,
    version: str = "1",
) -> Callable[[Callable[Parameters, Returns]], BatchedTask[Parameters, Returns]]:
    """Mark a function, plain or async, from a list of inputs to a list of as many outputs.

    `busload worker --task MODULE:FUNCTION` runs it, and `client.submit(name, input)` calls it. An exception
    returned in a slot fails that input alone.

    What `setup()` returns, or yields, is the function's first argument. It runs at each load, and what
    follows its `yield` runs at each unload. `cost(input)` gives an input's tokens, which are otherwise 1.
    Only inputs with an equal `key(input)` share a batch. Without `max_wait_ms`, the window tunes itself.
    A new `version` gives the task a new fingerprint.
    """
    for option, given in {"setup": setup, "cost": cost, "key": key}.items():
        if not (given is None or callable(given)):
            raise ConfigurationError(f"{option} must be a function, not {type(given).__name__}")
    _check_count("max_batch_size", max_batch_size)
    if max_batch_tokens is not None:
        _check_count("max_batch_tokens", max_batch_tokens)
    if not (max_wait_ms is None or (isinstance(max_wait_ms, int | float) and max_wait_ms >= 0)):
        raise ConfigurationError(f"max_wait_ms must be a number, 0 or more, not {max_wait_ms!r}")

    def decorate(function: Callable[Parameters, Returns]) -> BatchedTask[Parameters, Returns]:
        return BatchedTask(
            function,
            name=name or function.__name__,
            setup=setup,
            cost=cost,
            key=key,
            max_batch_size=max_batch_size,
            max_batch_tokens=max_batch_tokens,
            max_wait_ms=max_wait_ms,
            version=version,
        )

    return decorate


def _check_count(option: str, count: object) -> None:
    if not (isinstance(count, int) and count >= 1):
        raise ConfigurationError(f"{option} must be a whole number, 1 or more, not {count!r}")
