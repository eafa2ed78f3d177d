"""Each CPU kernel against the reference, on odd shapes. `test_forms` runs this file for other CPUs too."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.hardware.holdings import held_bytes
from busload.workers.engines.ops.cpu import backend
from busload.workers.engines.ops.cpu.backend import CpuOps
from busload.workers.engines.ops.cpu.maths import ACTIVATIONS
from busload.workers.engines.ops.cpu.memory import narrowest, supported
from busload.workers.engines.ops.interface import AttentionSpec, LinearSpec, LowRank, NormSpec, Segment
from busload.workers.engines.ops.reference import TorchOps

REFERENCE = TorchOps(torch.device("cpu"), torch.float32)
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2, torch.int8: 4e-2}
DTYPES = [torch.float32, torch.bfloat16, torch.int8, pytest.param(torch.float16, marks=pytest.mark.slow)]
FLOATS = [torch.float32, torch.float16, torch.bfloat16]

sizes = st.integers(1, 150)
row_counts = st.integers(1, 70)
seeds = st.integers(0, 2**16)
published_in = st.sampled_from(FLOATS)


@pytest.fixture(scope="module", params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture(scope="module")
def ops(dtype):
    yield (opened := CpuOps(dtype, CoreShare(3)))
    opened.close()


def noise(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator)


def assert_close(found, expected, tolerance):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= tolerance * max(1, expected.abs().max())


@given(sizes, sizes, st.integers(1, 70), published_in, st.booleans(), seeds)
def test_an_embedding_gives_its_table_s_rows_exactly(entries, width, count, stored, adds, seed):
    random, ops = noise(seed), CpuOps(torch.float32)
    table, ids = random(entries, width).to(stored).float(), np.random.default_rng(seed).choice(entries, count)
    residual = random(count, width) if adds else None
    found = ops.record(ops.embedding(table))(ids, residual)
    assert torch.equal(found, REFERENCE.record(REFERENCE.embedding(table))(ids, residual))


@given(sizes, sizes, row_counts, st.booleans(), seeds)
def test_an_embedding_that_is_tied_to_a_head_gives_its_table_s_rows_exactly(
    ops, dtype, entries, width, count, adds, seed
):
    random, ids = noise(seed), np.random.default_rng(seed).choice(entries, count)
    table = random(entries, width).to(torch.float16 if dtype == torch.float16 else torch.bfloat16).float()
    residual = random(count, width) if adds else None
    found = ops.record(ops.embedding(table, ops.linear(LinearSpec(table))))(ids, residual)
    assert torch.equal(found, REFERENCE.record(REFERENCE.embedding(table))(ids, residual))


def test_an_embedding_that_is_tied_to_a_head_takes_no_memory():
    ops, table = CpuOps(torch.float32), noise(0)(64, 8)
    head = ops.linear(LinearSpec(table))
    assert held_bytes([head, ops.embedding(table, head)], ops.device) == held_bytes(head, ops.device)


@pytest.mark.parametrize(
    ("odd_one", "narrow"),
    [(1 + 2**-7, torch.bfloat16), (1 + 2**-8, torch.float16), (1 + 2**-23, torch.float32)],
)
def test_one_weight_is_enough_to_keep_a_layer_wide(odd_one, narrow):
    weight = torch.ones(3, 600)
    weight[-1, -1] = odd_one
    assert narrowest(weight.T) == supported(narrow)


@given(sizes, sizes, st.integers(0, 70), seeds)
def test_gathering_picks_rows(count, width, picks, seed):
    ops, rows = CpuOps(torch.float32), noise(seed)(count, width)
    indices = np.random.default_rng(seed).choice(count, picks)
    assert torch.equal(ops.record(ops.gather)(rows, indices), rows[indices])


@pytest.mark.parametrize("count", [0, 3])
def test_an_input_that_is_returned_is_a_copy(count):
    rows = noise(0)(count, 5)
    expected, found = rows.clone(), CpuOps(torch.float32).record(lambda rows: rows)(rows)
    rows.zero_()
    assert torch.equal(found, expected)


@given(st.integers(1, 70), sizes, st.booleans(), st.booleans(), seeds)
def test_a_norm_equals_the_reference(count, width, centred, biased, seed):
    random, ops = noise(seed), CpuOps(torch.float32)
    spec = NormSpec(random(width), 0.01, random(width) if biased else None, centred)
    rows = 3 + random(count, width)
    assert_close(ops.record(ops.norm(spec))(rows), REFERENCE.norm(spec)(rows), 1e-5)


@st.composite
def linear_steps(draw, inputs=sizes, outputs=sizes, counts=row_counts):
    """A layer, and the arguments of a call to it."""
    random, inputs, outputs, count = noise(draw(seeds)), draw(inputs), draw(outputs), draw(counts)
    gated, stored = draw(st.booleans()), draw(published_in)
    sums = outputs * (1 + gated)

    def adapter(rank):
        up = random(rank, sums) / max(rank, 1)
        up[: rank // 2, sums // 2 :] = 0  # as in joined layers
        return LowRank(random(rank, inputs) / inputs**0.5, up) if rank else None

    spec = LinearSpec(
        (random(sums, inputs) / inputs**0.5).to(stored).float(),
        random(sums) if draw(st.booleans()) else None,
        draw(st.sampled_from(ACTIVATIONS)),
        gated,
        [adapter(rank) for rank in draw(st.lists(st.integers(0, 40), max_size=3))],
        random(20, inputs) if draw(st.booleans()) else None,
    )
    numbers = st.lists(st.integers(-1, len(spec.adapters) - 1), min_size=count, max_size=count)
    adapters = draw(st.none() | numbers.map(np.array) | numbers.map(np.sort))
    return spec, (random(count, inputs), adapters, random(count, outputs) if draw(st.booleans()) else None)


@given(step=linear_steps())
def test_a_linear_layer_equals_the_reference(ops, dtype, step):
    spec, arguments = step
    expected = REFERENCE.record(REFERENCE.linear(spec))(*arguments)
    assert_close(ops.record(ops.linear(spec))(*arguments), expected, TOLERANCES[dtype])


@settings(max_examples=30)
@given(step=linear_steps())
def test_a_linear_layer_gives_a_row_the_same_bits_alone(ops, step):
    spec, arguments = step
    run = ops.record(ops.linear(spec))
    alone = [
        run(*(None if x is None else x[at : at + 1] for x in arguments)) for at in range(len(arguments[0]))
    ]
    assert torch.equal(torch.cat(alone), run(*arguments))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_nan_spoils_its_own_row_and_no_other(ops, activation):
    random = noise(0)
    rows = random(9, 150)
    rows[4, 140] = torch.nan
    found = ops.record(ops.linear(LinearSpec(random(40, 150), activation=activation)))(rows)
    assert torch.equal(found.isnan(), (torch.arange(9) == 4)[:, None].expand(9, 40))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_is_accurate_far_from_zero_too(activation):
    ops, spec = CpuOps(torch.float32), LinearSpec(torch.ones(1, 1), activation=activation)
    rows = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e9, -500, -90, 90, 500, 1e9])])[:, None]
    torch.testing.assert_close(
        ops.record(ops.linear(spec))(rows), REFERENCE.linear(spec)(rows), atol=3e-6, rtol=2e-6
    )


@pytest.mark.parametrize("silent", [70, 100])
def test_int8_serves_channels_that_were_silent_in_its_samples(silent):
    random, ops = noise(0), CpuOps(torch.int8)
    spec, rows = LinearSpec(random(30, 100), samples=random(20, 100)), random(5, 100)
    spec.samples[:, :silent] = 0
    assert_close(ops.record(ops.linear(spec))(rows), REFERENCE.linear(spec)(rows), TOLERANCES[torch.int8])


def test_int8_sums_do_not_overflow_on_the_largest_numbers():
    ops, spike = CpuOps(torch.int8), torch.zeros(3, 4096)
    spike[:, ::64] = torch.tensor([[1.0], [-1.0], [1.0]])  # rotated, every number is the row's largest
    assert_close(ops.record(ops.linear(LinearSpec(spike)))(spike), spike @ spike.T, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
@settings(max_examples=10)
@given(step=linear_steps(st.integers(520, 540), st.integers(520, 540), st.integers(64, 90)))
def test_a_large_step_on_onednn_equals_the_reference(kind, step):
    spec, arguments = step
    if kind == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        assert not backend.onednn_wins(kind)
        return
    with pytest.MonkeyPatch.context() as patch, torch.profiler.profile() as profile:
        patch.setattr(backend, "onednn_wins", lambda dtype: True)
        ops = CpuOps(kind)
        found = ops.record(ops.linear(spec))(*arguments)
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}
    assert_close(found, REFERENCE.record(REFERENCE.linear(spec))(*arguments), TOLERANCES[kind])


def test_a_step_sets_torch_s_threads_once_for_all_of_its_onednn_layers(monkeypatch):
    ops, counts = CpuOps(torch.float32, CoreShare(3)), []
    monkeypatch.setattr(backend, "onednn_wins", lambda dtype: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    layer = ops.linear(LinearSpec(torch.eye(512)))
    ops.record(lambda rows: layer(layer(layer(rows))))(torch.ones(64, 512))
    assert counts == [3, 1]


@st.composite
def attention_specs(draw):
    random, kv_heads = noise(draw(seeds)), draw(st.integers(1, 3))
    heads, size = kv_heads * draw(st.integers(1, 5)), draw(st.integers(1, 70))
    angles = random(200, size // 2)
    return AttentionSpec(
        heads,
        kv_heads,
        key_size=size,
        value_size=draw(st.just(size) | st.integers(1, 70)),
        scale=size**-0.5,
        causal=draw(st.booleans()),
        window=draw(st.none() | st.integers(1, 60)),
        cap=draw(st.none() | st.just(2.0)),
        bias=draw(st.none() | st.integers(0, 50).map(lambda reach: random(heads, 2 * reach + 1))),
        sinks=draw(st.none() | st.just(3 * random(heads))),
        rope=torch.cat([angles.cos(), angles.sin()], 1) if size % 2 == 0 and draw(st.booleans()) else None,
        head_norms=draw(st.none() | st.just(tuple(NormSpec(1 + random(size) / 5, 0.01) for _ in "qk"))),
    )


def attending(ops, spec):
    layer = ops.attention(spec)
    return ops.record(lambda rows, plan: layer.attend(layer.store(rows, plan), plan))


def in_steps(ops, spec, texts, steps):
    """Each step gives the range of each text to compute. Blocks are shuffled, and hold NaN until written."""
    spec, blocks = replace(spec, layer=1), 200 // ops.block_size + 1
    cache = ops.cache([replace(spec, key_size=3, layer=0), spec], blocks * len(texts))
    if isinstance(ops, CpuOps):
        cache.memory.fill_(torch.nan)
    tables = np.random.default_rng(0).permutation(cache.blocks).reshape(len(texts), -1).tolist()
    run, outputs = attending(ops, spec), [[] for _ in texts]
    for step in steps:
        segments = [Segment(part, range(part.stop), tables[text]) for text, part in step.items()]
        rows = torch.cat([texts[text][part.start : part.stop] for text, part in step.items()])
        found = run(rows, ops.plan(segments, cache)).split([len(part) for part in step.values()])
        for text, part in zip(step, found, strict=True):
            outputs[text].append(part)
    return torch.cat([part for parts in outputs for part in parts])


cut_texts = st.lists(st.tuples(st.integers(1, 100), st.just(1) | st.integers(1, 40)), min_size=1, max_size=4)


def two_steps(cuts):
    return [
        {text: range(first) for text, (first, _) in enumerate(cuts)},
        {text: range(first, first + more) for text, (first, more) in enumerate(cuts)},
    ]


@settings(max_examples=60)
@given(spec=attention_specs(), cuts=cut_texts, seed=seeds)
def test_paged_attention_equals_the_reference(ops, dtype, spec, cuts, seed):
    random = noise(seed)
    texts = [random(sum(cut), sum(spec.widths)) for cut in cuts]
    found, expected = (in_steps(each, spec, texts, two_steps(cuts)) for each in (ops, REFERENCE))
    assert_close(found, expected, TOLERANCES[dtype])


@settings(max_examples=20)
@given(spec=attention_specs(), cuts=cut_texts, seed=seeds)
def test_causal_attention_gives_the_same_bits_token_by_token(ops, spec, cuts, seed):
    spec, random = replace(spec, causal=True), noise(seed)
    texts = [random(sum(cut), sum(spec.widths)) for cut in cuts]
    alone = [{number: range(at, at + 1)} for number, text in enumerate(texts) for at in range(len(text))]
    assert torch.equal(in_steps(ops, spec, texts, alone), in_steps(ops, spec, texts, two_steps(cuts)))


@given(attention_specs(), st.lists(sizes, min_size=1, max_size=5), seeds)
def test_attention_with_no_cache_equals_the_reference(spec, lengths, seed):
    rows = noise(seed)(sum(lengths), sum(spec.widths))
    segments = [Segment(range(n), range(n)) for n in lengths]
    found, expected = (
        attending(ops, spec)(rows.clone(), ops.plan(segments)) for ops in (CpuOps(torch.float32), REFERENCE)
    )
    assert_close(found, expected, 1e-5)


@settings(max_examples=30)
@given(attention_specs(), sizes, st.integers(0, 40), seeds)
def test_bare_queries_attend_to_stored_keys(spec, stored, skipped, seed):
    spec, random = replace(spec, causal=False, window=None, rope=None, head_norms=None), noise(seed)
    keys, queries = random(stored, sum(spec.widths[1:])), random(3, spec.widths[0])

    def attended(ops):
        cache, blocks = ops.cache([spec], 30), list(range(30))
        kept = range(skipped, skipped + stored)
        store = ops.attention(replace(spec, heads=0, bias=None, sinks=None)).store
        ops.record(store)(keys, ops.plan([Segment(kept, kept, blocks)], cache))
        later = Segment(range(kept.stop, kept.stop + 3), kept, blocks)
        return ops.record(ops.attention(spec).attend)(queries, ops.plan([later], cache))

    assert_close(attended(CpuOps(torch.float32)), attended(REFERENCE), 1e-5)
