"""The engine for models that the paged path refuses: padded batches through `generate()`.

A batch holds answers of one rank, and nobody joins it once it runs. It can be closed after any token, since
an answer goes on in a later batch from the tokens that it has.
"""

import logging
from collections import defaultdict, deque
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from busload.batching.fairness import FairShare, Rank
from busload.workers.engines.failures import first_line, is_fatal, is_out_of_memory
from busload.workers.engines.generation.answer import Answer
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.reference import Audit
from busload.workers.engines.generation.sampling import Sampler
from busload.workers.engines.generation.windowed.model import PaddedModel
from busload.workers.engines.generation.windowed.stepped import SteppedGenerate
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.ops.backends import open_ops
from busload.workers.engines.ops.reference import TorchOps
from busload.workers.engines.protocol import Delta, Item, SavedProgress, Step

log = logging.getLogger(__name__)

_USUAL_LIMITS = {"cpu": (16, 4096), "cuda": (64, 8192)}  # sequences, and padded prompt tokens
_WORTHWHILE_STEPS = 16  # a batch pays for its prompts again, so it is not opened for fewer steps than this


@dataclass(eq=False, slots=True)
class _Entry:
    answer: Answer
    item: Item
    rank: Rank
    max_batch_size: int  # of any batch that it is in; halved whenever one fails
    live: bool = True
    has_begun: bool = False  # whether it has been sampled for
    skipped: int = 0  # how many of its answer's tokens went into its latest batch with the prompt


@dataclass(slots=True)
class _PaddedBatch:
    entries: list[_Entry]  # by row
    call: SteppedGenerate
    first_size: int
    max_steps: int
    steps: int = 0

    @property
    def live(self) -> list[_Entry]:
        return [entry for entry in self.entries if entry.live]


