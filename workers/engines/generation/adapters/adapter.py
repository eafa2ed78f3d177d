"""One adapter: where its files are, whether it belongs to a base, and its weights for that base's layers."""

import contextlib
import hashlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import hub, peft_utils

from busload.errors import ModelLoadError
from busload.workers.engines.generation.adapters.config import CONFIG_FILE, MERGE_IT, BadAdapter, LoraConfig
from busload.workers.engines.loading import failure_reason, weights_revision
from busload.workers.engines.protocol import EngineOptions, fingerprint

log = logging.getLogger(__name__)

_WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_MODEL_FILES = [
    name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
]
_PREFIX = "base_model.model."
_LORA_WEIGHT = re.compile(r"(?P<layer>.+)\.lora_[AB]\.weight")
_HUB_ID = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")
_IN_THE_CACHE = re.compile(r"/models--(?:[^/]+--)?(?P<name>[^/]+)/snapshots/")


class LowRank(NamedTuple):
    """What an adapter adds to a layer's output is `rows @ down.T @ up`. Each has a row for each rank."""

    down: Tensor
    up: Tensor  # scaled


@dataclass(frozen=True)
class Adapter:
    name: str  # "" if it was given as the model itself
    source: EngineOptions  # its folder or hub id is the `model`
    config: LoraConfig
    weights: Path
    digest: str  # of the weights

    @classmethod
    def open(cls, name: str, source: EngineOptions) -> "Adapter":
        with _blaming(name, source):
            config = LoraConfig.read(_required_file(source, CONFIG_FILE))
            weights = _required_file(source, *_WEIGHTS_FILES)
            return cls(name, source, config, weights, _digest(weights))

    def base_options(self) -> EngineOptions:
        """How to load the base that it names."""
        base = self.config.base
        with _blaming(self.name, self.source):
            if self.source.adapters:
                raise BadAdapter("it is an adapter; give its base as the model, and it too as an --adapter")
            if not base or not (Path(base).is_dir() or _HUB_ID.fullmatch(base)):
                problem = f"its base {base} is not on this machine" if base else "it names no base"
                raise BadAdapter(f"it is an adapter, and {problem}; {self.how_to_serve}")
        return replace(self.source, model=base, revision=self.config.revision)

    @property
    def how_to_serve(self) -> str:
        return f"serve it with --generate BASE --adapter NAME={self.source.model}"

    def check_base(self, base: EngineOptions) -> None:
        """Refuse another base. One of the same shapes would run, and give nonsense."""
        stated = self.config.base
        is_the_same = _is_same_model(stated, base) if stated else None
        if is_the_same is None:
            message = "cannot tell whether the adapter %s was made for %s: it names %s"
            log.warning(message, self.name, base.model, stated or "no base")
        elif not is_the_same:
            with _blaming(self.name, self.source):
                raise BadAdapter(
                    f"it was made for {stated}, not {base.model}; serve it on that base, or if the two are "
                    f"one model, correct base_model_name_or_path in its {CONFIG_FILE}"
                )

    def fingerprint(self, base_fingerprint: str, model: nn.Module) -> str:
        """It also shows that the weights fit the model."""
        scales = {layer: self.config.scale(layer) for layer in self.read(model)}
        return fingerprint(base=base_fingerprint, adapter=self.digest, scales=scales)

    def read(self, model: nn.Module) -> dict[str, LowRank]:
        """Its weights by layer, each beside the stock model's own. Nothing else keeps a copy."""
        with _blaming(self.name, self.source):
            if _digest(self.weights) != self.digest:
                raise BadAdapter("its weights have changed since the worker started")
            tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in _load(self.weights).items()}
            names = sorted({found["layer"] for key in tensors if (found := _LORA_WEIGHT.fullmatch(key))})
            layers = dict(model.named_modules())
            changes = {name: self._take(tensors, name, layers.get(name)) for name in names}
            _refuse_other_weights(tensors, model)
            for name, layer in layers.items():
                if _shape(layer) and self.config.targets(name) and name not in changes:
                    raise BadAdapter(f"it has no weights for {name}, so it was made for another base")
            if not changes:
                raise BadAdapter(f"{self.weights.name} holds no LoRA weights")
            return changes

    def _take(self, tensors: dict[str, Tensor], name: str, layer: nn.Module | None) -> LowRank:
        if layer is None:
            raise BadAdapter(f"it changes {name}, which this model lacks, so it was made for another base")
        if not (shape := _shape(layer)):
            raise BadAdapter(f"it changes {name}, a {type(layer).__name__} and no linear layer; {MERGE_IT}")
        if self.config.targets(name) is False:
            raise BadAdapter(f"it has weights for {name}, which its {CONFIG_FILE} does not target")
        down, up = (tensors.pop(f"{name}.lora_{half}.weight", None) for half in "AB")
        if down is None or up is None or down.dim() != 2 or up.dim() != 2:
            raise BadAdapter(f"it lacks one of the two matrices for {name}")
        if (made_for := (down.shape[1], up.shape[0])) != shape:
            sizes = "{} to {}".format(*made_for) + ", and this model's {} to {}".format(*shape)
            raise BadAdapter(f"it was made for another base: its {name} maps {sizes}")
        if not (rank := self.config.rank(name)) == len(down) == up.shape[1]:
            raise BadAdapter(f"its {CONFIG_FILE} gives {name} the rank {rank}, and its weights {len(down)}")
        like = layer.get_parameter("weight")
        change = LowRank(down.to(like), (up.float().T * self.config.scale(name)).to(like))
        # Adapters are multiplied together, so one's infinity would spoil the others' answers.
        if not all(matrix.isfinite().all() for matrix in change):
            raise BadAdapter(f"its weights for {name} are NaN or infinite in {like.dtype}")
        return change


