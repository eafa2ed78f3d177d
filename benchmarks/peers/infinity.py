"""Infinity, an in-memory embedding and rerank server. It is given local folders, and no network."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from benchmarks.ours import wait_for_http
from benchmarks.peers.venvs import HOME, install
from benchmarks.texts import EMBEDDER
from tests.support.processes import Process, Stack
from tests.support.waiting import free_port

_QUANTISED = {EMBEDDER: ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")}
_OFFLINE = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Setting:
    engine: str = "torch"
    dtype: str = "float32"
    batch_size: int = 32

    def __str__(self) -> str:
        return f"{'ONNX' if self.engine == 'optimum' else 'torch'} {self.dtype}, batch {self.batch_size}"


DEFAULTS = Setting()


def candidates(dtype: str, batch_sizes: tuple[int, ...]) -> list[Setting]:
    """The settings that might be its best at this accuracy."""
    engines = {"float32": ("torch", "optimum"), "bfloat16": ("torch",), "int8": ("optimum",)}[dtype]
    return [Setting(engine, dtype, size) for engine in engines for size in batch_sizes]


class Infinity:
    def __init__(self, stack: Stack, model: str, setting: Setting) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        # It finds a local ONNX file only by a relative path, so it runs in the model's folder.
        command = [install("infinity") / "infinity_emb", "v2", "--model-id", "."]
        command += ["--served-model-name", model, "--host", "127.0.0.1", "--port", port, "--device", "cpu"]
        # Its warm-up is a speed test that takes many seconds; every side is warmed before it is timed.
        command += ["--no-model-warmup", "--log-level", "warning"]
        if setting != DEFAULTS:
            command += ["--engine", setting.engine, "--batch-size", setting.batch_size]
            if setting.engine == "torch":
                command += ["--dtype", setting.dtype]
            else:
                command += ["--pooling-method", "mean"]
        # It writes its optimised graph to the hub's cache, where another server would take it for its own.
        home = stack.folder / f"infinity-{port}"
        env = _OFFLINE | {"HF_HUB_CACHE": str(home), "INFINITY_HOME": str(home)}
        self.process = Process(command, home.with_suffix(".log"), env, cwd=_folder(model, setting))
        stack.processes.append(self.process)

    def wait(self) -> None:
        wait_for_http(self.process, f"{self.url}/health")


def _folder(model: str, setting: Setting) -> Path:
    weights = Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    if setting.engine == "torch":
        return weights
    folder = HOME / "models" / f"{model.replace('/', '--')}-onnx-{setting.dtype}"
    if not folder.exists():
        print(f"Converting {model} for Infinity", file=sys.stderr)
        draft = folder.with_name("draft")
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(weights, draft, ignore=shutil.ignore_patterns("*.safetensors"))
        if setting.dtype == "int8":
            shutil.copy(hf_hub_download(*_QUANTISED[model]), draft / "model_quantized.onnx")
        else:
            task = "feature-extraction" if model == EMBEDDER else "text-classification"
            export = [
                install("infinity") / "optimum-cli",
                "export",
                "onnx",
                "--model",
                weights,
                "--task",
                task,
            ]
            subprocess.run(
                [*export, "--library-name", "transformers", draft], check=True, capture_output=True
            )
        draft.rename(folder)
    return folder
