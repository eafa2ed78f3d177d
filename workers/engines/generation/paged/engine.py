"""The paged engine. A step reads: schedule, launch the model, sample, collect the tokens.

On a GPU the host runs one step ahead: it launches the model on tokens that only the device knows yet, and
collects those while the model runs. So the device always has work, and the sampler still knows every token.
"""

import logging
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from busload.batching.fairness import Rank
from busload.batching.scheduler.blocks import BlockPool
from busload.batching.scheduler.drafter import Drafter
from busload.batching.scheduler.scheduler import Scheduler
from busload.batching.scheduler.sequences import SequenceState, TokenChunk
from busload.workers.engines.failures import is_fatal, is_out_of_memory
from busload.workers.engines.generation.answer import Answer, SampledToken
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.paged.limits import step_limits
from busload.workers.engines.generation.paged.memory import allocate_cache
from busload.workers.engines.generation.paged.probe import ResidentProbe
from busload.workers.engines.generation.paged.runner import ModelRunner
from busload.workers.engines.generation.paged.warmup import warm_up
from busload.workers.engines.generation.reference import StockReference
from busload.workers.engines.generation.sampling import Sampler, Samples
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.hardware.devices import upload
from busload.workers.engines.protocol import Delta, Item, SavedProgress, Step

log = logging.getLogger(__name__)

_STEPS_BEFORE_REGROWTH = 1000


class _Launched(NamedTuple):
    """A step that has not been collected. A GPU may still be at work on it."""

    chunks: list[TokenChunk]
    due: list[TokenChunk]  # those of them that gain tokens
    samples: Samples | None


