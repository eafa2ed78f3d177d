"""How much of a worker's results one settle carries."""

from collections.abc import Sequence

from busload.store import scripts
from busload.store.claims import Update

# One settle carries this much of the large results, and this much of the small ones.
_UPLOAD_BYTES, _SMALL_RESULTS_BYTES = 512 * 2**10, 2**20


def upload_ends(updates: Sequence[Update]) -> list[int]:
    """How far into each result the next settle goes, so that no settle is long.

    Small results go whole, the most urgent first. Of the large ones, the nearest to its end goes first.
    """
    sizes = [len(update.result) for update in updates]
    if sum(sizes) <= _UPLOAD_BYTES:
        return sizes
    ends = [update.uploaded for update in updates]
    small = [n for n, size in enumerate(sizes) if size <= scripts.LARGE_BYTES]
    large = [n for n, size in enumerate(sizes) if size > scripts.LARGE_BYTES]
    budget = _SMALL_RESULTS_BYTES
    for n in sorted(small, key=lambda n: updates[n].claim.lane):
        if sizes[n] <= budget:
            ends[n] = sizes[n]
            budget -= sizes[n]
    budget = _UPLOAD_BYTES
    for n in sorted(large, key=lambda n: sizes[n] - ends[n]):
        piece = min(sizes[n] - ends[n], budget)
        ends[n] += piece
        budget -= piece
    return ends
