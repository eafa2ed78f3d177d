"""`busload status`: models, workers, queues and latency, read from Redis alone."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from busload.cli import RedisUrl
from busload.cli.views.status import view
from busload.errors import ConfigurationError, RedisUnavailable, UnknownModel
from busload.store.connection.address import Address
from busload.store.status import FleetStatus, read_status

_WATCH_SECONDS = 1
# A single reading may be the only one, so it searches longer for stranded lists than repeated ones do.
_SEARCH_SECONDS = 2


def status(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="Print only these models, in full.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; with --watch, a line each time.")
    ] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    redis_url: RedisUrl = None,
) -> None:
    """Show models, workers, queues, rates and latency, and how many workers the load calls for."""
    address, names = Address.parse(redis_url), names or []
    if names and as_json:
        raise ConfigurationError("--json holds every model; leave the names out")
    if watch:
        with suppress(KeyboardInterrupt):
            if as_json:
                _watch_json(address)
            else:
                _watch(address, names)
    elif as_json:
        typer.echo(read_status(address, search_seconds=_SEARCH_SECONDS).model_dump_json(indent=2))
    else:
        console, reading = Console(), read_status(address, search_seconds=_SEARCH_SECONDS)
        _check_names(reading, names)
        # Rich would squeeze a pipe's output into 80 columns, and cut up the names that a reader greps for.
        (console if console.is_terminal else Console(width=1000)).print(view(reading, names))


def _check_names(reading: FleetStatus, names: list[str]) -> None:
    known = {name for model in reading.models for name in (model.name, *model.aliases)}
    known.update(model.name for worker in reading.workers for model in worker.models)
    for name in names:
        if name not in known:
            raise UnknownModel(f"there is no model named {name!r}; `busload models list` shows them")


def _watch(address: Address, names: list[str]) -> None:
    with Live(auto_refresh=False) as live:
        for reading in _readings(address):
            if isinstance(reading, RedisUnavailable):
                screen: RenderableType = Text(reading.message, "red")
            else:
                screen = view(reading, names)
            if live.console.is_interactive:
                live.update(screen, refresh=True)
            else:
                live.console.print(screen, "")


def _watch_json(address: Address) -> None:
    for reading in _readings(address):
        if isinstance(reading, RedisUnavailable):
            typer.echo(f"busload: {reading.message}", err=True)
        else:
            typer.echo(reading.model_dump_json())


def _readings(address: Address) -> Iterator[FleetStatus | RedisUnavailable]:
    """An outage is when an operator most wants to keep watching."""
    while True:
        try:
            yield read_status(address)
        except RedisUnavailable as error:
            yield error
        time.sleep(_WATCH_SECONDS)
