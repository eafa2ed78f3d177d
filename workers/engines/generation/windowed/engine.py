"""The engine for models that the paged path refuses: padded batches through `generate()`.

A batch holds answers of one rank, and nobody joins it once it runs. It can be closed after any token, since
an answer goes on in a later batch from the tokens that it has.
"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from busload.batching.fairness import FairShare, Rank
from busload.workers.engines.failures import is_fatal, is_out_of_memory
from busload.workers.engines.generation.adapters.stacked import StackedAdapters, one_by_one, stock_place
from busload.workers.engines.generation.answer import Answer
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.penalties import Penalties
from busload.workers.engines.generation.reference import Audit, agree, distance, probe_texts
from busload.workers.engines.generation.sampling import sample
from busload.workers.engines.generation.windowed.stepped import SteppedGenerate, keep_only_start_tokens
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.protocol import Delta, Item, SavedProgress, Step

log = logging.getLogger(__name__)

_USUAL_LIMITS = {"cpu": (16, 1024), "cuda": (64, 8192)}  # sequences, and padded prompt tokens
_WORTHWHILE_STEPS = 16  # a batch pays for its prompts again, so it is not opened for fewer steps than this


@dataclass(eq=False, slots=True)
class _Entry:
    answer: Answer
    rank: Rank
    turn: float
    max_batch_size: int  # of any batch that it is in; halved whenever one fails
    adapter: str
    live: bool = True


@dataclass(slots=True)
class _PaddedBatch:
    entries: list[_Entry]
    call: SteppedGenerate
    skipped: list[int]  # of each answer's tokens, how many went in with the prompt
    max_steps: int
    steps: int = 0

    @property
    def live(self) -> list[_Entry]:
        return [entry for entry in self.entries if entry.live]


class WindowedEngine:
    capacity = None  # each batch has a cache of its own

    def __init__(
        self, checkpoint: ModelCheckpoint, model: Any, cores: CoreShare, expected: Tensor | None = None
    ) -> None:
        """`expected` are the logits that follow the short probe, if they were taken before now."""
        options = checkpoint.options
        size, tokens = _USUAL_LIMITS[checkpoint.device.type]
        self.info = checkpoint.info(
            "windowed", options.max_batch_size or size, options.max_batch_tokens or tokens
        )
        keep_only_start_tokens(model)
        self._checkpoint = checkpoint
        self._model = model
        self._cores = cores
        self._max_tokens = self.info.max_batch_tokens
        self._share: FairShare[Rank] = FairShare(options.lower_rank_share)
        self._entries: dict[int, _Entry] = {}
        self._penalties = Penalties()
        self._batch: _PaddedBatch | None = None
        self._probes = probe_texts(checkpoint)
        self._adapters = StackedAdapters()
        alone = {name: self._probe_logits([name])[0] for name in one_by_one(checkpoint.adapters, model)}
        self._expected = alone if expected is None else alone | {"": expected}
        self._adapters = StackedAdapters(checkpoint.adapters, model)
        self._adapters.attach(partial(stock_place, model))
        self.audit = Audit(len(self._probes[-1]), distance=self._probe_distance(list(alone)))
        self._may_pad = self._ignores_padding(alone[""])

    def add(self, sequence: int, item: Item, rank: Rank, progress: SavedProgress) -> Delta | None:
        answer = Answer(sequence, item.payload, self._checkpoint.for_adapter(item.adapter), progress)
        if answer.has_ended:
            return answer.report()
        self._entries[sequence] = _Entry(answer, rank, item.turn, self.info.max_batch_size, item.adapter)
        return None

    def abort(self, sequence: int) -> None:
        if sequence in self._entries:
            self._entries.pop(sequence).live = False
            self._penalties.forget(sequence)
        if self._batch and not self._batch.live:
            self._close()

    def waiting(self, rank: Rank) -> int:
        placed = self._batch.live if self._batch else []
        return sum(e.rank == rank for e in self._entries.values()) - sum(e.rank == rank for e in placed)

    def kv_usage(self) -> None:
        return None

    @torch.inference_mode()
    def step(self) -> Step:
        step = Step([])
        if not self._entries:
            return step
        if self._batch and self._is_spent(self._batch):
            self._close()
        costs = {rank: self._cost(rank) for rank in {entry.rank for entry in self._entries.values()}}
        rank = self._share.choose(costs)
        if self._batch and self._batch.entries[0].rank != rank:
            step.preemptions = len(self._batch.live)
            self._close()
        if self.audit.requested and not self._batch:
            self._run_audit()
        batch = self._batch = self._batch or self._open(self._next_entries(rank))
        entries = batch.live
        try:
            self._settle(batch, self._run(batch, step), step)
        except Exception as error:
            if is_fatal(error):
                raise
            self._recover(entries, error, step)
        self._share.record({rank: step.tokens}, costs)
        return step

    def _input(self, entry: _Entry) -> list[int]:
        answer = entry.answer
        return [*answer.prompt.tokens, *(() if self._checkpoint.has_encoder else answer.tokens)]

    def _next_entries(self, rank: Rank) -> list[_Entry]:
        chosen: list[_Entry] = []
        size = self.info.max_batch_size
        width = 0
        for entry in sorted((e for e in self._entries.values() if e.rank == rank), key=lambda e: e.turn):
            length = len(self._input(entry))
            if chosen and length != width and not self._may_pad:
                continue
            size = min(size, entry.max_batch_size)
            width = max(width, length)
            if chosen and (len(chosen) >= size or (len(chosen) + 1) * width > self._max_tokens):
                break
            chosen.append(entry)
        return chosen

    def _cost(self, rank: Rank) -> int:
        if self._batch and self._batch.entries[0].rank == rank:
            return len(self._batch.live)
        answers = (entry.answer for entry in self._next_entries(rank))
        return sum(len(answer.prompt.tokens) + len(answer.tokens) + _WORTHWHILE_STEPS for answer in answers)

    def _is_spent(self, batch: _PaddedBatch) -> bool:
        """Whether it has reached the end of the context, or a few long answers keep many others waiting."""
        if batch.steps >= batch.max_steps:
            return True
        if batch.steps < _WORTHWHILE_STEPS or self._checkpoint.has_encoder:
            return False
        return len(self._next_entries(batch.entries[0].rank)) >= 2 * len(batch.live)

    def _open(self, entries: list[_Entry]) -> _PaddedBatch:
        inputs = [self._input(entry) for entry in entries]
        steps = self._checkpoint.context - (0 if self._checkpoint.has_encoder else max(map(len, inputs)))
        skipped = [0 if self._checkpoint.has_encoder else len(entry.answer.tokens) for entry in entries]
        call = self._generate(inputs, [entry.adapter for entry in entries], steps)
        return _PaddedBatch(entries, call, skipped, steps)

    def _generate(self, inputs: list[list[int]], adapters: list[str], steps: int) -> SteppedGenerate:
        return SteppedGenerate(self._model, inputs, steps, self._cores, self._adapters.applied(adapters))

    def _run(self, batch: _PaddedBatch, step: Step) -> Tensor:
        if batch.steps == 0:
            logits = batch.call.start()
            lengths = [len(self._input(entry)) for entry in batch.entries]
            step.tokens = sum(lengths)
            step.padding = max(lengths) * len(lengths) - step.tokens
        else:
            rows = zip(batch.entries, batch.skipped, strict=True)
            latest = [entry.answer.tokens[at + batch.steps - 1] if entry.live else 0 for entry, at in rows]
            logits = batch.call.feed(latest)
            step.tokens = len(batch.live)
            step.padding = len(batch.entries) - step.tokens
        step.sequences = [entry.answer.number for entry in batch.live]
        return logits

    def _settle(self, batch: _PaddedBatch, logits: Tensor, step: Step) -> None:
        # An answer is first fed the tokens that it already has: forced ones, or resumed behind an encoder.
        due = {
            row: entry.answer
            for row, entry in enumerate(batch.entries)
            if entry.live and batch.skipped[row] + batch.steps == len(entry.answer.tokens)
        }
        batch.steps += 1
        choices = sample(logits[list(due)], list(due.values()), self._penalties).read() if due else []
        for answer, choice in zip(due.values(), choices, strict=True):
            length = len(answer.tokens)
            delta = answer.extend(choice)
            if delta.token_ids or delta.finish_reason or delta.error:
                step.deltas.append(delta)
            if delta.finish_reason or delta.error:
                self.abort(answer.number)
            elif len(answer.tokens) == length:  # its constraint was not ready, and a batch cannot wait
                later = replace(self._entries[answer.number])
                self.abort(answer.number)
                self._entries[answer.number] = later

    def _recover(self, entries: list[_Entry], error: Exception, step: Step) -> None:
        alone = self._batch is not None and len(self._batch.entries) == 1
        self._close()
        if alone:
            step.deltas.append(entries[0].answer.fail_alone(error))
            self.abort(entries[0].answer.number)
            if is_out_of_memory(error):  # the sequence was at fault, not the budget
                self._max_tokens = self.info.max_batch_tokens
            return
        step.retries += 1
        for entry in entries:
            entry.max_batch_size = max(1, len(entries) // 2)
        if is_out_of_memory(error):
            self._max_tokens = max(1, self._max_tokens // 2)
            log.warning("out of memory; a batch now takes at most %d prompt tokens", self._max_tokens)

    def _close(self) -> None:
        if self._batch:
            self._batch.call.close()
        self._batch = None

    def _run_audit(self) -> None:
        """Just ahead of a batch: inside one, the probe would hold a row until the longest answer ends."""
        self.audit.requested = False
        try:
            self.audit.distance = self._probe_distance(list({e.adapter for e in self._entries.values()}))
        except Exception as error:  # no verdict; the batch will meet the same error, and deal with it
            if is_fatal(error):
                raise

    def _probe_distance(self, adapters: list[str]) -> float:
        return distance(
            self._probe_logits(adapters), torch.stack([self._expected[name] for name in adapters])
        )

    def _probe_logits(self, adapters: list[str], texts: list[list[int]] | None = None) -> Tensor:
        """What follows each text, or else the short one, when its final token is fed as a decode step."""
        texts = texts or self._probes[-1:] * len(adapters)
        call = self._generate([text[:-1] for text in texts], adapters, 2)
        try:
            call.start()
            return call.feed([text[-1] for text in texts])
        finally:
            call.close()

    def _ignores_padding(self, alone: Tensor) -> bool:
        """Some recurrent models read their padding; those batch only prompts of one length."""
        padded = self._probe_logits(["", ""], self._probes)[-1]
        if not (ignores := agree(padded, alone, self._checkpoint.dtype)):
            log.warning("padding changes this model's output, so only prompts of equal length share a batch")
        return ignores
