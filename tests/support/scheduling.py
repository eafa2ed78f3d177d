"""The scheduler with a make-believe engine, which checks every step that it is given."""

from collections import Counter
from itertools import takewhile
from operator import eq

from busload.batching.scheduler.blocks import BlockPool
from busload.batching.scheduler.drafter import Drafter
from busload.batching.scheduler.drafts import DraftBudget
from busload.batching.scheduler.scheduler import Scheduler
from busload.batching.scheduler.sequences import SequenceState


class Simulation:
    """An engine whose KV cache holds, for each token, all the text that it saw, so a wrong read shows."""

    def __init__(
        self, blocks=1000, block_size=4, places=4, tokens=64, share=0.1, forced=0, rows=0, step_cost=11
    ):
        self.forced = forced  # tokens that follow each sampled 1
        self.pool = BlockPool(blocks, block_size)
        self.scheduler = Scheduler(self.pool, places, tokens, share, DraftBudget(rows, step_cost))
        self.rows = rows
        self.places = places
        self.ends = {}
        self.memory = {}
        self.served = Counter()
        self.answered = Counter()
        self.preemptions = self.drafted = self.accepted = 0
        self.models = {}

    def add(
        self, prompt, answer, rank=0, model=lambda tokens: (sum(tokens) + len(tokens) // 5) % 2, **fields
    ):
        """`model` gives the token that follows a text."""
        sequence = SequenceState(len(self.ends), rank, list(prompt), prompt_length=len(prompt), **fields)
        sequence.drafter = Drafter(sequence.tokens, len(prompt), len(prompt) + answer)
        self.models[sequence] = model
        self.ends[sequence] = len(prompt) + answer
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence, corrupt=False):
        del self.ends[sequence]
        self.scheduler.remove(sequence, corrupt=corrupt)

    def slot(self, sequence, position):
        block, offset = divmod(position, self.pool.block_size)
        return sequence.blocks[block], offset

    def schedule(self):
        batch = self.scheduler.schedule()
        self.memory |= {
            (target, at): self.memory[source, at]
            for target, source in batch.copies.items()
            for at in range(self.pool.block_size)
        }
        return batch

    def step(self):
        batch = self.schedule()
        chunks = list(batch.chunks.values())
        assert bool(chunks) == bool(self.ends)
        assert len(chunks) <= self.places
        whole = max((chunk.sequence.encoded for chunk in chunks if chunk.start == 0), default=0)
        assert sum(chunk.size for chunk in chunks) <= self.scheduler.max_tokens + whole
        assert batch.tokens == sum(chunk.size for chunk in chunks)
        assert batch.tokens <= self.rows or not any(chunk.draft for chunk in chunks)
        for sequence in self.ends:  # only this step's drafts hold blocks past the known tokens
            drafted = len(batch.chunks[sequence].draft) if sequence in batch.chunks else 0
            assert len(sequence.blocks) in (0, self.pool.blocks_for(len(sequence.tokens) + drafted)) or (
                sequence not in batch.chunks
                and len(sequence.blocks) < self.pool.blocks_for(len(sequence.tokens))
            )
        holders = Counter(block for sequence in self.ends for block in sequence.blocks)
        assert len(holders) + self.pool.free == self.pool.count
        self.preemptions += batch.preemptions
        for chunk in chunks:
            sequence = chunk.sequence
            text = sequence.tokens[: chunk.start] + chunk.tokens
            assert chunk.start < chunk.end == len(text) < self.ends[sequence]
            assert chunk.is_decode or not chunk.draft
            assert chunk.end > sequence.encoded and not 0 < chunk.start < sequence.encoded
            seen = [(sequence.encoded, text[: max(at + 1, sequence.encoded)]) for at in range(chunk.end)]
            for position in range(chunk.start):
                assert self.memory[self.slot(sequence, position)] == seen[position]
            for position in range(chunk.start, chunk.end):
                assert holders[self.slot(sequence, position)[0]] == 1
                self.memory[self.slot(sequence, position)] = seen[position]
            self.served[sequence.rank] += chunk.size
            self.scheduler.advance(chunk)
            if chunk.is_last:
                self.answer(chunk, text)
        return {chunk.sequence: chunk.size for chunk in chunks}

    def answer(self, chunk, text):
        sequence, tokens = chunk.sequence, chunk.sequence.tokens
        self.answered[sequence.rank] += 1
        known = len(tokens)
        while len(tokens) < self.ends[sequence] and tokens == text[: len(tokens)]:
            tokens.append(token := self.models[sequence](tokens))
            tokens += [0] * min(token * self.forced, self.ends[sequence] - len(tokens))
        accepted = sum(takewhile(bool, map(eq, tokens[known:], chunk.draft)))
        self.drafted += len(chunk.draft)
        self.accepted += accepted
        self.scheduler.advance(chunk, accepted)
        if len(tokens) == self.ends[sequence]:
            self.remove(sequence)

    def drain(self):
        for _ in range(5000):
            if not self.step():
                return
        raise AssertionError("the sequences never finished")
