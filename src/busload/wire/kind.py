"""What a kind of request declares. The kinds themselves are in `busload.kinds`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, ClassVar, Generic, TypeVar

from busload.wire.bodies import Body
from busload.wire.results import Json, Result, Snapshot, Usage, decode_item_error, decode_timing

B = TypeVar("B", bound=Body)
R = TypeVar("R", bound=Result[Any])

# Only the fields that this release knows, since a later one may store more.
_usage_fields = itemgetter(*Usage.__match_args__)


def decode_usage(stored: Json) -> Usage:
    return Usage(*_usage_fields(stored))


class Kind(ABC, Generic[B, R]):
    """A kind of request. Its flags, queues, routes, schemas and metrics are all derived from this."""

    body: type[B]
    result: Callable[..., R]
    item: ClassVar[type]  # of each of the result's items
    summary: ClassVar[str]  # what its requests do, for the API's docs
    serves: ClassVar[str]  # what its flag names, such as "embedding model"
    example: ClassVar[Json]  # of a body

    # Each names a function from `EngineOptions` to an engine. Only a worker imports it.
    engine: ClassVar[str]
    remote_engine: ClassVar[str | None] = None  # for --backend-url

    default_model: ClassVar[str | None] = None
    started_by_up: ClassVar[bool] = False  # when `busload up` is given no model
    streams: ClassVar[bool] = False  # its engine works in steps, and its answers come in pieces
    unbounded: ClassVar[bool] = False  # nothing in a request tells how large its answers will be
    # The release that brought it, from 1. A task may have the name of a kind that came after the first.
    since: ClassVar[int]

    @property
    def name(self) -> str:
        return self.body.kind

    @abstractmethod
    def encode_item(self, body: B, value: Any, tokens: int, truncated: bool | None) -> Json:
        """What is stored for the engine's answer to one item. Raises `ItemError` to fail that item."""

    def encode_together(self, body: B, values: Sequence[Any], items: Sequence[Any]) -> list[Json] | None:
        """The same for many, if that is quicker and none fails. `items` have `tokens` and `truncated`."""
        return None

    @abstractmethod
    def decode_item(self, slot: Json) -> Any:
        """The reverse: one of `Result.items`."""

    def encode_extras(self, body: B, slots: list[Json]) -> Json:
        """What a result holds beyond the fields that all results have."""
        return {}

    def decode_extras(self, stored: Json) -> Json:
        return {}

    def decode(self, snapshot: Snapshot, *, as_stored: bool = False) -> R:
        """The result of a final request; or raises what became of it. `as_stored` leaves items as JSON."""
        stored = snapshot.result()
        decode_item = (lambda slot: slot) if as_stored else self.decode_item
        items = [
            decode_item_error(slot["error"]) if "error" in slot else decode_item(slot)
            for slot in stored["items"]
        ]
        return self.result(
            id=snapshot.id,
            items=items,
            model=stored["model"],
            fingerprint=stored["fingerprint"],
            usage=decode_usage(stored["usage"]),
            timing=decode_timing(stored["timing"]),
            retry_of=stored.get("retry_of"),
            **self.decode_extras(stored),
        )
