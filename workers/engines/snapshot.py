"""A model's files at one moment: a commit on the hub, or a folder's content."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError
from torch import Tensor

from busload.workers.engines.protocol import EngineOptions
from busload.workers.engines.weights import Model, UnfitModel, load_checked

# Weights, configuration, vocabularies, templates and code; not model cards, or exports for other runtimes.
_DECIDING_SUFFIXES = frozenset({".safetensors", ".bin", ".json", ".txt", ".model", ".jinja", ".py"})
_EXPORT_FOLDERS = frozenset({"onnx", "openvino"})
_LANGUAGE_MODELS = ("LM", "LMHeadModel", "ForPreTraining", "ForConditionalGeneration")


class Snapshot:
    """Take it before any file is read. It then loads those weights, any number of times, or none."""

    def __init__(self, options: EngineOptions) -> None:
        self._folder = Path(options.model) if Path(options.model).is_dir() else None
        self._stamps = file_stamps(self._folder)
        self.weights = weights_revision(options)  # for the fingerprint
        self.commit = None if self._folder else self.weights
        self.options = replace(options, revision=self.commit)  # a branch may move
        self.architectures: list[str] = self.read("config.json").get("architectures") or []
        self.modules: list[dict[str, Any]] = self.read("modules.json") or []  # sentence-transformers' own

    def read(self, name: str) -> Any:
        """One of its JSON files, or `{}`."""
        path = find_file(self.options, name)
        return json.loads(path.read_bytes()) if path else {}

    def load(self, load: Callable[[], Model], probe: Callable[[Model], Tensor] | None = None) -> Model:
        """`load_checked`, for a `load` that reads the files which `self.options` name."""
        # Where the author has said how the model is used, a head that is left over is no part of that.
        spare_heads = bool(self.modules) or any(
            name.endswith(_LANGUAGE_MODELS) for name in self.architectures
        )
        stamps = file_stamps(self._folder)
        # A file that was only touched, or was put back, has another stamp and the same content.
        if self._folder and stamps != self._stamps and _digest(self._folder) != self.weights:
            raise _changed()
        try:
            return load_checked(load, spare_heads=spare_heads, probe=probe)
        finally:
            if file_stamps(self._folder) != stamps:
                raise _changed()


def weights_revision(options: EngineOptions) -> str:
    """The commit of a hub model, or a digest of a folder's content."""
    if Path(options.model).is_dir():
        return _digest(Path(options.model))
    for name in ("config.json", "modules.json", "adapter_config.json"):
        if path := find_file(options, name):
            return path.parent.name
    return str(huggingface_hub.model_info(options.model, revision=options.revision).sha)


def find_file(options: EngineOptions, name: str) -> Path | None:
    if Path(options.model).is_dir():
        path = Path(options.model, name)
        return path if path.is_file() else None
    try:
        return Path(huggingface_hub.hf_hub_download(options.model, name, revision=options.revision))
    except EntryNotFoundError:
        return None


def _changed() -> UnfitModel:
    return UnfitModel("its files have changed since the worker began to load it; start the worker again")


def _deciding_files(folder: Path) -> list[Path]:
    def decides(path: Path) -> bool:
        parts = path.relative_to(folder).parts
        aside = parts[0] in _EXPORT_FOLDERS or any(part.startswith(".") for part in parts)
        return path.suffix in _DECIDING_SUFFIXES and path.is_file() and not aside

    return sorted(filter(decides, folder.rglob("*")))


def file_stamps(folder: Path | None) -> list[tuple[Path, int, int, int]]:
    """Any write changes these, even one that keeps a file's size and its time of modification."""
    stats = ((path, path.stat()) for path in (_deciding_files(folder) if folder else ()))
    return [(path, stat.st_ino, stat.st_size, stat.st_ctime_ns) for path, stat in stats]


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in _deciding_files(folder):
        with path.open("rb") as file:
            digest.update(bytes(path.relative_to(folder)) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
