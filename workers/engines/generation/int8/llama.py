"""The Llama family's forward pass as an ONNX graph with int8 products: one call for a whole step."""

from collections.abc import Callable
from typing import Any, NamedTuple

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
    add_short_rounding,
    observing,
    rotated,
    smoothing,
)
from busload.workers.engines.hardware.onnx_graph import Graph, InPlaceSession, open_session

_BLOCK = 32  # channels that are rotated together


class Int8Llama(nn.Module):
    """A decoder that runs the graph. Making one takes the stock model apart."""

    def __init__(self, checkpoint: ModelCheckpoint, model: Any, threads: int) -> None:
        super().__init__()
        with observing(model) as seen:
            for sentence in SENTENCES:
                model(torch.tensor([checkpoint.encode(sentence)]), use_cache=False)
        stock, config = model.model, model.config
        self.embed = stock.embed_tokens
        shape = (config.num_key_value_heads, stock.layers[0].self_attn.head_dim)
        self.layers = [LayerShape(shape, shape)] * len(stock.layers)
        self._heads = config.num_attention_heads
        self._windows = set(layer_windows(config))
        writer = _Writer(model, seen, checkpoint.context)
        seen.clear()
        logits = writer.logits(model)
        self._caches = writer.attention.caches
        self._session = open_session(writer.graph.serialize(logits, *self._caches.values()), threads)
        self._bound: tuple[KVCache, InPlaceSession] | None = None

    def forward(self, tokens: Tensor, positions: Tensor, wanted: Tensor, attend: OnnxAttention) -> Tensor:
        if self._bound is None or self._bound[0] is not attend.cache:
            self._bound = attend.cache, over_cache(self._session, self._caches, attend.cache)
        given = {"hidden": self.embed(tokens[None]), "positions": positions[None], "wanted": wanted}
        inputs = {name: tensor.numpy() for name, tensor in given.items()}
        return torch.from_numpy(self._bound[1].run(inputs | attend.inputs(self._heads, self._windows))[0])


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class _Writer:
    """Writes the graph. Smoothing costs nothing: it is folded into the norm or the layer before."""

    def __init__(self, model: Any, seen: dict[nn.Module, Inputs], context: int) -> None:
        self.graph = graph = Graph()
        self.attention = AttentionWriter(graph, model.model.layers[0].self_attn.num_key_value_groups)
        # By id, so that each layer is freed once it is written.
        self._seen_peaks = {id(layer): inputs.peaks for layer, inputs in seen.items()}
        self._hidden = graph.input("hidden", np.float32, [1, "tokens", model.config.hidden_size])
        tables = model.model.rotary_emb(torch.zeros(()), torch.arange(context)[None])
        # Given the tables themselves, RotaryEmbedding would refuse a step with more tokens than the context.
        positions = graph.input("positions", np.int64, [1, "tokens"])
        self._turn = [graph.add("Gather", table[0].chunk(2, -1)[0], positions) for table in tables]
        self._wanted = graph.input("wanted", np.int64, ["wanted"])

    def logits(self, model: Any) -> str:
        graph, hidden, layers = self.graph, self._hidden, model.model.layers
        for window in layer_windows(model.config):
            layer = layers.pop(0)
            mixed, out = self._attend(hidden, layer, window)
            if not layers:  # it has stored its keys and values; the rest of it matters only to the logits
                hidden, mixed = (graph.add("Gather", rows, self._wanted, axis=1) for rows in (hidden, mixed))
            (attended,) = self._products(mixed, out)
            hidden = graph.add("Add", hidden, attended)
            hidden = graph.add("Add", hidden, self._feed_forward(hidden, layer))
        head = model.lm_head
        return self._normed_products(hidden, model.model.norm, self._peaks(head), head)[0]

    def _attend(self, hidden: str, layer: Any, window: int | None) -> tuple[str, _Linear]:
        """The heads' outputs, and the layer that they go through."""
        graph, attention = self.graph, layer.self_attn
        query, key, size = attention.q_proj, attention.k_proj, attention.head_dim
        heads, key_heads = query.out_features // size, key.out_features // size
        value, out = self._value_and_out(attention, key_heads)
        joined = _joined(query, key, value)
        (projected,) = self._normed_products(hidden, layer.input_layernorm, self._peaks(query), joined)
        sizes = [heads * size, key_heads * size, key_heads * size]
        queries, keys, values = graph.add_with_outputs(3, "Split", projected, sizes, axis=2)
        queries = self._turned(queries, heads, getattr(attention, "q_norm", None))
        keys = self._turned(keys, key_heads, getattr(attention, "k_norm", None))
        scoring = Scoring(attention.scaling, window)
        mixed = self.attention.add(queries, keys, values, (key_heads, size), scoring)
        return graph.add("Reshape", mixed, [1, -1, heads * size]), out

    def _value_and_out(self, attention: Any, key_heads: int) -> tuple[_Linear, _Linear]:
        """Attention only averages values, so they can be smoothed and rotated before it, for the way out."""
        out, size = attention.o_proj, attention.head_dim
        block = size & -size  # the largest power of two that divides a head
        groups = (key_heads, -1, size)  # the heads that share a value must share its scale
        grouped = out.weight.unflatten(1, groups)
        peaks = self._peaks(out).view(groups).amax(dim=1).flatten()
        scale = smoothing(peaks, grouped.transpose(1, 2).reshape(-1, key_heads * size))
        value = _with_outputs(attention.v_proj, lambda outputs: rotated(outputs / scale, block))
        return value, _Linear(rotated((grouped * scale.view(groups)).flatten(1), block), out.bias)

    def _turned(self, rows: str, heads: int, norm: Any) -> str:
        """After the rotary embedding. Qwen3 first normalises each head."""
        graph = self.graph
        if norm is not None:
            each = graph.add("Reshape", rows, [1, -1, heads, len(norm.weight)])
            rows = graph.add("Reshape", self._normed(each, norm, norm.weight), [0, 0, -1])
        return graph.add("RotaryEmbedding", rows, *self._turn, num_heads=heads)

    def _feed_forward(self, hidden: str, layer: Any) -> str:
        graph, norm = self.graph, layer.post_attention_layernorm
        gate, up, down = layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj
        scale = smoothing(self._peaks(down), down.weight)
        smoothed = _with_outputs(up, lambda outputs: outputs / scale)
        gates, ups = self._normed_products(hidden, norm, self._peaks(up), gate, smoothed)
        gated = graph.add("Mul", graph.add("com.microsoft.QuickGelu", gates, alpha=1.0), ups)  # that is, SiLU
        return self._rotated_products(gated, scale, down)[0]

    def _normed_products(self, rows: str, norm: Any, peaks: Tensor, *layers: _Linear) -> list[str]:
        scale = smoothing(peaks, torch.stack([layer.weight.abs().amax(dim=0) for layer in layers]))
        return self._rotated_products(self._normed(rows, norm, norm.weight / scale), scale, *layers)

    def _rotated_products(self, rows: str, scale: Tensor, *layers: _Linear) -> list[str]:
        """The rows have been divided by `scale`."""
        turned = (_Linear(rotated(layer.weight * scale, _BLOCK), layer.bias) for layer in layers)
        return self._products(add_rotation(self.graph, rows, len(scale), _BLOCK), *turned)

    def _products(self, rows: str, *layers: _Linear) -> list[str]:
        rounded = add_short_rounding(self.graph, rows)
        return [add_product(self.graph, rounded, layer.weight, layer.bias) for layer in layers]

    def _normed(self, rows: str, norm: Any, gain: Tensor) -> str:
        return self.graph.add("RMSNormalization", rows, gain, epsilon=norm.variance_epsilon)

    def _peaks(self, layer: nn.Module) -> Tensor:
        return self._seen_peaks[id(layer)]


def _joined(*layers: _Linear) -> _Linear:
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return _Linear(torch.cat([layer.weight for layer in layers]), torch.cat(biases) if biases else None)


def _with_outputs(layer: nn.Linear, change: Callable[[Tensor], Tensor]) -> _Linear:
    """The layer, followed by a linear `change` to the last dimension."""
    return _Linear(change(layer.weight.T).T, None if layer.bias is None else change(layer.bias))
