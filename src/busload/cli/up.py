"""`busload up`: Redis, workers, the gateway and Flower on this machine."""

import os
import signal
import sys
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from busload.cli import RedisUrl
from busload.cli.flags import with_flags
from busload.cli.local_stack import LocalStack, is_listening, require_for_worker
from busload.cli.worker import worker_flag
from busload.errors import ConfigurationError, install_hint
from busload.kinds import DEFAULT_MODELS, KINDS, AnyKind
from busload.settings import default_data_dir
from busload.store.connection.address import DEFAULT_PORT, DEFAULT_URL, Address
from busload.store.connection.blocking import Connection
from busload.store.migration import upgrade

_OLD_LEASE_SECONDS = 15  # those of an earlier run that was killed have lapsed by then
_PASSED_ON = ("models", "adapter", "dtype", "model_memory", "max_loaded_models", "idle_unload")


def _flag(kind: AnyKind) -> Any:
    metavar = "MODEL" if kind.default_model else "MODULE:FUNCTION"
    return Annotated[
        list[str] | None, typer.Option(metavar=metavar, help=f"Serve this {kind.serves}. Repeatable.")
    ]


@with_flags({name: _flag(KINDS[name]) for name in KINDS} | {name: worker_flag(name) for name in _PASSED_ON})
def up(
    workers: Annotated[int, typer.Option(min=1, help="Workers, each with all the models.")] = 1,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The gateway's port.")] = 8000,
    flower_port: Annotated[int, typer.Option(min=1, max=65535, help="Flower's port.")] = 5555,
    data_dir: Annotated[
        Path | None, typer.Option(help="Where Redis's data and batch files are kept.")
    ] = None,
    redis_url: RedisUrl = None,
    **flags: str | list[str] | None,
) -> None:
    """Run the whole stack on this machine, and restart whatever dies. Ctrl-C stops it all.

    With no model named, it serves the three default ones. Workers take their other settings from BUSLOAD_*
    variables. With the URL of another Redis than the default, it starts none.
    """
    worker_flags = _worker_flags(flags)
    require_for_worker("all", worker_flags)
    folder = (data_dir or default_data_dir()).absolute()
    servers = _servers(port, flower_port, data_dir)

    interrupts: list[int] = []
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, lambda received, _: interrupts.append(received))

    with closing(LocalStack(redis_url or DEFAULT_URL)) as stack:
        stack.hurry = lambda: len(interrupts) > 1
        _provide_redis(stack, folder / "redis")
        _bring_up_to_date(Address.parse(stack.url))
        adapters = os.environ.get("BUSLOAD_ADAPTER", "")
        for _ in range(workers):  # first, since they take longest
            stack.start_worker(worker_flags, BUSLOAD_ADAPTER=adapters, BUSLOAD_MEMORY_SHARED_BY=str(workers))
        for name, (its_port, arguments) in servers.items():
            stack.start_server(name, its_port, *arguments)
        while stack.starting() and not interrupts:
            time.sleep(0.1)
            stack.revive()
        if not interrupts:
            for note in stack.notes():
                print(f"busload: {note}", file=sys.stderr, flush=True)
            lines = [f"  {name:<9}http://127.0.0.1:{its_port}" for name, (its_port, _) in servers.items()]
            print(
                "busload is ready.", f"  {'redis':<9}{Address.parse(stack.url)}", *lines, sep="\n", flush=True
            )
        while not interrupts:
            time.sleep(0.1)
            stack.revive()
        print("Stopping. Ctrl-C again does not wait for running requests.", file=sys.stderr, flush=True)


def _worker_flags(given: dict[str, str | list[str] | None]) -> list[tuple[str, str]]:
    flags = []
    for name, values in given.items():
        flags += [(name, value) for value in ([values] if isinstance(values, str) else values or ())]
    if not any(name in KINDS or name == "models" for name, _ in flags):
        flags += [(kind, model) for kind, model in DEFAULT_MODELS.items() if KINDS[kind].started_by_up]
    return flags


def _servers(port: int, flower_port: int, data_dir: Path | None) -> dict[str, tuple[int, list[str]]]:
    servers = {}
    for name, module, flag, its_port, arguments in (
        ("gateway", "fastapi", "--port", port, [f"--data-dir={data_dir.absolute()}"] if data_dir else []),
        ("flower", "flower", "--flower-port", flower_port, ["--host=127.0.0.1"]),
    ):
        if find_spec(module) is None:
            print(f"Going on without the {name}. To have it, {install_hint(name)}", file=sys.stderr)
        elif is_listening(its_port):
            raise ConfigurationError(f"port {its_port} is in use; pass another {flag}")
        else:
            servers[name] = its_port, arguments
    return servers


def _provide_redis(stack: LocalStack, folder: Path) -> None:
    if not Address.parse(stack.url).is_started_by_up or is_listening(DEFAULT_PORT):
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)  # its log holds callers' texts
    except OSError as error:
        raise ConfigurationError(f"cannot use {folder} ({error.strerror}); pass another --data-dir") from None
    stack.start_redis(folder, "--bind", "127.0.0.1", "--port", str(DEFAULT_PORT), "--appendonly", "yes")


def _bring_up_to_date(address: Address) -> None:
    with closing(Connection(address)) as connection:
        if upgrade.migrate(connection, _OLD_LEASE_SECONDS):
            print("busload: migrated the data of an earlier release", file=sys.stderr, flush=True)
        connection.query()  # one error from us, in place of one from each child
