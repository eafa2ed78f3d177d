"""A model as it registers itself, and the names that follow from it."""

import re
from typing import Literal, cast, get_args

from pydantic import BaseModel, ConfigDict

from busload.errors import ConfigurationError

Kind = Literal["embed", "generate", "rerank", "task"]
KINDS: tuple[Kind, ...] = get_args(Kind)

DEFAULT_MODELS: dict[Kind, str] = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}

# Control characters are out because kombu marks a lane with two of them.
_NAME = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,256}")


def queue_name(kind: Kind, name: str) -> str:
    return f"busload.{kind}.{name}"


def kind_of_queue(queue: str) -> Kind:
    return cast(Kind, queue.split(".", 2)[1])


def name_of_queue(queue: str) -> str:
    return queue.split(".", 2)[2]


def task_name(kind: Kind, name: str) -> str:
    """The name under which Celery and Flower know a request."""
    return name if kind == "task" else f"busload.{kind}"


def check_name(kind: Kind, name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ConfigurationError(f"{name!r} cannot be served: a name is 1 to 256 printable characters")
    if kind == "task" and name in KINDS:
        raise ConfigurationError(f"a task cannot be named {name!r}, which is a kind of request")
    return name


class ModelInfo(BaseModel):
    """An entry in the registry. What only the loaded model knows is None until a worker has loaded it."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    v: int = 1
    kind: Kind
    name: str
    created: int = 0
    max_queued_items: int
    max_queued_bytes: int
    result_ttl: float
    fingerprint: str | None = None
    dimensions: int | None = None
    max_tokens: int | None = None
    max_batch_size: int | None = None

    @property
    def queue(self) -> str:
        return queue_name(self.kind, self.name)
