"""The command line. Only the command that was named is imported, so `busload --help` is instant."""

import os
import sys
from importlib import import_module
from typing import Annotated, Any

import typer

from busload.errors import BusloadError

# name: (module:attribute, summary). The attribute is a function, or a typer.Typer of subcommands.
_COMMANDS = {
    "up": ("up:up", "Run the whole stack on this machine."),
    "worker": ("worker:worker", "Serve models and batched tasks."),
    "gateway": ("gateway:gateway", "Serve the HTTP API."),
    "flower": ("flower:flower", "Watch workers and requests in Flower."),
    "embed": ("files:embed", "Embed every row of a file."),
    "generate": ("files:generate", "Answer every row of a file."),
    "classify": ("files:classify", "Run a classifier over every row of a file."),
    "run": ("files:run", "Run a batched task over every row of a file."),
    "status": ("status:status", "Show models, workers, queues and latency."),
    "models": ("models:models", "List, load and manage the registered models."),
    "tenants": ("tenants:tenants", "Give teams their shares and limits."),
    "keys": ("tenants:keys", "Create, list and revoke API keys."),
    "usage": ("usage:usage", "Show each tenant's requests and tokens, by day."),
    "request": ("request:request", "Show what became of one request, and how long it took."),
    "dead": ("dead:dead", "List, retry and purge dead letters."),
    "migrate": ("migrate:migrate", "Convert what an earlier release has stored in Redis."),
    "tune": ("tune:tune", "Find the best window for a model on this machine."),
    "doctor": ("doctor:doctor", "Check a model's answers on this machine, and a Redis."),
}

RedisUrl = Annotated[
    str | None, typer.Option(help="The Redis to use.", show_default="redis://127.0.0.1:6390/0")
]


def main() -> None:
    try:
        _build(sys.argv[1] if len(sys.argv) > 1 else "")(prog_name="busload")
    except BusloadError as error:
        print(f"busload: {error.message}", file=sys.stderr)
        sys.exit(1)
    except BrokenPipeError:
        os._exit(1)


def _build(named: str) -> Any:
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
    app.callback(help="Durable, batched inference on Redis-backed Celery queues.")(_root)
    for name, (reference, summary) in _COMMANDS.items():
        command: Any = lambda: None  # noqa: E731
        if name == named:
            module, _, attribute = reference.partition(":")
            command = getattr(import_module(f"busload.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, help=summary, no_args_is_help=True)
        else:
            app.command(name, short_help=summary)(command)
    group = typer.main.get_command(app)
    for command in group.commands.values():  # type: ignore[attr-defined]
        _read_environment(command)
    return group


def _read_environment(command: Any) -> None:
    """Make every flag a BUSLOAD_* variable too."""
    for parameter in command.params:
        if parameter.param_type_name == "option" and parameter.envvar is None:
            flag = max(parameter.opts, key=len)
            parameter.envvar = "BUSLOAD_" + flag.lstrip("-").replace("-", "_").upper()
    for subcommand in getattr(command, "commands", {}).values():
        _read_environment(subcommand)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"busload {version('busload')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass
