from itertools import chain, pairwise

from hypothesis import given
from hypothesis import strategies as st

from busload.batching.packing import equal_runs, even_parts, padded_groups

batches = st.lists(st.integers(1, 12) | st.integers(1, 512), max_size=40)


@given(batches)
def test_runs_tile_the_row_and_are_as_long_as_they_can_be(lengths):
    runs = equal_runs(lengths)
    row = range(sum(lengths))
    assert [run.length for run in runs for _ in range(run.items)] == lengths
    assert [token for run in runs for token in row[run.tokens]] == list(row)
    assert all(left.length != right.length for left, right in pairwise(runs))


@given(batches, st.integers(0, 300))
def test_padded_groups_hold_each_item_once_within_the_allowance(lengths, allowance):
    groups = padded_groups(lengths, allowance)
    assert sorted(chain(*groups)) == list(range(len(lengths)))
    for group in groups:
        sizes = [lengths[index] for index in group]
        assert max(sizes) * len(sizes) - sum(sizes) <= allowance


def test_short_items_share_a_group_apart_from_a_long_one():
    assert padded_groups([10, 200, 12, 11], allowance=32) == [[1], [2, 3, 0]]


@given(batches.filter(bool), st.integers(1, 8))
def test_even_parts_hold_each_item_once_and_no_move_would_even_them_further(lengths, count):
    parts = even_parts(lengths, count)
    loads = [sum(lengths[index] for index in part) for part in parts]
    assert sorted(chain(*parts)) == list(range(len(lengths)))
    assert len(parts) == min(count, len(lengths))
    for part, load in zip(parts, loads, strict=True):
        assert load - min(lengths[index] for index in part) <= min(loads)
