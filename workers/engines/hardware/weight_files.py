"""The files of weights that loading a model will read. The hub is asked only what its cache cannot tell."""

import json
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from busload.workers.engines.protocol import EngineOptions

_WHOLE = ("model.safetensors", "pytorch_model.bin")
# In the order in which transformers looks for them.
MODEL_FILES = [name + index for name in _WHOLE for index in ("", ".index.json")]
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHTLESS_MODULES = ("Pooling", "Normalize")
_DOWNLOADS = 8


def download(options: EngineOptions) -> list[Path]:
    disable_progress_bars()
    files = _first_of(options, MODEL_FILES) or _adapter_and_base(options)
    for module in _read(options, "modules.json"):  # sentence-transformers' own
        if module["path"] and not module["type"].endswith(_WEIGHTLESS_MODULES):
            files += _first_of(options, [f"{module['path']}/{name}" for name in _WHOLE])
    for adapter in options.adapters.values():
        files += _first_of(EngineOptions(adapter), ADAPTER_FILES)
    return files


def size(path: Path, width: int, *, widens: bool) -> int:
    """At `width` bytes a weight. Unless loading `widens` them, they take no more than in the file."""
    saved = path.stat().st_size
    if path.suffix != ".safetensors":  # a pickle would have to be read whole
        return saved
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        tensors = json.loads(file.read(min(header_bytes, saved)))
    tensors.pop("__metadata__", None)
    loaded: int = width * sum(math.prod(tensor["shape"]) for tensor in tensors.values())
    return loaded if widens else min(loaded, saved)


def _adapter_and_base(adapter: EngineOptions) -> list[Path]:
    if not (config := _read(adapter, "adapter_config.json")):
        return []
    base = EngineOptions(config["base_model_name_or_path"], config.get("revision"))
    is_quantised = "quantization_config" in _read(base, "config.json")  # so its original is loaded instead
    return _first_of(adapter, ADAPTER_FILES) + ([] if is_quantised else _first_of(base, MODEL_FILES))


def _first_of(source: EngineOptions, names: Iterable[str]) -> list[Path]:
    """The first of these files that it has, or the shards which that one lists."""
    find = partial(_find, source)
    if (path := next(filter(None, map(find, names)), None)) is None:
        return []
    if path.suffix != ".json":
        return [path]
    shards = set(json.loads(path.read_bytes())["weight_map"].values())
    with ThreadPoolExecutor(_DOWNLOADS) as downloads:
        return list(filter(None, downloads.map(find, shards)))


def _read(source: EngineOptions, name: str) -> Any:
    path = _find(source, name)
    return json.loads(path.read_bytes()) if path else {}


def _find(source: EngineOptions, name: str) -> Path | None:
    if Path(source.model).is_dir():
        path = Path(source.model, name)
        return path if path.is_file() else None
    cached = try_to_load_from_cache(source.model, name, revision=source.revision)
    if cached or is_offline_mode():  # the cache also remembers which files are missing
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(source.model, name, revision=source.revision))
    except RemoteEntryNotFoundError:
        return None
