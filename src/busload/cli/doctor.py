"""`busload doctor`: whether this machine gives a model's own answers, and whether a Redis is fit for use."""

import logging
from contextlib import closing
from typing import Annotated, Any

import typer
from typer import Option

from busload.cli.flags import with_flags
from busload.cli.model_flags import engine_options, model_flags, named_kinds
from busload.errors import ConfigurationError
from busload.kinds import MODEL_KINDS
from busload.settings import either_flag
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.connection.fitness import inspect_redis


@with_flags(model_flags("Check", MODEL_KINDS))
def doctor(
    redis_url: Annotated[str | None, Option(help="Check this Redis too.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, as for a bug report.")] = False,
    **flags: Any,
) -> None:
    """Try every path of a model against the stock model, and time each; check a Redis.

    The exit status is 0 if all is healthy, 3 if it is degraded, and 1 if it is broken.
    """
    from rich.console import Console

    from busload.cli.views.doctor import print_diagnosis
    from busload.workers.tuning.doctor import EXIT_STATUS, diagnose, examine
    from busload.workers.tuning.machine import describe_machine

    named = named_kinds(flags)
    if len(named) > 1 or not (named or redis_url):
        either = either_flag(MODEL_KINDS.values())
        raise ConfigurationError(f"name one model to check, with {either}; or a Redis, with --redis-url")
    redis = report = None
    if redis_url:
        with closing(Connection(Address.parse(redis_url))) as connection:
            redis = inspect_redis(connection)
    logging.getLogger("busload.workers.engines").setLevel(logging.ERROR)  # the report says it all
    for kind in named:
        options = engine_options(kind, flags)
        with Console(stderr=True).status("Trying every path"):
            report = examine(kind, options)
    diagnosis = diagnose(describe_machine(), report, redis)
    if as_json:
        typer.echo(diagnosis.model_dump_json(indent=2))
    else:
        print_diagnosis(diagnosis)
    raise typer.Exit(EXIT_STATUS[diagnosis.verdict])
