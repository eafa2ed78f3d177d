"""What the worker asks of an engine.

A `BatchEngine` answers a batch in one call; a `StepEngine` produces its answers bit by bit.

`prepare` runs beside the model call, and on several threads at once: a small request must never wait in it
for a large one. Every other method runs on the engine's own thread, which is also the one that loads it. An
engine is warm once loaded.

No error message or log line may quote a caller's text.
"""

import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from busload.batching.fairness import Rank
from busload.errors import ItemError, TransientError
from busload.kinds.generate import ToolCall, ToolCallDelta
from busload.wire.tenants import DEFAULT_TENANT
from busload.workers.engines.ladder import Ladder

# The code of an answer that an engine cannot go on with, though it could begin it again.
STREAM_INTERRUPTED = "stream_interrupted"


@dataclass(frozen=True)
class EngineOptions:
    """How to load a model. None leaves the choice to the engine."""

    model: str
    revision: str | None = None
    trust_remote_code: bool = False
    device: str | None = None
    dtype: str | None = None
    threads: int | None = None
    max_batch_size: int | None = None
    max_batch_tokens: int | None = None
    memory_bytes: int | None = None  # its share of the device, for the weights and the KV cache together
    kv_cache_bytes: int | None = None
    gpu_headroom_bytes: int | None = None
    memory_shared_by: int = 1  # workers, spread over this machine's devices
    no_cuda_graphs: bool = False
    lower_rank_share: float = 0.1
    backend_url: str | None = None
    backend_api_key: str | None = field(default=None, repr=False)
    backend_concurrency: int | None = None
    adapters: Mapping[str, str] = field(default_factory=dict)  # folders or hub ids, by name
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name, beside those saved with the model
    truncate: bool = False  # for a request that does not say
    reload_cache_bytes: int = 0  # the most that the process keeps of its models, to load them again quickly


@dataclass(frozen=True)
class EngineInfo:
    """What a loaded engine turned out to be."""

    fingerprint: str
    max_batch_size: int
    max_batch_tokens: int
    description: str = ""  # one line for the log, such as "packed, float32, cpu"
    device: str = "cpu"
    memory_bytes: int = 0  # what it holds there between calls, as it loaded
    revision: str | None = None  # the commit, if the model came from the hub
    max_tokens: int | None = None  # the longest item, or the context length
    dimensions: int | None = None
    dtype: str | None = None  # of an encoder, as it loaded
    pooling: str | None = None
    labels: list[str] | None = None
    concurrency: int = 1  # how many threads may be inside `BatchEngine.run` at once
    ladder: Ladder[Any] | None = None  # a local model's paths, and its audits
    tokenizer: bytes | None = field(default=None, repr=False)  # a packed `TokenizerSpec`, for producers
    adapters: Mapping[str, str] = field(default_factory=dict)  # their fingerprints, by name

    def current_description(self) -> str:
        """`description` is the path that was taken at load, and an audit may have changed it since."""
        return self.ladder.description if self.ladder else self.description


