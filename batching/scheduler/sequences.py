"""A sequence, and the chunk of its tokens that one step computes."""

import math
from array import array
from collections.abc import Iterable, MutableSequence
from dataclasses import dataclass, field

from busload.batching.fairness import Rank
from busload.batching.scheduler.drafter import Draft, Drafter

LONGEST_DECODE = 16  # tokens; more cost less as a prompt, which reads its context once


def block_table(blocks: Iterable[int] = ()) -> MutableSequence[int]:
    """A step joins its sequences' tables, and arrays join ten times as fast as lists."""
    return array("q", blocks)


@dataclass(eq=False, slots=True)
class SequenceState:
    """One answer's tokens, and its part of the KV cache."""

    number: int
    rank: Rank
    tokens: list[int]  # the prompt and the answer so far; the caller appends to it
    computed: int = 0  # how many of them are in the KV cache
    blocks: MutableSequence[int] = field(default_factory=block_table)
    block_hashes: list[bytes] = field(default_factory=list)  # of its full blocks
    cached: int | None = None  # how many were in the KV cache already when it first ran
    virtual_time: float = 0.0
    cache_salt: bytes = b""  # only sequences with the same salt share blocks
    admitted_early: bool = False  # it got its blocks through its rank's share, ahead of its turn
    prompt_length: float = math.inf
    adapter: str = ""  # it changes the keys and values, so only sequences with the same one share blocks
    drafter: Drafter | None = None
    encoded: int = 0  # how many of its first tokens an encoder reads; the decoder's start token follows them

    @property
    def root_hash(self) -> bytes:
        """Stands before its first block, as the hash of a block would."""
        return repr((self.cache_salt, self.adapter)).encode()

    @property
    def has_placeholder(self) -> bool:
        """Whether its last token is a negative number, which stands for one that is still being sampled."""
        return self.tokens[-1] < 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def smallest_chunk(self) -> int:
        """An encoder reads a prompt all at once. The start token comes too, so that there is an output."""
        return max(self.encoded - self.computed, 0) + 1


@dataclass(eq=False, slots=True)
class TokenChunk:
    """The tokens `start:end` of a sequence. The last few may be a draft: a guess at those that come next."""

    sequence: SequenceState
    start: int
    end: int
    draft: Draft = ()
    size: int = field(init=False)
    outputs: int = field(init=False)  # rows of logits: after its last known token, and after each guess

    def __post_init__(self) -> None:
        self.size = self.end - self.start
        self.outputs = 1 + len(self.draft)

    @property
    def tokens(self) -> list[int]:
        known = self.sequence.tokens[self.start : self.end - len(self.draft)]
        return [*known, *self.draft] if self.draft else known

    @property
    def has_encoded(self) -> bool:
        """Whether it begins with an encoder's prompt."""
        return self.start < self.sequence.encoded

    @property
    def is_known(self) -> bool:
        """False if it was scheduled with a placeholder that has come to nothing."""
        return self.end - len(self.draft) <= len(self.sequence.tokens)

    @property
    def is_last(self) -> bool:
        """Whether it reaches the end of the known tokens, so that the model's output names the next one."""
        return self.end >= len(self.sequence.tokens)

    @property
    def is_decode(self) -> bool:
        """Whether it is one token, or a few of an answer's at once: forced by a grammar, or drafted."""
        return self.size == 1 or (self.size <= LONGEST_DECODE and self.start >= self.sequence.prompt_length)
