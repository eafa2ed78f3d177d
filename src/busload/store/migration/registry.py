"""The old registry of models becomes the catalog, and each queue's counts move under its prefix."""

import secrets
from collections.abc import Iterator

import orjson

from busload.store import keys
from busload.store.catalog.entries import Entry, default_queue
from busload.store.connection.blocking import Connection
from busload.store.migration import old_keys
from busload.store.migration.steps import Step
from busload.store.scripts import as_dict, milliseconds
from busload.store.tokenizers import tokenizer_key
from busload.wire.lanes import LANES
from busload.wire.models import ModelInfo, kind_of_queue, name_of_queue, queue_name

# All workers have been stopped, so a standby gets this much longer to come back before it is given up.
_RESTART_MS = 600_000


def convert_registry(connection: Connection, tenants: list[str]) -> None:
    """It also sets kombu's lists aside, which must happen only once. So this is a single step."""
    now = milliseconds(connection.call("TIME"))
    step = Step(expect=[(("EXISTS", keys.CATALOG), 0)])
    step.run.append(("HSET", keys.CATALOG, keys.GENERATION, secrets.token_hex(8)))
    step.run += [("SADD", keys.TENANTS_SEEN, tenant) for tenant in tenants]
    for queue, entry in _entries(connection, now):
        step.run.append(("HSET", keys.CATALOG, queue, entry.model_dump_json(exclude_defaults=True)))
        if entry.versions:
            _move_queue(step, queue)
            step.renames.append((old_keys.COUNTERS + queue, keys.queue_key(queue, "totals")))
            step.renames.append((old_keys.USAGE_TOTALS + queue, keys.queue_key(queue, "usage")))
        for version in entry.versions.values():
            if version.fingerprint:
                own_queue = keys.version_queue(queue, version.fingerprint)
                _move_queue(step, own_queue)
                step.renames.append(
                    (f"{old_keys.TOKENIZER}{queue}:{version.fingerprint}", tokenizer_key(version))
                )
                wanted_until = now + round(version.version_wait * 1000) + _RESTART_MS
                step.run.append(("ZADD", keys.QUEUES, wanted_until, own_queue))
    step.take(connection)


def _move_queue(step: Step, queue: str) -> None:
    step.run.append(("SET", old_keys.QUOTA + queue, old_keys.FENCE))  # a claim of format 2 reads this first
    for lane in LANES:
        step.renames.append((keys.line_key(queue, lane), old_keys.list_key(queue, lane)))
        step.renames.append((f"{old_keys.SHARES}{queue}:{lane}", keys.shares_key(queue, lane)))


def _entries(connection: Connection, now: int) -> Iterator[tuple[str, Entry]]:
    def read(key: str) -> dict[str, str]:
        fields = as_dict(connection.call("HGETALL", key))
        return {name.decode(): value.decode() for name, value in fields.items()}

    models = read(old_keys.aside(old_keys.MODELS)) | read(old_keys.LATER_MODELS)
    aliases = {queue: name for queue, name in read(old_keys.ALIASES).items() if queue not in models}
    versions, choices = [*map(_model, read(old_keys.VERSIONS).values())], read(old_keys.CURRENT)
    for queue, stored in models.items():
        own = [_model(stored), *(version for version in versions if version.queue == queue)]
        entry = _model_entry(own, choices.get(queue), now)
        names = [
            name_of_queue(a) for a, name in aliases.items() if queue_name(kind_of_queue(a), name) == queue
        ]
        yield queue, entry.model_copy(update={"aliases": sorted(names)})
    for queue, name in aliases.items():
        yield queue, Entry(rank=now, alias_of=name)
    ranks = read(old_keys.DEFAULT_RANKS)
    for kind, name in read(old_keys.DEFAULTS).items():
        yield default_queue(kind), Entry(rank=int(ranks.get(kind, -now)), alias_of=name)


def _model_entry(versions: list[ModelInfo], stored_choice: str | None, now: int) -> Entry:
    """The first of `versions` is the one under the model's name."""
    model, choice = versions[0], orjson.loads(stored_choice or "{}")
    pinned = bool(choice.get("pinned")) or model.kind == "embed"
    if not model.fingerprint:
        return Entry(versions={"": model}, pinned=pinned)
    loaded = {version.fingerprint or "": version for version in reversed(versions)}
    return Entry(rank=choice.get("rank", -now), versions=loaded, current=model.fingerprint, pinned=pinned)


def _model(stored: str) -> ModelInfo:
    fields = orjson.loads(stored)
    # There was a limit for each lane, and the first had none unless --max-kept-bytes set them all.
    fields["max_kept_bytes"] = fields.get("max_kept_bytes", [0])[0] or None
    return ModelInfo.model_validate(fields)