def fingerprint(**facts: object) -> str:
    """A short digest of whatever decides a model's answers."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:16]


@dataclass(slots=True)
class Item:
    """One text, pair or prompt, ready to run."""

    payload: Any  # the engine's own business
    tokens: int
    truncated: bool | None = False  # None if only a remote backend could tell
    key: Hashable = None  # only items with equal keys share a batch; one request's items have one key
    identity: Hashable = None  # items in a batch that have the same one, other than None, run once
    # The worker sets these for a `StepEngine`.
    tenant: str = DEFAULT_TENANT  # tenants never share cached prefixes
    virtual_time: float = 0.0  # as in fair queueing: within a rank the lowest goes first, and ties by arrival
    adapter: str = ""  # the worker names one of `EngineInfo.adapters`, unless the model itself is asked
    # Slow work that `prepare` left running. The request is set aside until it is done, and fails if it does.
    ready: Future[Any] | None = None


class Outage(TransientError):
    """The server behind an engine is down, so the work goes back in line for whoever can do it first."""

    def __init__(self, message: str, *, suspect: bool = False) -> None:
        super().__init__(message)
        self.suspect = suspect  # the server went down over this work, which counts like a worker's death


@runtime_checkable
class RemoteEngine(Protocol):
    """An engine of either kind that depends on a server."""

    @property
    def outage(self) -> str | None:
        """Why the server is down, for as long as it is. The worker then claims nothing, and is unready."""


@dataclass(slots=True)
class BatchOutput:
    # One for each item: a float32 vector, a score or a task's output; or an exception, which fails it alone.
    values: Sequence[Any]
    padding: int = 0  # tokens that were computed but belong to no item
    tokens: Sequence[int] | None = None  # the true counts, if `prepare` could only estimate them


@runtime_checkable
class BatchEngine(Protocol):
    info: EngineInfo

    def prepare(self, body: Any) -> Sequence[Item | ItemError]:
        """One slot for each item of the body. Raises `InvalidRequest` to fail the whole request."""

    def run(self, items: Sequence[Item]) -> BatchOutput:
        """Answer a batch.

        If this raises `TransientError`, the worker waits and calls again. Out of memory, it halves the batch
        and lowers the budget, and on a fatal error it exits (see `failures`). On anything else it splits the
        batch until the bad item is alone. After an `Outage`, it hands the batch's requests back.
        """

    def close(self) -> None:
        """End its threads and let go of its memory. Only `info` may be used afterwards."""


@dataclass(frozen=True, slots=True)
class SavedProgress:
    """What an earlier worker already sent of an answer: its deltas, joined."""

    token_ids: Sequence[int] = ()
    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()  # the last one's arguments may be unfinished


@dataclass(slots=True)
class Delta:
    """What one step added to one answer. Joined, the deltas are the whole answer.

    The last delta has a `finish_reason` or an `error`, and the token counts.
    """

    sequence: int
    text: str = ""
    token_ids: Sequence[int] = ()  # every new token, even one whose text is still held back
    # For each new token: {"token": str, "logprob": float, "top_logprobs": [{"token", "logprob"}, ...]}
    logprobs: list[dict[str, Any]] | None = None
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"
    error: ItemError | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0  # of the whole answer, including any `SavedProgress`
    reasoning: str = ""  # comes before `text`
    tool_calls: Sequence[ToolCallDelta] = ()


@dataclass(slots=True)
class Step:
    deltas: list[Delta]
    sequences: Sequence[int] = ()  # those in the model call that this step waited for
    tokens: int = 0  # computed in this step, prompts included
    padding: int = 0
    preemptions: int = 0
    drafted: int = 0  # tokens that were guessed, and checked in this step
    accepted: int = 0  # those of them that were right
    retries: int = 0
    postponed: dict[int, Outage] = field(default_factory=dict)  # sequences that it gives up unfinished


@runtime_checkable
class StepEngine(Protocol):
    info: EngineInfo

    def prepare(self, body: Any) -> Sequence[Item | ItemError]:
        """One slot for each answer. Raises `InvalidRequest` to fail the whole request."""

    def add(self, sequence: int, item: Item, rank: Rank, progress: SavedProgress) -> Delta | None:
        """Take on an answer under the number `sequence`, going on from `progress`. Low ranks go first.

        If it can go no further, it is not taken on, and its last delta is returned.
        """

    def abort(self, sequence: int) -> None:
        """Forget an answer and free what it holds. An unknown number is ignored."""

    def step(self) -> Step:
        """Do a short piece of work; called for as long as any answer is unfinished.

        A sequence's own failure is a delta. If this raises, the engine is broken and the worker exits.
        """

    def waiting(self, rank: Rank) -> int:
        """How many of a rank's sequences were added but have no place in the batch."""

    def kv_usage(self) -> float | None:
        """The part of the KV cache that sequences hold, or None if the engine keeps no such cache."""

    def close(self) -> None:
        """End its threads and let go of its memory. Only `info` may be used afterwards."""


@runtime_checkable
class AdaptedEngine(Protocol):
    """A `StepEngine` whose adapters may each read a request in their own way."""

    def prepare_for(self, adapter: str, body: Any) -> Sequence[Item | ItemError]:
        """`prepare`, with the chat template of one of `EngineInfo.adapters`, or for "" the model's."""


Engine = BatchEngine | StepEngine
