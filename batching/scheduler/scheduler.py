"""Continuous batching: which tokens of which sequences the next step computes.

Every step is filled afresh, in order of rank, virtual time and arrival. A sequence that is left out waits,
and keeps its KV blocks until one ahead of it needs them. It is then preempted, and later recomputed.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from busload.batching.fairness import FairShare, Rank
from busload.batching.scheduler.blocks import BlockPool, hash_block
from busload.batching.scheduler.drafts import DraftBudget, DraftPlanner
from busload.batching.scheduler.sequences import SequenceState, TokenChunk, block_table


@dataclass(slots=True)
class StepPlan:
    chunks: dict[SequenceState, TokenChunk] = field(default_factory=dict)
    tokens: int = 0
    preemptions: int = 0
    lower_prefill: int = 0  # prompt tokens of all but the most urgent rank
    filling: set[bytes] = field(default_factory=set)  # hashes of the blocks that it completes
    # Blocks to fill at once, even if the chunks then fail or never run, and the blocks to fill them from.
    copies: dict[int, int] = field(default_factory=dict)


class Scheduler:
    """Plans each step. No sequence may grow past the whole pool; given that, every one finishes."""

    def __init__(
        self,
        pool: BlockPool,
        max_sequences: int,
        max_tokens: int,
        lower_rank_share: float,
        draft_budget: DraftBudget,
    ) -> None:
        self.max_tokens = max_tokens  # may be changed between steps; only an encoder's prompt runs over it
        self._pool = pool
        self._max_sequences = max_sequences
        self._drafts = DraftPlanner(pool, draft_budget)
        self._share: FairShare[Rank] = FairShare(lower_rank_share)
        # Every prompt token in a step delays the next token of the urgent sequences beside it.
        self._lower_prefill_part = max(lower_rank_share, 1 / 8)
        self._lines: dict[Rank, dict[SequenceState, None]] = {}  # each in order, and none empty
        self._running: set[SequenceState] = set()  # those in the latest step; all the others are waiting

    def add(self, sequence: SequenceState) -> None:
        line = self._lines.setdefault(sequence.rank, {})
        overtakes = bool(line) and sequence.virtual_time < next(reversed(line)).virtual_time
        line[sequence] = None
        if overtakes:
            self._lines[sequence.rank] = dict.fromkeys(sorted(line, key=attrgetter("virtual_time")))

    def remove(self, sequence: SequenceState, *, corrupt: bool = False) -> None:
        """Free what a sequence holds. If it is `corrupt`, no later one will share its blocks."""
        if corrupt:
            self._pool.evict(sequence.blocks)
        self._release(sequence)
        self._running.discard(sequence)
        del self._lines[sequence.rank][sequence]
        if not self._lines[sequence.rank]:
            del self._lines[sequence.rank]
            self._share.forget(sequence.rank)

    def waiting(self, rank: Rank) -> int:
        line = self._lines.get(rank, {})
        return len(line) - len(line.keys() & self._running)

    def schedule(self) -> StepPlan:
        """Choose the next step's chunks, and give them blocks. It is empty only if no token is pending."""
        plan = StepPlan()
        self._drafts.return_blocks()
        # 1. The lower ranks spend their share.
        self._fill(plan, list(self._owed()), early=True)
        # 2. The rest of the step goes in order of rank, virtual time and arrival.
        self._fill(plan, self._in_order(), early=False)
        # 3. Drafts get the rows and the blocks that nobody needs.
        self._add_drafts(plan)
        # 4. The lower ranks earn their share of this step.
        self._account(plan)
        self._running = set(plan.chunks)
        return plan

    def advance(self, chunk: TokenChunk, accepted: int = 0) -> None:
        """Record that a chunk is in the KV cache. One that is never advanced is scheduled again.

        Of its draft, only the first `accepted` tokens count, which the sequence has gained since.
        """
        sequence = chunk.sequence
        sequence.computed = chunk.end - len(chunk.draft)
        if accepted:
            # The last token is always computed anew, since its output is wanted.
            sequence.computed = min(sequence.computed + accepted, len(sequence.tokens) - 1)
        size, blocks = self._pool.block_size, sequence.blocks
        if chunk.start // size == sequence.computed // size:
            return
        self._hash_blocks(sequence)
        for at in range(chunk.start // size, min(sequence.computed // size, len(sequence.block_hashes))):
            previous, tokens = blocks[at - 1] if at else None, sequence.tokens[at * size : (at + 1) * size]
            self._pool.publish(blocks[at], sequence.block_hashes[at], previous, tokens)

    def wants_drafts(self, chunks: Collection[TokenChunk]) -> bool:
        """Whether a step has drafts, or would have had, but for its placeholders. Then so may the next."""
        return any(chunk.draft for chunk in chunks) or bool(self._drafts.choose(chunks, self.max_tokens))

    def _in_order(self) -> Iterator[SequenceState]:
        for rank in sorted(self._lines):
            yield from self._lines[rank]

    def _owed(self) -> Iterator[SequenceState]:
        """The sequences of lower ranks that their credit covers."""
        lower = sorted(self._lines)[1:]
        for rank in lower:
            credit = self._share.credit(rank)
            # Urgent streams keep half the places, unless that has left this rank a whole step behind.
            is_behind = credit >= self.max_tokens
            places = self._max_sequences if is_behind else max(self._max_sequences // 2 // len(lower), 1)
            for sequence in islice(self._lines[rank], places):
                credit -= sequence.pending
                if credit < 0:
                    break
                yield sequence

    def _account(self, plan: StepPlan) -> None:
        if len(self._lines) == 1:  # with the engine to itself, a rank is owed nothing
            self._share.forget(*self._lines)
        elif self._lines:
            served: defaultdict[Rank, int] = defaultdict(int)
            for sequence, chunk in plan.chunks.items():
                served[sequence.rank] += chunk.size
            self._share.record(served, self._lines)

    def _fill(self, plan: StepPlan, sequences: Iterable[SequenceState], *, early: bool) -> None:
        """Add a chunk of each sequence in turn. Once one lacks blocks, none is admitted past it."""
        admitting = True
        for sequence in sequences:
            room = self.max_tokens - plan.tokens
            if room <= 0 or len(plan.chunks) >= self._max_sequences:
                return
            pending = sequence.pending
            is_lower_prefill = pending > 1 and sequence.rank != min(self._lines)
            if is_lower_prefill:
                room = min(room, math.ceil(self.max_tokens * self._lower_prefill_part) - plan.lower_prefill)
            if room <= 0 or not pending or sequence in plan.chunks:
                continue
            if sequence.blocks:
                has_blocks = self._grow(sequence, plan, early)
            elif admitting and (shared := self._cached_prefix(sequence, plan)) is not None:
                has_blocks = self._admit(sequence, shared, plan, early)
            else:
                continue
            if has_blocks:
                tokens = min(sequence.pending, max(room, sequence.smallest_chunk))
                self._place(sequence, tokens, plan, is_lower_prefill)
            else:
                admitting = False

    def _place(self, sequence: SequenceState, tokens: int, plan: StepPlan, is_lower_prefill: bool) -> None:
        chunk = plan.chunks[sequence] = TokenChunk(sequence, sequence.computed, sequence.computed + tokens)
        plan.tokens += tokens
        plan.lower_prefill += tokens if is_lower_prefill else 0
        if tokens > 1:
            size = self._pool.block_size
            plan.filling.update(sequence.block_hashes[chunk.start // size : chunk.end // size])

    def _add_drafts(self, plan: StepPlan) -> None:
        for chunk in self._drafts.extend(plan.chunks.values(), self.max_tokens):
            plan.chunks[chunk.sequence] = chunk
            plan.tokens += len(chunk.draft)

    def _hash_blocks(self, sequence: SequenceState) -> None:
        if sequence.encoded:  # each token's keys depend on the whole prompt, so no block is shared
            return
        hashes = sequence.block_hashes
        size, known = self._pool.block_size, len(sequence.tokens) - sequence.has_placeholder
        for start in range(len(hashes) * size, known - size + 1, size):
            parent = hashes[-1] if hashes else sequence.root_hash
            hashes.append(hash_block(parent, sequence.tokens[start : start + size]))

    def _cached_prefix(self, sequence: SequenceState, plan: StepPlan) -> list[int] | None:
        """The blocks that a sequence can share, or None if it can share more by waiting for this step."""
        self._hash_blocks(sequence)
        # The last token is always computed, since its output is wanted.
        hashes = sequence.block_hashes[: (len(sequence.tokens) - 1) // self._pool.block_size]
        shared = self._pool.find(hashes)
        return None if len(shared) < len(hashes) and hashes[len(shared)] in plan.filling else shared

    def _grow(self, sequence: SequenceState, plan: StepPlan, early: bool) -> bool:
        """Make sure that an admitted sequence has blocks for its newest tokens."""
        missing = self._pool.blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        if missing <= 0:
            return True
        victims = [] if self._pool.free >= missing else self._victims(sequence, plan, early)
        while victims and self._pool.free < missing:
            self._release(victims.pop())
            plan.preemptions += 1
        if self._pool.free < missing:
            return False
        sequence.blocks.extend(self._pool.take(missing))
        return True

    def _admit(self, sequence: SequenceState, shared: list[int], plan: StepPlan, early: bool) -> bool:
        """Give a sequence blocks for all its tokens, or none."""
        blocks = self._pool.blocks_for(len(sequence.tokens))
        # Leave its peers a block each to grow into, or they would preempt it at once.
        peers = 0 if early else sum(not sequence.rank < other.rank for other in plan.chunks)

        def missing() -> int:
            return blocks + peers - self._pool.in_use(shared) - self._pool.free

        if missing() > 0:
            victims = self._victims(sequence, plan, early)
            # A sequence admitted early is not undone by the very backlog that it was let past.
            victims = [v for v in victims if v.rank != sequence.rank and not (v.admitted_early and peers)]
            if missing() <= sum(len(victim.blocks) for victim in victims):
                while victims and missing() > 0:
                    self._release(victims.pop())
                    plan.preemptions += 1
            if missing() > 0:
                return False
        self._pool.share(shared)
        sequence.blocks = block_table(shared + self._pool.take(blocks - len(shared)))
        sequence.computed = len(shared) * self._pool.block_size
        # A shared prefix seldom ends where a block does, and a copy costs less than one token.
        if shared and (part := self._pool.find_part(shared[-1], sequence.tokens[sequence.computed : -1])):
            plan.copies[sequence.blocks[len(shared)]], alike = part
            sequence.computed += alike
        sequence.admitted_early = early
        if sequence.cached is None:
            sequence.cached = sequence.computed
        return True

    def _victims(self, sequence: SequenceState, plan: StepPlan, early: bool) -> list[SequenceState]:
        """Whose blocks a sequence may take, the least urgent last. An early one may take anyone's."""
        order = list(self._in_order())
        others = order if early else order[order.index(sequence) :]
        return [each for each in others if each.blocks and each is not sequence and each not in plan.chunks]

    def _release(self, sequence: SequenceState) -> None:
        self._pool.release(sequence.blocks)
        sequence.blocks = block_table()
        sequence.computed = 0
