"""Embedding: a vector for each text."""

from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from busload.wire import fast_base64
from busload.wire.bodies import SLOT_BYTES, Body, Text, Texts, Truncate, TruncationDirection
from busload.wire.kind import Kind
from busload.wire.models import ModelInfo
from busload.wire.results import Json, Result, not_finite


class EmbedBody(Body):
    kind = "embed"

    input: Texts
    dimensions: int | None = Field(None, ge=1, le=2**16)
    prompt_name: Text | None = Field(None, description='Unset: the model\'s default prompt. "": none.')
    normalize: bool | None = Field(
        None, description="Scale to unit length, or not. Unset: as the model does."
    )
    truncate: Truncate = None
    truncation_direction: TruncationDirection = None
    encoding_format: Literal["float", "base64"] = "float"

    @property
    def item_count(self) -> int:
        return len(self.input)

    def expected_result_bytes(self, model: ModelInfo) -> int:
        full = model.dimensions or 1024
        per_number = 6 if self.encoding_format == "base64" else 13
        return self.item_count * (SLOT_BYTES + per_number * min(self.dimensions or full, full))


@dataclass(frozen=True, slots=True, eq=False)
class Embedding:
    vector: NDArray[np.float32]
    tokens: int
    truncated: bool | None  # None if a remote backend does not tell


class EmbedResult(Result[Embedding]):
    @property
    def vectors(self) -> NDArray[np.float32]:
        """One row for each text. Raises `ItemError` if any failed."""
        return np.stack([item.vector for item in self._values()])


class Embed(Kind[EmbedBody, EmbedResult]):
    body = EmbedBody
    result = EmbedResult
    item = Embedding
    summary = "One vector for each text. A text over the model's limit fails, unless `truncate` is set."
    serves = "embedding model"
    example = {"input": ["kettle", "spoon"]}
    engine = "busload.workers.engines.encoder.embed:load"
    remote_engine = "busload.workers.engines.remote.embed:RemoteEmbedder"
    default_model = "sentence-transformers/all-MiniLM-L6-v2"
    started_by_up = True
    since = 1

    def encode_item(self, body: EmbedBody, value: ArrayLike, tokens: int, truncated: bool | None) -> Json:
        vector = np.ascontiguousarray(value, dtype=np.float32)
        if np.count_nonzero(np.isfinite(vector)) < vector.size:  # quicker than `all`
            raise not_finite()
        if body.normalize:
            vector = scale_to_unit(vector.copy())
        embedding = as_base64(vector) if body.encoding_format == "base64" else vector
        return {"embedding": embedding, "tokens": tokens, "truncated": truncated}

    def encode_together(
        self, body: EmbedBody, values: Sequence[Any], items: Sequence[Any]
    ) -> list[Json] | None:
        if body.normalize or body.encoding_format != "base64" or len(set(map(len, values))) > 1:
            return None
        vectors: list[Any] = [np.ascontiguousarray(value, "<f4") for value in values]
        rows = np.frombuffer(b"".join(vectors), "<f4").reshape(len(vectors), -1)
        if not np.isfinite(rows).all():
            return None
        return [
            {"embedding": embedding, "tokens": item.tokens, "truncated": item.truncated}
            for embedding, item in zip(_rows_as_base64(rows), items, strict=True)
        ]

    def decode_item(self, slot: Json) -> Embedding:
        stored = slot["embedding"]
        vector = from_base64(stored) if isinstance(stored, str) else np.array(stored, dtype=np.float32)
        return Embedding(vector, slot["tokens"], slot["truncated"])


def scale_to_unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """One vector, or each row, in place."""
    squares = vectors[..., None, :] @ vectors[..., None]
    vectors /= np.maximum(np.sqrt(squares[..., 0]), 1e-12)
    return vectors


def as_base64(vector: NDArray[np.float32]) -> str:
    """Little-endian float32, as in OpenAI's API."""
    return b2a_base64(vector.astype("<f4", copy=False).tobytes(), newline=False).decode()


def _rows_as_base64(rows: NDArray[np.float32]) -> list[str]:
    """`as_base64` of each, in one call. Zeros fill each row's last three bytes, and then become its "="."""
    spare = -rows[0].nbytes % 3
    text = fast_base64.encode(bytes(spare).join([*rows, b""]))
    length, ending = len(text) // len(rows), "=" * spare
    return [text[at : at + length - spare] + ending for at in range(0, len(text), length)]


def from_base64(text: str) -> NDArray[np.float32]:
    return np.frombuffer(bytearray(a2b_base64(text)), dtype="<f4")
