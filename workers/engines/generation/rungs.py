"""A language model's ladder: our layers, its stock layers on our attention, and `generate()`."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.paged.checks import check_adapters, check_model
from busload.workers.engines.generation.paged.engine import PagedEngine
from busload.workers.engines.generation.paged.int8 import Int8Trial
from busload.workers.engines.generation.paged.runner import LlamaRunner, ModelRunner, T5Runner
from busload.workers.engines.generation.paged.stock import StockRunner, refusal
from busload.workers.engines.generation.reference import TOLERANCES, StockReference
from busload.workers.engines.generation.windowed.engine import WindowedEngine
from busload.workers.engines.generation.windowed.model import PaddedModel, may_swap_linears
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.ladder import Checked, Rung, require_close, require_stock
from busload.workers.engines.models.layers import LayerMaker
from busload.workers.engines.models.llama import is_llama
from busload.workers.engines.models.t5 import is_t5
from busload.workers.engines.ops.backends import BACKENDS, Backend, open_ops
from busload.workers.engines.ops.checks import check_attention, simplified
from busload.workers.engines.ops.interface import Ops
from busload.workers.engines.weights import UnfitModel

GenerationPath = PagedEngine | WindowedEngine
Start = Callable[[ModelCheckpoint], GenerationPath]  # an engine, on a model that has been prepared


class GenerationRungs:
    """Holds one copy of the model at a time. A rung takes it apart, so the next loads it again."""

    def __init__(self, checkpoint: ModelCheckpoint, model: Any, cores: CoreShare) -> None:
        self._checkpoint = checkpoint
        self._cores = cores
        self._stock = model
        self._refusal = None if is_t5(model) else refusal(model)
        self._runners = _runners(model)
        self._may_swap_linears = checkpoint.device.type == "cpu" and may_swap_linears(model)
        try:
            self._reference = None if self._refusal else StockReference(checkpoint, model)
        except ValueError as error:  # as from a model that only drafts for another
            raise UnfitModel(f"it cannot continue a text on its own ({error})") from error
        # Taken at load and kept, so that a device that has since gone wrong cannot pass itself.
        self._windowed_logits = self._reference.windowed if self._reference else None

    def __iter__(self) -> Iterator[Rung[GenerationPath]]:
        backends = BACKENDS[self._checkpoint.device.type]
        if self._checkpoint.is_int8:  # the rungs below it are for after a failed audit
            best = self._runners[0]
            build = partial(self._paged, best, backends[0], torch.int8)
            yield Rung(f"paged, {best.name}, int8", build, required=True)
        for backend, runner in product(backends, self._runners):
            build = partial(self._paged, runner, backend, self._checkpoint.dtype)
            yield Rung(f"paged, {runner.name}{backend.label}", build)
        if self._may_swap_linears:
            yield Rung("windowed, our linear layers", partial(self._windowed, swapped=True))
        yield Rung("windowed", partial(self._windowed, swapped=False))

    def grant(self, memory_bytes: int | None) -> None:
        """For the paths that are made from now on."""
        options = replace(self._checkpoint.options, memory_bytes=memory_bytes)
        self._checkpoint = replace(self._checkpoint, options=options)

    @torch.no_grad()
    def _paged(
        self, kind: type[ModelRunner], backend: Backend, dtype: torch.dtype
    ) -> Checked[GenerationPath]:
        checkpoint, reference = self._checkpoint, self._reference
        if reference is None:
            raise NotImplementedError(self._refusal)
        ops = backend.open(checkpoint.device, dtype, self._cores, not checkpoint.options.no_cuda_graphs)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(ops.close)
            model = self._take_stock()
            int8 = Int8Trial(checkpoint, model) if dtype == torch.int8 else None
            adapters = [adapter.read(model) for adapter in checkpoint.adapters]
            make = LayerMaker(ops, model, adapters, int8.take_samples() if int8 else None)
            runner = kind(checkpoint, make, model)
            del model, make, adapters  # the cache needs their memory
            for spec in {simplified(layer) for layer in runner.layers}:
                check_attention(ops, spec, dtype, cached=True)
            if int8:
                int8.require_small_loss(runner)
            distance = check_model(runner, reference)
            require_stock(distance, TOLERANCES[dtype])  # before a cache is allocated and graphs are captured
            if checkpoint.adapter_fingerprints:
                distance = max(check_adapters(runner, reference), distance)
                require_stock(distance, TOLERANCES[dtype])
            start = partial(PagedEngine, runner=runner, reference=reference, cores=self._cores, dtype=dtype)
            checked = self._start(start, ops, dtype)
            on_failure.pop_all()
        return replace(checked, distance=max(checked.distance, distance))

    @torch.no_grad()
    def _windowed(self, *, swapped: bool) -> Checked[GenerationPath]:
        checkpoint, model = self._checkpoint, self._take_stock()
        ops = open_ops(checkpoint.device, checkpoint.dtype, self._cores) if swapped else None
        with contextlib.ExitStack() as on_failure:
            if ops:
                on_failure.callback(ops.close)
            padded = PaddedModel(checkpoint, model, ops, self._windowed_logits)
            self._windowed_logits = padded.expected[""]
            start = partial(WindowedEngine, model=padded, cores=self._cores)
            checked = self._start(start, padded.ops, checkpoint.dtype)
            what = "transformers' generate() differs from this model's own forward pass"
            require_close(what, checked.distance, checked.tolerance)
            on_failure.pop_all()
        return checked

    def _start(self, start: Start, ops: Ops, dtype: torch.dtype) -> Checked[GenerationPath]:
        """An engine audits itself once as it starts."""
        engine = start(self._checkpoint)
        distance = engine.audit.take()
        assert distance is not None
        reopen = partial(self._reopen, start, ops, dtype)
        return Checked(engine, engine.info.description, distance, TOLERANCES[dtype], reopen)

    @torch.no_grad()
    def _reopen(self, start: Start, ops: Ops, dtype: torch.dtype) -> Checked[GenerationPath]:
        self._cores.adjust()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(ops.close)
            ops.reopen()
            checked = self._start(start, ops, dtype)
            on_failure.pop_all()
        return checked

    def _take_stock(self) -> Any:
        model, self._stock = self._stock, None
        if model is None:
            gc.collect()  # there may be no room for two
            model = self._checkpoint.load_model()
        return model


def _runners(model: Any) -> list[type[ModelRunner]]:
    if is_t5(model):
        return [T5Runner]
    return [LlamaRunner, StockRunner] if is_llama(model) else [StockRunner]
