"""The int8 recipe, on single layers run by ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from busload.workers.engines.hardware import int8, int8_weights
from busload.workers.engines.hardware.onnx_graph import Graph, open_session, run

WIDTH = 64


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def evaluate(write, rows):
    graph = Graph()
    output = write(graph, graph.input("rows", np.float32, [1, "tokens", rows.shape[1]]))
    (found,) = run(open_session(graph.serialize(output), threads=1), {"rows": rows[None].numpy()})
    return torch.from_numpy(found[0])


def multiply(rows, *layer):
    return evaluate(lambda graph, given: int8.add_product(graph, given, *layer), rows)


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
    assert torch.equal(seen[layer].samples, rows[:8])
    assert error(multiply(rows / scales, layer.weight * scales), exact) < 0.02
    assert error(multiply(rows, layer.weight), exact) > 0.1


@pytest.mark.parametrize("width", [4 * WIDTH, 131])
def test_weights_rounded_to_suit_some_samples_do_better_on_others_like_them(width):
    rows, weight = random(120, 8) @ random(8, width), random(24, width)
    samples, others = rows[:60], rows[60:]

    def error_with(samples):
        whole, steps = int8_weights.round_weights(weight, samples)
        return error(others @ (whole * steps), others @ weight.T)

    assert error_with(samples) < 0.6 * error_with(None)


@pytest.mark.parametrize("limits", ["EIGHT_BITS", "EIGHT_BITS_A_PAIR", "SEVEN_BITS"])
def test_weights_reach_each_kind_of_cpus_limits_and_never_pass_them(monkeypatch, limits):
    limits = getattr(int8_weights, limits)
    monkeypatch.setattr(int8_weights, "weight_limits", lambda: limits)
    weight = (1 - random(200, 2 * WIDTH).abs() / 50) * random(200, 1).sign()
    weight[0] = 0
    weight[1, ::2] = 0
    whole, steps = int8_weights.round_weights(weight, random(9, 2) @ random(2, 2 * WIDTH))
    assert whole.int().abs().max() == limits.each
    assert (whole[::2].int() + whole[1::2]).abs().max() == limits.pair
    assert error((whole * steps).T, weight) < 0.01


@pytest.mark.parametrize(
    ("pairing", "limits"),
    [(None, "EIGHT_BITS"), ((-1, 2, 1), "EIGHT_BITS_A_PAIR"), ((-1, 2, 2), "SEVEN_BITS")],
)
def test_weights_get_the_widest_limits_that_a_kernel_does_not_overflow(monkeypatch, pairing, limits):
    def kernel(graph, inputs):
        (weight,) = (each for each in onnx.load_from_string(graph.model).graph.initializer if each.dims)
        terms = inputs["rows"][0, :, None].astype(int) * onnx.numpy_helper.to_array(weight).T
        if pairing:
            terms = terms.reshape(*terms.shape[:2], *pairing).sum(axis=3).clip(-(2**15), 2**15 - 1)
        return [terms.reshape(1, *terms.shape[:2], -1).sum(axis=3)]

    monkeypatch.setattr(int8_weights, "open_session", lambda graph, threads: graph)
    monkeypatch.setattr(int8_weights, "run", kernel)
    assert int8_weights.weight_limits.__wrapped__() == getattr(int8_weights, limits)
