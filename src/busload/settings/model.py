"""The settings of one model."""

import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    InstanceOf,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import NoDecode

from busload.errors import ConfigurationError
from busload.kinds import KINDS, MODEL_KINDS, AnyKind
from busload.wire.models import CELERY_QUEUE, VERSION_WAIT

# Control characters are out because kombu marks a lane with two of them.
_NAME = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,256}")

# The settings that fit only some kinds.
GOES_WITH = {
    "adapter": [KINDS["generate"]],
    "prompt": [KINDS["embed"]],
    "backend_url": [kind for kind in KINDS.values() if kind.remote_engine],
    "target_p99_ms": [kind for kind in KINDS.values() if not kind.streams],  # the others have no window
}


class ModelFlags(BaseModel):
    """As a worker's flags, these are the defaults of all its models. A models file gives them for one."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: str | None = Field(None, description="The name to serve it under, if not its own.")
    adapter: Annotated[dict[str, str], NoDecode] = Field(
        {}, description="Also serve this LoRA adapter, a folder or a hub id, as NAME. Repeatable."
    )
    prompt: Annotated[dict[str, str], NoDecode] = Field(
        {}, description="Put TEXT before each text of a request whose prompt_name is NAME. Repeatable."
    )
    truncate: bool = Field(False, description="Cut a text that is too long, unless its request says not to.")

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
    kv_cache_bytes: ByteSize | None = Field(None, gt=0, description="KV cache size, such as 2GiB.")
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
    version_wait: float = Field(
        VERSION_WAIT,
        ge=1,
        le=10**6,
        description="Seconds that pinned requests wait for this version, as a standby with no worker.",
    )
    callback_queue: str = Field(
        CELERY_QUEUE, min_length=1, description="The queue for Celery callbacks that name none."
    )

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

    @field_validator("backend_url")
    @classmethod
    def _empty_is_none(cls, url: SecretStr | None) -> SecretStr | None:
        return url or None

    @field_validator("callback_queue")
    @classmethod
    def _is_the_users_own(cls, queue: str) -> str:
        if queue.startswith("busload."):
            raise ValueError("it takes a queue that your own Celery workers read, not busload's")
        return queue


class ModelSettings(ModelFlags):
    kind: InstanceOf[AnyKind]
    source: str  # the model or function to load
    keep_loaded: bool = False

    @property
    def names(self) -> list[str]:
        """Its own, then its adapters'. A task that was given none has its function's, once imported."""
        if self.kind.name not in MODEL_KINDS:
            return [self.name] if self.name else []
        return [self.name or self.source, *self.adapter]

    def shared_name(self, others: Iterable[Self]) -> str | None:
        """A name that one of `others` has too, so that both would take the same requests."""
        taken = {name for other in others if other.kind is self.kind for name in other.names}
        return next((name for name in self.names if name in taken), None)

    @model_validator(mode="after")
    def _can_be_served(self) -> Self:
        for name in self.names:
            check_name(name)
        if self.adapter and self.names[0] in self.adapter:
            raise ValueError(f"the adapter {self.names[0]!r} has the name of its base; give it another")
        if self.adapter and self.backend_url:
            raise ValueError("with a backend URL, load adapters in that server, and list each as a model")
        return self


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ConfigurationError(f"{name[:300]!r} cannot be served: a name is 1 to 256 printable characters")


def fits(setting: str, kind: AnyKind) -> bool:
    return setting not in GOES_WITH or kind in GOES_WITH[setting]


def first_complaint(error: ValidationError) -> tuple[str, str]:
    """The setting at fault, if it is one alone, and what is wrong, without the value: it may be a secret."""
    first = error.errors(include_input=False)[0]
    return str(first["loc"][0]) if first["loc"] else "", first["msg"].removeprefix("Value error, ")


def either_flag(kinds: Iterable[AnyKind]) -> str:
    *others, last = (f"--{kind.name}" for kind in kinds)
    return f"{', '.join(others)} or {last}" if others else last


def read_prompts(given: object) -> dict[str, str]:
    """Raises `ValueError`."""
    return _named(given, "prompts", "NAME=TEXT, such as 'query=query: '")


def _named(given: Any, plural: str, form: str) -> dict[str, str]:
    """A file gives a table, repeated flags a list, and a variable one text with commas between its pairs."""
    if isinstance(given, dict) and all(isinstance(value, str) and value.strip() for value in given.values()):
        return given
    pairs = re.split(r",(?=[^,=]*=)", given) if isinstance(given, str) else given
    if not (isinstance(pairs, list | tuple) and all(isinstance(pair, str) for pair in pairs)):
        raise ValueError('write a table of texts, such as { NAME = "TEXT" }')
    values = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        name = name.strip()
        if not (name and value.strip()):
            raise ValueError(f"write {form}, and not {pair!r}")
        if name in values:
            raise ValueError(f"two {plural} are named {name!r}")
        values[name] = value
    return values
