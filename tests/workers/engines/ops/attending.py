"""Layers and steps on which a backend's attention is held to the reference's."""

from dataclasses import replace
from itertools import islice

import numpy as np
import torch

from busload.workers.engines.ops.interface import AttentionSpec, NormSpec, Segment
from busload.workers.engines.ops.reference import TorchOps

REFERENCE = TorchOps(torch.device("cpu"), torch.float32)
TOLERANCES = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


def noise(*shape):
    """Every dtype holds it exactly."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).mul(16).round() / 16


SPEC = AttentionSpec(heads=4, kv_heads=2, key_size=16, value_size=16, scale=0.25)
ONE_KEY = replace(SPEC, kv_heads=1)
LAYERS = {
    "causal": SPEC,
    "both ways": replace(ONE_KEY, causal=False),
    "no groups": replace(SPEC, heads=2),
    "groups of 7": replace(ONE_KEY, heads=7),
    "a window": replace(ONE_KEY, window=21),
    "a window both ways": replace(ONE_KEY, causal=False, window=70),
    "a cap": replace(ONE_KEY, cap=1.5),
    "a bias": replace(SPEC, causal=False, bias=noise(4, 19)),
    "sinks": replace(SPEC, sinks=noise(4) + 3),
    "heads of 8": replace(ONE_KEY, key_size=8, value_size=8),
    "keys of 96 and values of 80": replace(SPEC, key_size=96, value_size=80, scale=0.1),
    "heads of 256": replace(ONE_KEY, heads=2, key_size=256, value_size=256, scale=0.06),
    "everything": replace(
        SPEC,
        window=90,
        cap=3.0,
        bias=noise(4, 9),
        sinks=noise(4),
        rope=noise(400, 16) / 2,
        head_norms=(NormSpec(noise(16), 1e-5), NormSpec(noise(17)[1:], 1e-5)),
    ),
}


def placed(spec, ops):
    """With its tensors on the backend's device."""
    tensors = {name: getattr(spec, name) for name in ("bias", "sinks", "rope")}
    moved = {name: each.to(ops.device, ops.dtype) for name, each in tensors.items() if each is not None}
    norms = [replace(norm, gain=norm.gain.to(ops.device, ops.dtype)) for norm in spec.head_norms or ()]
    return replace(spec, **moved, head_norms=tuple(norms) or None)


def poisoned_cache(ops, spec, blocks):
    cache = ops.cache([spec], blocks)
    for states in cache.keys + cache.values:
        states.fill_(torch.nan)
    return cache


def attended(ops, spec, step, *, cached=True, rows=None):
    """The outputs of a step, which is each sequence's new tokens and whole length. Block 0 is nobody's."""
    attention, lengths = ops.attention(placed(spec, ops)), [length for _, length in step]
    counts = [-(-length // 16) for length in lengths]
    free = iter((1 + np.random.default_rng(0).permutation(sum(counts))).tolist())
    whole = [Segment(range(n), range(n), list(islice(free, c))) for n, c in zip(lengths, counts, strict=True)]
    rows = (noise(sum(lengths), sum(spec.widths)) if rows is None else rows).to(ops.device, ops.dtype)
    cache = poisoned_cache(ops, spec, 1 + sum(counts)) if cached else None
    if cached:  # by the reference, which is quicker than an interpreter
        plain = TorchOps(ops.device, ops.dtype)
        plain.attention(placed(spec, ops)).store(rows.clone(), plain.plan(whole, cache))
    news = [
        each._replace(positions=each.positions[-new:]) for each, (new, _) in zip(whole, step, strict=True)
    ]
    rows = torch.cat([own[-new:] for own, (new, _) in zip(rows.split(lengths), step, strict=True)])
    run = ops.record(lambda rows, plan: attention.attend(attention.store(rows, plan), plan))
    return run(rows, ops.plan(news, cache))


def assert_close(found, expected):
    tolerance = TOLERANCES[found.dtype]
    torch.testing.assert_close(found.float().cpu(), expected, atol=tolerance, rtol=tolerance)


def assert_equals_the_reference(ops, spec, step, *, cached=True):
    assert_close(attended(ops, spec, step, cached=cached), attended(REFERENCE, spec, step, cached=cached))


def assert_reads_a_stored_context(ops):
    """As T5's cross-attention does. This context also begins in the middle of a block."""
    spec, kept, blocks = replace(SPEC, causal=False), range(21, 170), range(11, 0, -1)

    def crossed(ops):
        storing, reading = ops.attention(replace(spec, heads=0)), ops.attention(spec)
        cache = poisoned_cache(ops, spec, 12)
        states, queries = noise(len(kept), sum(spec.widths[1:])), noise(3, spec.widths[0])
        ops.record(storing.store)(
            states.to(ops.device, ops.dtype), ops.plan([Segment(kept, kept, blocks)], cache)
        )
        later = Segment(range(kept.stop, kept.stop + 3), kept, blocks)
        return ops.record(reading.attend)(queries.to(ops.device, ops.dtype), ops.plan([later], cache))

    assert_close(crossed(ops), crossed(REFERENCE))


def assert_keeps_nan_to_its_sequence(ops, *, cached):
    rows = noise(9 + 14 + 11, sum(SPEC.widths))
    rows[9:23] = torch.nan
    found = attended(ops, SPEC, [(9, 9), (14, 14), (11, 11)], cached=cached, rows=rows)
    assert torch.equal(found.isnan().any(dim=1).cpu(), rows.isnan().any(dim=1))
