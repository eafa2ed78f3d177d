"""A backend's attention against the reference, at a model's own shapes and past the lengths of its probes."""

from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from busload.workers.engines.hardware.probe_length import LONG_CONTEXT
from busload.workers.engines.ladder import require_close
from busload.workers.engines.ops.interface import AttentionSpec, Ops, Segment
from busload.workers.engines.ops.reference import TorchOps

# One call's rounding, with a wide margin. A misplaced key or output is off by about 1.
_TOLERANCES = {torch.float32: 0.005, torch.float16: 0.02, torch.int8: 0.02, torch.bfloat16: 0.08}
_WINDOW = 200  # a model's own may be longer than any context here

# Each sequence's new tokens and its whole context. Both decide, with their number, how a kernel cuts
# the tokens into tiles and the contexts into shares.
_Step = list[tuple[int, int]]
CACHED_STEPS: dict[str, _Step] = {
    "decoding 1 sequence": [(1, 2 * LONG_CONTEXT)],
    "decoding 2 sequences": [(1, 300), (1, 1030)],
    "decoding 5 sequences": [(1, context) for context in (17, 129, 256, 513, LONG_CONTEXT)],
    "decoding 33 sequences": [(1, context) for context in range(1, 265, 8)],
    "decoding mixed with prefill": [(1, 140), (1, 1025), (5, 5), (37, 300), (40, LONG_CONTEXT)],
}
WHOLE_STEPS: dict[str, _Step] = {
    f"a batch of {len(lengths)} with up to {max(lengths)} tokens": [(length, length) for length in lengths]
    for lengths in ([LONG_CONTEXT], [300, 129], [257, 64, 64, 7, 1], range(40, 0, -1))
}


def simplified(spec: AttentionSpec) -> AttentionSpec:
    """What a kernel is checked for, with numbers that make each option tell. Most layers have the same."""
    return replace(
        spec,
        scale=spec.key_size**-0.5,
        layer=0,
        window=spec.window and min(spec.window, _WINDOW),
        cap=spec.cap and 2.0,
        bias=None if spec.bias is None else _between(-1, 1, spec.bias.shape, spec.bias.device),
        sinks=None if spec.sinks is None else _between(4, 7, spec.sinks.shape, spec.sinks.device),
        rope=None,
        head_norms=None,
    )


def check_attention(ops: Ops, spec: AttentionSpec, dtype: torch.dtype, *, cached: bool) -> None:
    """Raise `WrongAnswers` unless a `simplified` layer, on random numbers, gives what the reference does."""
    noise = torch.randn(2 * LONG_CONTEXT, sum(spec.widths), generator=torch.Generator().manual_seed(0))
    noise = noise.to(ops.device, torch.float32 if dtype == torch.int8 else dtype)
    for name, step in (CACHED_STEPS if cached else WHOLE_STEPS).items():
        found = _attended(ops, spec, noise, step, cached).float()
        expected = _attended(TorchOps(ops.device, torch.float32), spec, noise.float(), step, cached)
        distance = float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
        what = f"on {name}, its kernel's answers differ from plain attention"
        require_close(what, distance, _TOLERANCES[dtype])


@cache  # specs are equal only if they hold the very same tensors
def _between(low: float, high: float, shape: torch.Size, device: torch.device) -> Tensor:
    return torch.empty(shape).uniform_(low, high, generator=torch.Generator().manual_seed(0)).to(device)


def _attended(ops: Ops, spec: AttentionSpec, noise: Tensor, step: _Step, cached: bool) -> Tensor:
    attention = ops.attention(spec)
    counts = [-(-context // ops.block_size) for _, context in step]
    free = iter(np.random.default_rng(0).permutation(sum(counts)).tolist())
    cache = ops.cache([spec], sum(counts)) if cached else None
    segments, rows = [], []
    for number, ((tokens, context), count) in enumerate(zip(step, counts, strict=True)):
        whole = Segment(range(context), range(context), list(islice(free, count)))
        own = noise[7 * number :][:context]
        if cached:
            ops.record(attention.store)(own.clone(), ops.plan([whole], cache))
        segments.append(whole._replace(positions=range(context - tokens, context)))
        rows.append(own[-tokens:])
    run = ops.record(lambda rows, plan: attention.attend(attention.store(rows, plan), plan))
    return run(torch.cat(rows), ops.plan(segments, cache))
