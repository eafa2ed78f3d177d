"""How a step's attention is shared out on a GPU. This needs no Triton."""

from array import array
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from busload.workers.engines.ops.cuda.plan import POSITION, ROW, SHARE, SHARES, TILE, TOKENS, Planner
from busload.workers.engines.ops.interface import AttentionSpec, Segment
from busload.workers.engines.ops.reference import TorchOps

QWEN = AttentionSpec(heads=32, kv_heads=8, key_size=128, value_size=128, scale=1.0)
CACHE = TorchOps(torch.device("cpu"), torch.float32).cache([QWEN], 0)
H100 = 132  # multiprocessors


@pytest.fixture
def planner(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=H100)
    )
    planner = Planner(torch.device("cuda"))
    planner.add_layer(QWEN)
    return planner


def segments_of(step):
    """From each sequence's new tokens and whole length."""
    return [
        Segment(
            range(length - new, length),
            range(length),
            range(number, number + 3 * length, 3)[: length // 16 + 1],
        )
        for number, (new, length) in enumerate(step)
    ]


def ragged_steps():
    random = np.random.default_rng(0)
    for _ in range(60):
        news = random.choice([1, 1, 1, 4, 16, 17, 100], random.integers(1, 2 ** random.integers(1, 8)))
        yield [(int(new), int(new + 2 ** random.uniform(0, 14))) for new in news]


def live_items(planner, step):
    items = planner.plan(segments_of(step), CACHE).items
    return items[items[:, TOKENS] > 0]


def test_every_row_is_in_one_tile_at_its_own_position(planner):
    for step in ragged_steps():
        tiles = [item for item in live_items(planner, step) if item[SHARE] == 0]
        found = sorted((tile[ROW] + at, tile[POSITION] + at) for tile in tiles for at in range(tile[TOKENS]))
        assert found == list(enumerate(at for segment in segments_of(step) for at in segment.positions))


def test_a_tile_has_room_for_the_layer_with_the_largest_groups(planner):
    planner.add_layer(replace(QWEN, heads=28, kv_heads=4))
    planner.add_layer(QWEN)
    assert live_items(planner, [(100, 100)])[:, TOKENS].max() == TILE // 7


def test_a_tiles_shares_are_neighbours_in_order(planner):
    for step in ragged_steps():
        items = live_items(planner, step)
        tiles = items[items[:, SHARE] == 0]
        expected = [[tile[ROW], share] for tile in tiles for share in range(tile[SHARES])]
        assert items[:, [ROW, SHARE]].tolist() == expected


def test_the_items_of_split_tiles_lie_within_the_workspace(planner):
    worst = [(1, 4000)] * (planner.most_split_items // 2 - 1)
    for step in (worst, *ragged_steps()):
        assert (live_items(planner, step)[planner.most_split_items :, SHARES] == 1).all()


@pytest.mark.parametrize("length", [1100, 4000, 100_000])
def test_a_lone_stream_has_a_program_for_every_multiprocessor(planner, length):
    assert len(live_items(planner, [(1, length)])) * QWEN.kv_heads >= H100


def test_in_a_full_step_only_a_straggler_is_split(planner):
    items = live_items(planner, [*[(1, 500)] * 200, (1, 30_000)])
    assert set(items[items[:, SHARES] > 1, ROW]) == {200}


@pytest.mark.parametrize("cache", [None, CACHE], ids=["no cache", "a cache"])
def test_a_step_is_no_larger_than_any_with_as_many_rows_and_segments(planner, cache):
    def sizes(lengths):
        plan = planner.plan(segments_of((length, length) for length in lengths), cache)
        return np.array([len(plan.items), len(plan.positions)])

    for step in ragged_steps():
        lengths = [new for new, _ in step]
        for more_rows, more_segments in [(0, 0), (1, 0), (1, 1), (40, 7)]:
            others = [1] * (len(lengths) + more_segments - 1)
            assert (sizes(lengths) <= sizes([sum(lengths) + more_rows - len(others), *others])).all()


@pytest.mark.parametrize("kind", [list, lambda blocks: array("q", blocks), lambda blocks: blocks])
def test_rows_have_the_references_slots_counted_from_one(planner, kind):
    segments = [each._replace(blocks=kind(each.blocks)) for each in segments_of([(1, 33), (20, 40), (3, 3)])]
    expected = TorchOps(torch.device("cpu"), torch.float32).plan(segments, CACHE).slots
    assert (planner.plan(segments, CACHE).slots - 1).tolist() == expected.tolist()
