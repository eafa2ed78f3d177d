"""The Llama family: Llama, Mistral, Qwen 2 and Qwen 3."""

from typing import Any

import torch
from torch import Tensor

from busload.workers.engines.models.layers import ACTIVATIONS, LayerMaker, is_stock, norm_spec
from busload.workers.engines.ops.interface import AttentionSpec, Indices, Plan, Rows

_FAMILY = ("llama", "mistral", "qwen2", "qwen3")


def is_llama(model: Any) -> bool:
    config = model.config
    return (
        is_stock(model)
        and config.model_type in _FAMILY
        and config.hidden_act in ACTIVATIONS
        # A Llama converted from another model may state a window that its own forward pass ignores.
        and not (config.model_type == "llama" and any(layer_windows(config)))
    )


def layer_windows(config: Any) -> list[int | None]:
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


class Llama:
    """Takes the stock model apart as it goes, so that the weights are never held twice."""

    def __init__(self, make: LayerMaker, model: Any, context: int) -> None:
        stock = model.model
        rope = _rope_table(stock.rotary_emb, context, model.device)
        self.gather = make.ops.gather
        self.embed, self.head = make.embedding_and_head(stock.embed_tokens, model.lm_head)
        windows = layer_windows(model.config)
        self.layers = [_Layer(make, stock.layers.pop(0), window, rope) for window in windows]
        self.norm = make.norm(stock.norm)
        self.attention_specs = [layer.spec for layer in self.layers]

    def __call__(
        self,
        tokens: Indices,
        plan: Plan,
        wanted: Indices,
        adapters: Indices | None = None,
        wanted_adapters: Indices | None = None,
    ) -> Rows:
        """The logits that follow the rows `wanted`."""
        hidden = self.embed(tokens)
        for layer in self.layers:
            mixed = layer.attend(hidden, plan, adapters)
            if layer is self.layers[-1]:  # it has stored its keys; the rest matters only to the logits
                hidden, mixed = self.gather(hidden, wanted), self.gather(mixed, wanted)
                adapters = wanted_adapters
            hidden = layer.feed_forward(hidden, mixed, adapters)
        return self.head(self.norm(hidden), adapters)


class _Layer:
    def __init__(self, make: LayerMaker, stock: Any, window: int | None, rope: Tensor) -> None:
        attention, mlp, config = stock.self_attn, stock.mlp, stock.self_attn.config
        has_norms = hasattr(attention, "q_norm")
        self.spec = AttentionSpec(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            key_size=attention.head_dim,
            value_size=attention.head_dim,
            scale=attention.scaling,
            layer=attention.layer_idx,
            window=window,
            rope=rope,
            head_norms=(norm_spec(attention.q_norm), norm_spec(attention.k_norm)) if has_norms else None,
        )
        self.attention_norm = make.norm(stock.input_layernorm)
        self.qkv = make.linear(attention.q_proj, attention.k_proj, attention.v_proj)
        self.attention = make.ops.attention(self.spec)
        self.out = make.linear(attention.o_proj)
        self.mlp_norm = make.norm(stock.post_attention_layernorm)
        activation = ACTIVATIONS[config.hidden_act]
        self.gate_up = make.linear(mlp.gate_proj, mlp.up_proj, activation=activation, gated=True)
        self.down = make.linear(mlp.down_proj)

    def attend(self, hidden: Rows, plan: Plan, adapters: Indices | None) -> Rows:
        qkv = self.qkv(self.attention_norm(hidden), adapters)
        return self.attention.attend(self.attention.store(qkv, plan), plan)

    def feed_forward(self, hidden: Rows, mixed: Rows, adapters: Indices | None) -> Rows:
        hidden = self.out(mixed, adapters, residual=hidden)
        return self.down(self.gate_up(self.mlp_norm(hidden), adapters), adapters, residual=hidden)


def _rope_table(rotary: Any, context: int, device: torch.device) -> Tensor:
    """From the stock layer, which knows every way to scale it. That gives each angle twice."""
    cos, sin = rotary(torch.zeros((), device=device), torch.arange(context, device=device)[None])
    return torch.cat([table[0].chunk(2, dim=1)[0] for table in (cos, sin)], dim=1)
