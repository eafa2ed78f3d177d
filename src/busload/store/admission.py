"""What a producer tells lua/admit.lua of a request, and what a refusal means for its caller."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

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


@lru_cache(maxsize=4096)
def _encode_route(line: Line, life: Life, ttl: float, expires: float | None, **others: Hashable) -> bytes:
    """With its times in milliseconds, and without what is unset."""
    ttl_ms = math.ceil(ttl * 1000)
    fields = others | {
        "line": str(line),
        "life": life,
        "ttl": min(ttl_ms, BARE_RECORD_MS) if life == "call" else ttl_ms,
        "streams": KINDS[line.kind].streams,
        "expires": expires and math.ceil(expires * 1000),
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
        """Its route, which it may share with others, and what is its own.

        Its uploads may have `found_no_room` in a Redis that has enough for a script.
        """
        route = _encode_route(
            line=self.line,
            life=self.life,
            ttl=self.model.result_ttl,
            expires=self.expires,
            generation=self.generation,
            max_queued_items=self.model.max_queued_items,
            max_queued_bytes=self.model.max_queued_bytes,
            max_kept_bytes=self.model.max_kept_bytes,
            watcher=watcher,
            uploads=tuple(uploads),
            found_no_room=found_no_room,
            retains=self.retains,
            has_random_id=self.has_random_id,
            may_hold=self.may_hold,
        )
        size = len(self.message) + sum(map(len, self.attachments)) + self.result_bytes
        return route, (self.id, self.digest, self.items, size, self.tokens)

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
