"""torch's fused attention over gathered contexts, against the reference."""

from unittest.mock import Mock

import pytest
import torch

from busload.workers.engines.ops import sdpa
from busload.workers.engines.ops.sdpa import SdpaOps
from tests.workers.engines.ops.attending import (
    LAYERS,
    SPEC,
    assert_equals_the_reference,
    assert_keeps_nan_to_its_sequence,
    assert_reads_a_stored_context,
    attended,
)

ON_GPU = pytest.param(("cuda", torch.float16), marks=pytest.mark.gpu, id="cuda")


@pytest.fixture(params=[pytest.param(("cpu", torch.float32), id="cpu"), ON_GPU])
def ops(request):
    device, dtype = request.param
    return SdpaOps(torch.device(device), dtype)


@pytest.fixture
def fused(monkeypatch):
    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", Mock(wraps=sdpa.scaled_dot_product_attention))
    return sdpa.scaled_dot_product_attention


@pytest.mark.parametrize("cached", [False, True], ids=["no cache", "a cache"])
@pytest.mark.parametrize("layer", LAYERS)
def test_it_equals_the_reference(ops, layer, cached, monkeypatch):
    monkeypatch.setattr(sdpa, "MOST_SCORES", 2**13)  # so that the longest is cut into pieces
    step = [(1, 140), (7, 30), (150, 170), (1, 1), (5, 50), (1, 200)]
    step = step if cached else [(new, new) for new, _ in step]
    assert_equals_the_reference(ops, LAYERS[layer], step, cached=cached)


def test_bare_queries_read_a_context_that_was_stored_alone(ops):
    assert_reads_a_stored_context(ops)


@pytest.mark.parametrize("cached", [False, True], ids=["no cache", "a cache"])
def test_nan_stays_in_its_sequence(ops, cached):
    assert_keeps_nan_to_its_sequence(ops, cached=cached)


def test_decoding_takes_a_call_for_each_power_of_two_in_length(ops, fused):
    attended(ops, SPEC, [(1, length) for length in (20, 200, 100, 250) * 16])
    assert fused.call_count == 2


def test_no_call_exceeds_the_bounds(ops, fused, monkeypatch):
    monkeypatch.setattr(sdpa, "MOST_KEYS", 512)
    monkeypatch.setattr(sdpa, "MOST_SCORES", 2**13)
    attended(ops, LAYERS["no groups"], [(300, 300), *[(1, 120)] * 9, *[(30, 120)] * 5])
    shapes = [call.args[3].shape for call in fused.call_args_list]
    assert max(count * keys for count, _, _, keys in shapes) <= 512
    assert max(shape.numel() for shape in shapes) <= 2**13
