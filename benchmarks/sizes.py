"""How much a model reads and computes, from its configuration alone."""

from functools import cache

import torch
from transformers import AutoConfig, AutoModel

CACHE_BYTES = 2  # for an element. float32 takes 4, but so short a cache is under 1% of a step


@cache
def layer_weights(model: str) -> int:
    """In the matrices that every token is multiplied by. Of a mixture's experts it counts none."""
    with torch.device("meta"):
        skeleton = AutoModel.from_config(AutoConfig.from_pretrained(model))
    return sum(
        weight.numel()
        for name, module in skeleton.named_modules()
        if not isinstance(module, torch.nn.Embedding) and not name.startswith("pooler")
        for weight in module.parameters(recurse=False)
        if weight.ndim == 2
    )


def step_bytes(model: str, weight_bytes: int, context: int) -> int:
    """Of the matrices and the KV cache that a decoder reads in a step."""
    config = AutoConfig.from_pretrained(model)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    keys = getattr(config, "num_key_value_heads", config.num_attention_heads) * head_size
    weights = layer_weights(model) + config.vocab_size * config.hidden_size
    return weights * weight_bytes + config.num_hidden_layers * context * 2 * keys * CACHE_BYTES
