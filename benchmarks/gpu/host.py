"""`python -m benchmarks.gpu.host` describes this machine in JSON. Given models' names, it downloads them."""

import sys
from pathlib import Path

from pydantic import BaseModel

from benchmarks import machine
from busload.workers.tuning.machine import Machine, describe_machine

_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors"]


class Host(BaseModel):
    machine: Machine
    processor: str
    commit: str
    free_gpu_bytes: int | None  # None if there is no GPU


def describe() -> Host:
    import torch

    free = torch.cuda.mem_get_info(0)[0] if torch.cuda.is_available() else None
    return Host(
        machine=describe_machine(),
        processor=machine.processor(),
        commit=machine.commit(),
        free_gpu_bytes=free,
    )


def download(model: str) -> None:
    """A cached one needs no network."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    needed = ("config.json", "tokenizer.json", "model.safetensors")
    if Path(model).is_dir():
        return
    if not all(isinstance(try_to_load_from_cache(model, name), str) for name in needed):
        snapshot_download(model, allow_patterns=_FILES)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        download(name)
    if not sys.argv[1:]:
        print(describe().model_dump_json())
