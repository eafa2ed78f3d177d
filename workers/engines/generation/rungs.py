"""A language model's ladder: the paged path with each decoder and attention, and then windowed batches."""

import gc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from busload.workers.engines.generation.adapters.stacked import StackedAdapters
from busload.workers.engines.generation.attention.cache import LayerShape, Unsupported
from busload.workers.engines.generation.attention.gather import GatherAttention, PagedAttention
from busload.workers.engines.generation.attention.sparse import SparseAttention
from busload.workers.engines.generation.attention.varlen import GroupedVarlenAttention, VarlenAttention
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.int8.loss import LossCheck
from busload.workers.engines.generation.paged.checks import check_adapters, check_kernel, check_model
from busload.workers.engines.generation.paged.decoder import StockDecoder, layer_shapes, refuse_unknown_layers
from busload.workers.engines.generation.paged.engine import PagedEngine
from busload.workers.engines.generation.paged.llama import FusedLlama, is_llama
from busload.workers.engines.generation.paged.probe import ResidentProbe
from busload.workers.engines.generation.paged.runner import ModelRunner
from busload.workers.engines.generation.paged.traced import TracedLlama
from busload.workers.engines.generation.reference import INT8_TOLERANCE, TOLERANCES, StockReference
from busload.workers.engines.generation.windowed.engine import WindowedEngine
from busload.workers.engines.generation.windowed.model import PaddedModel
from busload.workers.engines.generation.windowed.model import PaddedModel
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.hardware.linear import halve_weights, speed_up_linears
from busload.workers.engines.ladder import Checked, Rung, require_close, require_stock
from busload.workers.engines.weights import UnfitModel

GenerationPath = PagedEngine | WindowedEngine


class _Decoder(NamedTuple):
    tuned: bool
    module: nn.Module
    layers: list[LayerShape]
    adapters: StackedAdapters


