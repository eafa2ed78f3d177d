"""An encoder's ladder: each way to run it, fastest first, in each precision that it may take."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sentence_transformers.base.model import BaseModel
from torch import nn

from busload.workers.engines.encoder.paths.on_torch import EncoderPath, PackedPath, PaddedPath
from busload.workers.engines.encoder.paths.row import Head
from busload.workers.engines.encoder.prompts import NO_PROMPT
from busload.workers.engines.encoder.tokens import DirectTokenizer
from busload.workers.engines.encoder.trial import EncoderSpec, Trial
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.hardware.devices import dtype_name, encoder_dtypes, has_onnx
from busload.workers.engines.hardware.linear import speed_up_linears
from busload.workers.engines.ladder import Checked, Rung
from busload.workers.engines.protocol import EngineOptions

# How far a path may stray from the stock forward pass, relative to the size of an answer.
_TOLERANCE = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.05, "int8": 0.3}

MakePath = Callable[[BaseModel], EncoderPath]


class EncoderRungs:
    """Holds the stock model only until a rung passes. A later rung loads it again, as `options` say."""

    def __init__(
        self, model: BaseModel, spec: EncoderSpec, trial: Trial, options: EngineOptions, cores: CoreShare
    ) -> None:
        self._spec = spec
        self._options = options
        self._cores = cores
        self._tokenizer = trial.tokenizer
        self._probes = trial.probes
        self._device = model.device
        if options.dtype == "int8":
            self._precisions = ["int8"]
        else:
            dtypes = encoder_dtypes(options.dtype, model.device)
            loaded = next(model.parameters()).dtype
            self._precisions = [dtype_name(dtype) for dtype in dtypes[dtypes.index(loaded) :]]
        self._first_model = weakref.ref(model)
        self._stock: _StockModel | None = _StockModel(model, self._precisions[0])

    def __iter__(self) -> Iterator[Rung[EncoderPath]]:
        for precision in self._precisions:
            for name, make in self._ways(precision):
                yield Rung(f"{name}, {precision}", partial(self._build, make, precision), dtype=precision)

    def _ways(self, precision: str) -> Iterator[tuple[str, MakePath]]:
        on_cpu = self._device.type == "cpu"
        if on_cpu and precision in ("float32", "int8") and has_onnx():
            yield "packed on ONNX Runtime", partial(self._onnx, int8=precision == "int8")
        if precision == "int8":  # any other path would have another fingerprint
            return
        on_torch: dict[str, MakePath] = {
            "packed": lambda model: PackedPath(*self._packable_parts(model)),
            "padded": partial(self._padded, pad=True),
            # In some models, such as ConvBERT, padding leaks into the answer.
            "equal lengths only": partial(self._padded, pad=False),
        }
        for name, make in on_torch.items():
            if on_cpu:
                yield f"{name} with oneDNN layers", partial(_with_onednn, make)
            yield name, make

    def _build(self, make: MakePath, precision: str) -> Checked[EncoderPath]:
        if self._stock is None or self._stock.precision != precision:
            self._drop_weights()
            self._stock = _StockModel(self._spec.load(replace(self._options, dtype=precision)), precision)
        path = make(self._stock.restored())
        distance = self._probes.check(path)
        # The stock model's answers have the first precision's rounding in them.
        tolerance = max(_TOLERANCE[precision], _TOLERANCE[self._precisions[0]])
        if distance <= tolerance:
            self._stock = None
        return Checked(path, f"{path.name}, {precision}, {self._device}", distance, tolerance)

    def _drop_weights(self) -> None:
        """There may be no room for two models. The first lives on if a tokenizer uses its preprocessing."""
        if (first := self._first_model()) is not None:
            first.to("meta")
        if self._stock:
            self._stock = None
            gc.collect()

    def _onnx(self, model: BaseModel, *, int8: bool) -> EncoderPath:
        from busload.workers.engines.encoder.paths.on_onnx import OnnxPath

        return OnnxPath(*self._packable_parts(model), partial(self._rehearse, model) if int8 else None)

    def _rehearse(self, model: BaseModel, texts: Sequence[str]) -> None:
        """A model that takes pairs gets each text with another."""
        pairs = zip(reversed(texts), texts, strict=True)
        sources = [pair[-max(self._spec.texts_per_item) :] for pair in pairs]
        self._padded(model, pad=False).answer(self._tokenizer.tokenize(sources, NO_PROMPT))

    def _padded(self, model: BaseModel, *, pad: bool) -> EncoderPath:
        return PaddedPath(model, self._spec.output, self._tokenizer, self._cores, pad=pad)

    def _packable_parts(self, model: BaseModel) -> tuple[Any, Head, CoreShare]:
        if not isinstance(self._tokenizer, DirectTokenizer):
            raise NotImplementedError("the model has preprocessing of its own")
        transformer: Any = model.transformers_model
        return transformer.base_model, self._spec.head(model), self._cores


def precision_of(rung: str) -> str:
    return rung.rpartition(", ")[2]


def in_float16(rung: str) -> bool:
    return precision_of(rung) == "float16"


def _with_onednn(make: MakePath, model: BaseModel) -> EncoderPath:
    path = make(model)
    if not speed_up_linears(model, rows=(16, 256)):
        raise NotImplementedError("torch's own layers are as fast here")
    return path


class _StockModel:
    """A model, and what it takes to undo a rung's changes to it."""

    def __init__(self, model: BaseModel, precision: str) -> None:
        self.precision = precision
        self._model = model
        self._layers: list[tuple[nn.Module, str, nn.Module]] = [
            (parent, *child) for parent in model.modules() for child in parent.named_children()
        ]
        self._backbone: Any = getattr(model.transformers_model, "base_model", None)
        self._attention = self._backbone and self._backbone.config._attn_implementation

    def restored(self) -> BaseModel:
        for parent, name, layer in self._layers:
            setattr(parent, name, layer)
        if self._backbone and self._backbone.config._attn_implementation != self._attention:
            self._backbone.set_attn_implementation(self._attention)
        return self._model
