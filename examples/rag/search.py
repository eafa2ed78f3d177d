"""Vector search as a batched task: questions that arrive together share one call to Qdrant."""

from functools import cache
from pathlib import Path
from typing import Any

from qdrant_client import QdrantClient
from qdrant_client.models import Distance, PointStruct, QueryRequest, VectorParams

import busload

PASSAGES = Path(__file__).with_name("passages.txt")


@cache
def index() -> QdrantClient:
    """Built by the first batch, and in memory, so that each replica of this worker has its own."""
    passages = PASSAGES.read_text(encoding="utf-8").splitlines()
    with busload.Client() as client:
        vectors = client.embed(passages).result(timeout=120).vectors
    qdrant = QdrantClient(":memory:")
    qdrant.create_collection("passages", VectorParams(size=vectors.shape[1], distance=Distance.COSINE))
    points = [
        PointStruct(id=number, vector=vector.tolist(), payload={"text": text})
        for number, (text, vector) in enumerate(zip(passages, vectors, strict=True))
    ]
    qdrant.upsert("passages", points)
    return qdrant


@busload.batched(name="search", max_batch_size=64, max_wait_ms=5)
def search(queries: list[dict[str, Any]]) -> list[list[str]]:
    """For each {"vector": [...], "limit": N}, the nearest passages."""
    requests = [QueryRequest(query=q["vector"], limit=q["limit"], with_payload=True) for q in queries]
    replies = index().query_batch_points("passages", requests)
    return [[point.payload["text"] for point in reply.points] for reply in replies]
