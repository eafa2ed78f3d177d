"""Runs in Infinity's venv: `infinity_export.py FOLDER FILE` writes a cross-encoder as ONNX."""

import sys

import torch
from transformers import AutoModelForSequenceClassification

NAMES = ["input_ids", "attention_mask", "token_type_ids"]

if __name__ == "__main__":
    _, source, target = sys.argv
    # ONNX Runtime recognises eager attention, and fuses it.
    model = AutoModelForSequenceClassification.from_pretrained(source, attn_implementation="eager").eval()
    torch.onnx.export(
        model,
        tuple(torch.ones(2, 8, dtype=torch.long) for _ in NAMES),
        target,
        input_names=NAMES,
        output_names=["logits"],
        dynamic_axes={name: {0: "batch_size", 1: "sequence_length"} for name in NAMES}
        | {"logits": {0: "batch_size"}},
        opset_version=14,
        dynamo=False,
    )
