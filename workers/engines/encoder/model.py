"""What the encoder engines share: a model on the fastest path that gives its own answers."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from sentence_transformers.base.model import BaseModel

from busload.workers.engines.encoder.checkpoint import EncoderCheckpoint
from busload.workers.engines.encoder.limits import longest_input
from busload.workers.engines.encoder.paths import EncoderOutput, EncoderPath, PaddedPath
from busload.workers.engines.encoder.precision import loaded_dtype
from busload.workers.engines.encoder.preprocessing import Preprocessing
from busload.workers.engines.encoder.probes import Probe, Probes
from busload.workers.engines.encoder.rungs import Budget, EncoderRungs, EncoderSpec
from busload.workers.engines.encoder.tokens import StockTokenizer, Tokenized
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.hardware.devices import free_memory
from busload.workers.engines.hardware.holdings import held_bytes
from busload.workers.engines.hardware.probe_length import affordable_tokens
from busload.workers.engines.ladder import Ladder
from busload.workers.engines.locks import DEVICE
from busload.workers.engines.protocol import EngineInfo, EngineOptions, Item, fingerprint
from busload.workers.engines.reloading import Reloadable, Reopen

log = logging.getLogger(__name__)

# Generous: a token's live activations come to about 16 times the model's width, and the GPU may be shared.
_ACTIVATION_WIDTHS = 128


class Encoder(Reloadable):
    """An engine adds `prepare` and `run`. `facts` are whatever else decides its answers."""

    def __init__(
        self,
        model: BaseModel,
        spec: EncoderSpec,
        checkpoint: EncoderCheckpoint,
        options: EngineOptions,
        **facts: object,
    ) -> None:
        cores = CoreShare(options.threads)
        options = self._options = replace(options, device=str(model.device))
        stock = StockTokenizer(model)
        preprocessing = self._preprocessing = Preprocessing(model, stock, spec.texts_per_item, options)
        stock_path = PaddedPath(model, spec.output, stock, cores, pad=False)
        self._probes = Probes(stock_path, preprocessing, affordable_tokens(model))
        self._may_leave_float16 = options.dtype != "float16"
        facts |= {"max_tokens": longest_input(model), **preprocessing.prompts.facts}
        items, tokens = _default_budget(model, cores)
        budget = Budget(options.max_batch_size or items, options.max_batch_tokens or tokens)
        rungs = EncoderRungs(model, spec, preprocessing.tokenizer, self._probes, options, cores, budget)
        self._words = sum(getattr(part, "num_embeddings", 0) for part in model.modules())
        self._ladder: Ladder[EncoderPath] = Ladder(options.model, rungs)
        quantisation = "int8" if options.dtype == "int8" else None
        self.info = EngineInfo(
            fingerprint(weights=checkpoint.weights + checkpoint.base, quantisation=quantisation, **facts),
            max_batch_size=budget.items,
            max_batch_tokens=budget.tokens,
            description=self._ladder.description,
            device=str(options.device),
            memory_bytes=held_bytes(self, torch.device(str(options.device))),
            revision=checkpoint.commit,
            max_tokens=preprocessing.limit,
            dtype=self._ladder.dtype,
            ladder=self._ladder,
            tokenizer=preprocessing.published,
        )

    def _close(self) -> None:
        self._ladder.close()
        del self._preprocessing  # the stock tokenizer holds the model

    def _suspended(self) -> Reopen:
        engine, reopen_ladder = copy.copy(self), self._ladder.suspended()

        def reopen(options: EngineOptions) -> Encoder:
            ladder = engine._ladder = reopen_ladder()
            engine.info = replace(
                engine.info, description=ladder.description, dtype=ladder.dtype, ladder=ladder
            )
            return engine

        return reopen

    def _answer(self, items: Sequence[Item]) -> EncoderOutput:
        batch: list[Tokenized] = [item.payload.text for item in items]
        ladder = self._ladder
        probe = self._probes.for_audit(ladder.audits.total(), batch[0].prompt)
        if ladder.audit_is_due(
            sum(item.tokens for item in items), len(probe.item.ids) + ladder.path.allowance
        ):
            output = self._audited(batch, probe)
        else:
            output = self._on_device(batch)
        if self._overflowed(output) and self._leave_float16():
            return self._audited(batch, probe)
        return output

    def _audited(self, batch: Sequence[Tokenized], probe: Probe) -> EncoderOutput:
        """The batch's answers, from the first path on which the probe among them comes out right."""
        while True:
            rows, padding = self._on_device([*batch, probe.item])
            distance = self._probes.distance(probe, rows[-1])
            if self._ladder.passes_audit(distance):
                return EncoderOutput(rows[:-1], padding)
            self._ladder.fall_back(distance)

    def _on_device(self, batch: Sequence[Tokenized]) -> EncoderOutput:
        with DEVICE:
            return self._ladder.path.answer(batch)

    def _overflowed(self, output: EncoderOutput) -> bool:
        """A caller's text can overflow float16 where the probes did not."""
        is_watched = self._may_leave_float16 and self._ladder.dtype == "float16"
        return is_watched and not np.isfinite(output.rows).all()

    def _leave_float16(self) -> bool:
        """Returns whether the dtype is now wider."""
        self._may_leave_float16 = False
        # If nothing wider fits, the text fails alone. An exit would only pass it on to end the next worker.
        self._ladder.demote()
        has_left = self._ladder.dtype != "float16"
        outcome = "it now runs" if has_left else "no wider dtype works here, so it still runs"
        log.warning("%s overflowed float16; %s as %s", self._options.model, outcome, self._ladder.description)
        return has_left


def _default_budget(model: BaseModel, cores: CoreShare) -> tuple[int, int]:
    """Items and tokens. A CPU gains nothing from large batches; a GPU needs them to stay busy."""
    if model.device.type == "cpu":
        counted = min(max(cores.most, 2), 16)
        return 16 * counted, 512 * counted
    width = getattr(getattr(model.transformers_model, "config", None), "hidden_size", 1024)
    tokens = gpu_token_budget(free_memory(model.device), width * loaded_dtype(model).itemsize)
    return min(tokens // 16, 1024), tokens


def gpu_token_budget(free_bytes: int, state_bytes: int) -> int:
    """The largest power of two from 1,024 to 32,768 whose activations fit; `state_bytes` is one token's."""
    fitting = max(free_bytes // (_ACTIVATION_WIDTHS * state_bytes), 1024)
    return min(1 << fitting.bit_length() - 1, 32768)
