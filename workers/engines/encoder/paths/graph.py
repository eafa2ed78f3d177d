"""Write a BERT-family model's layers as an ONNX graph over a packed row, in float32 or int8.

The graph takes `states` (1, tokens, width) from the embedding layer, and where each item `starts` and `ends`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from busload.workers.engines.encoder.paths.products import Int8Products, Linear, Products
from busload.workers.engines.hardware.int8 import SENTENCES, observing
from busload.workers.engines.hardware.onnx_graph import Graph, WrittenGraph

# Runs the stock model on some texts, with no padding. int8 is fitted to what its layers are then given.
Rehearse = Callable[[Sequence[str]], object]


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
# The standard attention is faster on short texts, but it holds all of a text's scores at once.
_MOST_UNTILED = 1024


@torch.inference_mode()
def write_graph(
    backbone: PreTrainedModel, rehearse: Rehearse | None, *, first_token_only: bool
) -> WrittenGraph:
    """In int8 if `rehearse` is given. Raises `NotImplementedError` for a model of another shape."""
    layers = _layers(backbone)
    with observing(backbone) as seen:
        if rehearse:
            rehearse(SENTENCES)
    graph = Graph()
    products = Int8Products(graph) if rehearse else Products(graph)

    def linear(part: Any) -> Linear:
        return Linear(part.weight, part.bias, seen[part].samples if rehearse else part.weight[:0])

    def add_and_norm(rows: str, skipped: str, norm: Any) -> str:
        total = graph.add("Add", rows, skipped)
        return graph.add("LayerNormalization", total, norm.weight, norm.bias, epsilon=norm.eps)

    project = getattr(backbone, "embeddings_project", None)  # a small ELECTRA has narrow embeddings
    width = project.in_features if project else backbone.config.hidden_size
    states = graph.input("states", np.float32, [1, "tokens", width])
    if project:
        (states,) = Products(graph).after_norm(states, linear(project))
    starts, ends = (graph.input(name, np.int64, ["items"]) for name in ("starts", "ends"))
    attention = _Attention(graph, backbone, starts, ends)
    for layer in layers:
        # A key's bias adds the same to all of a query's scores, which softmax ignores.
        key = linear(layer.key)._replace(bias=None)
        value, merge = products.folded(linear(layer.value), linear(layer.merge), attention.heads)
        attended = attention.add(*products.after_norm(states, linear(layer.query), key, value))
        if first_token_only and layer is layers[-1]:
            attended, states = (graph.add("Gather", rows, starts, axis=1) for rows in (attended, states))
        states = add_and_norm(products.after_attention(attended, merge), states, layer.attention_norm)
        (wide,) = products.after_norm(states, linear(layer.widen)._replace(bias=None))
        narrow = products.after_gelu(wide, layer.widen.bias, linear(layer.narrow))
        states = add_and_norm(narrow, states, layer.output_norm)
    return graph.serialize(states)


def _layers(backbone: PreTrainedModel) -> list[_Layer]:
    config = backbone.config
    activation = getattr(config, "hidden_act", None) or getattr(config, "activation", None)
    stock = type(backbone).__module__.startswith("transformers.models.")
    if not stock or config.model_type not in _FAMILY or activation != "gelu":
        raise NotImplementedError(f"it is not a stock model with GELU of the types {', '.join(_FAMILY)}")
    if hasattr(backbone, "peft_config"):
        raise NotImplementedError("it is an adapter, which has not been merged into its base")
    place, parts = _FAMILY[config.model_type]
    return [_Layer(*parts(layer)) for layer in attrgetter(place)(backbone)]


def _position_bias(mpnet: Any) -> Tensor:
    """The bias for the longest text. It depends only on distance, so a shorter text takes a corner of it."""
    bias: Tensor = mpnet.encoder.compute_position_bias(torch.empty(1, mpnet.config.max_position_embeddings))
    return bias


class _Attention:
    """Attention within each item: a subgraph is mapped over the items' bounds, and its results are joined."""

    def __init__(self, graph: Graph, backbone: PreTrainedModel, starts: str, ends: str) -> None:
        config = backbone.config
        self.heads: int = config.num_attention_heads
        self._graph = graph
        self._bounds = [graph.add("SplitToSequence", bounds) for bounds in (starts, ends)]
        self._bias = graph.constant(_position_bias(backbone)) if config.model_type == "mpnet" else None
        self._in_tiles = config.max_position_embeddings > _MOST_UNTILED and not self._bias

    def add(self, *projections: str) -> str:
        """From the whole row's queries, keys and values."""
        body = self._graph.subgraph(partial(self._within, projections), (np.int64, np.int64))
        return self._graph.add(
            "ConcatFromSequence", self._graph.add("SequenceMap", *self._bounds, body=body), axis=1
        )

    def _within(self, projections: Sequence[str], start: str, end: str) -> str:
        graph = self._graph
        inputs = [graph.add("Slice", rows, start, end, [1]) for rows in projections]
        if self._in_tiles:
            return graph.add("com.microsoft.MultiHeadAttention", *inputs, num_heads=self.heads)
        if self._bias:
            length = graph.add("Sub", end, start)
            inputs.append(
                graph.add("Slice", self._bias, [0, 0], graph.add("Concat", length, length, axis=0), [2, 3])
            )
        return graph.add("Attention", *inputs, q_num_heads=self.heads, kv_num_heads=self.heads)
