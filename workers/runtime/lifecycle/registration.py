"""A model's entries in the catalog and its tokenizer, kept true as it loads and as Redis changes."""

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path

from busload.errors import BusloadError, ConfigurationError, Overloaded, RedisUnavailable
from busload.settings import ModelSettings
from busload.store import scripts, upkeep
from busload.store.catalog import edits
from busload.store.catalog.entries import Catalog, default_queue
from busload.store.catalog.storage import edit_catalog
from busload.store.leases import Lease
from busload.store.tokenizers import keep_tokenizer
from busload.store.workers import Workers
from busload.wire.models import ModelInfo, promotion_advice, promotion_command, queue_name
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
    """The engine's thread calls `note_loaded` at each load, and the heartbeat `follow` at each renewal."""

    def __init__(self, settings: ModelSettings, name: str, lease: Lease) -> None:
        model = ModelInfo(
            kind=settings.kind.name,
            name=name,
            created=int(time.time()),
            max_queued_items=settings.max_queued_items,
            max_queued_bytes=settings.max_queued_bytes,
            max_kept_bytes=settings.max_kept_bytes,
            result_ttl=settings.result_ttl,
            version_wait=settings.version_wait,
            callback_queue=settings.callback_queue,
            remote=settings.backend_url is not None,
        )
        # By adapter. The model itself is "", and comes first, so that no adapter becomes the default.
        self.models = {"": model}
        for adapter in settings.adapter:
            self.models[adapter] = model.model_copy(update={"name": adapter, "base": name})
        self.catalog = Catalog()  # its own entries, as last read: its memory, should Redis lose them
        self.is_reserved = False
        self.lease, self._settings, self._connection = lease, settings, lease.connection
        self._lock = threading.Lock()
        self._written: dict[str, ModelInfo] = {}
        self._awaiting_promotion: set[str] = set()
        self._tokenizer: bytes | None = None
        self._tokenizer_renewed: float | None = None

    @property
    def aliases(self) -> dict[str, str]:
        """By the queue that each would have, its model's."""
        return {
            queue_name(model.kind, alias): model.queue
            for model in self.models.values()
            for alias in self.catalog.entry(model.queue).aliases
        }

    def reserve(self) -> None:
        """Take the names, before the model loads. Raises `ConfigurationError` if one is an alias."""
        self.is_reserved = True
        with suppress(RedisUnavailable):  # the heartbeat tries again
            self._write()
        for model in self.models.values():
            if self.catalog.entry(model.queue).alias_of:
                flag = "--adapter name" if model.base else "--name"
                advice = f"pass another {flag}, or run `busload models unalias {model.name}`"
                raise ConfigurationError(f"{model.name!r} is an alias of another model; {advice}")

    def take_back(self, cause: BusloadError) -> None:
        """Give up the names. If no worker has ever loaded the model, its requests fail with `cause`."""
        with self._lock, suppress(BusloadError):
            self.is_reserved, self._written = False, {}
            for model in reversed(self.models.values()):
                upkeep.take_back(self._connection, model, self.lease.owner, cause)

    def pinned_commit(self) -> str | None:
        """If the name is pinned to a commit of this worker's repository on the hub, that commit."""
        entry, source = self.catalog.entry(self.models[""].queue), self._settings.source
        if entry.pinned and entry.model and entry.model.source == source and not Path(source).is_dir():
            return entry.model.revision
        return None

    def note_loaded(self, engine: EngineInfo) -> None:
        facts = {name: getattr(engine, name) for name in _KNOWN_ONCE_LOADED}
        loaded = {"": facts | {"source": self._settings.source if engine.revision else None}}
        for adapter in self._settings.adapter:
            loaded[adapter] = facts | {"fingerprint": engine.adapters[adapter], "revision": None}
        if engine.fingerprint != self.models[""].fingerprint:
            self._tokenizer, self._tokenizer_renewed = engine.tokenizer, None
        self.models = {
            adapter: self.models[adapter].model_copy(update=new) for adapter, new in loaded.items()
        }
        if self.models != self._written:
            with suppress(BusloadError):  # the heartbeat tries again
                self._write()

    def follow(self, generation: str) -> None:
        """Put back what Redis has lost, and take over from a version that has no worker."""
        is_stale = generation != self.catalog.generation or self._written != self.models
        if is_stale or not self.aliases.keys() <= self.catalog.entries.keys():
            self._write()
        self._keep_tokenizer(at_once=False)
        for model in self.models.values():
            if model.fingerprint and self.catalog.entry(model.queue).current != model.fingerprint:
                self._stand_by(model)
            else:
                self._awaiting_promotion.discard(model.queue)

    def _write(self) -> None:
        with self._lock:
            if not self.is_reserved:
                return
            models, memory = self.models, self.catalog

            def edit(catalog: Catalog) -> Catalog:
                catalog = edits.restore(catalog, memory, self.lease.lease_ms)
                for adapter, model in models.items():
                    entry = catalog.entry(model.queue)
                    is_there = model.fingerprint in entry.versions if model.fingerprint else entry.versions
                    if not is_there or self._written.get(adapter) != model:
                        catalog = edits.register(catalog, model)
                return catalog

            self._keep_tokenizer(at_once=True)  # first, so that whoever finds the entry finds this too
            own = default_queue(models[""].kind), *(each.queue for each in models.values()), *self.aliases
            # Former aliases too: one that was not read would pass for one that Redis has lost.
            queues = list({*own, *memory.entries})
            self.catalog = edit_catalog(self._connection, edit, queues, script=scripts.QUERY)
            for adapter, model in models.items():
                knew_its_version = self._written.get(adapter) == model
                self._log_a_switch(model, memory.entry(model.queue).current if knew_its_version else "")
            self._written = models

    def _stand_by(self, model: ModelInfo) -> None:
        entry, workers = self.catalog.entry(model.queue), Workers.read(self._connection)
        if successor := workers.successor(model.queue, entry):

            def promote(catalog: Catalog) -> Catalog:
                is_unchanged = catalog.entry(model.queue) == entry
                return edits.promote(catalog, model, successor) if is_unchanged else catalog

            edit_catalog(self._connection, promote, [model.queue], script=scripts.QUERY)
            self._write()
        if workers.availability(model.queue, entry, entry.current) != "only standbys":
            self._awaiting_promotion.discard(model.queue)
        elif model.queue not in self._awaiting_promotion:
            self._awaiting_promotion.add(model.queue)
            log.warning("%s", promotion_advice(model.name, model.fingerprint))

    def _log_a_switch(self, model: ModelInfo, before: str) -> None:
        """When this worker's version begins or ceases to stand by."""
        name, own, current = model.name, model.fingerprint, self.catalog.entry(model.queue).current
        if own and current not in (before, own, ""):
            advice = f"`{promotion_command(name, own)}` switches to it"
            log.warning("%s stands by, since the current version of %s is %s; %s", own, name, current, advice)
        elif own and before not in ("", current):
            log.warning("the current version of %s is now %s, in place of %s", name, own, before)

    def _keep_tokenizer(self, *, at_once: bool) -> None:
        renewed, now, model = self._tokenizer_renewed, time.monotonic(), self.models[""]
        is_due = at_once or renewed is None or now - renewed > _TOKENIZER_RENEWAL_SECONDS
        if is_due and self._tokenizer and model.fingerprint:
            with suppress(Overloaded):  # Redis is full
                keep_tokenizer(self._connection, model, self._tokenizer, replace=renewed is None)
                self._tokenizer_renewed = now
