"""`busload tenants` and `busload keys`."""

import json
import sys
from datetime import UTC, datetime
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from busload.cli import RedisUrl
from busload.cli.views.tables import print_table
from busload.errors import ConfigurationError
from busload.store import tenants as store
from busload.store.catalog.storage import read_catalog
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.tenants import KeyEntry, Roster
from busload.store.tenants_file import listing
from busload.wire.tenants import Tenant, checked_name

tenants = typer.Typer(rich_markup_mode=None)
keys = typer.Typer(rich_markup_mode=None)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _setting(help: str, **options: Any) -> Any:
    # No variable: BUSLOAD_MAX_QUEUED_ITEMS is a worker's, and must not become some tenant's limit.
    return typer.Option(help=help, envvar=[], **options)


@tenants.command("set")
def set_tenant(
    name: str,
    weight: Annotated[
        float | None, _setting("Its share, against other tenants' weights. At first 1.")
    ] = None,
    requests_per_minute: Annotated[int | None, _setting("A limit; 0 lifts it.", min=0)] = None,
    tokens_per_minute: Annotated[int | None, _setting("A limit; 0 lifts it.", min=0)] = None,
    max_queued_items: Annotated[int | None, _setting("A limit; 0 lifts it.", min=0)] = None,
    models: Annotated[
        str | None, _setting("The only models and tasks that it may use; '*' is all.", metavar="A,B")
    ] = None,
    top_priority: Annotated[int | None, _setting("The most urgent priority that it gets, 0 to 9.")] = None,
    redis_url: RedisUrl = None,
) -> None:
    """Make a tenant, or change one. What no flag names stays as it is."""
    limits = {
        "requests_per_minute": requests_per_minute,
        "tokens_per_minute": tokens_per_minute,
        "max_queued_items": max_queued_items,
    }
    settings: dict[str, Any] = {what: limit or None for what, limit in limits.items() if limit is not None}
    if weight is not None:
        settings["weight"] = weight
    if top_priority is not None:
        settings["top_priority"] = top_priority
    if models is not None:
        settings["models"] = _model_names(models)
    connection = _connect(redis_url)
    try:
        store.set_tenant(connection, checked_name(name), **settings)
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigurationError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}") from None
    _note_unknown_models(connection, settings.get("models") or [])
    print_table(_COLUMNS, [_row(Roster.read(connection).find(name))])


@tenants.command("list")
def list_tenants(
    as_json: Annotated[bool, typer.Option("--json", help="Print a gateway's --tenants-file.")] = False,
    redis_url: RedisUrl = None,
) -> None:
    """Show each tenant's settings."""
    listed = listing(Roster.read(_connect(redis_url)))
    if as_json:
        print(json.dumps([tenant.model_dump() for tenant in listed], indent=2))
    elif listed:
        rows = [[*_row(tenant), sum(not key.revoked for key in tenant.keys)] for tenant in listed]
        print_table([*_COLUMNS, "KEYS"], rows)
    else:
        print("There are no tenants. Make one with `busload tenants set NAME`.")


@tenants.command()
def remove(name: str, redis_url: RedisUrl = None) -> None:
    """Remove a tenant for good: its keys, requests, results, files and batches. Its usage is kept."""
    store.remove_tenant(_connect(redis_url), checked_name(name))
    print(f"Removed {name}, and revoked its keys.")


@keys.command()
def create(tenant: str, redis_url: RedisUrl = None) -> None:
    """Make a key and print it, this once. From then on every gateway requires a key."""
    print(store.create_key(_connect(redis_url), checked_name(tenant)))


@keys.command("list")
def list_keys(
    tenant: Annotated[str | None, typer.Argument(help="Only this tenant's.")] = None,
    as_json: AsJson = False,
    redis_url: RedisUrl = None,
) -> None:
    """Show each key's id, which is the start of its SHA-256."""
    roster = Roster.read(_connect(redis_url))
    found = [key for key in roster.keys.values() if tenant in (None, key.tenant)]
    if tenant is not None and not found:
        roster.find(tenant)
    rows = [_key_row(key) for key in sorted(found, key=lambda key: (key.tenant, key.created))]
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        shown = [{**row, "revoked": "yes" if row["revoked"] else None} for row in rows]
        print_table([column.upper() for column in rows[0]], [list(row.values()) for row in shown])
    else:
        print("There are no keys. Make one with `busload keys create TENANT`.")


@keys.command()
def revoke(
    key: Annotated[str, typer.Argument(help="An id from `busload keys list`, or the key itself.")],
    redis_url: RedisUrl = None,
) -> None:
    """Revoke a key, for good."""
    connection = _connect(redis_url)
    given = key.strip()
    digest = store.key_hash(given.encode(errors="replace"))
    known = Roster.read(connection).keys.values()
    if not (found := [each for each in known if given in (each.id, each.sha256) or digest == each.sha256]):
        raise ConfigurationError("that is neither a key nor a key's id; `busload keys list` shows the ids")
    store.change(connection, lambda roster: roster.revoking(found))
    print(f"Revoked the key {found[0].id} of {found[0].tenant}.")


_COLUMNS = ["NAME", "WEIGHT", "REQUESTS/MIN", "TOKENS/MIN", "QUEUED ITEMS", "TOP PRIORITY", "MODELS"]


def _row(tenant: Tenant) -> list[object]:
    limits = (tenant.requests_per_minute, tenant.tokens_per_minute, tenant.max_queued_items)
    models = ",".join(tenant.models or "*")
    return [tenant.name, f"{tenant.weight:g}", *(n and f"{n:,}" for n in limits), tenant.top_priority, models]


def _key_row(key: KeyEntry) -> dict[str, Any]:
    created = datetime.fromtimestamp(key.created, UTC).isoformat() if key.created else None
    return {"id": key.id, "tenant": key.tenant, "created": created, "revoked": key.revoked}


def _model_names(text: str) -> list[str] | None:
    names = sorted({name.strip() for name in text.split(",")} - {""})
    if not names:
        raise ConfigurationError("--models takes names, parted by commas, or '*' for all")
    return None if names == ["*"] else names


def _note_unknown_models(connection: Connection, names: list[str]) -> None:
    catalog = read_catalog(connection)
    registered = {model.name for model in catalog.models.values()}
    own_names = {alias: own_name for (_, alias), own_name in catalog.aliases.items()}
    for name in sorted(set(names) - registered):
        note = f"no model or task is named {name!r} yet"
        if name in own_names:
            note = f"{name!r} is an alias, which gives no access; list {own_names[name]!r} in --models"
        print(f"busload: note that {note}", file=sys.stderr)


def _connect(redis_url: str | None) -> Connection:
    return Connection(Address.parse(redis_url))
