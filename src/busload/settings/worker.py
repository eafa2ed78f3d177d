"""The settings of a worker's process, and which models it serves."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, SecretStr, ValidationError, create_model
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from busload.errors import ConfigurationError
from busload.kinds import KINDS, MODEL_KINDS, AnyKind
from busload.settings.model import GOES_WITH, ModelFlags, ModelSettings, either_flag, first_complaint, fits
from busload.settings.models_file import ModelsFile

DEFAULT_GRACE_PERIOD = 20
_IN_A_FILE = "with several, give it in that model's table of --models FILE"


def default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "busload"


def _sources(given: str | list[str]) -> list[str]:
    """A variable names one model, whatever is in it. Repeated flags come as a list."""
    return list(dict.fromkeys(filter(None, [given] if isinstance(given, str) else given)))


def _flag_of(kind: AnyKind) -> Any:
    source = "a hub id or a folder" if kind.default_model else "MODULE:FUNCTION"
    sources = Annotated[list[str], NoDecode, BeforeValidator(_sources)]
    return sources, Field([], description=f"Serve this {kind.serves}: {source}. Repeatable.")


if TYPE_CHECKING:
    _KindFlags = BaseSettings
else:
    _KindFlags = create_model("KindFlags", __base__=BaseSettings, **{k: _flag_of(KINDS[k]) for k in KINDS})


class WorkerSettings(ModelFlags, _KindFlags):
    model_config = SettingsConfigDict(
        env_prefix="BUSLOAD_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    models: Path | None = Field(
        None, description="Serve the models of this TOML file, and follow its changes."
    )
    model_memory: ByteSize | None = Field(
        None, gt=0, description="Memory for all weights and KV caches. Unset, what the device has."
    )
    memory_shared_by: int = Field(
        1, ge=1, description="Workers on this machine. With no --model-memory, each takes its share."
    )
    max_loaded_models: int | None = Field(None, ge=1, description="Models loaded at one time, at most.")
    idle_unload: float | None = Field(
        None, gt=0, le=10**9, description="Unload a model after this many seconds without a request."
    )
    reload_cache_bytes: ByteSize = Field(
        ByteSize(8 * 2**30), description="Prepared weights to keep, for quick reloads. 0 keeps none."
    )
    device: str | None = Field(
        None, description="cpu, cuda or cuda:N. Unset, the least used GPU, else the CPU."
    )
    threads: int | None = Field(
        None, ge=1, description="CPU threads. Unset, this worker's share of the cores."
    )
    gpu_headroom_bytes: ByteSize | None = Field(
        None, description="GPU memory to leave to other workers, started or not."
    )

    redis_url: SecretStr | None = Field(None, description="The Redis to use.")
    allow_eviction: bool = Field(False, description="Start on a Redis that may evict requests and results.")
    lease: float = Field(10, ge=1, le=86400, description="Seconds until a dead worker's requests are redone.")
    batch_timeout: float = Field(
        300, gt=0, le=10**6, description="Exit if a model call takes this many seconds."
    )
    grace_period: float = Field(
        DEFAULT_GRACE_PERIOD, ge=0, le=10**6, description="Seconds to finish running work after SIGTERM."
    )
    events: Literal["full", "final", "off"] = Field("full", description="Which events to send to Flower.")
    metrics_host: str = Field("127.0.0.1", description="Where /metrics, /health and /ready listen.")
    metrics_port: int | None = Field(
        None, ge=0, le=65535, description="Unset, the first free port from 9400."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="What to log.")
    log_format: Literal["text", "json"] = Field("text", description="How to log it.")

    @classmethod
    def read(cls, **flags: Any) -> Self:
        """The flags that were given, over the environment. Raises `ConfigurationError`."""
        given = {name: value for name, value in flags.items() if value is not None}
        try:
            return cls(**given)
        except ValidationError as error:
            raise _refusal(error) from None

    def served(self) -> list[ModelSettings]:
        """The flags' models, then the file's as it is now. Raises `ConfigurationError`."""
        models = self._named_by_flags()
        if self.name and len(models) != 1:
            raise ConfigurationError(
                "--name goes with one model; to name several, list them in --models FILE"
            )
        if self.models:
            process_keys = WorkerSettings.model_fields.keys() - ModelFlags.model_fields.keys() - KINDS.keys()
            models += ModelsFile(self.models.expanduser(), self._defaults, process_keys).read(beside=models)
        self._check_flags_fit([model.kind for model in models])
        return models

    def _named_by_flags(self) -> list[ModelSettings]:
        models: list[ModelSettings] = []
        for kind in KINDS.values():
            for source in getattr(self, kind.name):
                try:
                    models.append(ModelSettings(kind=kind, source=source, **self._defaults(kind)))
                except ValidationError as error:
                    raise _refusal(error) from None
        return models

    def _defaults(self, kind: AnyKind) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ModelFlags.model_fields if fits(name, kind)}

    def _check_flags_fit(self, kinds: list[AnyKind]) -> None:
        if not kinds:
            flags = either_flag(KINDS.values())
            raise ConfigurationError(f"name what to serve, with {flags}, or list it in --models FILE")
        for name, fitting in GOES_WITH.items():
            if getattr(self, name) and not any(kind in fitting for kind in kinds):
                raise ConfigurationError(f"{_flag(name)} goes with {either_flag(fitting)}")
        if self.adapter and kinds.count(KINDS["generate"]) > 1:
            raise ConfigurationError(f"--adapter goes with one --generate, which is its base; {_IN_A_FILE}")
        if self.revision and sum(kind.name in MODEL_KINDS for kind in kinds) > 1:
            raise ConfigurationError(f"--revision goes with one model; {_IN_A_FILE}")


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _refusal(error: ValidationError) -> ConfigurationError:
    setting, complaint = first_complaint(error)
    return ConfigurationError(f"{_flag(setting)}: {complaint}" if setting else complaint)
