"""Both products give each row its own adapter, however the layers lie in the module."""

import numpy as np
import pytest
import torch

from busload.workers.engines.generation.adapters.products import Layer, MaskedProduct, SparseProduct, Stack

LAYOUTS = {
    "one layer, in several tiles": [Layer((4, 4, 4), range(1152))],
    "a width that cannot be halved": [Layer((1, 0, 7), range(301))],
    "joined layers": [Layer((2, 3, 0), range(24)), Layer((0, 3, 0), range(24, 32))],
    "unchanged columns around them": [Layer((2, 0, 1), range(6, 18)), Layer((5, 1, 0), range(30, 36))],
}


@pytest.mark.parametrize("product", [MaskedProduct, SparseProduct])
@pytest.mark.parametrize("rows", [[2, -1, 0, 1, 0, 0, 2], [0]])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_row_gains_the_product_of_its_own_ranks_whatever_the_step_before_held(product, rows, layout):
    torch.manual_seed(0)
    layers, tokens = LAYOUTS[layout], torch.randn(len(rows), 10)
    downs = [torch.randn(sum(layer.ranks), 10) for layer in layers]
    ups = [torch.randn(sum(layer.ranks), len(layer.columns)) for layer in layers]
    output = torch.randn(len(rows), layers[-1].columns.stop + 5)
    expected = output.clone()
    for row, adapter in enumerate(rows):
        for layer, down, up in zip(layers, downs, ups, strict=True):
            own = layer.owners() == adapter
            expected[row, layer.columns] += tokens[row] @ down[own].T @ up[own]

    stack = Stack(layers, torch.cat(downs), ups)
    plan = product(stack, np.array(rows))
    plan.add(stack, torch.full_like(tokens, torch.nan), output.clone())  # a step that went wrong
    plan.add(stack, tokens, output)
    torch.testing.assert_close(output, expected)
