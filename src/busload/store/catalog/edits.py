"""Every change to the catalog, as a pure function from one to the next."""

from typing import Any

from busload.errors import ConfigurationError, UnknownModel
from busload.store.catalog.entries import UNRANKED, Catalog, Entry, default_queue
from busload.wire.models import ModelInfo, queue_name


def register(catalog: Catalog, model: ModelInfo) -> Catalog:
    """Enter a version. One without a fingerprint only reserves its name. An alias stays as it is.

    The first version to load is current, and the first model of a kind is its default.
    """
    entry = catalog.entry(model.queue)
    if entry.alias_of:
        return catalog
    if not entry.versions:
        # Vectors are stored and compared, so an embedding model starts out pinned.
        rank = entry.rank if entry.rank == UNRANKED else entry.rank + 1
        entry = Entry(rank=rank, versions={"": model}, pinned=model.kind == "embed")
    first_rank = -catalog.now if model.fingerprint else UNRANKED
    if model.fingerprint:
        entry = _with_versions(entry, {model.fingerprint: model}, model.fingerprint)
    if entry.rank == UNRANKED:
        entry = _copy(entry, rank=first_rank)
    catalog = catalog.with_entry(model.queue, entry)

    default = catalog.entry(default_queue(model.kind))
    if model.kind == "task" or default.rank != UNRANKED:
        return catalog
    first = Entry(rank=first_rank, alias_of=default.alias_of or model.name)
    return catalog.with_entry(default_queue(model.kind), first)


def take_back(catalog: Catalog, model: ModelInfo) -> Catalog:
    """Undo the reservation of a name, unless a version has loaded."""
    entry, default = catalog.entry(model.queue), catalog.entry(default_queue(model.kind))
    if entry.current or entry.alias_of:
        return catalog
    if default.alias_of == model.name and default.rank == UNRANKED:
        catalog = catalog.with_entry(default_queue(model.kind), Entry())
    return _without_aliases(catalog, model).with_entry(model.queue, Entry(rank=entry.rank))


def remove(catalog: Catalog, model: ModelInfo) -> Catalog:
    """With its versions and aliases. If it was the default, there is then none."""
    if catalog.default_of(model.kind) == model.name:
        catalog = _choose(catalog, default_queue(model.kind), alias_of=None)
    catalog = _without_aliases(catalog, model)
    return _choose(catalog, model.queue, versions={}, current="", pinned=False, aliases=[])


def drop_version(catalog: Catalog, queue: str, fingerprint: str) -> Catalog:
    entry = catalog.entry(queue)
    if fingerprint == entry.current:
        return catalog
    others = {other: version for other, version in entry.versions.items() if other != fingerprint}
    return catalog.with_entry(queue, _copy(entry, versions=others))


def promote(catalog: Catalog, model: ModelInfo, fingerprint: str) -> Catalog:
    if fingerprint not in _loaded(catalog, model).versions:
        raise no_ready_worker(model, fingerprint)
    return _choose(catalog, model.queue, current=fingerprint)


def set_pinned(catalog: Catalog, model: ModelInfo, pinned: bool) -> Catalog:
    _loaded(catalog, model)
    return _choose(catalog, model.queue, pinned=pinned)


def set_default(catalog: Catalog, model: ModelInfo) -> Catalog:
    return _choose(catalog, default_queue(model.kind), alias_of=model.name)


def set_alias(catalog: Catalog, alias: str, model: ModelInfo) -> Catalog:
    """Make an alias, or move it."""
    if catalog.entry(queue_name(model.kind, alias)).versions:
        raise ConfigurationError(f"{alias!r} is the name of a model; remove that, or choose another alias")
    if not catalog.entry(model.queue).versions:
        raise UnknownModel(f"{model.name!r} has just been removed")
    catalog = remove_alias(catalog, model.kind, alias)
    catalog = _choose(catalog, model.queue, aliases=sorted([*catalog.entry(model.queue).aliases, alias]))
    return _choose(catalog, queue_name(model.kind, alias), alias_of=model.name)


def remove_alias(catalog: Catalog, kind: str, alias: str) -> Catalog:
    if not (name := catalog.entry(queue_name(kind, alias)).alias_of):
        return catalog
    others = [other for other in catalog.entry(queue_name(kind, name)).aliases if other != alias]
    catalog = _choose(catalog, queue_name(kind, name), aliases=others)
    return _choose(catalog, queue_name(kind, alias), alias_of=None)


def restore(catalog: Catalog, memory: Catalog, grace_ms: int) -> Catalog:
    """Put back what a worker or a gateway remembers and Redis has lost. No memory removes a model."""
    for queue, remembered in memory.entries.items():
        stored = catalog.entry(queue)
        if remembered.rank <= stored.rank or (stored.versions and not remembered.versions):
            continue
        restored = _copy(remembered, safe_until=catalog.now + grace_ms)
        if stored.current:
            restored = _with_versions(restored, stored.versions, stored.current)
        catalog = catalog.with_entry(queue, restored)
    return catalog


def no_ready_worker(model: ModelInfo, fingerprint: str) -> ConfigurationError:
    return ConfigurationError(
        f"no ready worker has the version {fingerprint!r} of {model.name!r}; "
        "start one, or find its fingerprint with `busload models list`"
    )


def _choose(catalog: Catalog, queue: str, **changes: Any) -> Catalog:
    entry = catalog.entry(queue)
    # After a failover, Redis's clock may be behind the one that gave the last rank.
    return catalog.with_entry(queue, _copy(entry, rank=max(catalog.now, entry.rank + 1), **changes))


def _with_versions(entry: Entry, loaded: dict[str, ModelInfo], first: str) -> Entry:
    """They replace a reservation, and then the `first` of them is current."""
    if not entry.current:
        return _copy(entry, versions=loaded, current=first)
    return _copy(entry, versions=entry.versions | loaded)


def _without_aliases(catalog: Catalog, model: ModelInfo) -> Catalog:
    for alias in catalog.entry(model.queue).aliases:
        catalog = remove_alias(catalog, model.kind, alias)
    return catalog


def _loaded(catalog: Catalog, model: ModelInfo) -> Entry:
    if not (entry := catalog.entry(model.queue)).current:
        raise ConfigurationError(f"{model.name!r} has no version yet, since no worker has loaded it")
    return entry


def _copy(entry: Entry, **changes: Any) -> Entry:
    return entry.model_copy(update=changes)
