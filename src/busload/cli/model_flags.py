"""The flags with which `doctor` and `tune` name a model, and load it as a worker would."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from busload.errors import ConfigurationError
from busload.kinds import MODEL_KINDS, AnyKind
from busload.settings import read_prompts

if TYPE_CHECKING:
    from busload.workers.engines.protocol import EngineOptions

_HELP = "As for the worker."
_LOADING = {
    "dtype": Annotated[str | None, Option(help=_HELP)],
    "device": Annotated[str | None, Option(help=_HELP)],
    "threads": Annotated[int | None, Option(help=_HELP, min=1)],
    "revision": Annotated[str | None, Option(help=_HELP)],
    "trust_remote_code": Annotated[bool, Option("--trust-remote-code", help=_HELP)],
}
_PROMPT = Annotated[list[str] | None, Option(help=_HELP, metavar="NAME=TEXT")]


def model_flags(verb: str, kinds: Mapping[str, AnyKind]) -> dict[str, Any]:
    """For `with_flags`."""
    models = {
        name: Annotated[str | None, Option(help=f"{verb} this {kind.serves}.", metavar="MODEL")]
        for name, kind in kinds.items()
    }
    return {**models, **_LOADING, "prompt": _PROMPT}


def named_kinds(flags: Mapping[str, Any]) -> list[AnyKind]:
    return [kind for name, kind in MODEL_KINDS.items() if flags.get(name)]


def engine_options(kind: AnyKind, flags: Mapping[str, Any]) -> "EngineOptions":
    from busload.workers.engines.protocol import EngineOptions

    if flags["prompt"] and kind.name != "embed":
        raise ConfigurationError("--prompt goes with --embed")
    try:
        prompts = read_prompts(flags["prompt"] or [])
    except ValueError as error:
        raise ConfigurationError(f"--prompt: {error}") from None
    return EngineOptions(flags[kind.name], prompts=prompts, **{name: flags[name] for name in _LOADING})
