"""The GPU's backend on a CPU, with stand-ins for FlashAttention and for graphs."""

import torch

from busload.workers.engines.generation import rungs
from busload.workers.engines.ops.cuda import attention, graphs
from busload.workers.engines.ops.cuda.backend import CudaOps
from tests.support.recording import CpuRecorder


def varlen_as_documented(query, key, value, query_bounds, key_bounds, largest, longest, **options):
    """What torch says of `varlen_attn`, and its known bug, for a machine without CUDA."""
    table, lengths, (left, right) = options.get("block_table"), key_bounds.diff(), options["window_size"]
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert largest == query_bounds.diff().max()
    assert lengths.max() <= longest
    if table is None:
        contexts = zip(key.split(lengths.tolist()), value.split(lengths.tolist()), strict=True)
    else:
        assert table.dtype == options["seqused_k"].dtype == torch.int32
        assert torch.equal(options["seqused_k"], lengths)
        assert longest <= table.shape[1] * key.shape[1]
        assert key.shape[1] % 256 == 0
        contexts = [
            [states[pages[: -(-length // key.shape[1])]].flatten(0, 1)[:length] for states in (key, value)]
            for pages, length in zip(table, lengths, strict=True)
        ]
    left, right = (longest if side < 0 else side for side in (left, right))
    outputs = []
    for rows, (keys, values) in zip(query.split(query_bounds.diff().tolist()), contexts, strict=True):
        behind = torch.arange(len(keys) - len(rows), len(keys))[:, None] - torch.arange(len(keys))
        output = torch.nn.functional.scaled_dot_product_attention(
            *(states.transpose(0, 1) for states in (rows, keys, values)),
            attn_mask=(behind >= -right) & (behind <= left),
            scale=options["scale"],
            enable_gqa=options["enable_gqa"],
        )
        outputs.append(output.transpose(0, 1))
    may_split = table is not None and options.get("num_splits") != 1
    if may_split and len(outputs) > 1 and largest == 1 and longest > 128:
        outputs = [outputs[-1], *map(torch.zeros_like, outputs[1:])]  # split-KV's bug: all land on the first
    return torch.cat(outputs)


def use_stand_ins(monkeypatch, kernel=varlen_as_documented, recorder=CpuRecorder):
    monkeypatch.setattr(attention, "varlen_attn", kernel)
    monkeypatch.setattr(graphs, "CudaRecorder", recorder)


def as_on_a_gpu(monkeypatch, kernel=varlen_as_documented, recorder=CpuRecorder, *, flash=True):
    """Generation's paged rungs take the GPU's backend, in float32."""

    def open_ops(device, dtype, cores, graphs=True):
        return CudaOps(device, dtype, flash=flash, graphs=graphs)

    use_stand_ins(monkeypatch, kernel, recorder)
    monkeypatch.setattr(rungs, "open_ops", open_ops)
