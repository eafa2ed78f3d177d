"""Texts that are unlike the sentences which prepare a model for int8, and how close int8 stays on them."""

import inspect
import random
import statistics
import textwrap
import tomllib
from pathlib import Path

import numpy as np

from tests.support.encoders import E5, MINILM, MPNET, passages

LOWEST_COSINE = {MINILM: 0.998, MPNET: 0.995, E5: 0.995}


def varied_texts(count):
    """By kind. There are `count` each of passages, queries and Python functions, beside the written ones."""
    rng = random.Random(0)
    texts = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    manual = rng.sample(passages(None), 2 * count)
    sources = {
        inspect.getsource(function)[:400]
        for owner in (inspect, random.Random, statistics, textwrap)
        for function in vars(owner).values()
        if inspect.isfunction(function) and function.__code__.co_filename.endswith(".py")
    }
    texts["code"] += rng.sample(sorted(sources), min(count, len(sources)))
    texts["passages"] = [*manual[: count - 1], " ".join(manual)[:3000]]  # the last is past any model's limit
    texts["queries"] = [" ".join(text.split()[2 : rng.randint(5, 12)]) for text in manual[count:]]
    return texts


def top_ten_overlap(exact, rough):
    """For each text, the share of its ten nearest neighbours by `exact` that `rough` finds too."""
    nearest = []
    for vectors in (exact, rough):
        units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        scores = units @ units.T
        np.fill_diagonal(scores, -np.inf)
        nearest.append(np.argsort(-scores, kind="stable")[:, :10])
    return np.array([len(set(left) & set(right)) / 10 for left, right in zip(*nearest, strict=True)])
