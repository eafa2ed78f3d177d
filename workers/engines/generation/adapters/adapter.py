"""One adapter: where its files are, whether it belongs to a base, and its weights for that base's layers."""

import contextlib
import hashlib
import io
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import hub, peft_utils

from busload.errors import ModelLoadError
from busload.workers.engines.generation.adapters import bases
from busload.workers.engines.generation.adapters.config import CONFIG_FILE, MERGE_IT, BadAdapter, LoraConfig
from busload.workers.engines.generation.adapters.layers import LayerNames, reads_text
from busload.workers.engines.hardware.weight_files import ADAPTER_FILES, MODEL_FILES
from busload.workers.engines.loading import failure_reason
from busload.workers.engines.ops.interface import LowRank
from busload.workers.engines.protocol import EngineOptions, fingerprint
from busload.workers.engines.snapshot import find_file

log = logging.getLogger(__name__)

_PREFIX = "base_model.model."
_LORA_WEIGHT = re.compile(r"(?P<layer>.+)\.lora_[AB]\.weight")


@dataclass(frozen=True)
class Adapter:
    name: str  # "" if it was given as the model itself
    source: EngineOptions  # its folder or hub id is the `model`, and its commit the `revision`
    config: LoraConfig
    weights: Path
    digest: str  # of the weights
    layers: list[str]  # that it changes, by its own names for them

    @classmethod
    def open(cls, name: str, source: EngineOptions) -> "Adapter":
        with adapter_errors(name, source):
            path = _required_file(source, CONFIG_FILE)
            config = LoraConfig.read(path)
            source = replace(source, revision=None if Path(source.model).is_dir() else path.parent.name)
            weights = _required_file(source, *ADAPTER_FILES)
            content = weights.read_bytes()
            digest, layers = hashlib.sha256(content).hexdigest(), _layers_in(_load(weights, content))
            return cls(name, source, config, weights, digest, layers)

    def base_options(self) -> EngineOptions:
        """How to load the base that it names."""
        base = self.config.base
        with adapter_errors(self.name, self.source):
            if self.source.adapters:
                raise BadAdapter("it is an adapter; give its base as the model, and it too as an --adapter")
            if not base or not (Path(base).is_dir() or bases.HUB_ID.fullmatch(base)):
                problem = f"its base {base} is not on this machine" if base else "it names no base"
                raise BadAdapter(f"it is an adapter, and {problem}; {self.how_to_serve}")
        return replace(self.source, model=base, revision=self.config.revision)

    @property
    def how_to_serve(self) -> str:
        return f"serve it with --generate BASE --adapter NAME={self.source.model}"

    def check_base(self, base: EngineOptions) -> None:
        """Refuse another base. One of the same shapes would run, and give nonsense."""
        stated, revision = self.config.base or "", self.config.revision
        is_the_same = bases.is_same_model(stated, base) if stated else None
        commit = revision and bases.other_commit(stated, revision, base)
        with adapter_errors(self.name, self.source):
            if is_the_same is False:
                raise BadAdapter(
                    f"it was made for {stated}, not {base.model}; serve it on that base, or if the two are "
                    f"one model, correct base_model_name_or_path in its {CONFIG_FILE}"
                )
            if commit:
                raise BadAdapter(
                    f"it was made for the revision {revision} of {stated}, not {commit}; pass --revision "
                    f"{revision}, or if the two have the same weights, correct revision in its {CONFIG_FILE}"
                )
        if is_the_same is None:
            message = "cannot tell whether the adapter %s was made for %s: it names %s"
            log.warning(message, self.name, base.model, stated or "no base")

    def fingerprint(self, base_fingerprint: str, model: nn.Module) -> str:
        """It also shows that the weights fit the model."""
        self.read(model)
        scales = {layer: self.config.scale(layer) for layer in self.layers}
        return fingerprint(base=base_fingerprint, adapter=self.digest, scales=scales)

    def read(self, model: nn.Module) -> dict[str, LowRank]:
        """Its weights by the model's layer, each beside the stock model's own. Nothing else keeps a copy."""
        with adapter_errors(self.name, self.source):
            content = self.weights.read_bytes()
            if hashlib.sha256(content).hexdigest() != self.digest:
                raise BadAdapter("its weights have changed since the worker started")
            tensors = {key: each for key, each in _load(self.weights, content).items() if reads_text(key)}
            names, changes = LayerNames(model), {}
            for saved in _layers_in(tensors):
                if (name := names.find(saved)) is None:
                    raise BadAdapter(
                        f"it changes {saved}, which this model lacks, so it was made for another base"
                    )
                if self.config.targets(saved) is False and self.config.targets(name) is False:
                    raise BadAdapter(f"it has weights for {saved}, which its {CONFIG_FILE} does not target")
                changes[name] = self._take(tensors, saved, model.get_submodule(name))
            _refuse_other_weights(tensors, model, names)
            for name, layer in model.named_modules():
                if _shape(layer) and reads_text(name) and self.config.targets(name) and name not in changes:
                    raise BadAdapter(f"it has no weights for {name}, so it was made for another base")
            if not self.layers:
                raise BadAdapter(f"{self.weights.name} holds no LoRA weights")
            return changes

    def _take(self, tensors: dict[str, Tensor], name: str, layer: nn.Module) -> LowRank:
        if not (shape := _shape(layer)):
            raise BadAdapter(f"it changes {name}, a {type(layer).__name__} and no linear layer; {MERGE_IT}")
        down, up = (tensors.pop(f"{name}.lora_{half}.weight", None) for half in "AB")
        if down is None or up is None or down.dim() != 2 or up.dim() != 2:
            raise BadAdapter(f"it lacks one of the two matrices for {name}")
        if (made_for := (down.shape[1], up.shape[0])) != shape:
            sizes = "{} to {}".format(*made_for) + ", and this model's {} to {}".format(*shape)
            raise BadAdapter(f"it was made for another base: its {name} maps {sizes}")
        if not (rank := self.config.rank(name)) == len(down) == up.shape[1]:
            raise BadAdapter(f"its {CONFIG_FILE} gives {name} the rank {rank}, and its weights {len(down)}")
        like = layer.get_parameter("weight")
        if not like.is_floating_point() or like.itemsize < 2:
            raise BadAdapter(f"the base's {name} is quantised; serve it on the base as that was before")
        change = LowRank(down.to(like), (up.float().T * self.config.scale(name)).to(like))
        # Adapters are multiplied together, so one's infinity would spoil the others' answers.
        if not all(matrix.isfinite().all() for matrix in change):
            raise BadAdapter(f"its weights for {name} are NaN or infinite in {like.dtype}")
        return change


