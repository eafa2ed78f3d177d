"""A stock model's step reads no value, since that would cost it its graphs on a GPU."""

from functools import partial

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from busload.workers.engines.models.stock import AttentionBridge, freeze_ropes
from busload.workers.engines.ops.interface import Segment
from busload.workers.engines.ops.reference import TorchOps

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 8}
MODELS = {
    "gpt2": {"pad_token_id": 1},
    "llama": {"intermediate_size": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*arguments, **(options or {}))


@pytest.mark.parametrize("model_type", MODELS)
@torch.no_grad()
def test_a_step_reads_no_value(model_type):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **MODELS[model_type])
    model, tokens = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.arange(3)[None]
    step = partial(model, input_ids=tokens, position_ids=tokens, use_cache=False)
    ops = TorchOps(torch.device("cpu"), torch.float32)
    freeze_ropes(model)
    with AttentionBridge(ops, model, step).over(ops.plan([Segment(range(3), range(3))])), Operators() as seen:
        step()
    assert not seen.names & {"item", "is_nonzero", "_local_scalar_dense"}
