"""No figure counts unless the answers behind it are right."""

import base64
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.machine import DEVICE, cores
from benchmarks.plan import BUILD
from benchmarks.texts import EMBEDDER, RERANKER, short_name
from busload.errors import BusloadError
from tests.support.cheap import vector_of

Vector = NDArray[np.float32]

DIMENSIONS = 384
# The lowest cosine to float32 sentence-transformers that counts as the same answer. An int8 side is held to
# a higher cosine by a target; its floor here only catches a vector that belongs to another text.
LOWEST_COSINE = {"float32": 0.99999, "float16": 0.999, "bfloat16": 0.999, "int8": 0.9}
# In logits, which span about 20.
SCORE_TOLERANCE = {"float32": 0.01, "float16": 0.5, "bfloat16": 0.5}


class WrongAnswer(BusloadError):
    code = "wrong_answer"


def decode_vector(entry: dict[str, Any]) -> Vector:
    if isinstance(entry["embedding"], str):
        return np.frombuffer(base64.b64decode(entry["embedding"]), "<f4")
    return np.array(entry["embedding"], np.float32)  # some servers ignore encoding_format


def check_vectors(side: str, answers: Iterable[tuple[str, Vector]], dtype: str) -> float:
    """The lowest cosine to float32 sentence-transformers."""
    texts, vectors = zip(*answers, strict=True)
    return lowest_cosine(side, np.stack(vectors), reference_vectors(texts), LOWEST_COSINE[dtype])


def lowest_cosine(side: str, found: Vector, expected: Vector, floor: float) -> float:
    if found.shape != expected.shape:
        raise WrongAnswer(f"{side} gave vectors of shape {found.shape}, not {expected.shape}")
    left, right = found.astype(np.float64), expected.astype(np.float64)
    lowest = ((left * right).sum(1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)).min()
    if not lowest >= floor:
        raise WrongAnswer(
            f"{side} gave a vector with a cosine of {lowest:.6f} to the right one; {floor} is the floor"
        )
    return float(lowest)


def check_cheap(side: str, answers: Iterable[tuple[str, Vector]], dimensions: int = DIMENSIONS) -> None:
    for text, vector in answers:
        if not np.array_equal(vector, vector_of(text, dimensions)):
            raise WrongAnswer(f"{side} gave the wrong vector for {text!r}")


def check_scores(side: str, pairs: Sequence[tuple[str, str]], logits: Sequence[float], dtype: str) -> float:
    """The largest difference from float32 CrossEncoder."""
    known = _scores()
    if missing := [pair for pair in pairs if pair not in known]:
        known.update(
            zip(missing, _model("CrossEncoder", RERANKER).predict(missing, batch_size=8), strict=True)
        )
    error = float(np.abs(np.subtract(logits, [known[pair] for pair in pairs])).max())
    if not error <= SCORE_TOLERANCE[dtype]:
        raise WrongAnswer(f"{side} gave a score that is {error:.3f} from CrossEncoder's")
    return error


def reference_vectors(texts: Sequence[str]) -> Vector:
    """These take longer to compute than the sides that they check, so they are kept between runs."""
    BUILD.mkdir(parents=True, exist_ok=True)
    path = BUILD / f"reference-{_weights_name(EMBEDDER)}-{version('sentence-transformers')}.sqlite"
    with closing(sqlite3.connect(path)) as store, store:
        store.execute("CREATE TABLE IF NOT EXISTS vectors (text TEXT PRIMARY KEY, vector BLOB)")

        def find(text: str) -> Any:
            return store.execute("SELECT vector FROM vectors WHERE text = ?", (text,)).fetchone()

        if missing := [text for text in texts if not find(text)]:
            vectors = _model("SentenceTransformer", EMBEDDER).encode(missing, batch_size=16)
            store.executemany(
                "REPLACE INTO vectors VALUES (?, ?)", zip(missing, map(bytes, vectors), strict=True)
            )
        return np.stack([np.frombuffer(find(text)[0], np.float32) for text in texts])


def _weights_name(model: str) -> str:
    """A folder may be written again, with other weights."""
    written = [file.stat().st_mtime_ns for file in Path(model).glob("*.safetensors")]
    return "-".join(map(str, [short_name(model), *written[:1]]))


@cache
def _scores() -> dict[tuple[str, str], float]:
    return {}


def _model(kind: str, name: str) -> Any:
    import torch

    torch.set_num_threads(cores())  # an engine in this process may have lowered it
    return _load(kind, name)


@cache
def _load(kind: str, name: str) -> Any:
    import sentence_transformers

    return getattr(sentence_transformers, kind)(name, device=DEVICE, model_kwargs={"dtype": "float32"})
