"""The kernels check no bounds, so whatever would take one out of its arrays must be refused on the way in."""

import numpy as np
import pytest
import torch

from busload.workers.engines.ops.cpu.backend import CpuOps
from busload.workers.engines.ops.interface import AttentionSpec, LinearSpec, LowRank, NormSpec, Segment

SPEC = AttentionSpec(heads=2, kv_heads=1, key_size=4, value_size=4, scale=1, rope=torch.ones(40, 4))
ADAPTED = LinearSpec(torch.ones(3, 4), adapters=[LowRank(torch.ones(2, 4), torch.ones(2, 3))])


@pytest.fixture
def ops():
    return CpuOps(torch.float32)


@pytest.mark.parametrize("index", [-1, 5, 2**40])
def test_a_token_outside_the_table_is_refused_on_a_replay_too(ops, index):
    embed = ops.record(ops.embedding(torch.ones(5, 3)))
    embed(np.array([0, 4]))
    with pytest.raises(IndexError):
        embed(np.array([0, index]))


def test_a_tensor_in_place_of_indices_is_refused_on_a_replay_too(ops):
    embed = ops.record(ops.embedding(torch.ones(5, 3)))
    embed(np.array([0, 4]))
    with pytest.raises(ValueError, match="takes indices"):
        embed(torch.tensor([0, 4]))


@pytest.mark.parametrize("index", [-1, 5])
def test_a_row_outside_the_step_is_refused(ops, index):
    with pytest.raises(IndexError):
        ops.record(ops.gather)(torch.ones(5, 3), np.array([index]))


@pytest.mark.parametrize("number", [-2, 1])
def test_an_unknown_adapter_is_refused(ops, number):
    with pytest.raises(IndexError):
        ops.record(ops.linear(ADAPTED))(torch.ones(1, 4), np.array([number]))


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.ones(2, 5),),
        (torch.ones(2, 1, 4),),
        (torch.ones(2, 4), np.array([0])),
        (torch.ones(2, 4), None, torch.ones(1, 3)),
        (torch.ones(2, 4), None, torch.ones(2, 4)),
    ],
)
def test_a_linear_layer_refuses_rows_of_another_shape(ops, arguments):
    with pytest.raises(ValueError, match="rows"):
        ops.record(ops.linear(ADAPTED))(*arguments)


@pytest.mark.parametrize(("down", "up"), [((2, 5), (2, 3)), ((2, 4), (2, 2)), ((2, 4), (99, 3))])
def test_an_adapter_of_another_shape_is_refused(ops, down, up):
    with pytest.raises(ValueError, match="does not fit"):
        ops.linear(LinearSpec(torch.ones(3, 4), adapters=[LowRank(torch.ones(down), torch.ones(up))]))


def test_a_norm_refuses_rows_of_another_width(ops):
    with pytest.raises(ValueError, match="width"):
        ops.record(ops.norm(NormSpec(torch.ones(3), 0.1)))(torch.ones(1, 4))


@pytest.mark.parametrize(
    ("segment", "problem"),
    [
        (Segment(range(1), range(1), [8]), "not in the cache"),
        (Segment(range(1), range(1), [-1]), "not in the cache"),
        (Segment(range(30, 31), range(31), [0]), "no block holds"),
        (Segment(range(1), range(31), [0]), "no block holds"),
        (Segment(range(-1, 0), range(1), [0]), "negative"),
        (Segment(range(1), range(0), [0]), "nothing to attend to"),
        (Segment(range(1), range(0, 8, 4), [0]), "a gap"),
        (Segment(range(40, 41), range(41), range(8)), "past the model's context"),
        (Segment(range(2), range(2), [0]), "numbers of rows"),
    ],
)
def test_a_segment_outside_its_blocks_is_refused(ops, segment, problem):
    store, cache = ops.record(ops.attention(SPEC).store), ops.cache([SPEC], 8)
    with pytest.raises((IndexError, ValueError), match=problem):
        store(torch.ones(1, 16), ops.plan([segment], cache))


def test_another_model_s_cache_is_refused(ops):
    cache = ops.cache([AttentionSpec(1, 1, 2, 2, scale=1)], 1)
    with pytest.raises(ValueError, match="no place in the cache"):
        ops.record(ops.attention(SPEC).store)(
            torch.ones(1, 16), ops.plan([Segment(range(1), range(1), [0])], cache)
        )


def test_with_no_cache_a_part_of_a_sequence_is_refused(ops):
    with pytest.raises(ValueError, match="no block holds"):
        ops.plan([Segment(range(3, 5), range(5))])


def test_with_no_cache_keys_that_were_stored_for_another_plan_are_refused(ops):
    layer, whole, single = ops.attention(SPEC), Segment(range(4), range(4)), Segment(range(1), range(1))
    run = ops.record(lambda rows, first, second: layer.attend(layer.store(rows, first), second))
    with pytest.raises(ValueError, match="numbers of rows"):
        run(torch.ones(4, 16), ops.plan([whole]), ops.plan([single] * 4))
