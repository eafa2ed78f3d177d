"""Who holds which block of the KV cache, and which blocks a new sequence can share."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq


def block_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Name a full block by its tokens and, through the previous block's key, by all that came before."""
    return hashlib.blake2b(previous + array("q", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """A block is blank, held by one or more sequences, or idle: held by nobody, but still worth sharing."""

    def __init__(self, count: int, block_size: int) -> None:
        self.count = count
        self.block_size = block_size
        self._blank = list(reversed(range(count)))  # a stack, so that touched memory is used again first
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        # By a published block: the key and tokens of the latest to follow it, in any sequence.
        self._followers: dict[int, tuple[bytes, Sequence[int]]] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks that already contain the longest prefix of `keys`."""
        return [self._block_of[key] for key in takewhile(self._block_of.__contains__, keys)]

    def find_part(self, previous: int, tokens: Sequence[int]) -> tuple[int, int] | None:
        """A block that follows `previous` and begins as `tokens` do, and for how many of them it does."""
        key, theirs = self._followers.get(previous, (b"", ()))
        alike = sum(takewhile(bool, map(eq, tokens, theirs)))
        return (self._block_of[key], alike) if alike and key in self._block_of else None

    def in_use(self, blocks: Iterable[int]) -> int:
        """How many of these are held already, so that sharing them takes nothing from the free ones."""
        return sum(block in self._holders for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def take(self, count: int) -> list[int]:
        """Blocks to write to. The caller has made sure that so many are free."""
        blocks = [
            self._blank.pop() if self._blank else self._idle.popitem(last=False)[0] for _ in range(count)
        ]
        self.retract(blocks)
        self._holders.update(dict.fromkeys(blocks, 1))
        return blocks

    def publish(self, block: int, key: bytes, previous: int | None, tokens: Sequence[int]) -> None:
        """Offer a full block for sharing. Nobody writes to it again."""
        if previous in self._key_of:
            self._followers[previous] = key, tokens
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def retract(self, blocks: Iterable[int]) -> None:
        """Stop offering blocks that the caller holds."""
        for block in blocks:
            if block in self._key_of:
                del self._block_of[self._key_of.pop(block)]
                self._followers.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first: the end of a prefix is no use without its start, so it is overwritten sooner.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._blank.append(block)
