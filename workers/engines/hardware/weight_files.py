"""The files of weights that loading a model will read. The hub is asked only what its cache cannot tell."""

import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from huggingface_hub.utils.tqdm import disable_progress_bars

from busload.workers.engines.protocol import EngineOptions

_WHOLE = ("model.safetensors", "pytorch_model.bin")
# In the order in which transformers looks for them.
MODEL_FILES = [name + index for name in _WHOLE for index in ("", ".index.json")]
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHTLESS_MODULES = ("Pooling", "Normalize")
_DOWNLOADS = 8


def loaded_bytes(options: EngineOptions, width: int, *, on_cpu: bool) -> int:
    """A CPU keeps weights in 16 bits if they were saved so, and may keep a tied head apart from its table."""
    sizes, pickled = [], 0
    for path in _download(options):
        if path.suffix == ".safetensors":
            sizes += _tensor_sizes(path, width, widens=not on_cpu)
        else:
            pickled += path.stat().st_size  # to learn more, it would have to be read whole
    head = max(sizes) if sizes and on_cpu and _has_tied_head(options) else 0
    return sum(sizes) + head + pickled


def _download(options: EngineOptions) -> list[Path]:
    disable_progress_bars()
    files = _first_of(options, MODEL_FILES) or _adapter_and_base(options)
    # sentence-transformers' later layers are small, and not worth a question to the hub at every start.
    for module in _read(_on_disk(options, "modules.json")):
        if module["path"] and not module["type"].endswith(_WEIGHTLESS_MODULES):
            files += _first_of(options, [f"{module['path']}/{name}" for name in _WHOLE])
    for adapter in options.adapters.values():
        files += _first_of(EngineOptions(adapter), ADAPTER_FILES)
    return files


def _tensor_sizes(path: Path, width: int, *, widens: bool) -> list[int]:
    """At `width` bytes a weight. Unless loading `widens` them, they take no more than in the file."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        tensors = json.loads(file.read(min(header_bytes, path.stat().st_size)))
    tensors.pop("__metadata__", None)
    sizes = []
    for tensor in tensors.values():
        (start, end), loaded = tensor["data_offsets"], width * math.prod(tensor["shape"])
        sizes.append(loaded if widens else min(loaded, end - start))
    return sizes


def _has_tied_head(options: EngineOptions) -> bool:
    """Whether it is a language model whose output layer is its table of embeddings."""
    config = _read(_find(options, "config.json"))
    generates = any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.get("architectures") or ())
    return generates and bool(config.get("tie_word_embeddings", True))


def _adapter_and_base(adapter: EngineOptions) -> list[Path]:
    if not (config := _read(_find(adapter, "adapter_config.json"))):
        return []
    base = EngineOptions(config["base_model_name_or_path"], config.get("revision"))
    if "quantization_config" in _read(_find(base, "config.json")):  # so its original is loaded instead
        return []
    return _first_of(adapter, ADAPTER_FILES) + _first_of(base, MODEL_FILES)


def _first_of(source: EngineOptions, names: Sequence[str]) -> list[Path]:
    """The first of these files that it has, or the shards which that one lists."""
    found = (look(source, name) for look in (_on_disk, _find) for name in names)
    if (path := next(filter(None, found), None)) is None:
        return []
    if path.suffix != ".json":
        return [path]
    shards = set(_read(path)["weight_map"].values())
    with ThreadPoolExecutor(_DOWNLOADS) as downloads:
        return list(filter(None, downloads.map(partial(_find, source), shards)))


def _find(source: EngineOptions, name: str) -> Path | None:
    if (path := _on_disk(source, name)) or Path(source.model).is_dir() or is_offline_mode():
        return path
    try:
        return Path(hf_hub_download(source.model, name, revision=source.revision))
    except EntryNotFoundError as error:
        if not any(isinstance(each, HfHubHTTPError) for each in (error, error.__cause__)):
            raise  # the hub is out of reach, and each further question would wait as long
        return None


def _on_disk(source: EngineOptions, name: str) -> Path | None:
    if Path(source.model).is_dir():
        path = Path(source.model, name)
        return path if path.is_file() else None
    cached = try_to_load_from_cache(source.model, name, revision=source.revision)
    return Path(cached) if isinstance(cached, str) else None


def _read(path: Path | None) -> Any:
    return json.loads(path.read_bytes()) if path else {}
