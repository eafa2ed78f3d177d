"""What a producer tells lua/admit.lua of a request, and what a refusal means for its caller."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from busload.errors import Allowance, Overloaded, RateLimited
from busload.kinds import KINDS
from busload.store.records import BARE_RECORD_MS, Life, Line
from busload.store.scripts import LARGE_BYTES
from busload.wire.models import ModelInfo

_COLLECT = "so delete those that you have collected, or wait until they expire"
_FULL = {
    "items": "the queue of {model.name!r} is at its limit of {model.max_queued_items:,} items in this lane",
    "bytes": "the queue of {model.name!r} is at its limit of {model.max_queued_bytes:,} bytes in this lane",
    "lane_results": "{model.name!r} is at its limit on kept results in this lane (--max-kept-bytes), "
    + _COLLECT,
    "results": "Redis holds as many kept results as it allows at this priority (--max-kept-bytes), "
    + _COLLECT,
    "memory": "Redis is out of memory",
}
_SHARED = " (a tenant may have four fifths of what the others leave)"
_TENANTS_OWN = {"requests": "requests a minute", "tokens": "tokens a minute", "queued_items": "queued items"}


class _Route(NamedTuple):
    line: Line
    generation: str
    life: Life
    ttl: float
    max_queued_items: int
    max_queued_bytes: int
    max_kept_bytes: int | None
    expires: float | None
    watcher: str | None
    uploads: tuple[str, ...]
    found_no_room: bool  # for its uploads, though Redis may have enough for a script
    retains: bool
    has_random_id: bool
    may_hold: bool


@lru_cache(maxsize=4096)
def _encode(route: _Route) -> bytes:
    """With its times in milliseconds, and without what is unset."""
    ttl = math.ceil(route.ttl * 1000)
    fields = route._asdict() | {
        "line": str(route.line),
        "ttl": min(ttl, BARE_RECORD_MS) if route.life == "call" else ttl,
        "streams": KINDS[route.line.kind].streams,
        "expires": route.expires and math.ceil(route.expires * 1000),
    }
    return orjson.dumps({name: value for name, value in fields.items() if value})


@dataclass(slots=True)
class Admission:
    id: str  # as it is stored, so scoped by its tenant
    digest: str
    model: ModelInfo
    line: Line
    generation: str  # of the catalog in which the model and its queue were found
    message: bytes
    items: int = 1
    tokens: int = 0  # an estimate, which stands until the request ends
    result_bytes: int = 0  # expected
    life: Life = "kept"
    expires: float | None = None
    retains: bool = False  # its message and attachments last as long as its result
    attachments: Sequence[bytes] = ()  # none of them empty
    has_random_id: bool = False
    may_hold: bool = False  # it has waited so long for room that others must wait behind it

    @property
    def blobs(self) -> Sequence[bytes]:
        """What must be uploaded first."""
        if self.retains or self.attachments or len(self.message) > LARGE_BYTES:
            return self.message, *self.attachments
        return ()

    def entry(
        self, watcher: str | None = None, uploads: Sequence[str] = (), *, found_no_room: bool = False
    ) -> tuple[bytes, tuple[Any, ...]]:
        """Its route, which it may share with others, and what is its own."""
        model = self.model
        route = _Route(
            self.line,
            self.generation,
            self.life,
            model.result_ttl,
            model.max_queued_items,
            model.max_queued_bytes,
            model.max_kept_bytes,
            self.expires,
            watcher,
            tuple(uploads),
            found_no_room,
            self.retains,
            self.has_random_id,
            self.may_hold,
        )
        size = len(self.message) + sum(map(len, self.attachments)) + self.result_bytes
        return _encode(route), (self.id, self.digest, self.items, size, self.tokens)

    def refusal(self, limit: str, wait_ms: int, standing: list[list[Any]], is_shared: bool) -> Overloaded:
        seconds = wait_ms / 1000
        if limit not in _TENANTS_OWN:
            cause = _FULL[limit].format(model=self.model)
            if is_shared and limit != "memory":
                cause += _SHARED
            return Overloaded(f"{cause}; try again in {seconds:.2g} s", retry_after=seconds)
        rows = {name.decode(): Allowance(most, left, reset / 1000) for name, most, left, reset in standing}
        limits = {name: allowance for name, allowance in rows.items() if name in _TENANTS_OWN}
        size = f"{limits[limit].limit:,} {_TENANTS_OWN[limit]}"
        message = f"the tenant {self.line.tenant!r} is at its limit of {size}; try again in {seconds:.3g} s"
        return RateLimited(message, retry_after=seconds, limits=limits)
