"""An encoder's ladder: each way to run it, fastest first, in each dtype that it may take."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from sentence_transformers.base.model import BaseModel
from torch import Tensor, nn

from busload.workers.engines.encoder.heads import Head
from busload.workers.engines.encoder.packed import PackedBatch
from busload.workers.engines.encoder.paths import (
    EncoderPath,
    Layers,
    OurLayers,
    PackedPath,
    PaddedPath,
    StockLayers,
)
from busload.workers.engines.encoder.precision import loaded_dtype
from busload.workers.engines.encoder.probes import Probes
from busload.workers.engines.encoder.prompts import NO_PROMPT
from busload.workers.engines.encoder.tokens import DirectTokenizer, EncoderTokenizer, Tokenized
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.hardware.devices import dtype_name, encoder_dtypes
from busload.workers.engines.ladder import Checked, Rung
from busload.workers.engines.models.bert import is_bert
from busload.workers.engines.models.layers import LayerMaker, sample_inputs
from busload.workers.engines.models.stock import swap_linears, widen
from busload.workers.engines.ops.backends import open_ops
from busload.workers.engines.ops.checks import check_attention, simplified
from busload.workers.engines.ops.cpu.int8 import SENTENCES
from busload.workers.engines.ops.interface import Ops
from busload.workers.engines.protocol import EngineOptions

# How far a path may stray from the stock forward pass, relative to the size of an answer.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05, torch.int8: 0.3}

MakePath = Callable[[torch.dtype], EncoderPath]


class Budget(NamedTuple):
    """The most that a batch holds. A longer item runs alone."""

    items: int
    tokens: int


@dataclass(frozen=True)
class EncoderSpec:
    """What differs between the encoder engines."""

    output: str  # the stock model's feature that holds the answers
    texts_per_item: tuple[int, ...]  # 1 for a text, 2 for a pair, or both
    load: Callable[[EngineOptions], BaseModel]
    head: Callable[[Any], Head]


class EncoderRungs:
    """A rung that changes the stock model takes it. A later one loads it again, as `options` say."""

    def __init__(
        self,
        model: BaseModel,
        spec: EncoderSpec,
        tokenizer: EncoderTokenizer,
        probes: Probes,
        options: EngineOptions,
        cores: CoreShare,
        budget: Budget,
    ) -> None:
        self._spec = spec
        self._options = options
        self._cores = cores
        self._budget = budget
        self._tokenizer = tokenizer
        self._probes = probes
        self._device = model.device
        dtypes = encoder_dtypes(options.dtype, model.device)
        loaded = dtypes.index(loaded_dtype(model))
        self._dtypes = [torch.int8] if options.dtype == "int8" else dtypes[loaded:]
        self._first_model = weakref.ref(model)
        self._held = {self._dtypes[0]: model}  # one at most
        self._unchecked = ExitStack()  # closes the backend of a path that is never finished

    def __iter__(self) -> Iterator[Rung[EncoderPath]]:
        for dtype in self._dtypes:
            for way, make in self._ways():
                name = f"{way}, {dtype_name(dtype)}"
                yield Rung(name, partial(self._build, name, make, dtype), dtype=dtype_name(dtype))

    def _ways(self) -> Iterator[tuple[str, MakePath]]:
        yield "packed, our layers", self._our_layers
        if self._options.dtype == "int8":  # any other path would have another fingerprint
            return
        yield "packed, stock layers", self._stock_layers
        yield "padded, our linear layers", self._our_linears
        yield "padded", lambda dtype: self._padded(self._model(dtype), pad=True)
        # In some models, such as ConvBERT, padding leaks into the answer.
        yield "equal lengths only", lambda dtype: self._padded(self._model(dtype), pad=False)

    @torch.no_grad()
    def _build(self, name: str, make: MakePath, dtype: torch.dtype) -> Checked[EncoderPath]:
        with self._unchecked:
            path = make(dtype)
            distance = self._probes.check(path)
            self._unchecked.pop_all()
        # The stock model's answers have the first dtype's rounding in them.
        tolerance = max(_TOLERANCE[dtype], _TOLERANCE[self._dtypes[0]])
        checked = Checked(path, f"{name}, {self._device}", distance, tolerance)
        return replace(checked, reopen=partial(self._reopen, checked))

    @torch.no_grad()
    def _reopen(self, checked: Checked[EncoderPath]) -> Checked[EncoderPath]:
        path = checked.path
        with ExitStack() as on_failure:
            on_failure.callback(path.close)
            if path.ops:
                path.ops.reopen()
            if isinstance(path, PackedPath):
                self._probes.warm_up(path.ops, path, *self._budget)
            distance = self._probes.check(path, briefly=True)
            on_failure.pop_all()
        return replace(checked, distance=distance)

    def _our_layers(self, dtype: torch.dtype) -> EncoderPath:
        model = self._model(dtype)
        backbone, head = self._packable_backbone(model), self._spec.head(model)
        if not is_bert(backbone):
            raise NotImplementedError("it is not a stock model of the BERT family")
        if hasattr(backbone, "peft_config"):
            raise NotImplementedError("it is an adapter, which has not been merged into its base")
        ops = self._move_to_backend(dtype)
        samples = self._linear_inputs(model, SENTENCES) if dtype == torch.int8 else None
        layers = OurLayers(LayerMaker(ops, backbone, samples=samples), backbone)
        return self._packed(ops, layers, head, dtype)

    def _stock_layers(self, dtype: torch.dtype) -> EncoderPath:
        model = self._model(dtype)
        backbone, head = self._packable_backbone(model), self._spec.head(model)
        if not backbone.is_backend_compatible():
            raise NotImplementedError(f"{type(backbone).__name__} has attention of its own")
        ops = self._move_to_backend(dtype)
        if ops.has_faster_linear:
            self._swap_linears(ops, model)
        layers = StockLayers(ops, backbone, PackedBatch(self._items(SENTENCES[:1])))
        return self._packed(ops, layers, head, dtype)

    def _our_linears(self, dtype: torch.dtype) -> EncoderPath:
        model = self._model(dtype)
        if model.transformers_model is None:
            raise NotImplementedError("it has no transformer")
        ops = self._open_ops(dtype)
        if not ops.has_faster_linear:
            raise NotImplementedError("torch's are as fast here")
        self._held.clear()
        self._swap_linears(ops, model)
        return self._padded(model, pad=True, ops=ops)

    def _packed(self, ops: Ops, layers: Layers, head: Head, dtype: torch.dtype) -> EncoderPath:
        for spec in dict.fromkeys(map(simplified, layers.attention_specs)):
            check_attention(ops, spec, dtype, cached=False)
        path = PackedPath(ops, layers, head, self._cores)
        self._probes.warm_up(ops, path, *self._budget)  # first, so that the probes check what was captured
        return path

    def _padded(self, model: BaseModel, *, pad: bool, ops: Ops | None = None) -> EncoderPath:
        return PaddedPath(model, self._spec.output, self._tokenizer, self._cores, pad=pad, ops=ops)

    def _packable_backbone(self, model: BaseModel) -> Any:
        if not isinstance(self._tokenizer, DirectTokenizer):
            raise NotImplementedError("the model has preprocessing of its own")
        return _backbone(model)

    def _swap_linears(self, ops: Ops, model: BaseModel) -> None:
        called = self._linear_inputs(model, SENTENCES[:1])
        names = [name for name in called if not name.startswith("pooler")]  # the head stays in float32
        swap_linears(LayerMaker(ops, _backbone(model)), _backbone(model), names)
        widen(model)

    def _linear_inputs(self, model: BaseModel, texts: Sequence[str]) -> dict[str, Tensor]:
        path = self._padded(model, pad=False)
        return sample_inputs(_backbone(model), partial(path.answer, self._items(texts)))

    def _items(self, texts: Sequence[str]) -> list[Tokenized]:
        """A model that takes pairs gets each text with another."""
        pairs = zip(reversed(texts), texts, strict=True)
        sources = [pair[-max(self._spec.texts_per_item) :] for pair in pairs]
        return self._tokenizer.tokenize(sources, NO_PROMPT)

    def _model(self, dtype: torch.dtype) -> BaseModel:
        if dtype not in self._held:
            # There may be no room for two. The first lives on if a tokenizer uses its preprocessing.
            if (first := self._first_model()) is not None:
                _empty(first)
            self._held.clear()
            gc.collect()
            self._held[dtype] = self._spec.load(replace(self._options, dtype=dtype_name(dtype)))
        return self._held[dtype]

    def _move_to_backend(self, dtype: torch.dtype) -> Ops:
        """From here on, the model is no longer the stock one."""
        ops = self._open_ops(dtype)
        self._held.clear()
        return ops

    def _open_ops(self, dtype: torch.dtype) -> Ops:
        ops = open_ops(self._device, dtype, self._cores, graphs=not self._options.no_cuda_graphs)
        self._unchecked.callback(ops.close)
        return ops


def _backbone(model: BaseModel) -> Any:
    transformer: Any = model.transformers_model
    return transformer.base_model


def _empty(model: BaseModel) -> None:
    for layers in [part for part in model.modules() if isinstance(part, nn.ModuleList)]:
        del layers[:]  # a backend may hold their weights
    model.to("meta")
