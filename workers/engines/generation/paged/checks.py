"""The paged path's check at load: the stock model's logits, from steps of every kind."""

from collections.abc import Sequence

import torch

from busload.batching.scheduler.sequences import SequenceState, TokenChunk
from busload.workers.engines.generation.paged.runner import ModelRunner
from busload.workers.engines.generation.reference import DECODED, ProbeText, StockReference, distance


def check_model(runner: ModelRunner, reference: StockReference) -> float:
    """The furthest that steps stray from the stock model, over the probes in interleaved blocks."""
    probes = _Probes(runner, [reference.long, reference.short])
    long, short = probes.texts
    middle = min(reference.long.logits, key=lambda end: abs(end - len(long.tokens) // 2))
    # Computing a token again changes nothing, so each known place can stand for a sequence of its own.
    known = [_token(sequence, end) for sequence in (short, long) for end in probes.texts[sequence].logits]
    return probes.distance(
        [TokenChunk(long, 0, middle), TokenChunk(short, 0, len(short.tokens) - DECODED)],
        [TokenChunk(long, middle, len(long.tokens) - DECODED), known[0]],
        *([_token(s, len(s.tokens) - left) for s in (long, short)] for left in reversed(range(DECODED))),
        known[-1:],
        known[-5:],
        known,
    )


def check_adapters(runner: ModelRunner, reference: StockReference) -> float:
    """The same for steps that mix the model and its adapters: all of them, and then fewer."""
    probes = _Probes(runner, list(reference.adapted.values()))
    sequences, end = list(probes.texts), len(reference.short.tokens)
    return probes.distance(
        [TokenChunk(sequence, 0, end - 1) for sequence in sequences],
        [_token(sequence, end) for sequence in sequences],
        [_token(sequence, end) for sequence in reversed(sequences[1:])],
        [
            *(TokenChunk(sequence, end - DECODED, end) for sequence in sequences[1::2]),
            _token(sequences[0], end),
        ],
    )


class _Probes:
    """Texts in a cache of their own. The first is the longest."""

    def __init__(self, runner: ModelRunner, texts: Sequence[ProbeText]) -> None:
        blocks = range(len(texts) * runner.blocks_for(len(texts[0].tokens)))[::-1]
        self.texts = {text.sequence(blocks[at :: len(texts)]): text for at, text in enumerate(texts)}
        self._runner = runner
        self._cache = runner.ops.cache(runner.layers, len(blocks))

    def distance(self, *steps: list[TokenChunk]) -> float:
        found = [self._runner.run(self._cache, chunks) for chunks in steps]
        expected = [self.texts[chunk.sequence].logits[chunk.end] for chunks in steps for chunk in chunks]
        return distance(torch.cat(found), torch.stack(expected))


def _token(sequence: SequenceState, end: int) -> TokenChunk:
    return TokenChunk(sequence, end - 1, end)
