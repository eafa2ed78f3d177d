"""The check of a backend's attention at load."""

from dataclasses import replace

import pytest
import torch

from busload.workers.engines.ladder import WrongAnswers
from busload.workers.engines.ops.checks import check_attention, simplified
from busload.workers.engines.ops.reference import TorchOps
from tests.workers.engines.ops.attending import SPEC, noise

# Each is as a model might have it: too mild to show on random numbers.
OPTIONS = {"window": 4096, "cap": 50.0, "bias": torch.zeros(4, 9), "sinks": torch.full((4,), -9.0)}


@pytest.mark.parametrize("option", OPTIONS)
def test_a_kernel_that_ignores_an_option_is_refused_even_in_bfloat16(option):
    class Forgetful(TorchOps):
        def attention(self, spec):
            return super().attention(replace(spec, **{option: None}))

    ops, spec = Forgetful(torch.device("cpu"), torch.bfloat16), replace(SPEC, **{option: OPTIONS[option]})
    with pytest.raises(WrongAnswers, match="differ from plain attention"):
        check_attention(ops, simplified(spec), ops.dtype, cached=True)


def test_layers_that_differ_only_in_their_numbers_are_checked_once():
    layers = [replace(SPEC, layer=n, bias=noise(4, 9) + n, sinks=noise(4) + n) for n in range(3)]
    assert len(set(map(simplified, layers))) == 1
