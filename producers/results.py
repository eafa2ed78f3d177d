"""Results as Python callers see them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import orjson
from numpy.typing import NDArray

from busload.errors import ItemError
from busload.wire.models import Kind
from busload.wire.results import Snapshot, decode_item_error, decode_vector

V = TypeVar("V")


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Timing:
    queue_ms: float
    compute_ms: float
    batch_size: int  # the items in the largest batch that the request rode in


@dataclass(frozen=True, slots=True, eq=False)
class Embedding:
    vector: NDArray[np.float32]
    tokens: int
    truncated: bool


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    finish_reason: str
    logprobs: list[dict[str, Any]] | None


@dataclass(frozen=True, slots=True)
class Score:
    relevance_score: float
    tokens: int
    truncated: bool


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of a streamed answer. Its text is empty while a character or a stop string is undecided."""

    offset: int  # how many chunks there have been, this one included; `stream(offset=...)` goes on from here
    index: int  # which of the request's answers it belongs to
    text: str
    token_ids: list[int]
    logprobs: list[dict[str, Any]] | None
    finish_reason: str | None
    error: ItemError | None


@dataclass(frozen=True)
class Result(Generic[V]):
    id: str
    items: list[V | ItemError]  # in the order given
    model: str
    fingerprint: str
    usage: Usage
    timing: Timing
    retry_of: str | None  # the dead letter that this request retried

    def _values(self) -> list[V]:
        values = []
        for index, item in enumerate(self.items):
            if isinstance(item, ItemError):
                raise ItemError(
                    f"item {index} failed: {item.message} (see .items for the rest)", code=item.code
                )
            values.append(item)
        return values


class EmbedResult(Result[Embedding]):
    @property
    def vectors(self) -> NDArray[np.float32]:
        """One row for each text. Raises `ItemError` if any failed."""
        return np.stack([item.vector for item in self._values()])


class GenerateResult(Result[Completion]):
    @property
    def text(self) -> str:
        """The first answer. Raises `ItemError` if any failed."""
        return self._values()[0].text

    @property
    def finish_reason(self) -> str:
        return self._values()[0].finish_reason


@dataclass(frozen=True)
class RerankResult(Result[Score]):
    ranking: list[int]  # the best `top_n` of the documents that were scored, by index, best first

    @property
    def scores(self) -> list[float]:
        """One for each document, in the order given. Raises `ItemError` if any failed."""
        return [item.relevance_score for item in self._values()]


class TaskResult(Result[Any]):
    @property
    def output(self) -> Any:
        return self._values()[0]


_SHAPES: dict[Kind | None, tuple[Callable[..., Result[Any]], Callable[[dict[str, Any]], Any]]] = {
    "embed": (EmbedResult, lambda s: Embedding(decode_vector(s["embedding"]), s["tokens"], s["truncated"])),
    "generate": (GenerateResult, lambda s: Completion(s["text"], s["finish_reason"], s.get("logprobs"))),
    "rerank": (RerankResult, lambda s: Score(s["relevance_score"], s["tokens"], s["truncated"])),
    "task": (TaskResult, lambda s: s["output"]),
}


def read_result(snapshot: Snapshot) -> Result[Any]:
    """The result of a final request; or raises what became of it."""
    result = snapshot.result()
    shape, read_slot = _SHAPES[snapshot.kind]
    usage, timing = result["usage"], result["timing"]
    return shape(
        snapshot.id,
        [
            decode_item_error(slot["error"]) if "error" in slot else read_slot(slot)
            for slot in result["items"]
        ],
        result["model"],
        result["fingerprint"],
        Usage(
            usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"], usage["cached_tokens"]
        ),
        Timing(timing["queue_ms"], timing["compute_ms"], timing["batch_size"]),
        result.get("retry_of"),
        *([[entry["index"] for entry in result["results"]]] if shape is RerankResult else []),
    )


def read_chunk(offset: int, encoded: bytes) -> Chunk:
    event = orjson.loads(encoded)
    return Chunk(
        offset,
        event["index"],
        event["text"],
        event["token_ids"],
        event.get("logprobs"),
        event.get("finish_reason"),
        decode_item_error(event["error"]) if "error" in event else None,
    )
