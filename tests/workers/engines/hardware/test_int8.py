"""The int8 recipe, on single layers run by ONNX Runtime."""

import numpy as np
import pytest
import torch
from torch import nn

from busload.workers.engines.hardware import int8
from busload.workers.engines.hardware.onnx_graph import Graph, open_session, run

WIDTH = 64


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def evaluate(write, rows):
    graph = Graph()
    output = write(graph, graph.input("rows", np.float32, [1, "tokens", rows.shape[1]]))
    (found,) = run(open_session(graph.serialize(output), threads=1), {"rows": rows[None].numpy()})
    return torch.from_numpy(found[0])


def multiply(rows, weight, bias=None):
    return evaluate(lambda graph, given: int8.add_product(graph, given, weight, bias), rows)


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


@pytest.mark.parametrize("tokens", [1, 7])
def test_a_product_is_within_two_percent_of_float32(tokens):
    rows, weight, bias = random(tokens, WIDTH), random(24, WIDTH), random(24)
    assert error(multiply(rows, weight, bias), rows @ weight.T + bias) < 0.02


def test_a_huge_or_empty_row_leaves_the_others_as_they_were():
    rows, weight = random(3, WIDTH), random(24, WIDTH)
    found = multiply(torch.cat([rows, 1e6 * rows, 0 * rows]), weight)
    assert torch.equal(found[:3], multiply(rows, weight))
    assert not found[6:].any()


@pytest.mark.parametrize("tokens", [1, 5, 64])
@pytest.mark.parametrize("width", [WIDTH, 7])
def test_the_largest_numbers_do_not_overflow_wherever_they_stand(tokens, width):
    patterns = torch.cartesian_prod(*[torch.tensor([-1.0, 0.0, 1.0])] * 4)
    rows, weight = torch.ones(tokens, width), patterns.repeat(1, WIDTH // 4)[:, :width]
    assert error(multiply(rows, weight), rows @ weight.T) < 0.01


@pytest.mark.parametrize("width", [WIDTH, 24, 7])
def test_rotating_both_sides_leaves_a_product_as_it_was(width):
    rows, weight = random(5, width), random(24, width)
    turned = evaluate(lambda graph, given: int8.add_rotation(graph, given, width), rows)
    assert error(turned @ int8.rotated(weight).T, rows @ weight.T) < 1e-6


def test_smoothing_keeps_a_loud_channel_from_drowning_the_others():
    rows, layer = random(40, WIDTH), nn.Linear(WIDTH, 24, bias=False).requires_grad_(False)
    layer.weight.copy_(random(24, WIDTH))
    rows[:, 3] *= 100
    layer.weight[:, 3] /= 100
    with int8.observing(layer) as seen:
        layer(rows[:8])
    exact = layer(rows)
    scales = int8.smoothing(seen[layer].peaks, layer.weight)
    assert seen[layer].tokens == 8
    assert error(multiply(rows / scales, layer.weight * scales), exact) < 0.02
    assert error(multiply(rows, layer.weight), exact) > 0.1