def apply_each(adapters: Sequence[Adapter], stock: nn.Module) -> Iterator[str]:
    """Yield each name that is served, "" first, while the stock model has that adapter alone."""
    if all(adapter.name for adapter in adapters):
        yield ""
    for adapter in adapters:
        with contextlib.ExitStack() as restore:
            for name, change in adapter.read(stock).items():
                restore.callback(stock.set_submodule, name, layer := stock.get_submodule(name))
                stock.set_submodule(name, _Adapted(layer, change))
            yield adapter.name


class _Adapted(nn.Module):
    """LoRA as it is defined, for the checks to compare a backend's with."""

    def __init__(self, layer: nn.Module, change: LowRank) -> None:
        super().__init__()
        self.layer, self.weight, self.bias, self.change = layer, layer.weight, layer.bias, change

    def forward(self, rows: Tensor) -> Tensor:
        output: Tensor = self.layer(rows) + rows @ self.change.down.T @ self.change.up
        return output


def is_adapter(options: EngineOptions) -> bool:
    """Trainers often leave a config.json beside an adapter, and an adapter beside a merged model."""
    if not peft_utils.find_adapter_config_file(options.model, revision=options.revision):
        return False
    return not any(hub.has_file(options.model, file, revision=options.revision) for file in MODEL_FILES)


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
def adapter_errors(name: str, source: EngineOptions) -> Iterator[None]:
    what = f"the adapter {name} ({source.model})" if name else source.model
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, BadAdapter) else failure_reason(error, source)
        raise ModelLoadError(f"cannot load {what}: {reason}") from error


def _load(path: Path, content: bytes) -> dict[str, Tensor]:
    """From bytes, since tensors that were mapped from the file would change with it."""
    try:
        if path.suffix == ".safetensors":
            tensors = safetensors.torch.load(content)
        else:
            tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        return {key.removeprefix(_PREFIX): tensor for key, tensor in tensors.items()}
    except Exception as error:
        raise BadAdapter(f"{path.name} is damaged, or holds more than tensors; copy it again") from error


def _layers_in(tensors: dict[str, Tensor]) -> list[str]:
    return sorted({found["layer"] for key in tensors if (found := _LORA_WEIGHT.fullmatch(key))})


def _shape(layer: nn.Module) -> tuple[int, int] | None:
    """A linear layer's inputs and outputs."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else None


def _refuse_other_weights(tensors: dict[str, Tensor], model: nn.Module, names: LayerNames) -> None:
    """PEFT saves the base's embeddings beside an adapter of the output layer, trained or not."""
    own = dict(model.named_parameters(remove_duplicate=False))
    for key, tensor in tensors.items():
        layer, _, part = key.replace(".base_layer.", ".").rpartition(".")
        weight = own.get(f"{names.find(layer)}.{part}")
        if weight is None or not torch.equal(tensor.to(weight), weight):
            raise BadAdapter(f"it holds {key}, and only LoRA on linear layers is supported; {MERGE_IT}")
