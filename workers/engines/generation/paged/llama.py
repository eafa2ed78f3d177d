"""The Llama family's forward pass in about a third of the calls, made from a stock model's own parts.

At 16 tokens a step the small operators between the matrix products cost as much as attention does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from busload.workers.engines.generation.adapters.stacked import Place, are_applied
from busload.workers.engines.generation.attention.gather import Scoring
from busload.workers.engines.generation.paged.decoder import Attend, layer_windows

_FAMILY = {f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3")}


def is_llama(model: Any) -> bool:
    """Remote code may reuse these names, and a quantised layer has no plain weight to join."""
    return (
        type(model).__name__ in _FAMILY
        and type(model).__module__.startswith("transformers.models.")
        and model.config.hidden_act == "silu"
        # A Llama converted from another model may state a window that its own forward pass ignores.
        and not (model.config.model_type == "llama" and any(layer_windows(model.config)))
        and all(type(layer) is nn.Linear for name, layer in model.named_modules() if name.endswith("_proj"))
    )


class FusedLlama(nn.Module):
    """Takes the model apart as it goes, so that the weights are never held twice."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        stock = model.model
        self.embed, self.rotary, self.norm = stock.embed_tokens, stock.rotary_emb, _norm(stock.norm)
        layers = [_FusedLayer(stock.layers.pop(0), window) for window in layer_windows(model.config)]
        self.layers = nn.ModuleList(layers)
        self.scorings = list(dict.fromkeys(layer.scoring for layer in layers))  # each kind once
        self.heads: int = model.config.num_attention_heads
        self.head = model.lm_head
        del model.lm_head

    def forward(self, tokens: Tensor, positions: Tensor, wanted: Tensor, attend: Attend) -> Tensor:
        return self.logits(*self.embedded(tokens, positions), wanted, attend)

    def embedded(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens' rows, and the complex numbers that rotate their queries and keys."""
        hidden = self.embed(tokens)
        cos, sin = (part[0, :, None].float().chunk(2, -1)[0] for part in self.rotary(hidden, positions[None]))
        return hidden, torch.complex(cos, sin)

    def logits(self, hidden: Tensor, turn: Tensor, wanted: Tensor, attend: Attend) -> Tensor:
        *layers, last = self.layers
        for layer in layers:
            hidden = layer(hidden, turn, attend)
        logits: Tensor = self.head(self.norm(last(hidden, turn, attend, wanted)))
        return logits

    def place_of(self, layer: str) -> Place:
        """Where a linear layer went, by a name such as "model.layers.3.mlp.up_proj"."""
        if layer == "lm_head":
            return Place(self.head, only_wanted=True)
        _, _, number, _, name = layer.split(".")
        fused = cast(_FusedLayer, self.layers[int(number)])
        return fused.place_of(name, is_last=fused is self.layers[-1])


class _FusedLayer(nn.Module):
    def __init__(self, stock: Any, window: int | None) -> None:
        super().__init__()
        attention, mlp = stock.self_attn, stock.mlp
        self.scoring = Scoring(attention.scaling, window)
        self.size = size = attention.head_dim
        self.heads = [
            part.out_features // size for part in (attention.q_proj, attention.k_proj, attention.v_proj)
        ]
        self.qkv = _joined(_paired(attention.q_proj, size), _paired(attention.k_proj, size), attention.v_proj)
        self.out = attention.o_proj
        self.gate_up = _joined(mlp.gate_proj, mlp.up_proj)
        self.down = mlp.down_proj
        self.inner = mlp.gate_proj.out_features
        self.norms = _norm(stock.input_layernorm), _norm(stock.post_attention_layernorm)
        self.head_norm = partial(
            torch.rms_norm, normalized_shape=[size], eps=stock.input_layernorm.variance_epsilon
        )
        self.head_gains = _head_gains(attention, self.heads) if hasattr(attention, "q_norm") else None

    def forward(self, hidden: Tensor, turn: Tensor, attend: Attend, wanted: Tensor | None = None) -> Tensor:
        heads = self.qkv(self.norms[0](hidden)).view(-1, sum(self.heads), self.size)
        turned = heads.narrow(1, 0, self.heads[0] + self.heads[1])  # the queries and the keys
        # The gains are float32, so their product also widens the heads for the rotation.
        wide = turned.float() if self.head_gains is None else self.head_norm(turned) * self.head_gains
        _rotate(wide, turn)
        if wide is not turned:
            turned.copy_(wide)
        query, key, value = heads.split_with_sizes(self.heads, 1)
        mixed = attend(query, key, value, self.scoring).flatten(1)
        if wanted is not None:
            # The last layer has stored its keys and values; the rest of it matters only to the logits.
            hidden, mixed = hidden[wanted], mixed[wanted]
        hidden = _plus_product(hidden, self.out, mixed)
        gate, up = self.gate_up(self.norms[1](hidden)).split_with_sizes((self.inner, self.inner), 1)
        return _plus_product(hidden, self.down, nn.functional.silu(gate).mul_(up))

    def place_of(self, name: str, is_last: bool) -> Place:
        queries, keys, _ = (heads * self.size for heads in self.heads)
        in_pairs = partial(_in_pairs, size=self.size)
        return {
            "q_proj": Place(self.qkv, slice(queries), in_pairs),
            "k_proj": Place(self.qkv, slice(queries, queries + keys), in_pairs),
            "v_proj": Place(self.qkv, slice(queries + keys, None)),
            "o_proj": Place(self.out, only_wanted=is_last),
            "gate_proj": Place(self.gate_up, slice(self.inner), only_wanted=is_last),
            "up_proj": Place(self.gate_up, slice(self.inner, None), only_wanted=is_last),
            "down_proj": Place(self.down, only_wanted=is_last),
        }[name]


def _norm(stock: Any) -> Callable[[Tensor], Tensor]:
    """An RMS norm, in few operators."""
    gain, epsilon = stock.weight.detach(), stock.variance_epsilon
    if not gain.is_cpu or gain.dtype != torch.float32:
        return partial(torch.rms_norm, normalized_shape=gain.shape, weight=gain, eps=epsilon)
    # On a CPU, torch's own is a dozen. A row's length is its RMS times the root of its size.
    gain, floor = gain * len(gain) ** 0.5, torch.tensor(epsilon * len(gain)).sqrt()
    return lambda rows: rows.mul(gain).div_(torch.linalg.vector_norm(rows, 2, -1, True).hypot_(floor))


def _plus_product(hidden: Tensor, layer: nn.Module, rows: Tensor) -> Tensor:
    """`hidden + layer(rows)`, which may overwrite `hidden`. On a GPU the matrix product does the sum too."""
    if not hidden.is_cpu and type(layer) is nn.Linear and layer.bias is None and not are_applied():
        return hidden.addmm_(rows, layer.weight.T)
    total: Tensor = layer(rows).add_(hidden)
    return total


def _rotate(heads: Tensor, turn: Tensor) -> None:
    """Rotary embedding of float32 heads in place, as one complex product."""
    torch.view_as_complex(heads.view(-1, heads.shape[1], turn.shape[2], 2)).mul_(turn)


def _head_gains(attention: Any, heads: list[int]) -> Tensor:
    """Qwen3 normalises each query and key. These are the gains for all of them, a row for each head."""
    gains = (attention.q_norm.weight.expand(heads[0], -1), attention.k_norm.weight.expand(heads[1], -1))
    return _in_pairs(torch.cat(gains).flatten(), attention.head_dim).view(-1, attention.head_dim).float()


def _paired(layer: nn.Linear, size: int) -> nn.Linear:
    for parameter in layer.parameters():
        parameter.data = _in_pairs(parameter.data, size)
    return layer


def _in_pairs(outputs: Tensor, size: int) -> Tensor:
    """Put each head's outputs that rotate together side by side. Scores do not depend on their order."""
    return torch.unflatten(outputs, 0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


def _joined(*layers: nn.Linear) -> nn.Linear:
    outputs = sum(layer.out_features for layer in layers)
    joined = nn.Linear(layers[0].in_features, outputs, bias=layers[0].bias is not None, device="meta")
    for name, _ in list(joined.named_parameters()):
        whole = torch.cat([layer.get_parameter(name) for layer in layers])
        setattr(joined, name, nn.Parameter(whole, requires_grad=False))
    return joined
