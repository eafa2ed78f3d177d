"""The Llama family's forward pass as an ONNX graph with int8 products: one call for a whole step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from busload.workers.engines.generation.attention.cache import KVCache, LayerShape
from busload.workers.engines.generation.attention.gather import Scoring
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.int8.attention import AttentionWriter, OnnxAttention, over_cache
from busload.workers.engines.generation.paged.decoder import layer_windows
from busload.workers.engines.hardware.int8 import (
    SENTENCES,
    Inputs,
    add_product,
    add_rotation,
    observing,
    rotated,
    smoothing,
)
from busload.workers.engines.hardware.onnx_graph import Graph, InPlaceSession, open_session

_BLOCK = 32  # channels that are rotated together


class Int8Llama(nn.Module):
    """Takes the model apart as it goes."""

    def __init__(self, checkpoint: ModelCheckpoint, model: Any, threads: int) -> None:
        super().__init__()
        with observing(model) as seen:
            for sentence in SENTENCES:
                model(torch.tensor([checkpoint.encode(sentence)]), use_cache=False)
        stock, config = model.model, model.config
        self.embed, self.rotary = stock.embed_tokens, stock.rotary_emb
        shape = (config.num_key_value_heads, stock.layers[0].self_attn.head_dim)
        self.layers = [LayerShape(shape, shape)] * len(stock.layers)
        self._heads = config.num_attention_heads
        self._windows = set(layer_windows(config))
        writer = _Writer(dict(seen), config.hidden_size)
        seen.clear()
        logits = writer.model(model)
        self._caches = writer.attention.caches
        self._session = open_session(writer.graph.serialize(logits, *self._caches.values()), threads)
        self._bound: tuple[KVCache, InPlaceSession] | None = None

    def forward(self, tokens: Tensor, positions: Tensor, wanted: Tensor, attend: OnnxAttention) -> Tensor:
        if self._bound is None or self._bound[0] is not attend.cache:
            self._bound = attend.cache, over_cache(self._session, self._caches, attend.cache)
        hidden = self.embed(tokens[None])
        cos, sin = (part.chunk(2, -1)[0].contiguous() for part in self.rotary(hidden, positions[None]))
        given = {"hidden": hidden, "cos": cos, "sin": sin, "wanted": wanted}
        inputs = {name: tensor.numpy() for name, tensor in given.items()}
        return torch.from_numpy(self._bound[1].run(inputs | attend.inputs(self._heads, self._windows))[0])


class _Writer:
    """Smoothing costs nothing: it is folded into the norm, or into the layer, that comes before."""

    def __init__(self, seen: dict[nn.Module, Inputs], width: int) -> None:
        self.graph = graph = Graph()
        self.attention = AttentionWriter(graph)
        self._seen = seen
        self._hidden = graph.input("hidden", np.float32, [1, "tokens", width])
        self._turn = [graph.input(name, np.float32, [1, "tokens", "pairs"]) for name in ("cos", "sin")]
        self._wanted = graph.input("wanted", np.int64, ["wanted"])

    def model(self, model: Any) -> str:
        graph, hidden, layers = self.graph, self._hidden, model.model.layers
        for window in layer_windows(model.config):
            layer = layers.pop(0)
            mixed, out = self._attend(hidden, layer, window)
            if not layers:  # it has stored its keys and values; the rest of it matters only to the logits
                hidden, mixed = (graph.add("Gather", rows, self._wanted, axis=1) for rows in (hidden, mixed))
            hidden = graph.add("Add", hidden, add_product(graph, mixed, out, layer.self_attn.o_proj.bias))
            hidden = graph.add("Add", hidden, self._feed_forward(hidden, layer))
            for part in layer.modules():
                self._seen.pop(part, None)
        head = model.lm_head
        return self._normed_product(hidden, model.model.norm, self._peaks(head), head.weight, head.bias)

    def _attend(self, hidden: str, layer: Any, window: int | None) -> tuple[str, Tensor]:
        """The heads' outputs, and the weight that they go through."""
        graph, attention = self.graph, layer.self_attn
        size, out = attention.head_dim, attention.o_proj
        # Attention only averages values, so they can be smoothed and rotated for `out` before it.
        groups = (-1, attention.num_key_value_groups, size)
        peaks = (self._peaks(out), out.weight.abs().amax(dim=0))
        input_peaks, weight_peaks = (each.view(groups).amax(dim=1).flatten() for each in peaks)
        scale = smoothing(input_peaks, weight_peaks[None])
        block = size & -size
        query, key, value = (_with_bias(p) for p in (attention.q_proj, attention.k_proj, attention.v_proj))
        value = rotated(value.T / scale, block).T
        shared_scale = scale.view(-1, 1, size).expand(groups).flatten()
        joined = _split_bias(torch.cat([query, key, value]))
        projected = self._normed_product(
            hidden, layer.input_layernorm, self._peaks(attention.q_proj), *joined
        )
        sizes = [len(query), len(key), len(value)]
        queries, keys, values = graph.add_with_outputs(3, "Split", projected, sizes, axis=2)
        queries = self._turned(queries, len(query) // size, getattr(attention, "q_norm", None))
        keys = self._turned(keys, len(key) // size, getattr(attention, "k_norm", None))
        mixed = self.attention.add(
            queries, keys, values, (len(key) // size, size), Scoring(attention.scaling, window)
        )
        return graph.add("Reshape", mixed, [1, -1, len(query)]), rotated(out.weight * shared_scale, block)

    def _turned(self, rows: str, heads: int, norm: Any) -> str:
        """After the rotary embedding. Qwen3 first normalises each head."""
        graph = self.graph
        if norm is not None:
            each = graph.add("Reshape", rows, [1, -1, heads, len(norm.weight)])
            rows = graph.add("Reshape", self._normed(each, norm, norm.weight), [0, 0, -1])
        return graph.add("RotaryEmbedding", rows, *self._turn, num_heads=heads)

    def _feed_forward(self, hidden: str, layer: Any) -> str:
        graph, mlp = self.graph, layer.mlp
        down = mlp.down_proj
        scale = smoothing(self._peaks(down), down.weight)
        joined = _split_bias(torch.cat([_with_bias(mlp.gate_proj), _with_bias(mlp.up_proj) / scale[:, None]]))
        wide = self._normed_product(hidden, layer.post_attention_layernorm, self._peaks(mlp.up_proj), *joined)
        gate, up = graph.add_with_outputs(2, "Split", wide, axis=2, num_outputs=2)
        gated = graph.add("Mul", graph.add("com.microsoft.QuickGelu", gate, alpha=1.0), up)  # that is, SiLU
        rows = add_rotation(graph, gated, down.in_features, _BLOCK)
        return add_product(graph, rows, rotated(down.weight * scale, _BLOCK), down.bias)

    def _normed_product(
        self, rows: str, norm: Any, peaks: Tensor, weight: Tensor, bias: Tensor | None
    ) -> str:
        scale = smoothing(peaks, weight)
        rows = add_rotation(self.graph, self._normed(rows, norm, norm.weight / scale), len(scale), _BLOCK)
        return add_product(self.graph, rows, rotated(weight * scale, _BLOCK), bias)

    def _normed(self, rows: str, norm: Any, gain: Tensor) -> str:
        return self.graph.add("RMSNormalization", rows, gain, epsilon=norm.variance_epsilon)

    def _peaks(self, layer: nn.Module) -> Tensor:
        return self._seen[layer].peaks


def _with_bias(layer: nn.Linear) -> Tensor:
    """The weight with the bias as a last column, so that what is done to its outputs is done to both."""
    bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias
    return torch.column_stack([layer.weight, bias])


def _split_bias(joined: Tensor) -> tuple[Tensor, Tensor | None]:
    return joined[:, :-1], joined[:, -1] if joined[:, -1].any() else None
