"""`busload migrate`: the step between stopping an earlier release and starting this one."""

from contextlib import closing
from typing import Annotated

import typer

from busload.cli import RedisUrl
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.migration import upgrade

_TIMEOUT_SECONDS = 60  # a step may carry the largest of messages


def migrate(
    wait: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for the earlier release's workers to stop.")
    ] = 0,
    force: Annotated[
        bool, typer.Option("--force", help="Go on though a worker that holds no lease is still connected.")
    ] = False,
    redis_url: RedisUrl = None,
) -> None:
    """Convert what an earlier release has stored in Redis. Stop its workers first.

    It can be interrupted and run again, and it leaves an empty or current Redis alone.
    """
    address = Address.parse(redis_url)
    with closing(Connection(address, _TIMEOUT_SECONDS)) as connection:
        was_old = upgrade.migrate(connection, wait, force=force)
    print(f"Redis at {address} has been migrated." if was_old else f"Redis at {address} needs no migration.")