class GenerationRungs:
    """Holds one copy of the model at a time. Making a decoder changes it, so the next loads it again."""

    def __init__(self, checkpoint: ModelCheckpoint, model: Any, cores: CoreShare) -> None:
        self._checkpoint = checkpoint
        self._cores = cores
        self._tolerance = TOLERANCES[checkpoint.dtype]
        self._is_llama = is_llama(model)
        self._stock = model
        self._decoder: _Decoder | None = None
        self._refusals: dict[bool, str] = {}  # why the tuned or the stock decoder cannot be made
        self._reference: StockReference | None = None
        try:
            refuse_unknown_layers(model)
            self._reference = StockReference(checkpoint, model)
        except Unsupported as refusal:
            self._refusals[False] = str(refusal)
        except ValueError as error:  # as from a model that only drafts for another
            raise UnfitModel(f"it cannot continue a text on its own ({error})") from error

    def __iter__(self) -> Iterator[Rung[GenerationPath]]:
        if self._checkpoint.is_int8:  # the rungs below it are for after a failed audit
            yield Rung("paged on ONNX Runtime, int8", self._int8, required=True)
        if self._reference is None:  # this rung only reports why the model was refused
            yield Rung("paged", partial(self._paged, tuned=False, attention=GatherAttention, graphs=False))
        else:
            yield from self._paged_rungs()
        yield Rung("windowed", self._windowed)

    def _paged_rungs(self) -> Iterator[Rung[GenerationPath]]:
        can_tune = self._is_llama or self._checkpoint.device.type == "cpu"
        attentions = fast_attentions(self._checkpoint)
        attentions.append((GatherAttention, False))
        for tuned in (True, False) if can_tune else (False,):
            for attention, graphs in attentions:
                name = f"paged, {'tuned' if tuned else 'stock'} layers, {attention.name} attention"
                build = partial(self._paged, tuned, attention, graphs)
                if tuned and self._is_llama and attention is SparseAttention:
                    yield Rung(f"{name}, traced", partial(build, traced=True))
                yield Rung(f"{name}, CUDA graphs" if graphs else name, build)

    @torch.no_grad()
    def _paged(
        self, tuned: bool, attention: type[PagedAttention], graphs: bool, traced: bool = False
    ) -> Checked[GenerationPath]:
        checkpoint = self._checkpoint
        _, decoder, layers, adapters = self._decoder_for(tuned)
        assert self._reference
        if traced:
            assert isinstance(decoder, FusedLlama)
            decoder = TracedLlama(decoder, adapters)
        runner = ModelRunner(decoder, layers, attention, graphs, adapters)
        check_kernel(runner, checkpoint)
        distance = check_model(runner, checkpoint, self._reference)
        require_stock(distance, self._tolerance)  # before a cache is allocated and graphs are captured
        if checkpoint.adapter_fingerprints:
            distance = max(check_adapters(runner, checkpoint, self._reference), distance)
            require_stock(distance, self._tolerance)
        probe = ResidentProbe(self._reference, attention.block_size)
        return self._checked(PagedEngine(checkpoint, runner, self._cores, probe), distance)

    @torch.no_grad()
    def _int8(self) -> Checked[GenerationPath]:
        from busload.workers.engines.generation.int8.attention import OnnxAttention
        from busload.workers.engines.generation.int8.llama import Int8Llama

        if not (self._reference and self._is_llama):
            raise Unsupported("it is not a stock Llama, Mistral, Qwen 2 or Qwen 3")
        checkpoint, model = self._checkpoint, self._take_stock()
        loss = LossCheck(checkpoint, model)
        decoder = Int8Llama(checkpoint, model, self._cores.most)
        del model
        runner = ModelRunner(decoder, decoder.layers, OnnxAttention, precision="int8")
        check_kernel(runner, checkpoint)
        loss.require_small(runner)
        distance = check_model(runner, checkpoint, self._reference)
        probe = ResidentProbe(self._reference, OnnxAttention.block_size)
        # What is left for torch is tiny, and its idle threads would spin on the cores that the graph needs.
        engine = PagedEngine(checkpoint, runner, CoreShare(threads=1), probe)
        return replace(self._checked(engine, distance), tolerance=INT8_TOLERANCE)

    @torch.no_grad()
    def _windowed(self) -> Checked[GenerationPath]:
        short = self._reference.short if self._reference else None
        expected = short.logits[len(short.tokens)] if short else None
        engine = WindowedEngine(
            self._checkpoint, PaddedModel(self._checkpoint, self._take_stock(), None, expected), self._cores
        )
        checked = self._checked(engine, 0.0)
        what = "transformers' generate() differs from this model's own forward pass"
        require_close(what, checked.distance, checked.tolerance)
        return checked

    def _checked(self, engine: GenerationPath, distance: float) -> Checked[GenerationPath]:
        """An engine audits itself once as it starts."""
        first = engine.audit.take()
        assert first is not None
        return Checked(engine, engine.info.description, max(first, distance), self._tolerance)

    def _decoder_for(self, tuned: bool) -> _Decoder:
        if tuned in self._refusals:
            raise Unsupported(self._refusals[tuned])
        if self._decoder is None or self._decoder.tuned != tuned:
            try:
                self._decoder = self._make_decoder(self._take_stock(), tuned)
            except Unsupported as refusal:
                self._refusals[tuned] = str(refusal)
                raise
        return self._decoder

    def _make_decoder(self, model: Any, tuned: bool) -> _Decoder:
        adapters = StackedAdapters(self._checkpoint.adapters, model)
        decoder = FusedLlama(model) if tuned and self._is_llama else StockDecoder(model)
        if tuned:
            halve_weights(decoder)
            speed_up_linears(decoder)
        adapters.attach(decoder.place_of)
        config = self._checkpoint.config.get_text_config()
        return _Decoder(tuned, decoder, layer_shapes(decoder, config, self._checkpoint.device), adapters)

    def _take_stock(self) -> Any:
        model, self._stock = self._stock, None
        if model is not None:
            return model
        self._decoder = None
        gc.collect()  # there may be no room for two
        return self._checkpoint.load_model()


def fast_attentions(checkpoint: ModelCheckpoint) -> list[tuple[type[PagedAttention], bool]]:
    """The kernels that may beat gathering, fastest first, each with whether it decodes from CUDA graphs."""
    if checkpoint.device.type != "cuda":
        return [(SparseAttention, False)] if checkpoint.dtype == torch.float32 else []
    if checkpoint.dtype == torch.float32:
        return []
    # A step with an adapter is never a graph.
    graphs = [False] if checkpoint.options.no_cuda_graphs or checkpoint.is_an_adapter else [True, False]
    return [(kernel, each) for each in graphs for kernel in (GroupedVarlenAttention, VarlenAttention)]
