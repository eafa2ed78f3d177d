"""Who holds which block of the KV cache, and which blocks a new sequence can share."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq


def hash_block(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Covers a full block's tokens and, through the previous block's hash, all that came before."""
    return hashlib.blake2b(previous + array("q", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """A block is blank, held by one or more sequences, or idle: held by nobody, but still worth sharing."""

    def __init__(self, count: int, block_size: int) -> None:
        self.count = count
        self.block_size = block_size
        self._blank = list(reversed(range(count)))  # a stack, so that touched memory is used again first
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._ref_counts: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        # By a published block: the hash and tokens of the latest to follow it, in any sequence.
        self._followers: dict[int, tuple[bytes, Sequence[int]]] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks that already contain the longest prefix of `hashes`."""
        return [self._block_of[each] for each in takewhile(self._block_of.__contains__, hashes)]

    def find_part(self, previous: int, tokens: Sequence[int]) -> tuple[int, int] | None:
        """A block that follows `previous` and begins as `tokens` do, and for how many of them it does."""
        block_hash, theirs = self._followers.get(previous, (b"", ()))
        alike = sum(takewhile(bool, map(eq, tokens, theirs)))
        return (self._block_of[block_hash], alike) if alike and block_hash in self._block_of else None

    def in_use(self, blocks: Iterable[int]) -> int:
        """How many of these are held already, so that sharing them takes nothing from the free ones."""
        return sum(block in self._ref_counts for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def take(self, count: int) -> list[int]:
        """Blocks to write to. The caller has made sure that so many are free."""
        blocks = [
            self._blank.pop() if self._blank else self._idle.popitem(last=False)[0] for _ in range(count)
        ]
        self.evict(blocks)
        self._ref_counts.update(dict.fromkeys(blocks, 1))
        return blocks

    def publish(self, block: int, block_hash: bytes, previous: int | None, tokens: Sequence[int]) -> None:
        """Offer a full block for sharing. Nobody writes to it again."""
        if previous in self._hash_of:
            self._followers[previous] = block_hash, tokens
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash

    def evict(self, blocks: Iterable[int]) -> None:
        """Stop offering blocks that the caller holds."""
        for block in blocks:
            if block in self._hash_of:
                del self._block_of[self._hash_of.pop(block)]
                self._followers.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first: the end of a prefix is no use without its start, so it is overwritten sooner.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._blank.append(block)
