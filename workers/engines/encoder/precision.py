"""Opens an encoder in its dtype: in half precision, with a float32 head; in float16, only if it has room."""

import gc
import logging
from collections.abc import MutableMapping
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import Transformer
from sentence_transformers.util import batch_to_device
from torch import Tensor, nn

from busload.workers.engines.encoder.checkpoint import EncoderCheckpoint
from busload.workers.engines.encoder.heads import is_classifier
from busload.workers.engines.encoder.prompts import Prompt, tasks_of
from busload.workers.engines.encoder.tokens import StockTokenizer
from busload.workers.engines.failures import first_line
from busload.workers.engines.hardware.devices import dtype_name, encoder_dtypes, pick_device
from busload.workers.engines.protocol import EngineOptions
from busload.workers.engines.weights import UnfitModel, require_vocabulary

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=BaseModel)

# A quarter of the range, since other texts will reach further than the probe.
_FLOAT16_PEAK = torch.finfo(torch.float16).max / 4
_PROBE = "A bus leaves when it is full, or at 18:45 (see §2). Él dijo: «¿Cuándo sale?»\n東京行き"


def load_model(
    model_class: type[Model], checkpoint: EncoderCheckpoint, options: EngineOptions, **extras: Any
) -> Model:
    device = pick_device(options.device, options.dtype)
    # sentence-transformers drops an adapter's `revision`, and would load its `main`.
    pinned = {"adapter_kwargs": {"revision": checkpoint.commit}} if checkpoint.base else {}

    def open_in(dtype: torch.dtype) -> Model:
        stock = partial(
            model_class,
            checkpoint.options.model,
            device=str(device),
            revision=checkpoint.commit,
            trust_remote_code=options.trust_remote_code,
            model_kwargs={"dtype": dtype, **pinned},
            **extras,
        )
        model = checkpoint.load(stock, _probe)
        model.to(dtype).eval()
        if dtype != torch.float32:
            _widen_head(model)
        return model

    first, *wider = encoder_dtypes(options.dtype, device)
    model = open_in(first)
    if not wider or _fits_float16(model):
        return model
    log.info("%s runs in %s: its values are too large for float16", options.model, dtype_name(wider[0]))
    del model
    gc.collect()  # there may be no room for two
    return open_in(wider[0])


def loaded_dtype(model: BaseModel) -> torch.dtype:
    """That of its layers. Its head may be wider, and RoBERTa's comes first among its parameters."""
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    return min(dtypes, key=attrgetter("itemsize"))


@torch.inference_mode()
def _probe(model: BaseModel) -> Tensor:
    """Its answers to one text, by each route."""
    for module in model.modules():
        if isinstance(module, Transformer) and module.tokenizer is not None:
            require_vocabulary(module.tokenizer)
    scores = isinstance(model, CrossEncoder)
    stock = StockTokenizer(model)
    answers = []
    for prompt in (Prompt(task=task) for task in (None, *tasks_of(model))):
        try:
            features = stock.pad(stock.tokenize([(_PROBE,) * (2 if scores else 1)], prompt))
            features = model.eval()(batch_to_device(features, model.device), **prompt.arguments)
            answers.append(features["scores" if scores else "sentence_embedding"].flatten())
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            reason = f"{type(error).__name__}: {first_line(error)}"
            raise UnfitModel(f"sentence-transformers itself cannot run it on a text ({reason})") from error
    return torch.cat(answers)


def _fits_float16(model: BaseModel) -> bool:
    """Whether every layer's output stays well inside the range. A norm can hide an overflow before it."""
    peaks = []

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            peaks.append(output.abs().max().float())
        if inputs and isinstance(inputs[0], Tensor) and "Norm" in type(layer).__name__:  # the residual stream
            peaks.append(inputs[0].abs().max().float())

    hooks = [layer.register_forward_hook(note) for layer in model.modules() if not any(layer.children())]
    _probe(model)
    for hook in hooks:
        hook.remove()
    return bool(torch.stack(peaks).max() <= _FLOAT16_PEAK) if peaks else True


def _widen_head(model: BaseModel) -> None:
    """Run what follows the transformer in float32. In bfloat16, logits past 8 move in steps of 0.06."""
    transformer, *head = model
    if not isinstance(transformer, Transformer):
        return
    stock: Any = model.transformers_model
    if is_classifier(type(stock).__name__) and stock.base_model is not stock:
        head += [child for child in stock.children() if child is not stock.base_model]
        head += [child for name, child in stock.base_model.named_children() if name == "pooler"]
    for module in head:
        module.float().register_forward_pre_hook(lambda _, inputs: tuple(map(_widened, inputs)))


def _widened(value: Any) -> Any:
    if isinstance(value, MutableMapping):  # sentence-transformers' features
        value.update({name: _widened(part) for name, part in value.items()})
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
