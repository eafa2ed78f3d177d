"""A model as it registers itself, and the names that follow from it."""

import shlex

from pydantic import BaseModel, ConfigDict

CELERY_QUEUE = "celery"  # where Celery sends a task that names no queue
VERSION_WAIT = 60  # seconds for which a version that is not current may be without a worker


def queue_name(kind: str, name: str) -> str:
    return f"busload.{kind}.{name}"


def kind_of_queue(queue: str) -> str:
    return queue.split(".", 2)[1]


def name_of_queue(queue: str) -> str:
    return queue.split(".", 2)[2]


def task_name(kind: str, name: str) -> str:
    """The name under which Celery and Flower know a request."""
    return name if kind == "task" else f"busload.{kind}"


def task_of_queue(queue: str) -> str:
    return task_name(kind_of_queue(queue), name_of_queue(queue))


class ModelInfo(BaseModel):
    """A version, in the catalog. What only the loaded model knows is None until a worker has loaded it."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    kind: str
    name: str
    base: str | None = None  # for an adapter, the name of the model that it runs on
    created: int = 0
    max_queued_items: int
    max_queued_bytes: int
    max_kept_bytes: int | None = None  # for each lane; unset, the fleet's limit holds
    result_ttl: float
    callback_queue: str = CELERY_QUEUE
    version_wait: float = VERSION_WAIT
    fingerprint: str | None = None
    source: str | None = None  # its id on the hub, if it came from there
    revision: str | None = None  # and its commit
    dimensions: int | None = None
    max_tokens: int | None = None
    max_batch_size: int | None = None
    max_batch_tokens: int | None = None
    dtype: str | None = None
    pooling: str | None = None
    labels: list[str] | None = None  # a classifier's, in the order of their ids
    remote: bool = False  # its fingerprint then covers no weights, since they are on another server

    @property
    def queue(self) -> str:
        return queue_name(self.kind, self.name)


def promotion_command(name: str, fingerprint: str | None) -> str:
    return shlex.join(["busload", "models", "promote", name, fingerprint or "FINGERPRINT"])


def promotion_advice(name: str, standby: str | None = None) -> str:
    """For a pinned name whose only workers stand by."""
    return (
        f"requests for {name!r} wait, since it is pinned to a version that has no worker; "
        f"start one, or switch to the standby with `{promotion_command(name, standby)}`"
    )