class PagedEngine:
    def __init__(
        self,
        checkpoint: ModelCheckpoint,
        runner: ModelRunner,
        reference: StockReference,
        cores: CoreShare,
        dtype: torch.dtype,
    ) -> None:
        size, tokens, drafts = limits = step_limits(checkpoint)
        self._probe = probe = ResidentProbe(reference, runner)
        self._cache = allocate_cache(checkpoint, runner, limits, probe.blocks)
        warm_up(checkpoint, runner, limits, self._cache, probe.audit.tokens)
        probe.prefill(self._cache)
        self.audit = probe.audit
        self._pool = BlockPool(self._cache.blocks - probe.blocks, runner.ops.block_size)
        self.capacity = self._pool.count * self._pool.block_size
        self._scheduler = Scheduler(self._pool, size, tokens, checkpoint.options.lower_rank_share, drafts)
        self._checkpoint = checkpoint
        self._runner = runner
        self._cores = cores
        self._answers: dict[int, tuple[Answer, SequenceState]] = {}
        self._sampler = Sampler(runner.ops, checkpoint.vocabulary)
        self._launched: _Launched | None = None
        self._steps_since_oom = 0
        path = f"paged ({runner.name}, {runner.ops.name}, KV cache of {self.capacity} tokens)"
        self.info = checkpoint.info(path, size, tokens, dtype)

    def add(self, sequence: int, item: Item, rank: Rank, progress: SavedProgress) -> Delta | None:
        answer = Answer(sequence, item.payload, self._checkpoint.for_adapter(item.adapter), progress)
        if answer.has_ended:
            return answer.report()
        prompt = [*answer.prompt.tokens, *self._checkpoint.start_tokens]
        scheduled = SequenceState(sequence, rank, [*prompt, *answer.tokens], prompt_length=len(prompt))
        scheduled.virtual_time, scheduled.cache_salt = item.virtual_time, item.tenant.encode()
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
        del self._runner, self._probe, self._cache, self._sampler, self._launched

    @torch.inference_mode()
    def step(self) -> Step:
        step = Step([])
        if self._launched and self._scheduler.wants_drafts(self._launched.chunks):
            self._collect(step)  # a drafter must know the last token
        self._add_placeholders()
        plan = self._scheduler.schedule()
        step.preemptions = plan.preemptions
        if plan.copies:
            self._cache.copy(list(plan.copies.values()), list(plan.copies))
        if plan.chunks:
            self._regrow()
            chunks = list(plan.chunks.values())
            if self.audit.requested and len(chunks) == self.info.max_batch_size > 1:
                chunks.pop()  # the probe takes its place for this step
            chunks.sort(key=attrgetter("sequence.adapter"))  # neighbouring rows share an adapter's work
            self._run(chunks, step)
        else:
            self._collect(step)
        return step

    def _add_placeholders(self) -> None:
        """Let the next step begin from the tokens that the device is choosing."""
        if not (self._launched and self._launched.samples):
            return
        placeholders = self._runner.placeholders(self._launched.samples.tokens)
        for chunk, placeholder in zip(self._launched.due, placeholders, strict=True):
            number = chunk.sequence.number
            if number in self._answers and self._answers[number][0].may_run_ahead:
                chunk.sequence.tokens.append(placeholder)

    def _run(self, chunks: list[TokenChunk], step: Step) -> None:
        self._cores.adjust(for_torch=self._runner.needs_torch_threads)
        run = self._probe.run_beside if self.audit.requested else self._runner.run
        try:
            logits = run(self._cache, chunks)
        except Exception as error:
            self._recover(chunks, error, step)
            return
        self._collect(step)  # the step before, while the model runs
        try:
            self._launched = self._sample(logits, chunks)
        except Exception as error:
            del logits
            self._recover(chunks, error, step)
            return
        for chunk in self._launched.chunks:
            self._scheduler.advance(chunk)
        if not self._runner.ops.is_asynchronous:
            self._collect(step)

    def _live(self, chunks: list[TokenChunk]) -> list[TokenChunk]:
        """Those that still stand. One was launched in vain if its answer ended, or did not gain its token."""
        return [chunk for chunk in chunks if chunk.sequence.number in self._answers and chunk.is_known]

    def _sample(self, logits: Tensor, chunks: list[TokenChunk]) -> _Launched:
        live = self._live(chunks)
        if not (due := [chunk for chunk in live if chunk.is_last]):
            return _Launched(live, due, None)
        if len(due) < len(chunks):
            is_due = np.repeat(list(map(set(due).__contains__, chunks)), [chunk.outputs for chunk in chunks])
            logits = logits[upload(np.flatnonzero(is_due), logits.device)]
        answers = [self._answers[chunk.sequence.number][0] for chunk in due]
        return _Launched(live, due, self._sampler.sample(logits, answers, [chunk.draft for chunk in due]))

    def _collect(self, step: Step) -> None:
        """Give the last launch's tokens to their answers, and count it in the step that waits for it."""
        launched, self._launched = self._launched, None
        if not launched:
            return
        counted = [chunk for chunk in launched.chunks if chunk.sequence.number in self._answers]
        step.sequences = [*step.sequences, *(chunk.sequence.number for chunk in counted)]
        step.tokens += sum(chunk.size for chunk in counted)
        choices = iter(launched.samples.read() if launched.samples else ())
        for chunk in launched.due:
            own = list(islice(choices, chunk.outputs))
            if chunk.sequence.number in self._answers:
                self._accept(chunk, own, step)

    def _accept(self, chunk: TokenChunk, choices: list[SampledToken | None], step: Step) -> None:
        answer, sequence = self._answers[chunk.sequence.number]
        if sequence.has_placeholder:
            sequence.tokens.pop()
        answer.cached_tokens = min(sequence.cached or 0, len(answer.prompt.tokens))
        if choices[0] is None and chunk.draft:  # a guess's NaN reaches the rows before it, despite their mask
            self._pool.evict(sequence.blocks[chunk.start // self._pool.block_size :])
            sequence.computed, sequence.drafter = chunk.start, None
            return
        if choices[0] is None:
            self._settle(answer.extend(None), step)
            return
        length = len(answer.tokens)
        accepted = answer.verify_draft(choices, chunk.draft)
        if len(answer.tokens) == length and not answer.has_ended:
            # Its constraint was not ready, so it takes this step again.
            sequence.computed = min(sequence.computed, len(sequence.tokens) - 1)
            return
        sequence.tokens += answer.tokens[length:]
        step.drafted += len(chunk.draft)
        if accepted:
            step.accepted += accepted
            self._scheduler.advance(chunk, accepted)
        self._settle(answer.report(), step)

    def _settle(self, delta: Delta, step: Step) -> None:
        step.deltas.append(delta)
        if delta.finish_reason or delta.error:
            self._remove(delta.sequence, corrupt=delta.error is not None)

    def _remove(self, number: int, *, corrupt: bool = False) -> None:
        self._scheduler.remove(self._answers.pop(number)[1], corrupt=corrupt)
        self._sampler.forget(number)

    def _recover(self, chunks: list[TokenChunk], error: Exception, step: Step) -> None:
        if is_fatal(error):
            raise error
        error.__traceback__ = None  # it holds the failed call's tensors
        self._collect(step)
        if self._live(chunks) != chunks:  # the fault may have left with the others, so these try again
            step.retries += 1
            return
        # An encoder's prompt runs whole however low the limit is, so the halving must end of itself.
        tokens = min(sum(chunk.size for chunk in chunks), self._scheduler.max_tokens)
        if is_out_of_memory(error) and tokens > 1:
            step.retries += 1
            self._scheduler.max_tokens = tokens // 2
            self._steps_since_oom = 0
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
        self._steps_since_oom += 1
        if self._steps_since_oom % _STEPS_BEFORE_REGROWTH == 0:
            self._scheduler.max_tokens = min(2 * self._scheduler.max_tokens, self.info.max_batch_tokens)
