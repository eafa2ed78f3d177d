"""`busload gateway`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from busload.cli import RedisUrl
from busload.cli.extras import require
from busload.errors import ConfigurationError

_MAX_TIMEOUT_SECONDS = 86400


def gateway(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on; 0 takes a free one.", min=0, max=65535)] = 8000,
    data_dir: Annotated[
        Path | None, Option(help="Where batch files are kept.", show_default="~/.local/share/busload")
    ] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Allow any --host without an API key.")] = False,
    allowed_hosts: Annotated[
        str, Option(metavar="A,B", help="Names that callers may use while no API key is needed; '*' is any.")
    ] = "",
    tenants_file: Annotated[
        Path | None, Option(help="Tenants and keys to apply at start, from `busload tenants list --json`.")
    ] = None,
    redis_url: RedisUrl = None,
    allow_eviction: Annotated[
        bool, Option("--allow-eviction", help="Start on a Redis that may evict requests and results.")
    ] = False,
    request_timeout: Annotated[float, Option(help="Seconds that a synchronous call may take.")] = 600,
    max_connections: Annotated[int, Option(help="Calls and subscriptions at once.", min=1)] = 10_000,
    max_buffered_bytes: Annotated[str, Option(help="The size of all unanswered calls together.")] = "128MiB",
    stall_timeout: Annotated[float, Option(help="Seconds that a caller may stop sending or reading.")] = 30,
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Option(help="What to log.")] = "info",
    log_format: Annotated[Literal["text", "json"], Option(help="How to log it.")] = "text",
) -> None:
    """Serve the HTTP API. With BUSLOAD_API_KEY set, or once a key exists, every call needs a key."""
    require("gateway", "fastapi", "uvicorn", "prometheus_client")
    from busload import logs
    from busload.producers.gateway.app import GatewaySettings
    from busload.producers.gateway.http.capacity import GatewayLimits
    from busload.producers.gateway.server import serve
    from busload.store.connection.address import Address
    from busload.store.tenants_file import read_tenants_file

    for flag, seconds in ("--request-timeout", request_timeout), ("--stall-timeout", stall_timeout):
        if not 0 < seconds <= _MAX_TIMEOUT_SECONDS:
            raise ConfigurationError(f"{flag} must be above 0 and at most {_MAX_TIMEOUT_SECONDS}")
    settings = GatewaySettings(
        Address.parse(redis_url),
        data_dir,
        request_timeout,
        # Never a flag, which `ps` would show. A key read from a file often ends in a newline.
        os.environ.get("BUSLOAD_API_KEY", "").strip() or None,
        GatewayLimits(max_connections, _buffered_bytes(max_buffered_bytes), stall_timeout),
        listed=read_tenants_file(tenants_file) if tenants_file else None,
        allowed_hosts=allowed_hosts,
        allow_eviction=allow_eviction,
    )
    logs.configure(log_level, log_format)
    serve(settings, host, port, no_auth=no_auth)


def _buffered_bytes(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    from busload.wire.limits import MAX_REQUEST_BYTES

    least = 2 * MAX_REQUEST_BYTES
    with suppress(ValueError):
        if (size := TypeAdapter(ByteSize).validate_python(text)) >= least:
            return int(size)
    raise ConfigurationError(f"--max-buffered-bytes must be a size of {least // 2**20}MiB or more")
