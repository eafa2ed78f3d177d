"""The CUDA attention call: its arguments are checked on a CPU, and its kernel on a GPU."""

from itertools import pairwise

import pytest
import torch
from sentence_transformers.base.modules import Normalize

from busload.workers.engines.encoder.embed import _PoolingHead
from busload.workers.engines.encoder.model import gpu_token_budget
from busload.workers.engines.encoder.paths import attention
from busload.workers.engines.encoder.paths.attention import attend_at_once, attend_by_runs
from busload.workers.engines.encoder.paths.row import PackedRow
from busload.workers.engines.encoder.prompts import NO_PROMPT
from busload.workers.engines.encoder.tokens import Tokenized
from tests.support.encoders import save_tiny_embedder, stock_model

LENGTHS = [9, 4, 4, 1]
reaches = pytest.mark.parametrize("reach", [(-1, -1), (-1, 0), (2, 2), (2, 0)])


def inputs(device="cpu", dtype=torch.float32):
    batch = [Tokenized(("",), NO_PROMPT, [0] * length, [], length, 0) for length in LENGTHS]
    generator = torch.Generator().manual_seed(0)
    heads = [torch.randn(sum(LENGTHS), n, 32, generator=generator).to(device, dtype) for n in (4, 2, 2)]
    return *heads, PackedRow.of(batch, None, torch.device(device)), 0.3


def varlen_as_documented(query, key, value, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa):
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert max_q == max_k == cu_q.diff().max()
    if enable_gqa:
        key, value = (heads.repeat_interleave(query.shape[1] // key.shape[1], 1) for heads in (key, value))
    left, right = (len(query) if reach < 0 else reach for reach in window_size)
    result = torch.empty_like(query)
    for start, end in pairwise(cu_q.tolist()):
        for token in range(start, end):
            seen = slice(max(start, token - left), min(end, token + right + 1))
            weights = ((key[seen] * query[token]).sum(-1, keepdim=True) * scale).softmax(0)
            result[token] = (weights * value[seen]).sum(0)
    return result


@reaches
def test_the_one_call_for_cuda_asks_for_what_the_cpu_computes(monkeypatch, reach):
    monkeypatch.setattr(attention, "varlen_attn", varlen_as_documented)
    torch.testing.assert_close(attend_at_once(*inputs(), reach), attend_by_runs(*inputs(), reach))


def test_torch_accepts_the_call_and_no_value_is_read_back_from_the_device():
    # A meta tensor has no values, so a host sync would raise.
    assert attend_at_once(*inputs("meta", torch.float16), (-1, -1)).shape == (sum(LENGTHS), 4, 32)


@pytest.mark.gpu
@reaches
def test_the_cuda_kernel_agrees_with_the_cpu(reach):
    found = attend_at_once(*inputs("cuda", torch.float16), reach).float().cpu()
    torch.testing.assert_close(found, attend_by_runs(*inputs(), reach), atol=0.01, rtol=0.01)


@pytest.mark.parametrize(("gibibytes", "tokens"), [(0, 1024), (3, 8192), (70, 32768)])
def test_the_token_budget_grows_with_the_gpus_free_memory(gibibytes, tokens):
    assert gpu_token_budget(gibibytes * 2**30, state_bytes=2048) == tokens


@torch.inference_mode()
def test_a_packed_forward_pass_and_its_pooling_read_no_value_back_from_the_device(tmp_path):
    model = stock_model(save_tiny_embedder(tmp_path, after=[Normalize()])).to("meta")
    model.transformers_model.set_attn_implementation(attention.PACKED_ATTENTION)
    row = inputs("meta")[3]
    states = model.transformers_model(**row.inputs, packed_row=row).last_hidden_state[0]
    assert _PoolingHead(model)(states, row, Tokenized(("",), NO_PROMPT, [], [], 0, 0)).shape == (
        len(LENGTHS),
        32,
    )
