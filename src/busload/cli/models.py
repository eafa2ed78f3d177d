"""`busload models`: the catalog."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import typer

from busload.cli import RedisUrl
from busload.cli.views.status import role_of
from busload.cli.views.tables import print_table
from busload.errors import ConfigurationError, UnknownModel
from busload.kinds import KINDS
from busload.store import upkeep
from busload.store.catalog import edits
from busload.store.catalog.storage import edit_catalog, read_catalog
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.status import ModelStatus, summarise
from busload.store.survey import survey
from busload.store.workers import Workers
from busload.wire.models import ModelInfo, queue_name

models = typer.Typer(rich_markup_mode=None)

KindName = Literal[*KINDS]  # type: ignore[valid-type]
OfKind = Annotated[KindName | None, typer.Option(help="Needed if two kinds of model have this name.")]

_COLUMNS = [
    "NAME",
    "KIND",
    "DEFAULT",
    "WORKERS",
    "FINGERPRINT",
    "DIMENSIONS",
    "MAX_TOKENS",
    "VERSION",
    "ALIASES",
    "BASE",
]
_MAX_ALIAS_LENGTH = 256


@models.command("list")
def list_models(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False, redis_url: RedisUrl = None
) -> None:
    """Show every registered model and task with its versions, whether or not a worker serves it now."""
    seen = survey(Connection(Address.parse(redis_url)))
    listed = [
        (model, seen.queues[queue_name(model.kind, model.name)].model) for model in summarise(seen).models
    ]
    if as_json:
        print(json.dumps([_as_json(model, entry) for model, entry in listed], indent=2))
    elif listed:
        print_table(_COLUMNS, [row for model, _ in listed for row in _rows(model)])
    else:
        print("No model is registered. Start one with `busload up` or `busload worker`.")


@models.command()
def default(name: str, kind: OfKind = None, redis_url: RedisUrl = None) -> None:
    """Make a model the one that answers when a request names none."""
    connection = Connection(Address.parse(redis_url))
    model = _find(connection, name, kind)
    if model.kind == "task":
        raise ConfigurationError(f"{name!r} is a task, and a task is always called by name")
    edit_catalog(connection, lambda catalog: edits.set_default(catalog, model))
    print(f"{name} is now the default {model.kind} model.")


@models.command()
def promote(name: str, fingerprint: str, kind: OfKind = None, redis_url: RedisUrl = None) -> None:
    """Make a standby the current version, at once."""
    connection = Connection(Address.parse(redis_url))
    model = _find(connection, name, kind)
    ready = [each.fingerprint for each in Workers.read(connection).live(model.queue) if each.is_proven]
    if model.fingerprint and fingerprint not in (model.fingerprint, *ready):
        raise edits.no_ready_worker(model, fingerprint)
    edit_catalog(connection, lambda catalog: edits.promote(catalog, model, fingerprint))
    print(f"The current version of {name} is now {fingerprint}.")


@models.command()
def pin(name: str, kind: OfKind = None, redis_url: RedisUrl = None) -> None:
    """Keep the current version even when it has no worker, so that only `promote` changes it."""
    connection = Connection(Address.parse(redis_url))
    model = _find(connection, name, kind)
    pinned = edit_catalog(connection, lambda catalog: edits.set_pinned(catalog, model, True))
    print(f"{name} is pinned to {pinned.entry(model.queue).current}.")


@models.command()
def unpin(name: str, kind: OfKind = None, redis_url: RedisUrl = None) -> None:
    """Let a standby take over when the current version has no worker."""
    connection = Connection(Address.parse(redis_url))
    model = _find(connection, name, kind)
    edit_catalog(connection, lambda catalog: edits.set_pinned(catalog, model, False))
    print(f"{name} is no longer pinned.")


@models.command()
def alias(alias: str, name: str, kind: OfKind = None, redis_url: RedisUrl = None) -> None:
    """Give a model a second name, or move such a name to it."""
    if not (alias.strip() and alias.isprintable() and len(alias) <= _MAX_ALIAS_LENGTH):
        raise ConfigurationError(f"an alias is 1 to {_MAX_ALIAS_LENGTH} printable characters")
    connection = Connection(Address.parse(redis_url))
    model = _find(connection, name, kind)
    if model.kind == "task":
        raise ConfigurationError(f"{name!r} is a task, and a task is always called by its own name")
    edit_catalog(connection, lambda catalog: edits.set_alias(catalog, alias, model))
    print(f"{alias} now stands for {name}.")


@models.command()
def unalias(alias: str, kind: OfKind = None, redis_url: RedisUrl = None) -> None:
    """Remove an alias."""
    connection = Connection(Address.parse(redis_url))
    its_kind = _kind_of(alias, "alias", read_catalog(connection).aliases, kind)
    edit_catalog(connection, lambda catalog: edits.remove_alias(catalog, its_kind, alias))
    print(f"Removed the alias {alias}.")


@models.command()
def remove(
    name: str,
    kind: OfKind = None,
    force: Annotated[bool, typer.Option("--force", help="Fail the requests that wait for it.")] = False,
    redis_url: RedisUrl = None,
) -> None:
    """Forget a model that has no workers, so that requests for it are refused instead of queued."""
    connection = Connection(Address.parse(redis_url))
    model = _find(connection, name, kind)
    was_default = read_catalog(connection).default_of(model.kind) == name
    upkeep.remove_model(connection, model, force=force)
    print(f"Removed {name}.")
    if was_default:
        print(f"No {model.kind} model is the default until you run `busload models default NAME`.")


def _as_json(model: ModelStatus, entry: ModelInfo) -> dict[str, Any]:
    return {
        "name": model.name,
        "kind": model.kind,
        "default": model.default,
        "workers": len(model.workers),
        **entry.model_dump(include={"fingerprint", "dimensions", "max_tokens"}),
        **model.model_dump(include={"pinned", "versions", "aliases", "base"}),
    }


def _rows(model: ModelStatus) -> Iterator[list[Any]]:
    """One for each version. Workers that are still loading count under the first."""
    heading = [model.name, model.kind, "yes" if model.default else None]
    aliases = ",".join(model.aliases) or None
    if not model.versions:
        yield [*heading, len(model.workers), None, None, None, None, aliases, model.base]
    for version in model.versions:
        workers = sum(
            (each.fingerprint or model.fingerprint) == version.fingerprint for each in model.workers
        )
        facts = [version.fingerprint, version.dimensions, version.max_tokens]
        yield [*heading, workers, *facts, role_of(model, version), aliases, model.base]


def _find(connection: Connection, name: str, kind: str | None) -> ModelInfo:
    known = read_catalog(connection).models
    return known[_kind_of(name, "model", known, kind), name]


def _kind_of(name: str, what: str, among: Iterable[tuple[str, str]], kind: str | None) -> str:
    """The one kind under which `name` is `among` these kinds and names."""
    known = [(its_kind, its_name) for its_kind, its_name in among if kind in (None, its_kind)]
    match [its_kind for its_kind, its_name in known if its_name == name]:
        case [found]:
            return found
        case []:
            names = ", ".join(repr(its_name) for _, its_name in known) or "none"
            raise UnknownModel(f"there is no {what} named {name!r}; the known ones are: {names}")
        case several:
            raise ConfigurationError(f"{name!r} is registered as {' and '.join(several)}; pass --kind")
