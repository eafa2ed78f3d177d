"""A worker's entry in the registry and its tokenizer, kept true as its model loads and as Redis changes."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from busload.errors import BusloadError, ConfigurationError, RedisUnavailable
from busload.settings import WorkerSettings
from busload.store import registry
from busload.store.connection.blocking import Connection
from busload.store.connection.outages import MemoryWatch
from busload.store.survey import survey
from busload.wire.lanes import LANES
from busload.wire.models import ModelInfo, promotion_advice, promotion_command
from busload.workers.engines.protocol import EngineInfo

log = logging.getLogger(__name__)

_KNOWN_ONCE_LOADED = (
    "fingerprint",
    "revision",
    "dimensions",
    "max_tokens",
    "max_batch_size",
    "max_batch_tokens",
    "dtype",
    "pooling",
    "labels",
)
_TOKENIZER_RENEWAL_SECONDS = 5.0


class Registration:
    """The engine's thread calls `note_loaded` once, and the heartbeat calls `refresh` at each renewal."""

    def __init__(
        self,
        settings: WorkerSettings,
        name: str,
        connection: Connection,
        memory: MemoryWatch,
        base: str | None,
    ) -> None:
        self.model = ModelInfo(
            kind=settings.kind.name,
            name=name,
            base=base,
            created=int(time.time()),
            max_queued_items=settings.max_queued_items,
            max_queued_bytes=settings.max_queued_bytes,
            result_ttl=settings.result_ttl,
            version_wait=settings.version_wait,
            callback_queue=settings.callback_queue,
            remote=settings.backend_url is not None,
        )
        self._source = settings.source
        self._max_kept_bytes = settings.max_kept_bytes
        self._connection, self._memory = connection, memory
        self._written: ModelInfo | None = None
        self._current: str | None = None
        self._awaits_promotion = False
        self._tokenizer: bytes | None = None
        self._tokenizer_renewed: float | None = None

    def reserve(self) -> None:
        """Take the name, before the model loads. Raises `ConfigurationError` if it is an alias."""
        with suppress(RedisUnavailable):
            if not registry.register(self._connection, self.model):
                name = self.model.name
                flag = "--adapter name" if self.model.base else "--name"
                advice = f"pass another {flag}, or run `busload models unalias {name}`"
                raise ConfigurationError(f"{name!r} is an alias of another model; {advice}")
        self.refresh()

    def pinned_commit(self) -> str | None:
        """If the name is pinned to a commit of this worker's repository on the hub, that commit."""
        with suppress(RedisUnavailable):  # at worst, the worker then loads other weights and stands by
            queue = survey(self._connection).queues.get(self.model.queue)
            if (
                queue
                and queue.pinned
                and queue.model.source == self._source
                and not Path(self._source).is_dir()
            ):
                return queue.model.revision
        return None

    def note_loaded(self, engine: EngineInfo) -> None:
        facts = {name: getattr(engine, name) for name in _KNOWN_ONCE_LOADED}
        if self.model.base:
            facts |= {"fingerprint": engine.adapters[self.model.name], "revision": None}
        if facts["revision"]:
            facts["source"] = self._source
        self._tokenizer = engine.tokenizer
        self.model = self.model.model_copy(update=facts)
        self.refresh()

    def refresh(self, *, lost: bool = False) -> None:
        """Write the entry if it has changed, or if Redis has `lost` it."""
        self._memory.check()
        entry = self.model.model_copy(update={"max_kept_bytes": self._kept_limits()})
        with suppress(BusloadError):  # the next renewal tries again
            self._keep_tokenizer(entry, lost)  # first, so that whoever finds the entry finds this too
            if lost or entry != self._written:
                registry.register(self._connection, entry)
                self._written = entry

    def note_current(self, fingerprint: str | None) -> None:
        """Log when this worker's version begins or ceases to stand by, and when requests wait for it."""
        before, self._current = self._current, fingerprint or self._current
        name, own = self.model.name, self.model.fingerprint
        if self._current not in (before, own):
            advice = f"`{promotion_command(name, own)}` switches to it"
            log.warning(
                "%s stands by, since the current version of %s is %s; %s", own, name, self._current, advice
            )
        elif before not in (None, self._current):
            log.warning("the current version of %s is now %s, in place of %s", name, own, before)
        did_await = self._awaits_promotion
        self._awaits_promotion = self._current not in (None, own) and self._has_only_standbys()
        if self._awaits_promotion and not did_await:
            log.warning("%s", promotion_advice(name, own))

    def _has_only_standbys(self) -> bool:
        current = self.model.model_copy(update={"fingerprint": self._current})
        return registry.outlook(self._connection, current) == "only standbys"

    def _keep_tokenizer(self, entry: ModelInfo, lost: bool) -> None:
        renewed, now = self._tokenizer_renewed, time.monotonic()
        is_due = lost or renewed is None or now - renewed > _TOKENIZER_RENEWAL_SECONDS
        if is_due and self._tokenizer and entry.fingerprint:
            registry.keep_tokenizer(self._connection, entry, self._tokenizer, replace=renewed is None)
            self._tokenizer_renewed = now

    def _kept_limits(self) -> list[int]:
        """How many bytes of results each lane may keep. By default, the later lanes leave the first room."""
        share = self._memory.limit // len(LANES)
        return [self._max_kept_bytes or (share if lane else 0) for lane in LANES]
