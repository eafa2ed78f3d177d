"""`busload worker`. Its flags are the fields of `WorkerSettings`."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import ByteSize

from busload.cli.extras import require
from busload.cli.flags import with_flags
from busload.settings import WorkerSettings


def worker_flag(name: str) -> Any:
    """Values pass through as text: the settings parse them, from flags and variables alike."""
    field = WorkerSettings.model_fields[name]
    if get_origin(field.annotation) in (list, dict):
        metavar = {"prompt": "NAME=TEXT", "adapter": "NAME=PATH"}.get(name, "TEXT")
        # The variable is left to the settings: Typer would split it at spaces.
        option = typer.Option(
            f"--{name}", help=field.description, metavar=metavar, envvar=[], show_envvar=False
        )
        return Annotated[list[str] | None, option]
    default = field.default.human_readable() if isinstance(field.default, ByteSize) else field.default
    option = typer.Option(
        "--" + name.replace("_", "-"),
        help=f"{field.description} Default: {default}." if default else field.description,
        metavar=_metavar(field.annotation),
        show_default=False,
        show_envvar=False,
    )
    return Annotated[bool | None if field.annotation is bool else str | None, option]


def _metavar(annotation: Any) -> str | None:
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    types = get_args(annotation) or (annotation,)
    return {bool: None, int: "N", float: "N", ByteSize: "SIZE", Path: "FILE"}.get(types[0], "TEXT")


@with_flags({name: worker_flag(name) for name in WorkerSettings.model_fields})
def worker(**flags: Any) -> None:
    """Serve models and batched tasks. Every flag is also a BUSLOAD_* variable."""
    settings = WorkerSettings.read(**flags)
    settings.served()  # a mistake is refused before the imports
    require("worker", "prometheus_client")
    from busload.workers.worker import serve

    raise typer.Exit(serve(settings))
