"""Faster linear layers for a CPU: on oneDNN with weights packed ahead of time, or with 16-bit weights.

oneDNN's operators are private to torch and the gain depends on the CPU, so each shape is timed at load.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

log = logging.getLogger(__name__)

_PACK_FOR_ROWS = 64
_TIMED_WEIGHTS = 2**22  # a larger layer is timed on a slice of this many weights
_ROUNDS = 5
_FLOAT32_ROUNDING = 2**-24


class OneDnnLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _PACK_FOR_ROWS)
        self.bias = None if bias is None else bias.detach()

    def forward(self, rows: Tensor) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            rows, self.weight, self.bias, "none", [], ""
        )
        return result


def speed_up_linears(model: nn.Module, rows: Sequence[int] = (1, 16, 128)) -> bool:
    """Swap in oneDNN layers where they win at these numbers of rows, and say whether any did.

    The model must already be in its final dtype and on its device. A tied weight stays with its other user.
    """
    places: dict[object, list[tuple[nn.Module, str]]] = defaultdict(list)
    for parent in model.modules():
        for name, layer in parent.named_children():
            # A subclass may compute something else.
            if type(layer) in (nn.Linear, Conv1D):
                weight, _ = _parameters(layer)
                places[weight.shape, weight.dtype, weight.device].append((parent, name))
    swapped = False
    for alike in places.values():
        if onednn_wins(*_parameters(getattr(*alike[0])), rows):
            swapped = True
            for parent, name in alike:
                setattr(parent, name, OneDnnLinear(*_parameters(getattr(parent, name))))
    return swapped


@torch.inference_mode()
def onednn_wins(weight: Tensor, bias: Tensor | None, rows: Sequence[int]) -> bool:
    """Whether oneDNN agrees with torch's own layer, and is faster on average over these numbers of rows."""
    if weight.device.type != "cpu":
        return False
    outputs = max(1, _TIMED_WEIGHTS // weight.shape[1])
    weight, bias = weight[:outputs], None if bias is None else bias[:outputs]
    generator = torch.Generator().manual_seed(0)
    samples = [torch.randn(count, weight.shape[1], generator=generator).to(weight.dtype) for count in rows]
    tolerance = max(1e-4, 4 * torch.finfo(weight.dtype).eps)

    def stock(sample: Tensor) -> Tensor:
        return nn.functional.linear(sample, weight, bias)

    try:
        packed = OneDnnLinear(weight, bias)
        for sample in samples:
            expected = stock(sample).float()
            if not (packed(sample) - expected).norm() <= tolerance * expected.norm():
                log.warning("oneDNN disagrees with torch on a %s layer; keeping torch's", tuple(weight.shape))
                return False
    except (AttributeError, RuntimeError) as error:
        log.debug("oneDNN cannot run a %s layer: %s", tuple(weight.shape), error)
        return False
    return math.prod(_speedup(stock, packed, sample) for sample in samples) > 1


def _parameters(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    """The weight as (outputs, inputs), and the bias."""
    weight = layer.get_parameter("weight").detach()
    bias = None if layer.bias is None else layer.get_parameter("bias").detach()
    return weight.T if isinstance(layer, Conv1D) else weight, bias


def _speedup(old: Callable[[Tensor], Tensor], new: Callable[[Tensor], Tensor], sample: Tensor) -> float:
    """The sides alternate and each one's best time counts, since other processes can only slow a call."""
    best = [math.inf, math.inf]
    for _ in range(_ROUNDS):
        for side, layer in enumerate((old, new)):
            started = time.perf_counter()
            layer(sample)
            best[side] = min(best[side], time.perf_counter() - started)
    return best[0] / best[1]


class HalfWeightLinear(nn.Module):
    """A float32 layer that keeps its weights in 16 bits, as most language models are published.

    A decode step mostly waits for weights to arrive from memory. FBGEMM widens them in registers, so the
    arithmetic is still float32 and half as much is read.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)
        self._product = torch.ops.quantized.linear_dynamic_fp16.default.op

    def forward(self, rows: Tensor) -> Tensor:
        result: Tensor = self._product(rows, self._packed)
        return result


def halve_weights(model: nn.Module) -> None:
    """Swap every float32 layer on the CPU whose weights float16 holds as closely as float32 rounds."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return
    for parent in [module for module in model.modules() if any(module.children())]:
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear and _fits_float16(layer.weight):
                setattr(parent, name, HalfWeightLinear(layer))


def _fits_float16(weight: Tensor) -> bool:
    if not weight.is_cpu or weight.dtype != torch.float32:
        return False
    # In slices, which stay in the processor's cache and end the search early.
    return all((part - part.half()).norm() <= _FLOAT32_ROUNDING * part.norm() for part in weight.split(256))
