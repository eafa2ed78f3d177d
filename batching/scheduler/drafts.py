"""Which of the drafters' guesses a step checks.

Each takes a row, and a few rows cost little more than one. Nothing here reads a clock, so a request that runs
alone always takes the same steps.
"""

import heapq
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from busload.batching.scheduler.blocks import BlockPool
from busload.batching.scheduler.drafter import Draft
from busload.batching.scheduler.sequences import LONGEST_DECODE, SequenceState, TokenChunk

_CONTEXT_PER_ROW = 400  # attention over so many tokens costs about as much as the rest of a row
# Beside other answers, an accepted token may save no step, since they still need it. So ask more of a guess.
_BATCH_MARGIN = 1.6


@dataclass(frozen=True, slots=True)
class DraftBudget:
    """What a device can spare for drafts."""

    rows: int = 0  # they fill a step up to so many
    step_cost: float = 0.0  # of a step before its first row, in rows


class _Offer(NamedTuple):
    gain: float  # the fraction that it should add to its answer's tokens in this step, over its cost
    chunk: TokenChunk
    token: int


class DraftPlanner:
    """Gives drafts the rows and the blocks that a step has no other use for."""

    def __init__(self, pool: BlockPool, budget: DraftBudget) -> None:
        self._pool = pool
        self._budget = budget
        self._borrowers: list[SequenceState] = []

    def extend(self, chunks: Collection[TokenChunk], max_tokens: int) -> list[TokenChunk]:
        """Those of a step's chunks that gain a draft, with blocks for it."""
        extended = []
        for chunk, draft in self.choose(chunks, max_tokens).items():
            sequence = chunk.sequence
            room = (len(sequence.blocks) + self._pool.free) * self._pool.block_size - chunk.end
            if draft := draft[:room]:
                end = chunk.end + len(draft)
                sequence.blocks.extend(self._pool.take(self._pool.blocks_for(end) - len(sequence.blocks)))
                self._borrowers.append(sequence)
                extended.append(TokenChunk(sequence, chunk.start, end, draft))
        return extended

    def return_blocks(self) -> None:
        """Free those that hold only rejected tokens, so that nobody is preempted for want of them."""
        while self._borrowers:
            sequence = self._borrowers.pop()
            needed = self._pool.blocks_for(len(sequence.tokens))
            self._pool.release(sequence.blocks[needed:])
            del sequence.blocks[needed:]

    def choose(self, chunks: Collection[TokenChunk], max_tokens: int) -> dict[TokenChunk, Draft]:
        """The best guesses, for as long as each speeds its own answer more than it slows all the answers."""
        spare_rows = min(self._budget.rows, max_tokens) - sum(chunk.size for chunk in chunks)
        if spare_rows <= 0 or not chunks:
            return {}
        urgent = min(chunk.sequence.rank for chunk in chunks)  # which is never slowed for a lower rank
        each = [_offers(chunk) for chunk in chunks if chunk.sequence.rank == urgent]
        cost = self._budget.step_cost + sum(chunk.size * _row_cost(chunk) for chunk in chunks)
        slowed = 1 if len(chunks) == 1 else len(chunks) * _BATCH_MARGIN
        drafts: dict[TokenChunk, Draft] = {}
        for gain, chunk, token in islice(
            heapq.merge(*each, key=attrgetter("gain"), reverse=True), spare_rows
        ):
            if gain <= slowed / cost:
                break
            drafts[chunk] = (*drafts.get(chunk, ()), token)
            cost += _row_cost(chunk)
        return drafts


def _offers(chunk: TokenChunk) -> Iterator[_Offer]:
    """The guesses that could follow a chunk. Each gains less than the one before."""
    sequence = chunk.sequence
    is_answering = chunk.is_last and chunk.is_decode and chunk.start >= sequence.prompt_length
    if sequence.drafter and is_answering and not sequence.has_placeholder:
        expected = 1.0
        for token, chance in islice(sequence.drafter.guesses(), LONGEST_DECODE - chunk.size):
            yield _Offer(chance / expected / _row_cost(chunk), chunk, token)
            expected += chance


def _row_cost(chunk: TokenChunk) -> float:
    return 1 + chunk.end / _CONTEXT_PER_ROW
