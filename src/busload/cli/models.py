"""`busload models`: the catalog, and what is loaded."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import typer

from busload.cli import RedisUrl
from busload.cli.views.status import printable, role_of
from busload.cli.views.tables import print_table
from busload.errors import ConfigurationError, UnknownModel
from busload.kinds import KINDS
from busload.store import upkeep
from busload.store.catalog import edits
from busload.store.catalog.storage import edit_catalog, read_catalog
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.orders import Result, Verb, give_order
from busload.store.status import ModelStatus, summarise
from busload.store.survey import survey
from busload.store.workers import Workers, WorkerSurvey
from busload.wire.models import ModelInfo, kind_of_queue, name_of_queue, queue_name

models = typer.Typer(rich_markup_mode=None)

KindName = Literal[*KINDS]  # type: ignore[valid-type]
OfKind = Annotated[KindName | None, typer.Option(help="Needed if two kinds of model have this name.")]
OnWorker = Annotated[
    str | None, typer.Option(help="A worker's name, from `busload status`.", show_default="all that list it")
]
Timeout = Annotated[float, typer.Option(min=0, help="Seconds to wait for the workers.")]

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
    "LOADED",
]
_MAX_ALIAS_LENGTH = 256

_DONE: dict[Result, str] = {
    "loaded": "is loaded, and stays so until `busload models unload`.",
    "unloaded": "is unloaded, until a request needs it.",
    "reloaded": "was unloaded, and has been loaded again for the requests that wait.",
    "resident": "is always loaded, since it holds no memory.",
}
_NOT_DONE: dict[Result, str] = {
    "resident": "cannot be unloaded, since it holds no memory.",
    "failed": "has failed to load: {error}",
    "no room": "does not fit beside the models that are kept loaded. Unload one of those, "
    "or raise --model-memory or --max-loaded-models.",
    "gone": "is no longer served there.",
    "pending": "is still {state}. The order stands; `busload status` shows what becomes of it.",
}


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
def load(
    name: str,
    worker: OnWorker = None,
    kind: OfKind = None,
    timeout: Timeout = 600,
    redis_url: RedisUrl = None,
) -> None:
    """Load a model now, and keep it loaded."""
    connection = Connection(Address.parse(redis_url))
    _order(connection, "load", _listings(connection, name, kind, worker), timeout)


@models.command()
def unload(
    name: str,
    worker: OnWorker = None,
    kind: OfKind = None,
    timeout: Timeout = 600,
    redis_url: RedisUrl = None,
) -> None:
    """Free a model's memory now, and stop keeping it. It loads again when requests wait for it."""
    connection = Connection(Address.parse(redis_url))
    _order(connection, "unload", _listings(connection, name, kind, worker), timeout)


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


def _listings(connection: Connection, name: str, kind: str | None, node: str | None) -> list[WorkerSurvey]:
    """The workers of the model that a name, an alias or an adapter stands for."""
    catalog, workers = read_catalog(connection), Workers.read(connection)
    # A model that has failed at every load is known only to its workers.
    listed = [(kind_of_queue(queue), name_of_queue(queue)) for queue in workers.by_queue]
    kind = _kind_of(name, "model", dict.fromkeys([*catalog.models, *catalog.aliases, *listed]), kind)
    if model := catalog.get(kind, name):
        name = model.base or model.name
    listings = [each for each in workers.live(queue_name(kind, name)) if each.state != "stopping"]
    if not listings:
        raise ConfigurationError(
            f"no worker lists {name!r}; start one, or add it to a worker's --models file"
        )
    if chosen := [each for each in listings if node in (None, each.name)]:
        return chosen
    names = ", ".join(each.name for each in listings)
    raise ConfigurationError(f"no worker named {node!r} lists {name!r}; these do: {names}")


def _order(connection: Connection, verb: Verb, listings: list[WorkerSurvey], timeout: float) -> None:
    all_done = True
    for worker, result in give_order(connection, verb, listings, timeout):
        is_done = result in _DONE and (verb, result) != ("unload", "resident")
        said = (_DONE if is_done else _NOT_DONE)[result].format(error=worker.engine, state=worker.state)
        typer.echo(printable(f"{worker.name}: {name_of_queue(worker.queue)} {said}"), err=not is_done)
        all_done &= is_done
    if not all_done:
        raise typer.Exit(1)


def _as_json(model: ModelStatus, entry: ModelInfo) -> dict[str, Any]:
    workers, loaded = _counts(model.workers)
    return {
        "name": model.name,
        "kind": model.kind,
        "default": model.default,
        "workers": workers,
        "loaded": loaded,
        **entry.model_dump(include={"fingerprint", "dimensions", "max_tokens"}),
        **model.model_dump(include={"pinned", "versions", "aliases", "base"}),
    }


def _rows(model: ModelStatus) -> Iterator[list[Any]]:
    """One for each version. Workers that have not loaded the model yet count under the first."""
    heading = [model.name, model.kind, "yes" if model.default else None]
    aliases = ",".join(model.aliases) or None
    if not model.versions:
        workers, loaded = _counts(model.workers)
        yield [*heading, workers, None, None, None, None, aliases, model.base, loaded]
    for version in model.versions:
        workers, loaded = _counts(
            [each for each in model.workers if (each.fingerprint or model.fingerprint) == version.fingerprint]
        )
        facts = [version.fingerprint, version.dimensions, version.max_tokens]
        yield [*heading, workers, *facts, role_of(model, version), aliases, model.base, loaded]


def _counts(workers: list[WorkerSurvey]) -> tuple[int, int]:
    """Those on which the model has not failed, and those that have it loaded."""
    return sum(each.state != "failed" for each in workers), sum(each.state == "ready" for each in workers)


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
