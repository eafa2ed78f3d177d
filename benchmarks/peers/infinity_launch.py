"""Runs in Infinity's venv, in place of its `infinity_emb` command.

The last optimum that Infinity's accelerations work with imports private names that torch has since moved.
They serve only to export models, so putting them back changes nothing that is measured.
"""

from torch.onnx import symbolic_opset14 as expected
from torch.onnx._internal.torchscript_exporter import symbolic_opset14 as moved

MOVED = (
    "_attention_scale",
    "_causal_attention_mask",
    "_onnx_symbolic",
    "_type_utils",
    "jit_utils",
    "symbolic_helper",
)

if __name__ == "__main__":
    for name in MOVED:
        setattr(expected, name, getattr(moved, name))

    from infinity_emb.cli import cli

    cli()
