"""Our BERT, on the reference backend and on the CPU's kernels, against transformers."""

import pytest
import torch
from transformers import AutoConfig, AutoModel

from busload.workers.engines.encoder.packed import PackedBatch
from busload.workers.engines.encoder.paths import OurLayers
from busload.workers.engines.encoder.prompts import NO_PROMPT
from busload.workers.engines.encoder.tokens import Tokenized, as_ids
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.models.layers import LayerMaker
from busload.workers.engines.ops.backends import open_ops
from busload.workers.engines.ops.reference import TorchOps

CPU = torch.device("cpu")
LENGTHS = (7, 1, 150, 33)  # one is past the reach of MPNet's bias
SIZES = {"vocab_size": 12, "hidden_size": 36, "num_attention_heads": 3, "num_hidden_layers": 2}
FAMILY = [
    *((name, {}) for name in ("bert", "roberta", "xlm-roberta", "camembert", "mpnet")),
    ("bert", {"hidden_act": "relu"}),
    ("bert", {"hidden_act": "gelu_new"}),
    ("electra", {"embedding_size": 36}),
    ("electra", {"embedding_size": 10}),
    ("distilbert", {"hidden_dim": 50}),
]


@pytest.fixture(scope="module", params=["reference", "kernels"])
def ops(request):
    is_plain = request.param == "reference"
    opened = TorchOps(CPU, torch.float32) if is_plain else open_ops(CPU, torch.float32, CoreShare(2))
    yield opened
    opened.close()


def seeded(model_type, **settings):
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(model_type, intermediate_size=50, **SIZES, **settings))
    for weight in model.parameters():  # or every bias would be 0, and every gain 1
        weight.data += 0.2 * torch.randn_like(weight)
    return model.eval()


def item(length, typed):
    """Its tokens include the padding id, which RoBERTa's positions skip."""
    ids, types = (torch.randint(count, [length]).tolist() for count in (12, 2))
    return Tokenized(("",), NO_PROMPT, as_ids(ids), as_ids(types if typed else []), length, 0)


def stock_states(model, item):
    types = {"token_type_ids": torch.tensor([item.type_ids])} if item.type_ids else {}
    return model(torch.tensor([item.ids]), **types).last_hidden_state[0]


@pytest.mark.parametrize("first_only", [False, True], ids=["all tokens", "first tokens"])
@pytest.mark.parametrize(("model_type", "settings"), FAMILY)
@torch.no_grad()
def test_each_member_of_the_family_equals_transformers(ops, model_type, settings, first_only):
    model = seeded(model_type, **settings)
    items = [item(length, hasattr(model.config, "type_vocab_size")) for length in LENGTHS]
    expected = torch.cat([stock_states(model, each)[: 1 if first_only else None] for each in items])
    layers, batch = OurLayers(LayerMaker(ops, model), model), PackedBatch(items)
    found = layers(ops.plan(batch.segments), batch.starts if first_only else None, *layers.columns(batch))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
