"""Copies of the embedding model. Each flips some of its vectors' signs, so its answers are its own."""

import re
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from benchmarks.checks import Vector
from benchmarks.texts import EMBEDDER

_FILES = ["*.json", "vocab.txt", "model.safetensors"]


def signs(number: int, dimensions: int) -> Vector:
    return np.random.default_rng(number).choice(np.array([-1, 1], np.float32), dimensions)


def write_copy(number: int, folder: Path) -> None:
    source = EMBEDDER if Path(EMBEDDER).is_dir() else snapshot_download(EMBEDDER, allow_patterns=_FILES)
    shutil.copytree(source, folder)
    weights = load_file(folder / "model.safetensors")
    last = max(int(found[1]) for name in weights if (found := re.search(r"layer\.(\d+)\.", name)))
    for name, tensor in weights.items():
        if f"layer.{last}.output.LayerNorm" in name:
            weights[name] = tensor * signs(number, len(tensor)).astype(tensor.dtype)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
