"""Steps of real models' shapes on the meta device, for a backend's kernels to be compiled for.

Each entry takes an `Ops`, and gives a function that runs a step whose sequences have the given sizes.
"""

from functools import partial

import numpy as np
import torch
import transformers

from busload.workers.engines.models.bert import Bert
from busload.workers.engines.models.layers import LayerMaker
from busload.workers.engines.models.llama import Llama
from busload.workers.engines.models.t5 import T5
from busload.workers.engines.ops import sampling
from busload.workers.engines.ops.interface import AttentionSpec, LinearSpec, LowRank, NormSpec, Segment

META = torch.device("meta")
_CONTEXT = 8192


def _llama(kind, width, inner, heads, kv_heads, size, vocabulary, ops, *, layers=2, ranks=()):
    sizes = {"hidden_size": width, "intermediate_size": inner, "head_dim": size, "vocab_size": vocabulary}
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": layers}
    model = _stock(transformers.AutoModelForCausalLM, kind, ops, **sizes, **counts)
    llama = Llama(LayerMaker(ops, model, [_adapter(model, rank) for rank in ranks]), model, _CONTEXT)
    forward, cache = ops.capture(ops.record(llama)), ops.cache(llama.attention_specs, 1)

    def step(sizes):
        rows, wanted = _numbers(sum(sizes)), _numbers(len(sizes))
        adapters = (rows, wanted) if ranks else (None, None)
        forward(rows, ops.plan(_continued(sizes), cache), wanted, *adapters)

    return step


def _bert(kind, width, heads, ops, *, layers=2):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads}
    model = _stock(transformers.AutoModel, kind, ops, **sizes, num_hidden_layers=layers)
    forward = ops.capture(ops.record(Bert(LayerMaker(ops, model), model)))
    return lambda sizes: forward(*[_numbers(sum(sizes))] * 3, ops.plan(_whole(sizes)), _numbers(len(sizes)))


def _flan_t5(ops):
    sizes = {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 1}
    model = _stock(transformers.AutoModelForSeq2SeqLM, "t5", ops, **sizes, feed_forward_proj="gated-gelu")
    t5 = T5(LayerMaker(ops, model), model)
    encode, decode = (ops.capture(ops.record(half)) for half in (t5.encode, t5.decode))
    cache = ops.cache(t5.attention_specs, 1)

    def step(sizes):
        rows, answers = _numbers(sum(sizes)), ops.plan(_continued(sizes), cache)
        encode(rows, ops.plan(_whole(sizes)), ops.plan(_whole(sizes), cache))
        decode(rows, answers, answers, _numbers(len(sizes)))

    return step


def _attention(heads, kv_heads, size, ops, *, has_sinks=False, **options):
    """All that the backend does for a model that runs on transformers' own layers."""
    sinks = _tensor(ops, heads) if has_sinks else None
    spec = AttentionSpec(heads, kv_heads, size, size, size**-0.5, sinks=sinks, **options)
    layer, cache = ops.attention(spec), ops.cache([spec], 1)

    def forward(tokens, plan):
        return layer.attend(layer.store(_tensor(ops, len(tokens), sum(spec.widths)), plan), plan)

    captured = ops.capture(ops.record(forward))
    return lambda sizes: captured(_numbers(sum(sizes)), ops.plan(_continued(sizes), cache))


def _extremes(ops):
    """The narrowest and widest norms, and an adapter of a layer whose rows are not aligned."""
    table = _tensor(ops, 1, 1000)
    norms = [
        ops.norm(NormSpec(_tensor(ops, width), 1e-5, _tensor(ops, width) if centred else None, centred))
        for width in (32, 16_384)
        for centred in (False, True)
    ]
    adapters = [LowRank(_tensor(ops, 5, 1000), _tensor(ops, 5, 50_257))]
    head = ops.linear(LinearSpec(_tensor(ops, 50_257, 1000), activation="relu", adapters=adapters))

    def forward(ids):
        for norm, width in zip(norms, (32, 32, 16_384, 16_384), strict=True):
            embed = ops.embedding(_tensor(ops, 1, width))
            norm(embed(ids, residual=embed(ids)))
        return head(ops.embedding(table)(ids), ids)

    captured = ops.capture(ops.record(forward))
    return lambda sizes: captured(_numbers(sum(sizes)))


def _sampler(vocabulary, ops):
    def step(sizes):
        count, masks = len(sizes), np.zeros((len(sizes) - 1, -(-vocabulary // 8)), np.uint8)
        table = torch.empty(count, max(sizes), len(sampling.ENTRY), dtype=torch.long, device=META)
        batch = sampling.Batch(np.zeros(count, sampling.ROW), masks, table)
        ops.choose(torch.empty(count, vocabulary, device=META), batch)

    return step


_qwen3 = partial(_llama, "qwen3", 2560, 9728, 32, 8, 128, 151_936)
SHAPES = {
    "Qwen3-4B": _qwen3,
    "Qwen3-4B with adapters": partial(_qwen3, ranks=(1, 16, 128)),
    "Qwen2.5-7B": partial(_llama, "qwen2", 3584, 18_944, 28, 4, 128, 152_064),
    "Llama-3.2-1B": partial(_llama, "llama", 2048, 8192, 32, 8, 64, 128_256),
    "Gemma-2-9B": partial(_attention, 16, 8, 256, cap=50.0, window=4096),
    "Phi-3-mini": partial(_attention, 32, 32, 96, window=2047),
    "Phi-2": partial(_attention, 32, 32, 80),
    "gpt-oss-20b": partial(_attention, 64, 8, 64, window=128, has_sinks=True),
    "StarCoder": partial(_attention, 48, 1, 128),
    "flan-t5-base": _flan_t5,
    "bge-large": partial(_bert, "bert", 1024, 16),
    "all-mpnet-base": partial(_bert, "mpnet", 768, 12),
    "all-MiniLM": partial(_bert, "bert", 384, 12),
    "extreme widths": _extremes,
    "Qwen's sampler": partial(_sampler, 151_936),
    "Gemma's sampler": partial(_sampler, 262_144),
}


def _stock(auto, kind, ops, **fields):
    with META:
        model = auto.from_config(transformers.AutoConfig.for_model(kind, **fields), dtype=ops.dtype)
    return model.eval().requires_grad_(False)


def _adapter(model, rank):
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    return {
        name: LowRank(*(layer.weight.new_empty(rank, width) for width in layer.weight.T.shape))
        for name, layer in layers.items()
    }


def _tensor(ops, *shape):
    return torch.empty(shape, dtype=ops.dtype, device=META)


def _numbers(count):
    return np.zeros(count, np.int64)


def _whole(sizes, before=0):
    blocks = range(_CONTEXT // 16)
    return [Segment(range(before, before + size), range(before + size), blocks) for size in sizes]


def _continued(sizes):
    return _whole(sizes, before=3000)
