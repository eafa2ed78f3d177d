"""Encoders on the GPU's backend. On a CPU, FlashAttention has a stand-in."""

import numpy as np
import pytest
import torch

from busload.workers.engines.encoder import rungs
from busload.workers.engines.encoder.packed import PackedBatch
from busload.workers.engines.encoder.paths import OurLayers, StockLayers
from busload.workers.engines.encoder.prompts import NO_PROMPT
from busload.workers.engines.encoder.tokens import Tokenized
from busload.workers.engines.models.layers import LayerMaker
from busload.workers.engines.ops.cuda import backend
from tests.support.encoders import (
    OUR_LAYERS,
    STOCK_LAYERS,
    TINY_TEXTS,
    load,
    save_tiny_embedder,
    stock_model,
    vectors,
)
from tests.support.varlen import use_stand_ins

META = torch.device("meta")


def as_on_a_gpu(monkeypatch, flash=True):
    def open_ops(device, dtype, cores):
        return backend.CudaOps(device, dtype, flash=flash, graphs=True)

    use_stand_ins(monkeypatch)
    monkeypatch.setattr(rungs, "open_ops", open_ops)


@pytest.mark.parametrize(
    ("model_type", "settings", "path"),
    [
        ("bert", {}, OUR_LAYERS),
        ("modernbert", {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2}, STOCK_LAYERS),
        ("qwen3", {"num_key_value_heads": 2, "head_dim": 8}, STOCK_LAYERS),
    ],
)
def test_a_packed_path_equals_the_stock_model(tmp_path, monkeypatch, model_type, settings, path):
    as_on_a_gpu(monkeypatch)
    folder = save_tiny_embedder(tmp_path, model_type, **settings)
    found = vectors(load(folder, path=path), TINY_TEXTS)
    np.testing.assert_allclose(found, stock_model(folder).encode(TINY_TEXTS, batch_size=1), atol=1e-4)


@pytest.mark.parametrize(("model_type", "flash"), [("bert", False), ("mpnet", True)])
def test_where_flash_attention_cannot_run_it_pads(tmp_path, monkeypatch, model_type, flash):
    as_on_a_gpu(monkeypatch, flash)
    assert load(save_tiny_embedder(tmp_path, model_type)).info.description.startswith("padded")


@pytest.mark.parametrize("ours", [True, False], ids=["our layers", "stock layers"])
@torch.inference_mode()
def test_torchs_own_kernel_accepts_a_forward_pass_that_reads_no_value_back(tmp_path, monkeypatch, ours):
    # A meta tensor has no values, so a host sync would raise, as the check of a kernel would.
    monkeypatch.setattr(backend, "check_attention", lambda *_, **__: None)
    backbone = stock_model(save_tiny_embedder(tmp_path)).transformers_model.to(META, torch.float16)
    ops = backend.CudaOps(META, torch.float16, flash=True, graphs=True)
    batch = PackedBatch([Tokenized(("",), NO_PROMPT, [0] * length, [], length, 0) for length in (9, 4)])
    layers = OurLayers(LayerMaker(ops, backbone), backbone) if ours else StockLayers(ops, backbone, batch)
    assert layers(batch, ops.plan(batch.segments), None).shape == (13, 32)
