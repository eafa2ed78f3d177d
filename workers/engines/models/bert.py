"""The BERT family: BERT, RoBERTa, XLM-RoBERTa, CamemBERT, ELECTRA, MPNet and DistilBERT."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from busload.workers.engines.models.layers import ACTIVATIONS, LayerMaker, is_stock
from busload.workers.engines.ops.interface import Activation, AttentionSpec, Indices, Plan, Rows

# Where a stock layer keeps its query, key, value and output layers and their norm; then the feed-forward's.
_FEED_FORWARD = ("intermediate.dense", "output.dense", "output.LayerNorm")
_BERT = attrgetter(
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm", *_FEED_FORWARD),
)
_MPNET = attrgetter(*(f"attention.attn.{name}" for name in "qkvo"), "attention.LayerNorm", *_FEED_FORWARD)
_DISTILBERT = attrgetter(
    *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
_FAMILY = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), _BERT),
    "mpnet": _MPNET,
    "distilbert": _DISTILBERT,
}
_MPNET_REACH = 128  # all distances from this on share a bias


def is_bert(model: Any) -> bool:
    config = model.config
    return (
        is_stock(model)
        and config.model_type in _FAMILY
        and _activation(config) is not None
        and not getattr(config, "is_decoder", False)
    )


class Bert:
    """Takes the stock model apart as it goes, so that the weights are never held twice."""

    def __init__(self, make: LayerMaker, model: Any) -> None:
        config, tables = model.config, model.embeddings
        stock = model.transformer if config.model_type == "distilbert" else model.encoder
        heads = config.num_attention_heads
        size = config.hidden_size // heads
        bias = _relative_bias(stock) if config.model_type == "mpnet" else None
        self.attention_spec = AttentionSpec(heads, heads, size, size, size**-0.5, causal=False, bias=bias)
        self.gather = make.ops.gather
        self.words = make.embedding(tables.word_embeddings)
        self.positions = make.embedding(tables.position_embeddings)
        has_types = hasattr(tables, "token_type_embeddings")
        self.types = make.embedding(tables.token_type_embeddings) if has_types else None
        self.norm = make.norm(tables.LayerNorm)
        tables.to("meta")
        is_narrow = hasattr(model, "embeddings_project")  # as in a small ELECTRA
        self.project = make.linear(model.embeddings_project) if is_narrow else None
        self.layers = [
            _Layer(make, stock.layer.pop(0), config, self.attention_spec) for _ in range(len(stock.layer))
        ]

    def __call__(
        self, tokens: Indices, positions: Indices, types: Indices, plan: Plan, wanted: Indices | None = None
    ) -> Rows:
        """The last hidden states of the rows `wanted`, or else of all."""
        hidden = self.words(tokens)
        if self.types:
            hidden = self.types(types, residual=hidden)
        hidden = self.norm(self.positions(positions, residual=hidden))
        if self.project:
            hidden = self.project(hidden)
        for layer in self.layers:
            mixed = layer.attend(hidden, plan)
            if layer is self.layers[-1] and wanted is not None:
                hidden, mixed = self.gather(hidden, wanted), self.gather(mixed, wanted)
            hidden = layer.feed_forward(hidden, mixed)
        return hidden


class _Layer:
    def __init__(self, make: LayerMaker, stock: Any, config: Any, spec: AttentionSpec) -> None:
        query, key, value, out, attention_norm, up, down, mlp_norm = _FAMILY[config.model_type](stock)
        self.qkv = make.linear(query, key, value)
        self.attention = make.ops.attention(spec)
        self.out = make.linear(out)
        self.attention_norm = make.norm(attention_norm)
        self.up = make.linear(up, activation=_activation(config))
        self.down = make.linear(down)
        self.mlp_norm = make.norm(mlp_norm)

    def attend(self, hidden: Rows, plan: Plan) -> Rows:
        return self.attention.attend(self.attention.store(self.qkv(hidden), plan), plan)

    def feed_forward(self, hidden: Rows, mixed: Rows) -> Rows:
        hidden = self.attention_norm(self.out(mixed, residual=hidden))
        return self.mlp_norm(self.down(self.up(hidden), residual=hidden))


def _activation(config: Any) -> Activation | None:
    return ACTIVATIONS.get(config.activation if config.model_type == "distilbert" else config.hidden_act)


def _relative_bias(stock: Any) -> Tensor:
    table: Tensor = stock.relative_attention_bias.weight.detach()
    distances = torch.arange(-_MPNET_REACH, _MPNET_REACH + 1, device=table.device)
    return table[stock.relative_position_bucket(distances)].T.contiguous()
