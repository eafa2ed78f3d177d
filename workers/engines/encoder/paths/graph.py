"""Write a BERT-family model's layers as an ONNX graph over a packed row, in float32 or int8.

The graph takes `states` (1, tokens, width) from the embedding layer, and each item's `lengths` and `starts`.
"""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from busload.workers.engines.hardware import int8
from busload.workers.engines.hardware.onnx_graph import Graph, WrittenGraph


class _Layer(NamedTuple):
    query: Any
    key: Any
    value: Any
    merge: Any
    attention_norm: Any
    widen: Any
    narrow: Any
    output_norm: Any


_FEED_FORWARD = ("intermediate.dense", "output.dense", "output.LayerNorm")
_BERT = attrgetter(
    *(f"attention.{name}" for name in ("self.query", "self.key", "self.value", "output.dense")),
    "attention.output.LayerNorm",
    *_FEED_FORWARD,
)
_MPNET = attrgetter(*(f"attention.attn.{name}" for name in "qkvo"), "attention.LayerNorm", *_FEED_FORWARD)
_DISTILBERT = attrgetter(
    *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
# For each model type: where its layers are, and where each layer keeps its parts.
_FAMILY = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), ("encoder.layer", _BERT)),
    "mpnet": ("encoder.layer", _MPNET),
    "distilbert": ("transformer.layer", _DISTILBERT),
}


@torch.inference_mode()
def write_graph(
    backbone: PreTrainedModel, seen: Mapping[nn.Module, int8.Inputs] | None, *, first_token_only: bool
) -> WrittenGraph:
    """In int8 if `seen` has the layers' inputs. Raises `NotImplementedError` for a model of another shape."""
    layers = _layers(backbone)
    graph = Graph()
    # The tanh approximation is faster, and its error is lost in int8's own.
    gelu = "com.microsoft.FastGelu" if seen else "com.microsoft.BiasGelu"

    def multiply(rows: str, *parts: Any) -> str:
        weight = torch.cat([part.weight for part in parts])
        if not seen:
            return graph.add("MatMul", rows, weight.T)
        scales = int8.smoothing(seen[parts[0]].peaks, weight)
        rows = int8.add_rotation(graph, graph.add("Mul", rows, 1 / scales), len(scales))
        return int8.add_product(graph, rows, int8.rotated(weight * scales))

    def linear(rows: str, *parts: Any) -> str:
        return graph.add("Add", multiply(rows, *parts), torch.cat([part.bias for part in parts]))

    def add_and_norm(rows: str, skipped: str, norm: Any) -> str:
        total = graph.add("Add", rows, skipped)
        return graph.add("LayerNormalization", total, norm.weight, norm.bias, epsilon=norm.eps)

    states = graph.input("states", np.float32, [1, "tokens", backbone.config.hidden_size])
    lengths, starts = (graph.input(name, np.int64, ["items"]) for name in ("lengths", "starts"))
    bias = graph.constant(_position_bias(backbone)) if backbone.config.model_type == "mpnet" else None
    for layer in layers:
        projected = linear(states, layer.query, layer.key, layer.value)
        attended = _attend(graph, projected, lengths, backbone.config.num_attention_heads, bias)
        if first_token_only and layer is layers[-1]:
            attended, states = (graph.add("Gather", rows, starts, axis=1) for rows in (attended, states))
        states = add_and_norm(linear(attended, layer.merge), states, layer.attention_norm)
        wide = graph.add(gelu, multiply(states, layer.widen), layer.widen.bias)
        states = add_and_norm(linear(wide, layer.narrow), states, layer.output_norm)
    return graph.serialize(states)


def _layers(backbone: PreTrainedModel) -> list[_Layer]:
    config = backbone.config
    activation = getattr(config, "hidden_act", None) or getattr(config, "activation", None)
    stock = type(backbone).__module__.startswith("transformers.models.")
    if not stock or config.model_type not in _FAMILY or activation != "gelu":
        raise NotImplementedError(f"it is not a stock model with GELU of the types {', '.join(_FAMILY)}")
    place, parts = _FAMILY[config.model_type]
    return [_Layer(*parts(layer)) for layer in attrgetter(place)(backbone)]


def _position_bias(mpnet: Any) -> Tensor:
    """The bias for the longest text. It depends only on distance, so a shorter text takes a corner of it."""
    bias: Tensor = mpnet.encoder.compute_position_bias(torch.empty(1, mpnet.config.max_position_embeddings))
    return bias


def _attend(graph: Graph, projected: str, lengths: str, heads: int, bias: str | None) -> str:
    """Attention within each item: cut the row up, map a subgraph over the pieces, and join them."""

    def within(item: str) -> str:
        inputs = graph.add_with_outputs(3, "Split", item, axis=2, num_outputs=3)
        if bias is not None:
            length = graph.add("Shape", item, start=1, end=2)
            corner = graph.add("Slice", bias, [0, 0], graph.add("Concat", length, length, axis=0), [2, 3])
            inputs += ["", "", corner]
        return graph.add("com.microsoft.MultiHeadAttention", *inputs, num_heads=heads)

    items = graph.add("SplitToSequence", projected, lengths, axis=1)
    attended = graph.add("SequenceMap", items, body=graph.subgraph(within))
    return graph.add("ConcatFromSequence", attended, axis=1)
