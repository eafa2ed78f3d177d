"""How long a probe the checks at load can afford."""

from torch import nn

LONG_CONTEXT = 1100  # kernels change their method with length; this also crosses four of the largest pages
_SHORTEST_PROBE = 40
_CPU_PRODUCTS = 6e9  # parameters times tokens: a fraction of a second on one core


def affordable_tokens(model: nn.Module) -> int:
    """How long a probe may be, if the whole model is to run it."""
    layers = (module for module in model.modules() if not isinstance(module, nn.Embedding))
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    if not weights or not weights[0].is_cpu:
        return LONG_CONTEXT
    tokens = int(_CPU_PRODUCTS / sum(weight.numel() for weight in weights))
    return max(_SHORTEST_PROBE, min(tokens, LONG_CONTEXT))
