"""`busload request`: what became of one request, and where its time went. None of its text is shown."""

import json
from datetime import datetime, timedelta
from typing import Annotated

import typer

from busload.cli import RedisUrl
from busload.errors import ConfigurationError, UnknownRequest
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.history import History, find_histories
from busload.store.status import summarise
from busload.store.survey import survey
from busload.wire.models import promotion_advice
from busload.wire.results import OPEN
from busload.wire.tenants import DEFAULT_TENANT, checked_name
from busload.wire.text import mend

_RESPONSE_PREFIX = "resp_"


def request(
    id: Annotated[str, typer.Argument(help="From x-request-id, a handle, a response, Flower or a log.")],
    tenant: Annotated[str | None, typer.Option(help="Whose it is, if several tenants use that id.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    redis_url: RedisUrl = None,
) -> None:
    """Show a request's tenant, model, worker, attempts, times and error, without the caller's text."""
    owner = None if tenant is None else checked_name(tenant)
    connection = Connection(Address.parse(redis_url))
    history = _find(connection, mend(id), owner)
    note = _why_it_waits(connection, history)
    if as_json:
        print(json.dumps(history.model_dump(mode="json") | ({"note": note} if note else {}), indent=2))
        return
    known = _facts(history) | {"note": note}
    facts = {name: str(value) for name, value in known.items() if value is not None}
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:{width}}  {value if value.isprintable() else ascii(value)}")


def _find(connection: Connection, id: str, tenant: str | None) -> History:
    for request_id in dict.fromkeys([id, id.removeprefix(_RESPONSE_PREFIX)]):
        found = {each.tenant or DEFAULT_TENANT: each for each in find_histories(connection, request_id)}
        if tenant in found:
            return found[tenant]
        if found and tenant is None:
            if len(found) > 1:
                raise ConfigurationError(f"{', '.join(sorted(found))} each have that id; pass --tenant")
            return found.popitem()[1]
    whose = f" of {tenant}" if tenant else ""
    raise UnknownRequest(
        f"no request{whose} has the id {id[:256]!r}: it was never accepted, its result has expired or was "
        "dropped over a minute ago, or it is a stock Celery task that no worker has claimed yet"
    )


def _why_it_waits(connection: Connection, history: History) -> str | None:
    if history.status not in OPEN:
        return None
    models = {(model.kind, model.name): model for model in summarise(survey(connection)).models}
    model = models.get((history.kind or "", history.model or ""))
    if model and model.awaits_promotion:
        return promotion_advice(model.name, model.awaits_promotion)
    if not (model and model.workers):
        return f"no worker serves {history.model!r}; start one with `busload up` or `busload worker`"
    if history.status == "running":  # its worker's heartbeat may not say yet that the model is loaded
        return None
    working = [worker for worker in model.workers if worker.state != "failed"]
    if not working:
        return f"{history.model!r} has failed on every worker: {model.workers[0].engine}"
    if all(worker.no_room for worker in working):
        return f"{history.model!r} does not fit beside the models that are kept loaded; see `busload status`"
    if all(worker.state == "unloaded" for worker in working):
        return f"{history.model!r} waits for its turn to be loaded; `busload status` shows what is loaded now"
    if all(worker.state in ("unloaded", "loading") for worker in working):
        return f"no worker of {history.model!r} is ready yet; `busload status` shows them"
    return None


def _facts(history: History) -> dict[str, object]:
    arrived, ended = history.arrived, history.ended
    return {
        "id": history.id,
        "status": history.status,
        "error": history.error,
        "tenant": history.tenant,
        "model": history.model and f"{history.model} ({history.kind})",
        "lane": history.priority,
        "items": history.items,
        "worker": history.worker,
        "attempts": history.attempts,
        "arrived": _moment(arrived),
        "ended": _moment(ended),
        "queue": _duration(history.queue_ms),
        "compute": _duration(history.compute_ms),
        "total": _duration((ended - arrived) / timedelta(milliseconds=1)) if arrived and ended else None,
        "batch size": history.batch_size,
        "prompt tokens": history.prompt_tokens,
        "completion tokens": history.completion_tokens or None,
    }


def _moment(moment: datetime | None) -> str | None:
    return moment.isoformat(timespec="milliseconds") if moment else None


def _duration(milliseconds: float | None) -> str | None:
    return None if milliseconds is None else f"{milliseconds:,.1f} ms"