class WindowedEngine:
    capacity = None  # each batch has a cache of its own

    def __init__(self, checkpoint: ModelCheckpoint, model: PaddedModel, cores: CoreShare) -> None:
        options = checkpoint.options
        size, tokens = _USUAL_LIMITS[checkpoint.device.type]
        self._max_tokens = options.max_batch_tokens or tokens
        self.info = checkpoint.info(model.name, options.max_batch_size or size, self._max_tokens)
        self._checkpoint = checkpoint
        self._model = model
        self._cores = cores
        self._share: FairShare[Rank] = FairShare(options.lower_rank_share)
        self._entries: dict[int, _Entry] = {}
        self._sampler = _fastest_sampler(checkpoint, cores)
        self._batch: _PaddedBatch | None = None
        self.audit = Audit(len(model.probe), distance=model.probe_distance())

    def add(self, sequence: int, item: Item, rank: Rank, progress: SavedProgress) -> Delta | None:
        answer = Answer(sequence, item.payload, self._checkpoint.for_adapter(item.adapter), progress)
        if answer.has_ended:
            return answer.report()
        self._entries[sequence] = _Entry(answer, item, rank, self.info.max_batch_size)
        return None

    def abort(self, sequence: int) -> None:
        if sequence in self._entries:
            self._entries.pop(sequence).live = False
            self._sampler.forget(sequence)
        if self._batch and not self._batch.live:
            self._batch = None

    def waiting(self, rank: Rank) -> int:
        placed = self._batch.live if self._batch else []
        return sum(e.rank == rank for e in self._entries.values()) - sum(e.rank == rank for e in placed)

    def kv_usage(self) -> None:
        return None

    def close(self) -> None:
        self._model.ops.close()
        self._entries.clear()
        del self._model, self._batch, self._sampler

    @torch.inference_mode()
    def step(self) -> Step:
        step = Step([])
        if not self._entries:
            return step
        if self._batch and self._should_reopen(self._batch):
            self._batch = None
        costs = {rank: self._cost(rank) for rank in {entry.rank for entry in self._entries.values()}}
        rank = self._share.choose(costs)
        if self._batch and self._batch.entries[0].rank != rank:
            step.preemptions = len(self._batch.live)
            self._batch = None
        if self.audit.requested and not self._batch:
            self._run_audit()
        batch = self._batch = self._batch or self._open(self._next_entries(rank))
        # A recurrent model spends most of a prompt's time outside its linear layers.
        self._cores.adjust(for_torch=self._model.needs_torch_threads or batch.steps == 0)
        entries = batch.live
        try:
            self._settle(batch, self._run(batch, step), step)
        except Exception as error:
            if is_fatal(error):
                raise
            self._recover(entries, error, step, alone=batch.first_size == 1)
        self._share.record({rank: step.tokens}, costs)
        return step

    def _input(self, entry: _Entry) -> list[int]:
        answer = entry.answer
        return [*answer.prompt.tokens, *(() if self._checkpoint.has_encoder else answer.tokens)]

    def _line(self, rank: Rank) -> list[_Entry]:
        """Tenants get places by virtual time. Each puts begun answers first, then those that pad least."""
        line = [entry for entry in self._entries.values() if entry.rank == rank]
        line.sort(key=lambda entry: entry.item.virtual_time)
        width = line[0].item.tokens
        own: defaultdict[str, deque[_Entry]] = defaultdict(deque)
        for entry in sorted(line, key=lambda e: (not e.has_begun, abs(e.item.tokens - width))):
            own[entry.item.tenant].append(entry)
        return [own[entry.item.tenant].popleft() for entry in line]

    def _next_entries(self, rank: Rank) -> list[_Entry]:
        chosen: list[_Entry] = []
        size = self.info.max_batch_size
        width = 0
        for entry in self._line(rank):
            length = len(self._input(entry))
            if chosen and length != width and not self._model.may_pad:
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

    def _should_reopen(self, batch: _PaddedBatch) -> bool:
        """Whether it has reached the end of the context, or a new batch would be twice as large."""
        if batch.steps >= batch.max_steps:
            return True
        if self._checkpoint.has_encoder:
            # Its answers would be fed again token by token, which pays only for the first few of a burst.
            may_end, size = batch.steps < _WORTHWHILE_STEPS, batch.first_size
        else:
            may_end, size = batch.steps >= _WORTHWHILE_STEPS, len(batch.live)
        return may_end and len(self._next_entries(batch.entries[0].rank)) >= 2 * size

    def _open(self, entries: list[_Entry]) -> _PaddedBatch:
        inputs = [self._input(entry) for entry in entries]
        steps = self._checkpoint.context - (0 if self._checkpoint.has_encoder else max(map(len, inputs)))
        for entry, tokens in zip(entries, inputs, strict=True):
            entry.skipped = len(tokens) - len(entry.answer.prompt.tokens)
        call = self._model.generate(inputs, [entry.item.adapter for entry in entries], steps)
        return _PaddedBatch(entries, call, len(entries), steps)

    def _run(self, batch: _PaddedBatch, step: Step) -> Tensor:
        if batch.steps == 0:
            logits = batch.call.start()
            lengths = [len(self._input(entry)) for entry in batch.entries]
            step.tokens = sum(lengths)
            step.padding = max(lengths) * len(lengths) - step.tokens
        else:
            step.tokens = len(batch.live)
            if self._model.may_shrink and step.tokens < len(batch.entries):
                batch.call.keep([row for row, entry in enumerate(batch.entries) if entry.live])
                batch.entries = batch.live
            latest = [e.answer.tokens[e.skipped + batch.steps - 1] if e.live else 0 for e in batch.entries]
            logits = batch.call.feed(latest)
            step.padding = len(batch.entries) - step.tokens
        step.sequences = [entry.answer.number for entry in batch.live]
        return logits

    def _settle(self, batch: _PaddedBatch, logits: Tensor, step: Step) -> None:
        # An answer is first fed the tokens that it already has: forced ones, or resumed behind an encoder.
        due = {
            row: entry
            for row, entry in enumerate(batch.entries)
            if entry.live and entry.skipped + batch.steps == len(entry.answer.tokens)
        }
        batch.steps += 1
        answers = [entry.answer for entry in due.values()]
        choices = self._sampler.sample(logits[list(due)], answers).read() if due else []
        for entry, answer, choice in zip(due.values(), answers, choices, strict=True):
            entry.has_begun = True
            length = len(answer.tokens)
            delta = answer.extend(choice)
            if delta.token_ids or delta.finish_reason or delta.error:
                step.deltas.append(delta)
            if delta.finish_reason or delta.error:
                self.abort(answer.number)
            elif len(answer.tokens) == length:  # its constraint was not ready, and a batch cannot wait
                later = replace(entry)
                self.abort(answer.number)
                self._entries[answer.number] = later

    def _recover(self, entries: list[_Entry], error: Exception, step: Step, *, alone: bool) -> None:
        self._batch = None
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

    def _run_audit(self) -> None:
        """Just ahead of a batch: inside one, the probe would hold a row until the longest answer ends."""
        self.audit.requested = False
        try:
            self.audit.distance = self._model.probe_distance({e.item.adapter for e in self._entries.values()})
        except Exception as error:  # no verdict; the batch will meet the same error, and deal with it
            if is_fatal(error):
                raise


def _fastest_sampler(checkpoint: ModelCheckpoint, cores: CoreShare) -> Sampler:
    """The device's own kernel serves any model. But no rung lies below this engine, so it must do without."""
    device, dtype = checkpoint.device, checkpoint.dtype
    try:
        with closing(open_ops(device, dtype, cores, graphs=False)) as ops:
            return Sampler(ops, checkpoint.vocabulary)
    except Exception as error:
        if is_fatal(error):
            raise
        if not isinstance(error, NotImplementedError):
            log.warning("sampling falls back to plain torch, which is slower: %s", first_line(error))
    return Sampler(TorchOps(device, dtype), checkpoint.vocabulary)
