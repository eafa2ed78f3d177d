"""The T5 family: T5, flan-T5 and mT5.

The cache has a slot for each token of the prompt and then of the answer. In a decoder layer, the prompt's
slots hold the keys and values for cross-attention, and the answer's hold those for self-attention.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from busload.workers.engines.models.layers import ACTIVATIONS, LayerMaker, is_stock, norm_spec
from busload.workers.engines.ops.interface import AttentionSpec, Indices, Plan, Rows


def is_t5(model: Any) -> bool:
    return (
        is_stock(model)
        and model.config.model_type in ("t5", "mt5")
        and model.config.dense_act_fn in ACTIVATIONS
        and model.generation_config.decoder_start_token_id is not None
        and model.generation_config.forced_bos_token_id is None
        # Its rows outgrow float16. A CPU keeps them in float32 whatever the weights are.
        and (model.dtype != torch.float16 or model.device.type == "cpu")
    )


class T5:
    """Takes the stock model apart as it goes, so that the weights are never held twice."""

    def __init__(self, make: LayerMaker, model: Any) -> None:
        self.gather = make.ops.gather
        self.embed, self.head = make.embedding_and_head(model.shared, model.lm_head)
        self.encoder = _layers(make, model.encoder)
        self.encoder_norm = make.norm(model.encoder.final_layer_norm)
        self.decoder = _layers(make, model.decoder)
        norm = norm_spec(model.decoder.final_layer_norm)
        if getattr(model.config, "scale_decoder_outputs", False):  # for a head that is the embedding
            norm = replace(norm, gain=norm.gain * model.config.d_model**-0.5)
        self.decoder_norm = make.ops.norm(norm)
        self.attention_specs = [layer.spec for layer in self.decoder]

    def encode(self, tokens: Indices, plan: Plan, slots: Plan, adapters: Indices | None = None) -> Rows:
        """Read whole prompts, whose `plan` has no cache, and store what the decoder needs in `slots`."""
        hidden = self.embed(tokens)
        for layer in self.encoder:
            hidden = layer.feed_forward(layer.attend(hidden, plan, adapters), adapters)
        hidden = self.encoder_norm(hidden)
        for layer in self.decoder:
            layer.cross.store(hidden, slots, adapters)
        return hidden

    def decode(
        self,
        tokens: Indices,
        plan: Plan,
        prompts: Plan,
        wanted: Indices,
        adapters: Indices | None = None,
        wanted_adapters: Indices | None = None,
    ) -> Rows:
        """The logits that follow the rows `wanted`. The plans differ only in their contexts."""
        hidden = self.embed(tokens)
        for layer in self.decoder:
            hidden = layer.attend(hidden, plan, adapters)
            hidden = layer.cross.attend(hidden, prompts, adapters)
            hidden = layer.feed_forward(hidden, adapters)
        return self.head(self.decoder_norm(self.gather(hidden, wanted)), wanted_adapters)


class _Layer:
    def __init__(self, make: LayerMaker, stock: Any, spec: AttentionSpec, config: Any) -> None:
        attention, mlp = stock.layer[0].SelfAttention, stock.layer[-1].DenseReluDense
        self.spec = spec
        self.attention_norm = make.norm(stock.layer[0].layer_norm)
        self.qkv = make.linear(attention.q, attention.k, attention.v)
        self.attention = make.ops.attention(spec)
        self.out = make.linear(attention.o)
        if stock.is_decoder:
            self.cross = _CrossAttention(make, stock.layer[1], replace(spec, causal=False, bias=None))
        self.mlp_norm = make.norm(stock.layer[-1].layer_norm)
        up = (mlp.wi_0, mlp.wi_1) if config.is_gated_act else (mlp.wi,)
        self.up = make.linear(*up, activation=ACTIVATIONS[config.dense_act_fn], gated=config.is_gated_act)
        self.down = make.linear(mlp.wo)

    def attend(self, hidden: Rows, plan: Plan, adapters: Indices | None) -> Rows:
        qkv = self.attention.store(self.qkv(self.attention_norm(hidden), adapters), plan)
        return self.out(self.attention.attend(qkv, plan), adapters, residual=hidden)

    def feed_forward(self, hidden: Rows, adapters: Indices | None) -> Rows:
        return self.down(self.up(self.mlp_norm(hidden), adapters), adapters, residual=hidden)


class _CrossAttention:
    def __init__(self, make: LayerMaker, stock: Any, spec: AttentionSpec) -> None:
        attention = stock.EncDecAttention
        self.kv = make.linear(attention.k, attention.v)
        self.without_queries = make.ops.attention(replace(spec, heads=0))
        self.norm = make.norm(stock.layer_norm)
        self.query = make.linear(attention.q)
        self.attention = make.ops.attention(spec)
        self.out = make.linear(attention.o)

    def store(self, encoded: Rows, slots: Plan, adapters: Indices | None) -> None:
        self.without_queries.store(self.kv(encoded, adapters), slots)

    def attend(self, hidden: Rows, prompts: Plan, adapters: Indices | None) -> Rows:
        queries = self.query(self.norm(hidden), adapters)
        return self.out(self.attention.attend(queries, prompts), adapters, residual=hidden)


def _layers(make: LayerMaker, stack: Any) -> list[_Layer]:
    config = stack.config
    heads, size = config.num_heads, config.d_kv
    bias = _position_bias(stack.block[0].layer[0].SelfAttention)
    spec = AttentionSpec(heads, heads, size, size, scale=1.0, causal=stack.is_decoder, bias=bias)
    return [
        _Layer(make, stack.block.pop(0), replace(spec, layer=n), config) for n in range(config.num_layers)
    ]


def _position_bias(stock: Any) -> Tensor:
    """The first layer's serves them all. Keys that are further than `reach` away share its last bucket."""
    reach = stock.relative_attention_max_distance
    bias: Tensor = stock.compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)
    return bias[0, :, 0].contiguous()