def is_adapter(options: EngineOptions) -> bool:
    """Trainers often leave a config.json beside an adapter, and an adapter beside a merged model."""
    if not peft_utils.find_adapter_config_file(options.model, revision=options.revision):
        return False
    return not any(hub.has_file(options.model, file, revision=options.revision) for file in _MODEL_FILES)


def find_file(source: EngineOptions, name: str) -> Path | None:
    found = hub.cached_file(
        source.model, name, revision=source.revision, _raise_exceptions_for_missing_entries=False
    )
    return Path(found) if found else None


def _required_file(source: EngineOptions, *names: str) -> Path:
    """The first of these that it has."""
    if found := next(filter(None, (find_file(source, name) for name in names)), None):
        return found
    # The cache remembers what the hub has said is missing, so here the hub has said nothing.
    if not Path(source.model).is_dir() and not try_to_load_from_cache(
        source.model, names[0], revision=source.revision
    ):
        raise LocalEntryNotFoundError(names[0])
    raise BadAdapter(f"it has no {' or '.join(names)}; give the folder that PEFT saved")


@contextlib.contextmanager
def _blaming(name: str, source: EngineOptions) -> Iterator[None]:
    what = f"the adapter {name} ({source.model})" if name else source.model
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, BadAdapter) else failure_reason(error, source)
        raise ModelLoadError(f"cannot load {what}: {reason}") from error


def _is_same_model(stated: str, base: EngineOptions) -> bool | None:
    """None if there is no telling, since a folder may have any name."""
    if Path(stated).is_dir() and Path(base.model).is_dir():
        is_one_folder = Path(stated).samefile(base.model)
        return is_one_folder or weights_revision(replace(base, model=stated)) == weights_revision(base)
    theirs, ours = _hub_name(stated), _hub_name(base.model)
    if (theirs or Path(stated).name.casefold()) == (ours or Path(base.model).name.casefold()):
        return True
    return False if theirs and ours else None


def _hub_name(model: str) -> str | None:
    """Without the owner, since mirrors keep a model's name."""
    if cached := _IN_THE_CACHE.search(model):
        return cached["name"].casefold()
    return Path(model).name.casefold() if _HUB_ID.fullmatch(model) and not Path(model).is_dir() else None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _load(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        raise BadAdapter(f"{path.name} is damaged, or holds more than tensors; copy it again") from error


def _shape(layer: nn.Module) -> tuple[int, int] | None:
    """A linear layer's inputs and outputs."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else None


def _refuse_other_weights(tensors: dict[str, Tensor], model: nn.Module) -> None:
    """PEFT saves the base's embeddings beside an adapter of the output layer, trained or not."""
    own = dict(model.named_parameters(remove_duplicate=False))
    for key, tensor in tensors.items():
        weight = own.get(key.replace(".base_layer.", "."))
        if weight is None or not torch.equal(tensor.to(weight), weight):
            raise BadAdapter(f"it holds {key}, and only LoRA on linear layers is supported; {MERGE_IT}")
