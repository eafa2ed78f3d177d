"""What the encoder engines share: a model on the fastest path that gives its own answers."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from sentence_transformers.base.model import BaseModel

from busload.errors import InvalidRequest, ItemError
from busload.workers.engines.encoder.checkpoint import EncoderCheckpoint
from busload.workers.engines.encoder.clipping import Clipper, Source
from busload.workers.engines.encoder.limits import longest_input
from busload.workers.engines.encoder.paths import EncoderOutput
from busload.workers.engines.encoder.prompts import Prompts
from busload.workers.engines.encoder.rungs import EncoderRungs
from busload.workers.engines.encoder.tokens import DirectTokenizer, EncoderTokenizer, Tokenized
from busload.workers.engines.encoder.trial import EncoderSpec, Probe, Trial
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.hardware.devices import free_memory
from busload.workers.engines.ladder import Ladder
from busload.workers.engines.protocol import EngineInfo, EngineOptions, Item, fingerprint

log = logging.getLogger(__name__)

# Generous: a token's live activations come to about 16 times the model's width, and the GPU may be shared.
_ACTIVATION_WIDTHS = 128


class Encoder:
    def __init__(
        self, model: BaseModel, spec: EncoderSpec, checkpoint: EncoderCheckpoint, options: EngineOptions
    ) -> None:
        self._options = options
        self._checkpoint = checkpoint
        self._device = model.device
        self._stated_limit = longest_input(model)
        self._direction = getattr(getattr(model, "tokenizer", None), "truncation_side", "right")
        self._cores = CoreShare(options.threads)
        self._prompts = Prompts(model, options.prompts)
        trial = Trial(model, spec, options.model, self._prompts, self._cores)
        self._limit = trial.limit
        self._clipper = trial.clipper
        self._tokenizer = trial.tokenizer
        self._packed_tokenizer = trial.packed_tokenizer
        self._one_prompt_a_batch = trial.one_prompt_a_batch
        self._probes = trial.probes
        self.width = trial.probes.width
        self._may_leave_float16 = options.dtype != "float16"
        same = replace(options, device=str(self._device))
        self._ladder = Ladder(options.model, EncoderRungs(model, spec, trial, same, self._cores))
        self._budget = self._default_budget(model)

    def describe(self, dimensions: int | None = None, **facts: object) -> EngineInfo:
        """`facts` are whatever else decides the answers."""
        options = self._options
        items, tokens = self._budget
        quantisation = "int8" if options.dtype == "int8" else None
        return EngineInfo(
            fingerprint=fingerprint(
                weights=self._checkpoint.weights + self._checkpoint.base,
                max_tokens=self._stated_limit,
                quantisation=quantisation,
                **self._prompts.facts,
                **facts,
            ),
            max_batch_size=options.max_batch_size or items,
            max_batch_tokens=options.max_batch_tokens or tokens,
            description=self._ladder.description,
            device=str(self._device),
            revision=self._checkpoint.commit,
            max_tokens=self._limit,
            dimensions=dimensions,
            dtype=self._ladder.dtype,
            ladder=self._ladder,
            tokenizer=self._packed_tokenizer,
        )

    def prepare(
        self,
        sources: Sequence[Source],
        prompt_name: str | None,
        *,
        truncate: bool | None,
        direction: str | None,
        allow_empty: bool = False,
    ) -> list[Item | ItemError]:
        """With `allow_empty`, either text of a pair may be empty."""
        prompt = self._prompts.find(prompt_name)
        truncate = self._options.truncate if truncate is None else truncate
        key = prompt if self._one_prompt_a_batch else None
        clipper, tokenizer = self._cutting_from(direction)
        clipped = clipper.clip(sources, prompt.text) if clipper else sources
        items = zip(tokenizer.tokenize(clipped, prompt), sources, strict=True)
        return [
            _empty(item, allow_empty) or _slot(item, source, truncate, direction, key)
            for item, source in items
        ]

    def shortened(self, documents: list[str], tokens: int) -> list[str]:
        """The start of each document, up to so many tokens."""
        if self._limit and tokens >= self._limit:
            return documents
        if not self._clipper:
            raise _unsupported("max_tokens_per_doc", "does not show where its tokens end")
        return [self._clipper.first_tokens(document, tokens) for document in documents]

    def answer(self, batch: Sequence[Tokenized]) -> EncoderOutput:
        live_tokens = sum(len(item.ids) for item in batch)
        probe = self._probes.next_audit(batch[0].prompt)
        if self._ladder.audit_is_due(live_tokens, len(probe.item.ids) + self._ladder.path.allowance):
            self._probes.rotate(batch[0].prompt)
            output = self._audited(batch, probe)
        else:
            output = self._ladder.path.answer(batch)
        if not np.isfinite(output.rows).all() and self._leave_float16():
            return self._audited(batch, probe)
        return output

    def close(self) -> None:
        self._ladder.close()
        del self._tokenizer, self._clipper  # the model's own preprocessing holds the model

    def _cutting_from(self, direction: str | None) -> tuple[Clipper | None, EncoderTokenizer]:
        if direction in (None, self._direction):
            return self._clipper, self._tokenizer
        if not isinstance(self._tokenizer, DirectTokenizer):
            raise _unsupported("truncation_direction", f"always cuts from the {self._direction}")
        end = direction == "left"
        return self._clipper and self._clipper.keeping(end=end), self._tokenizer.keeping(end=end)

    def _audited(self, batch: Sequence[Tokenized], probe: Probe) -> EncoderOutput:
        """The batch's answers, from the first path on which the probe among them comes out right."""
        while True:
            rows, padding = self._ladder.path.answer([*batch, probe.item])
            distance = self._probes.distance(probe, rows[-1])
            if self._ladder.passes_audit(distance):
                return EncoderOutput(rows[:-1], padding)
            self._ladder.retreat(distance)

    def _leave_float16(self) -> bool:
        """A caller's text can overflow where the probes did not. Returns whether the dtype is now wider."""
        if not (self._may_leave_float16 and self._ladder.dtype == "float16"):
            return False
        self._may_leave_float16 = False
        # If nothing wider fits, the text fails alone. An exit would only pass it on to end the next worker.
        self._ladder.demote()
        has_left = self._ladder.dtype != "float16"
        outcome = "it now runs" if has_left else "no wider dtype works here, so it still runs"
        log.warning("%s overflowed float16; %s as %s", self._options.model, outcome, self._ladder.description)
        return has_left

    def _default_budget(self, model: BaseModel) -> tuple[int, int]:
        """Items and tokens. A CPU gains nothing from large batches; a GPU needs them to stay busy."""
        if self._device.type == "cpu":
            cores = min(max(self._cores.most, 2), 16)
            return 16 * cores, 512 * cores
        width = getattr(getattr(model.transformers_model, "config", None), "hidden_size", 1024)
        tokens = gpu_token_budget(free_memory(self._device), width * next(model.parameters()).element_size())
        return min(tokens // 16, 1024), tokens


def gpu_token_budget(free_bytes: int, state_bytes: int) -> int:
    """The largest power of two from 1,024 to 32,768 whose activations fit; `state_bytes` is one token's."""
    fitting = max(free_bytes // (_ACTIVATION_WIDTHS * state_bytes), 1024)
    return min(1 << fitting.bit_length() - 1, 32768)


def _unsupported(param: str, reason: str) -> InvalidRequest:
    message = f"{param} is not supported by this model, whose own preprocessing {reason}"
    return InvalidRequest(message, code="unsupported_parameter", param=param)


def _empty(item: Tokenized, allow_one: bool) -> ItemError | None:
    if item.ids and (any(item.source) if allow_one else item.source[-1]):
        return None
    return ItemError("the text is empty; leave it out", code="empty_input")


def _slot(
    item: Tokenized, sent: Source, truncate: bool, direction: str | None, key: Hashable
) -> Item | ItemError:
    tokens = len(item.ids)
    if item.full_length > tokens and not truncate:
        length = item.full_length if item.source == sent else f"more than {tokens}"
        return ItemError(
            f"the input has {length} tokens and the model takes {tokens}; split it (a file job does with "
            "--chunk-tokens), or let it be cut with truncate=true or `busload worker --truncate`",
            code="input_too_long",
        )
    return Item(item, tokens, item.full_length > tokens, key, identity=(item.prompt, item.source, direction))
