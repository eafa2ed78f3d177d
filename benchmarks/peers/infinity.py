"""Infinity, an in-memory embedding and rerank server. It is given local folders, and no network."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download, snapshot_download

from benchmarks.machine import DEVICE, ON_GPU
from benchmarks.ours import wait_for_http
from benchmarks.peers.venvs import HOME, install
from benchmarks.texts import SMALL_MODELS
from tests.support.processes import Process, Stack
from tests.support.waiting import free_port

BATCH_SIZES = (16, 32, 64) if ON_GPU else (2, 4, 8, 16)  # worth trying

_ONNX_MODELS = {SMALL_MODELS["embed"]: "Xenova/all-MiniLM-L6-v2"}
_ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
_OFFLINE = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Setting:
    engine: str = "torch"
    dtype: str = "float32"
    batch_size: int = 32

    def __str__(self) -> str:
        return f"{'ONNX' if self.engine == 'optimum' else 'torch'} {self.dtype}, batch {self.batch_size}"


DEFAULTS = Setting()


def candidates(model: str, dtype: str, batch_sizes: tuple[int, ...]) -> list[Setting]:
    """The settings that might be its best at this accuracy. Its ONNX Runtime is the CPU's."""
    engines = [] if dtype == "int8" else ["torch"]
    if dtype in _ONNX_FILES and model in _ONNX_MODELS and not ON_GPU:
        engines.append("optimum")
    return [Setting(engine, dtype, size) for engine in engines for size in batch_sizes]


class Served(NamedTuple):
    url: str
    model: str


def serve(stack: Stack, model: str, settings: Sequence[Setting]) -> dict[Setting, Served]:
    """It is slow to start and its idle models cost no CPU, so one process serves several batch sizes."""
    groups: dict[object, list[Setting]] = {}
    for setting in settings:
        groups.setdefault((setting.engine, setting.dtype, setting == DEFAULTS), []).append(setting)
    started = [(group, *_start(stack, model, group)) for group in groups.values()]
    for _, process, url in started:
        wait_for_http(process, f"{url}/health")
    return {each: Served(url, f"batch-{each.batch_size}") for group, _, url in started for each in group}


def _start(stack: Stack, model: str, group: list[Setting]) -> tuple[Process, str]:
    port, first = free_port(), group[0]
    # -P: so that no file beside the launcher can stand in for a library.
    command = [install("infinity") / "python", "-P", Path(__file__).with_name("infinity_launch.py")]
    command += ["v2", "--host", "127.0.0.1", "--port", port]
    # Its warm-up is a speed test that takes many seconds; every side is warmed before it is timed.
    command += ["--device", DEVICE.partition(":")[0], "--no-model-warmup", "--log-level", "warning"]
    for setting in group:
        # It finds a local ONNX file only by a relative path, so it runs in the model's folder.
        command += ["--model-id", ".", "--served-model-name", f"batch-{setting.batch_size}"]
        if ON_GPU:
            command += ["--device-id", DEVICE.partition(":")[2]]
        if setting != DEFAULTS:
            command += ["--batch-size", setting.batch_size]
    if first.engine == "optimum":
        command += ["--engine", "optimum", "--pooling-method", "mean"]
    elif first != DEFAULTS:
        command += ["--dtype", first.dtype]
    # It writes its optimised graph to the hub's cache, where another server would take it for its own.
    home = stack.folder / f"infinity-{port}"
    env = _OFFLINE | dict.fromkeys(("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "INFINITY_HOME"), str(home))
    stack.processes.append(Process(command, home.with_suffix(".log"), env, cwd=_folder(model, first)))
    return stack.processes[-1], f"http://127.0.0.1:{port}"


def _folder(model: str, setting: Setting) -> Path:
    files = ["*.json", "*.txt", "model.safetensors"]
    weights = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))
    if setting.engine == "torch":
        return weights
    folder = HOME / "models" / f"{model.replace('/', '--')}-onnx-{setting.dtype}"
    if not folder.exists():
        draft = folder.with_name("draft")
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(weights, draft, ignore=shutil.ignore_patterns("*.safetensors"))
        shutil.copy(hf_hub_download(_ONNX_MODELS[model], _ONNX_FILES[setting.dtype]), draft)
        draft.rename(folder)
    return folder
