"""The GPU's attention kernels against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from busload.workers.engines.ops.checks import check_attention, simplified
from busload.workers.engines.ops.cuda import plan as planning
from busload.workers.engines.ops.interface import Segment
from tests.support.interpreter import DEVICE, DTYPES, HAS_GPU, ON_TRITON, triton_ops
from tests.workers.engines.ops.attending import (
    LAYERS,
    ONE_KEY,
    REFERENCE,
    SPEC,
    assert_close,
    assert_equals_the_reference,
    assert_keeps_nan_to_its_sequence,
    assert_reads_a_stored_context,
    attended,
    noise,
    placed,
    poisoned_cache,
)

# NumPy warns of the NaN that these tests plant.
pytestmark = [*ON_TRITON, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

cached_or_not = pytest.mark.parametrize("cached", [False, True], ids=["no cache", "a cache"])


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.mark.parametrize("layer", LAYERS)
def test_prompts_and_decoding_together_equal_the_reference(layer):
    assert_equals_the_reference(triton_ops(), LAYERS[layer], [(1, 390), (1, 1), (2, 330), (35, 100)])


@pytest.mark.parametrize("layer", LAYERS)
def test_sequences_with_no_cache_equal_the_reference(layer):
    step = [(1, 1), (140, 140), (12, 12)]
    assert_equals_the_reference(triton_ops(DTYPES[1]), LAYERS[layer], step, cached=False)


@pytest.mark.parametrize("seed", range(8))
def test_ragged_steps_equal_the_reference(seed):
    random = np.random.default_rng(seed)
    window = int(random.choice([1, 17, 64, 65, 129, 1000]))
    spec = replace(LAYERS["everything"], window=window, causal=bool(seed % 4))
    news = random.choice([1, 1, 2, 5, 32, 33], random.integers(1, 5))
    step = [(int(new), int(new + random.choice([0, 15, 63, 64, 128, 350]))) for new in news]
    assert_equals_the_reference(triton_ops(DTYPES[seed % 2]), spec, step)


def test_a_group_that_is_larger_than_a_tile_equals_the_reference():
    assert_equals_the_reference(triton_ops(), replace(ONE_KEY, heads=71), [(3, 20), (1, 70)])


@pytest.mark.parametrize("step", [[(1, 2300)], [(5, 700)]], ids=["many shares", "more tokens than shares"])
def test_a_split_context_equals_the_reference(step, monkeypatch):
    monkeypatch.setattr(planning, "_PROGRAMS_PER_MULTIPROCESSOR", 20)
    assert_equals_the_reference(triton_ops(), replace(ONE_KEY, heads=2, sinks=noise(2) + 6), step)


def test_layers_with_different_groups_share_a_plan():
    ops = triton_ops()
    ops.attention(LAYERS["groups of 7"])
    assert_equals_the_reference(ops, SPEC, [(20, 30), (1, 300)])


def test_bare_queries_read_a_context_that_was_stored_alone():
    assert_reads_a_stored_context(triton_ops())


@cached_or_not
def test_nan_stays_in_its_sequence(cached):
    assert_keeps_nan_to_its_sequence(triton_ops(), cached=cached)


def test_keys_behind_the_window_are_not_read():
    spec, step, rows = LAYERS["a window"], [(2, 200)], noise(200, sum(ONE_KEY.widths))
    expected = attended(REFERENCE, spec, step, rows=rows.clone())
    rows[: 198 - (spec.window - 1)] = torch.nan
    assert_close(attended(triton_ops(), spec, step, rows=rows), expected)


def stepped(ops, spec, segments, cache, padding=0):
    """A step's outputs and stored rows. Its plan is padded as a graph pads it, and its rows with NaN."""
    attention, count = ops.attention(placed(spec, ops)), sum(len(segment.positions) for segment in segments)
    rows = torch.cat([noise(count, sum(spec.widths)), torch.full((padding, sum(spec.widths)), torch.nan)])
    plan = ops.plan(segments, cache)
    if padding:
        arrays = {name: part for name, part in plan._asdict().items() if isinstance(part, np.ndarray)}
        plan = plan._replace(**{name: np.insert(a, [len(a)] * padding, 0, 0) for name, a in arrays.items()})
    run = ops.record(lambda rows, plan: attention.attend(attention.store(rows, plan), plan))
    return run(rows.to(ops.device, ops.dtype), plan)[:count]


SEGMENTS = [Segment(range(19), range(19), [0, 3]), Segment(range(5), range(5), [2])]


@cached_or_not
def test_padding_changes_no_output(cached):
    ops, spec = triton_ops(), LAYERS["everything"]
    caches = [poisoned_cache(ops, spec, 4) if cached else None for _ in range(2)]
    assert torch.equal(
        stepped(ops, spec, SEGMENTS, caches[0], padding=5), stepped(ops, spec, SEGMENTS, caches[1])
    )


@pytest.mark.parametrize("extras", [(), ("rope",), ("head_norms",), ("rope", "head_norms")], ids=str)
@pytest.mark.parametrize("sizes", [(16, 16), (80, 24)], ids=str)
def test_a_padded_step_leaves_the_cache_as_the_reference_does(sizes, extras):
    key_size, value_size = sizes
    norms = [replace(norm, gain=norm.gain.repeat(key_size // 16)) for norm in LAYERS["everything"].head_norms]
    options = {"rope": noise(19, key_size) / 2, "head_norms": tuple(norms)}
    spec = replace(SPEC, key_size=key_size, value_size=value_size, **{name: options[name] for name in extras})

    def stored(ops, padding):
        cache = poisoned_cache(ops, spec, 4)
        stepped(ops, spec, SEGMENTS, cache, padding)
        return torch.cat([cache.keys[0], cache.values[0]], dim=2).nan_to_num(99)

    assert_close(stored(triton_ops(), 5), stored(REFERENCE, 0))


def test_slots_past_two_billion_numbers_are_reached():
    ops, spec = triton_ops(torch.float16), replace(SPEC, heads=2)
    blocks = 2**31 // (16 * spec.widths[1]) + 4
    if HAS_GPU and torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("it takes 8 GiB of the GPU's memory")
    # On a CPU, memory that is never touched is never taken.
    keys, values = (torch.empty(blocks * 16, 2, 16, dtype=ops.dtype, device=DEVICE) for _ in "kv")
    far = [each._replace(blocks=[blocks - 1 - block for block in each.blocks]) for each in SEGMENTS]
    expected = stepped(REFERENCE, spec, SEGMENTS, REFERENCE.cache([spec], 4))
    cache = ops.cache([spec], 0)
    cache.blocks, cache.keys, cache.values = blocks, [keys], [values]
    assert_close(stepped(ops, spec, far, cache), expected)


@cached_or_not
def test_the_check_at_load_passes(cached):
    ops = triton_ops(torch.float16)
    spec = replace(ONE_KEY, heads=1, window=4096, cap=50.0, bias=noise(1, 9), sinks=noise(1))
    check_attention(ops, simplified(placed(spec, ops)), ops.dtype, cached=cached)
