"""An encoder's files at one moment, with its base's if it is a PEFT adapter."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sentence_transformers.base.model import BaseModel
from sentence_transformers.util import ORIGINAL_TRANSFORMER_MODELS
from torch import Tensor

from busload.workers.engines.protocol import EngineOptions
from busload.workers.engines.purpose import ModelKind, require_kind
from busload.workers.engines.snapshot import Snapshot, weights_revision
from busload.workers.engines.weights import Model, UnfitModel

_MERGE_IT = "merge it with PEFT's merge_and_unload(), and serve the result"


class EncoderCheckpoint(Snapshot):
    def __init__(self, model_class: type[BaseModel], options: EngineOptions, kind: ModelKind) -> None:
        super().__init__(replace(options, model=_full_name(options.model, model_class)))
        require_kind(self, kind)
        self._adapter = self.read("adapter_config.json")
        if not self.modules:  # sentence-transformers then guesses at them
            if kind == "embed" and self.read("1_Pooling/config.json"):
                raise UnfitModel(
                    "its modules.json is missing, so its own pooling and later layers would be left out"
                )
            if kind != "embed" and self._adapter and not self.architectures:
                raise UnfitModel(f"it is an adapter that no CrossEncoder saved; {_MERGE_IT}")
        self.base = self._base_weights()  # for the fingerprint

    def load(self, load: Callable[[], Model], probe: Callable[[Model], Tensor] | None = None) -> Model:
        model = super().load(load, probe)
        if self._base_weights() != self.base:
            raise UnfitModel("its base has changed since the worker began to load it; start the worker again")
        return model

    def _base_weights(self) -> str:
        """sentence-transformers loads a base's `main`, whichever revision the adapter names."""
        if not self._adapter:
            return ""
        base, revision = self._adapter["base_model_name_or_path"], self._adapter.get("revision")
        weights = weights_revision(EngineOptions(base))
        if revision and weights_revision(EngineOptions(base, revision)) != weights:
            raise UnfitModel(f"it is an adapter for the earlier revision {revision} of {base}; {_MERGE_IT}")
        return weights


def _full_name(name: str, model_class: type[BaseModel]) -> str:
    """sentence-transformers also takes its own models by a short name, such as all-MiniLM-L6-v2."""
    is_short = "/" not in name and not Path(name).is_dir() and name.lower() not in ORIGINAL_TRANSFORMER_MODELS
    return f"{model_class.default_huggingface_organization}/{name}" if is_short else name
