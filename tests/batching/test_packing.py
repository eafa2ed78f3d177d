from itertools import chain

from hypothesis import given
from hypothesis import strategies as st

from busload.batching.packing import padded_groups

batches = st.lists(st.integers(1, 12) | st.integers(1, 512), max_size=40)


@given(batches, st.integers(0, 300))
def test_padded_groups_hold_each_item_once_within_the_allowance(lengths, allowance):
    groups = padded_groups(lengths, allowance)
    assert sorted(chain(*groups)) == list(range(len(lengths)))
    for group in groups:
        sizes = [lengths[index] for index in group]
        assert max(sizes) * len(sizes) - sum(sizes) <= allowance


def test_short_items_share_a_group_apart_from_a_long_one():
    assert padded_groups([10, 200, 12, 11], allowance=32) == [[1], [2, 3, 0]]
