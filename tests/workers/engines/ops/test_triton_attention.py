"""The GPU's attention kernels against the reference."""

import pytest

from tests.support.interpreter import DTYPES, ON_TRITON, triton_ops
from tests.workers.engines.ops.attending import LAYERS, assert_equals_the_reference

pytestmark = ON_TRITON

MIXED = [(1, 390), (1, 1), (3, 50), (35, 100)]


@pytest.mark.parametrize("layer", LAYERS)
def test_prompts_and_decoding_together_equal_the_reference(layer):
    assert_equals_the_reference(triton_ops(), LAYERS[layer], MIXED)


@pytest.mark.parametrize("layer", LAYERS)
def test_sequences_with_no_cache_equal_the_reference(layer):
    assert_equals_the_reference(
        triton_ops(DTYPES[1]), LAYERS[layer], [(1, 1), (75, 75), (12, 12)], cached=False
    )
