"""OpenAI's /v1/embeddings."""

from typing import Literal

import orjson
from pydantic import BaseModel, Field

from busload.kinds.embed import Embed, EmbedBody, from_base64
from busload.producers.gateway.call import Call, InputUsage, input_usage, truncation
from busload.producers.gateway.http.api import Api
from busload.producers.gateway.http.payloads import encode
from busload.producers.gateway.http.schemas import body_schema
from busload.producers.gateway.synchronous import synchronous
from busload.wire.results import Json

api = Api("Inference")


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="Floats, or base64 of little-endian float32.")
    truncated: bool | None = Field(False, description="Null if a remote backend does not say.")


class EmbeddingReply(BaseModel):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: InputUsage


@synchronous(
    api,
    "/v1/embeddings",
    description=Embed.summary,
    body=lambda: body_schema(EmbedBody, Embed.example),
    response_model=EmbeddingReply,
)
class EmbedCall(Call):
    def __init__(self, fields: Json) -> None:
        # Vectors cross Redis as base64 either way: it is half the size, and far quicker to parse.
        self._as_floats = fields.get("encoding_format") in (None, "float")
        body = EmbedBody.parse(fields | {"encoding_format": "base64"} if self._as_floats else fields)
        super().__init__(body, fields)

    def reply(self, result: Json) -> Json:
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": _floats(item["embedding"]) if self._as_floats else item["embedding"],
                **truncation(item),
            }
            for index, item in enumerate(result["items"])
        ]
        return {"object": "list", "data": data, "model": result["model"], "usage": input_usage(result)}


def _floats(stored: str) -> orjson.Fragment:
    """Encoded a vector at a time, so that no one call holds the GIL for a whole large reply."""
    return orjson.Fragment(encode(from_base64(stored)))
