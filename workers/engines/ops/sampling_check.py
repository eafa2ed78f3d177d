"""A backend's `choose` against the reference. It is also the call that compiles the backend's kernel."""

import numpy as np
import torch

from busload.workers.engines.hardware.devices import upload
from busload.workers.engines.ladder import WrongAnswers
from busload.workers.engines.ops import sampling
from busload.workers.engines.ops.sampling import BIAS, ENTRY, NO_MASK, ROW, TOKEN, USES, Batch, Choose

# Four entries of the table. The last one wins, but only if each penalty takes its toll of another.
_USES, _BIASES = [0, 1, 40, 0], [180, 240, 360, 100]
# The logits are so flat that a kernel which ignored any of these would choose another token.
_CASES: list[dict[str, float]] = [
    {"temperature": 0, "entries": 4, "prompted": 1, "repetition": 2, "presence": 30, "frequency": 2},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.3, "mask": 0},
    {"temperature": 2, "top_p": 0.1},
    {"temperature": 1, "min_p": 0.5},
]


def check_choose(choose: Choose, device: torch.device, width: int) -> None:
    """Raise `WrongAnswers` unless it chooses the reference's tokens from random logits."""
    random = np.random.default_rng(0)
    batch = _batch(random, device, width)
    logits = upload(random.standard_normal((len(batch.rows), width), np.float32), device)
    wrong = int((choose(logits.clone(), batch) != sampling.choose(logits, batch)).sum())
    if wrong > 1:  # one may be a near tie, so each case has two rows
        raise WrongAnswers(f"its sampler differs from plain sampling in {wrong} of {len(logits)} draws")


def _batch(random: np.random.Generator, device: torch.device, width: int) -> Batch:
    rows = np.zeros(2 * len(_CASES), ROW)
    rows["top_k"], rows["top_p"], rows["repetition"], rows["mask"] = width, 1, 1, NO_MASK
    rows["seed"], rows["position"] = random.integers(2**64, size=len(rows), dtype=np.uint64), 1000
    for row, case in zip(rows, 2 * _CASES, strict=True):
        for name, value in case.items():
            row[name] = value
    rows["top_k"], rows["entries"] = rows["top_k"].clip(max=width), rows["entries"].clip(max=width)
    table = np.zeros((1, len(_USES), len(ENTRY)), np.int64)
    table[..., TOKEN] = np.arange(len(_USES))
    table[..., USES] = _USES
    table.view(np.float64)[..., BIAS] = _BIASES
    masks = np.uint8(1) << random.integers(8, size=(1, -(-width // 8)), dtype=np.uint8)  # one token in eight
    return Batch(rows, masks, upload(table, device))
