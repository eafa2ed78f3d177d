"""The paged engine. A step reads: schedule, launch the model and the sampler, read the tokens, settle.

A GPU computes between the launch and the read, so that is when the last step's tokens are turned into text.
"""

import logging
from itertools import islice

import numpy as np
import torch

from busload.batching.fairness import Rank
from busload.batching.scheduler.blocks import BlockPool
from busload.batching.scheduler.drafter import Drafter
from busload.batching.scheduler.drafts import DraftBudget
from busload.batching.scheduler.scheduler import Scheduler
from busload.batching.scheduler.sequences import SequenceState, TokenChunk
from busload.workers.engines.failures import is_fatal, is_out_of_memory
from busload.workers.engines.generation.answer import Answer, SampledToken
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.paged.memory import allocate_cache
from busload.workers.engines.generation.paged.probe import ResidentProbe
from busload.workers.engines.generation.paged.runner import ModelRunner
from busload.workers.engines.generation.reference import StockReference
from busload.workers.engines.generation.sampling import Sampler, Samples
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.hardware.devices import upload
from busload.workers.engines.protocol import Delta, Item, SavedProgress, Step

log = logging.getLogger(__name__)

_STEPS_BEFORE_REGROWTH = 1000


class PagedEngine:
    def __init__(
        self,
        checkpoint: ModelCheckpoint,
        runner: ModelRunner,
        reference: StockReference,
        cores: CoreShare,
        dtype: torch.dtype,
    ) -> None:
        options = checkpoint.options
        usual_size, usual_tokens = _usual_limits(checkpoint.device)
        size = options.max_batch_size or usual_size
        tokens = options.max_batch_tokens or usual_tokens
        drafts = _draft_budget(checkpoint.device, size)
        self._probe = probe = ResidentProbe(reference, runner)
        self._cache = allocate_cache(checkpoint, runner, size, tokens, probe.blocks)
        probe.move_in(self._cache)
        self.audit = probe.audit
        self._pool = BlockPool(self._cache.blocks - probe.blocks, runner.ops.block_size)
        self.capacity = self._pool.count * self._pool.block_size
        self._scheduler = Scheduler(self._pool, size, tokens, options.lower_rank_share, drafts)
        self._checkpoint = checkpoint
        self._runner = runner
        self._cores = cores
        self._answers: dict[int, tuple[Answer, SequenceState]] = {}
        self._sampler = Sampler(runner.ops, checkpoint.vocabulary)
        self._overlaps = _runs_beside_the_host(checkpoint.device)
        self._unreported: list[int] = []  # the answers whose newest token has no text yet
        self._steps_since_shortage = 0
        path = f"paged ({runner.name}, {runner.ops.name}, KV cache of {self.capacity} tokens)"
        self.info = checkpoint.info(path, size, tokens, dtype)

    def add(self, sequence: int, item: Item, rank: Rank, progress: SavedProgress) -> Delta | None:
        answer = Answer(sequence, item.payload, self._checkpoint.for_adapter(item.adapter), progress)
        if answer.has_ended:
            return answer.report()
        prompt = [*answer.prompt.tokens, *self._checkpoint.start_tokens]
        scheduled = SequenceState(sequence, rank, [*prompt, *answer.tokens], prompt_length=len(prompt))
        scheduled.turn, scheduled.salt = item.turn, item.tenant.encode()
        scheduled.adapter = item.adapter
        scheduled.encoded = len(answer.prompt.tokens) if self._checkpoint.has_encoder else 0
        scheduled.drafter = Drafter(scheduled.tokens, len(prompt), len(prompt) + answer.prompt.max_tokens)
        self._answers[sequence] = answer, scheduled
        self._scheduler.add(scheduled)
        return None

    def abort(self, sequence: int) -> None:
        if sequence in self._answers:
            self._remove(sequence)

    def waiting(self, rank: Rank) -> int:
        return self._scheduler.waiting(rank)

    def kv_usage(self) -> float:
        return 1 - self._pool.free / self._pool.count

    def close(self) -> None:
        self._runner.ops.close()
        self._answers.clear()
        del self._runner, self._probe, self._cache, self._sampler

    @torch.inference_mode()
    def step(self) -> Step:
        plan = self._scheduler.schedule()
        step = Step([], preemptions=plan.preemptions)
        if plan.copies:
            self._cache.copy(list(plan.copies.values()), list(plan.copies))
        if plan.chunks:
            self._regrow()
            chunks = list(plan.chunks.values())
            if self.audit.requested and len(chunks) == self.info.max_batch_size > 1:
                chunks.pop()  # the probe takes its place for this step
            # Neighbouring rows share the work of an adapter, and of attention over contexts of like length.
            chunks.sort(key=lambda chunk: (chunk.sequence.adapter, not chunk.is_decode, chunk.end))
            self._run(chunks, step)
        return step

    def _run(self, chunks: list[TokenChunk], step: Step) -> None:
        self._cores.adjust(for_torch=self._runner.needs_torch_threads)
        try:
            due, samples = self._launch(chunks)
        except Exception as error:
            if is_fatal(error):
                raise
            if chunks := self._catch_up(chunks, step):
                # The traceback holds the failed call's tensors.
                self._recover(chunks, error.with_traceback(None), step)
            return
        step.sequences = [*step.sequences, *(chunk.sequence.number for chunk in chunks)]
        step.tokens += sum(chunk.size for chunk in chunks)
        for chunk in self._catch_up(chunks, step):
            self._scheduler.advance(chunk)
        choices = iter(samples.read() if samples else ())
        for chunk in due:
            own = list(islice(choices, chunk.outputs))
            if chunk.sequence.number in self._answers:
                self._accept(chunk, own, step)

    def _launch(self, chunks: list[TokenChunk]) -> tuple[list[TokenChunk], Samples | None]:
        """Queue the device's work. Returns the chunks that are due tokens, and a token for each output."""
        if self.audit.requested:
            logits = self._probe.ride(self._cache, chunks)
        else:
            logits = self._runner.run(self._cache, chunks)
        due = [chunk for chunk in chunks if chunk.is_last]
        if not due:
            return [], None
        if len(due) < len(chunks):
            is_due = np.repeat([chunk.is_last for chunk in chunks], [chunk.outputs for chunk in chunks])
            logits = logits[upload(np.flatnonzero(is_due), logits.device)]
        answers = [self._answers[chunk.sequence.number][0] for chunk in due]
        return due, self._sampler.sample(logits, answers, [chunk.draft for chunk in due])

    def _catch_up(self, chunks: list[TokenChunk], step: Step) -> list[TokenChunk]:
        """Report the last step's tokens. Returns the chunks whose answers no stop string has just ended."""
        for number in self._unreported:
            if number in self._answers:
                self._settle(self._answers[number][0].report(), step)
        self._unreported.clear()
        return [chunk for chunk in chunks if chunk.sequence.number in self._answers]

    def _accept(self, chunk: TokenChunk, choices: list[SampledToken | None], step: Step) -> None:
        answer, sequence = self._answers[chunk.sequence.number]
        answer.cached_tokens = min(sequence.cached or 0, len(answer.prompt.tokens))
        if choices[0] is None and chunk.draft:  # a guess's NaN reaches the rows before it, despite their mask
            self._pool.retract(sequence.blocks[chunk.start // self._pool.block_size :])
            sequence.computed, sequence.drafter = chunk.start, None
            return
        if choices[0] is None:
            self._settle(answer.extend(None), step)
            return
        length = len(answer.tokens)
        accepted = answer.follow(choices, chunk.draft)
        if len(answer.tokens) == length and not answer.has_ended:
            sequence.computed -= 1  # its constraint was not ready, so it takes this step again
            return
        sequence.tokens += answer.tokens[length:]
        step.drafted += len(chunk.draft)
        if accepted:
            step.accepted += accepted
            self._scheduler.advance(chunk, accepted)
        # A caller waits for an answer's first token and for its last, so those are never put off.
        if self._overlaps and answer.has_reported and not answer.has_ended:
            self._unreported.append(answer.number)
        else:
            self._settle(answer.report(), step)

    def _settle(self, delta: Delta, step: Step) -> None:
        step.deltas.append(delta)
        if delta.finish_reason or delta.error:
            self._remove(delta.sequence, spoiled=delta.error is not None)

    def _remove(self, number: int, *, spoiled: bool = False) -> None:
        self._scheduler.remove(self._answers.pop(number)[1], spoiled=spoiled)
        self._sampler.forget(number)

    def _recover(self, chunks: list[TokenChunk], error: Exception, step: Step) -> None:
        # An encoder's prompt runs whole however low the limit is, so the halving must end of itself.
        tokens = min(sum(chunk.size for chunk in chunks), self._scheduler.max_tokens)
        if is_out_of_memory(error) and tokens > 1:
            step.retries += 1
            self._scheduler.max_tokens = tokens // 2
            self._steps_since_shortage = 0
            log.warning("out of memory; a step now takes at most %d tokens", self._scheduler.max_tokens)
        elif drafting := [chunk.sequence for chunk in chunks if chunk.draft]:
            step.retries += 1
            for sequence in drafting:  # a guess may be at fault, and no answer fails for one
                sequence.drafter = None
        elif len(chunks) > 1:
            step.retries += 1
            self._run(chunks[: len(chunks) // 2], step)
            self._run(chunks[len(chunks) // 2 :], step)
        else:
            sequence = chunks[0].sequence
            self._settle(self._answers[sequence.number][0].fail_alone(error), step)
            if is_out_of_memory(error):  # the sequence was at fault, not the budget
                self._scheduler.max_tokens = self.info.max_batch_tokens

    def _regrow(self) -> None:
        """Memory that another process took may have come back."""
        self._steps_since_shortage += 1
        if self._steps_since_shortage % _STEPS_BEFORE_REGROWTH == 0:
            self._scheduler.max_tokens = min(2 * self._scheduler.max_tokens, self.info.max_batch_tokens)


def _runs_beside_the_host(device: torch.device) -> bool:
    """A CPU has finished by the time a launch returns, so text that waited for one would only be late."""
    return device.type != "cpu"


def _draft_budget(device: torch.device, sequences: int) -> DraftBudget:
    """Reading the weights takes a CPU as long as 20 rows do in float32, and a GPU as long as many."""
    if device.type == "cpu":
        return DraftBudget(rows=16, step_cost=20)
    # The memory that is kept for a step holds a full batch's logits.
    return DraftBudget(rows=min(max(sequences, 16), 64), step_cost=64)


def _usual_limits(device: torch.device) -> tuple[int, int]:
    """Sequences and tokens in a step. A CPU is saturated early, and larger steps only delay streams."""
    if device.type != "cuda":
        return 16, 256
    large = torch.cuda.get_device_properties(device).total_memory >= 32 * 2**30
    return (256, 8192) if large else (64, 2048)
