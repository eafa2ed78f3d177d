"""`busload flower`."""

import os
from ipaddress import ip_address
from typing import Annotated, Literal

import typer

from busload.cli import RedisUrl
from busload.cli.extras import require
from busload.errors import ConfigurationError


def flower(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 5555,
    redis_url: RedisUrl = None,
    flower_login: Annotated[
        str | None, typer.Option(metavar="USER:PASSWORD", help="Ask for this login.")
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Allow listening beyond loopback without a login.")
    ] = False,
    allowed_hosts: Annotated[
        str, typer.Option(metavar="A,B", help="Names that callers may use with no login; '*' is any.")
    ] = "",
    max_tasks: Annotated[int, typer.Option(min=1, help="How many of the latest requests to list.")] = 10_000,
    log_format: Annotated[Literal["text", "json"], typer.Option(help="How to log.")] = "text",
) -> None:
    """Watch workers, queues and requests in Flower."""
    if flower_login:
        _check_login(flower_login)
    elif not (no_auth or _is_loopback(host)):
        raise ConfigurationError(
            f"anyone who can reach {host or 'this machine'} could list requests and stop workers; "
            "set BUSLOAD_FLOWER_LOGIN=USER:PASSWORD, or pass --no-auth"
        )
    require("flower", "flower")
    from busload import logs
    from busload.store.connection.address import Address
    from busload.wire.hosts import AllowedHosts
    from busload.workers.celery_node.flower import serve
    from busload.workers.celery_node.flower_guard import Guard

    logs.configure("info", log_format)
    address, has_keys = Address.parse(redis_url), bool(os.environ.get("BUSLOAD_API_KEY", "").strip())
    guard = None if flower_login else Guard(address, AllowedHosts(host, allowed_hosts), has_keys=has_keys)
    serve(address, guard, host=host, port=port, login=flower_login, max_tasks=max_tasks)


def _check_login(login: str) -> None:
    user, _, password = login.partition(":")
    if not (user and password and login.isascii()):
        raise ConfigurationError("--flower-login: write it as USER:PASSWORD, in ASCII")


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
