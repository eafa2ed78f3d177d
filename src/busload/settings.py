"""A worker's settings. Each is a flag of `busload worker`, and a BUSLOAD_* variable."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    SecretStr,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from busload.errors import ConfigurationError
from busload.kinds import KINDS, AnyKind
from busload.wire.models import CELERY_QUEUE, VERSION_WAIT

DEFAULT_GRACE_PERIOD = 20


def default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "busload"


def _flag_of(kind: AnyKind) -> Any:
    source = "a hub id or a folder" if kind.default_model else "MODULE:FUNCTION"
    return str | None, Field(None, description=f"Serve this {kind.serves}: {source}.")


if TYPE_CHECKING:
    _KindFlags = BaseSettings
else:
    _KindFlags = create_model("KindFlags", __base__=BaseSettings, **{k: _flag_of(KINDS[k]) for k in KINDS})


class WorkerSettings(_KindFlags):
    model_config = SettingsConfigDict(
        env_prefix="BUSLOAD_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    name: str | None = Field(None, description="The name to serve it under, if not its own.")
    adapter: Annotated[dict[str, str], NoDecode] = Field(
        {}, description="Also serve this LoRA adapter, a folder or a hub id, as NAME. Repeatable."
    )
    prompt: Annotated[dict[str, str], NoDecode] = Field(
        {}, description="Put TEXT before each text of a request whose prompt_name is NAME. Repeatable."
    )
    truncate: bool = Field(False, description="Cut a text that is too long, unless its request says not to.")
    redis_url: SecretStr | None = Field(None, description="The Redis to use.")
    allow_eviction: bool = Field(False, description="Start on a Redis that may evict requests and results.")

    max_batch_size: int | None = Field(None, ge=1, description="Items in a batch, at most.")
    max_batch_tokens: int | None = Field(None, ge=1, description="Tokens in a batch, at most.")
    max_wait_ms: float | None = Field(
        None, ge=0, description="A fixed wait for a batch to fill. Unset, it tunes itself."
    )
    target_p99_ms: float | None = Field(None, gt=0, description="Steer the window to this p99 latency.")
    lower_lane_share: float = Field(0.1, ge=0, le=0.5, description="Tokens that the lower lanes always keep.")

    revision: str | None = Field(None, description="The model's branch, tag or commit on the hub.")
    trust_remote_code: bool = Field(False, description="Let the model run its own code.")
    dtype: str | None = Field(
        None, description="float32, bfloat16, float16 or int8. Unset, the fastest float."
    )
    device: str | None = Field(
        None, description="cpu, cuda or cuda:N. Unset, the least used GPU, else the CPU."
    )
    threads: int | None = Field(
        None, ge=1, description="CPU threads. Unset, this worker's share of the cores."
    )
    kv_cache_bytes: ByteSize | None = Field(None, gt=0, description="KV cache size, such as 2GiB.")
    gpu_headroom_bytes: ByteSize | None = Field(
        None, description="GPU memory that the KV cache leaves to other workers, started or not."
    )
    no_cuda_graphs: bool = Field(False, description="Run on a GPU without CUDA graphs.")
    backend_url: SecretStr | None = Field(
        None, description="Call this OpenAI-compatible server for the model."
    )
    backend_api_key: SecretStr | None = Field(None, description="That server's key.")
    backend_concurrency: int | None = Field(None, ge=1, description="Calls in flight to that server.")

    max_queued_items: int = Field(
        100_000, ge=1, description="Refuse requests past this many items in a lane."
    )
    max_queued_bytes: ByteSize = Field(
        ByteSize(256 * 2**20), gt=0, description="Refuse requests past this size in a lane, results included."
    )
    max_kept_bytes: ByteSize | None = Field(
        None,
        gt=0,
        description="Refuse requests while a lane keeps this size of results. Unset, by maxmemory.",
    )
    result_ttl: float = Field(3600, gt=0, le=10**9, description="Seconds for which a result is kept.")
    lease: float = Field(10, ge=1, le=86400, description="Seconds until a dead worker's requests are redone.")
    batch_timeout: float = Field(
        300, gt=0, le=10**6, description="Exit if a model call takes this many seconds."
    )
    grace_period: float = Field(
        DEFAULT_GRACE_PERIOD, ge=0, le=10**6, description="Seconds to finish running work after SIGTERM."
    )
    version_wait: float = Field(
        VERSION_WAIT,
        ge=1,
        le=10**6,
        description="Seconds that pinned requests wait for this version, as a standby with no worker.",
    )

    callback_queue: str = Field(
        CELERY_QUEUE, min_length=1, description="The queue for Celery callbacks that name none."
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
            first = error.errors(include_input=False)[0]
            flag = "".join(f"--{str(name).replace('_', '-')}: " for name in first["loc"][:1])
            raise ConfigurationError(flag + first["msg"].removeprefix("Value error, ")) from None

    @field_validator("adapter", mode="before")
    @classmethod
    def _read_adapters(cls, given: object) -> dict[str, str]:
        pairs = _named(given, "adapters", "NAME=PATH, such as support=./lora")
        # A hub id must stay as it is, which it would not as a `Path`.
        return {name: os.path.expanduser(source.strip()) for name, source in pairs.items()}  # noqa: PTH111

    @field_validator("prompt", mode="before")
    @classmethod
    def _read_prompts(cls, given: object) -> dict[str, str]:
        return read_prompts(given)

    @model_validator(mode="after")
    def _serves_one_thing(self) -> Self:
        if sum(bool(getattr(self, kind)) for kind in KINDS) != 1:
            raise ValueError(f"a worker serves one thing: give one of {either_flag(KINDS.values())}")
        if self.backend_url and not self.kind.remote_engine:
            remote = [kind for kind in KINDS.values() if kind.remote_engine]
            raise ValueError(f"--backend-url goes with {either_flag(remote)}")
        if self.adapter and self.kind.name != "generate":
            raise ValueError("--adapter goes with --generate")
        if self.prompt and self.kind.name != "embed":
            raise ValueError("--prompt goes with --embed")
        if self.adapter and self.backend_url:
            raise ValueError(
                "with --backend-url, load adapters in that server, and start a worker for each name"
            )
        if self.callback_queue.startswith("busload."):
            raise ValueError(
                "--callback-queue takes a queue that your own Celery workers read, not busload's"
            )
        if self.target_p99_ms and self.kind.streams:
            raise ValueError(
                "--target-p99-ms steers a window, and generation batches continuously without one"
            )
        return self

    @property
    def kind(self) -> AnyKind:
        return next(kind for name, kind in KINDS.items() if getattr(self, name))

    @property
    def source(self) -> str:
        """The model or function to load."""
        return str(getattr(self, self.kind.name))


def either_flag(kinds: Iterable[AnyKind]) -> str:
    *others, last = (f"--{kind.name}" for kind in kinds)
    return f"{', '.join(others)} or {last}" if others else last


def read_prompts(given: object) -> dict[str, str]:
    """Raises `ValueError`."""
    return _named(given, "prompts", "NAME=TEXT, such as 'query=query: '")


def _named(given: Any, plural: str, form: str) -> dict[str, str]:
    """Repeated flags come as a list, and a variable as one text, with commas between its pairs."""
    if isinstance(given, dict):
        return given
    values = {}
    for pair in re.split(r",(?=[^,=]*=)", given) if isinstance(given, str) else given:
        name, _, value = pair.partition("=")
        name = name.strip()
        if not (name and value.strip()):
            raise ValueError(f"write {form}, and not {pair!r}")
        if name in values:
            raise ValueError(f"two {plural} are named {name!r}")
        values[name] = value
    return values
