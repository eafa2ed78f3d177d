"""The paged path's checks at load: its kernel alone at real shapes, and then the whole model."""

from itertools import product

import torch
from torch import Tensor

from busload.batching.scheduler.sequences import SequenceState, TokenChunk
from busload.workers.engines.generation.attention.cache import KVCache, LayerShape
from busload.workers.engines.generation.attention.gather import PagedAttention, Scoring
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.paged.decoder import layer_windows
from busload.workers.engines.generation.paged.runner import ModelRunner
from busload.workers.engines.generation.reference import DECODED, StockReference, distance
from busload.workers.engines.hardware.reference import LONG_CONTEXT, plain_attention, require_plain

# Each sequence's new tokens and its whole context. A kernel picks its method by both, and by their number.
_KERNEL_STEPS = {
    "decoding 1 sequence": [(1, LONG_CONTEXT)],
    "decoding 2 sequences": [(1, 300), (1, 1030)],
    "decoding 5 sequences": [(1, context) for context in (17, 129, 256, 513, LONG_CONTEXT)],
    "decoding 33 sequences": [(1, context) for context in range(1, 265, 8)],
    "decoding mixed with prefill": [(1, 140), (1, 1025), (5, 5), (37, 300), (40, LONG_CONTEXT)],
}


def check_kernel(runner: ModelRunner, checkpoint: ModelCheckpoint) -> None:
    """Raise `WrongAnswers` unless the attention alone, on random numbers, equals plain attention."""
    config = checkpoint.config.get_text_config()
    cap = getattr(config, "attn_logit_softcapping", None)
    for layer, window in product(set(runner.layers), set(layer_windows(config))):
        scoring = Scoring(layer.key[1] ** -0.5, window, cap)
        _check_layer(runner.attention, layer, config.num_attention_heads, scoring, checkpoint)


def _check_layer(
    attention: type[PagedAttention],
    layer: LayerShape,
    heads: int,
    scoring: Scoring,
    checkpoint: ModelCheckpoint,
) -> None:
    size = attention.block_size
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(checkpoint.device, checkpoint.dtype)

    blocks = max(sum(-(-context // size) for _, context in step) for step in _KERNEL_STEPS.values())
    cache = KVCache([layer], blocks, size, checkpoint.dtype, checkpoint.device)
    (keys,), (values,) = cache.keys, cache.values
    for states in (keys, values):
        states.copy_(noise(*states.shape))
    reach = (-1 if scoring.window is None else scoring.window - 1, 0)
    for name, step in _KERNEL_STEPS.items():
        free = torch.randperm(blocks, generator=generator).tolist()
        chunks = []
        for tokens, context in step:
            sequence = SequenceState(0, 0, [], blocks=[free.pop() for _ in range(-(-context // size))])
            chunks.append(TokenChunk(sequence, context - tokens, context))
        sizes = [chunk.size for chunk in chunks]
        query, key, value = (noise(sum(sizes), *s) for s in ((heads, layer.key[1]), layer.key, layer.value))
        found = attention(cache, chunks)(query, key, value, scoring)
        expected = []
        for chunk, rows in zip(chunks, query.split(sizes), strict=True):
            slots = cache.upload(cache.visible_slots(chunk, None))
            expected.append(
                plain_attention(rows, keys[slots], values[slots], scoring.scale, reach, scoring.cap)
            )
        require_plain(found, torch.cat(expected), name)


def check_model(runner: ModelRunner, checkpoint: ModelCheckpoint, reference: StockReference) -> float:
    """The furthest that eager steps stray from the stock model, over the probes in interleaved blocks."""
    size = runner.attention.block_size
    blocks = 2 * -(-len(reference.long.tokens) // size)
    cache = KVCache(runner.layers, blocks, size, checkpoint.dtype, checkpoint.device)
    texts = {
        SequenceState(at, 0, text.tokens, blocks=list(range(blocks - 1 - at, -1, -2))): text
        for at, text in enumerate((reference.long, reference.short))
    }
    long, short = texts

    def token(sequence: SequenceState, end: int) -> TokenChunk:
        return TokenChunk(sequence, end - 1, end)

    middle = min(reference.long.logits, key=lambda end: abs(end - len(long.tokens) // 2))
    # Computing a token again changes nothing, so each known place can stand for a sequence of its own.
    known = [token(sequence, end) for sequence in (short, long) for end in texts[sequence].logits]
    steps = [
        [TokenChunk(long, 0, middle), TokenChunk(short, 0, len(short.tokens) - DECODED)],
        [TokenChunk(long, middle, len(long.tokens) - DECODED), known[0]],
        *([token(each, len(each.tokens) - left) for each in texts] for left in reversed(range(DECODED))),
        known[-1:],
        known[-5:],
        known,
    ]
    found = [runner.run_eagerly(cache, chunks) for chunks in steps]
    expected = [texts[chunk.sequence].logits[chunk.end] for chunks in steps for chunk in chunks]
    return distance(torch.cat(found), torch.stack(expected))


def check_adapters(runner: ModelRunner, checkpoint: ModelCheckpoint, reference: StockReference) -> float:
    """The same for steps that mix the model and its adapters: all of them, and then fewer."""
    size, tokens = runner.attention.block_size, reference.short.tokens
    each = -(-len(tokens) // size)
    cache = KVCache(runner.layers, each * len(reference.adapted), size, checkpoint.dtype, checkpoint.device)
    sequences = [
        SequenceState(at, 0, tokens, blocks=list(range(at * each, (at + 1) * each)), adapter=name)
        for at, name in enumerate(reference.adapted)
    ]
    end = len(tokens)
    steps = [
        [TokenChunk(sequence, 0, end - 1) for sequence in sequences],
        [TokenChunk(sequence, end - 1, end) for sequence in sequences],
        [TokenChunk(sequence, end - 1, end) for sequence in reversed(sequences[1:])],
        [
            *(TokenChunk(sequence, 1, end) for sequence in sequences[1::2]),
            TokenChunk(sequences[0], end - 1, end),
        ],
    ]
    found = [runner.run_eagerly(cache, chunks) for chunks in steps]
    expected = [reference.adapted[c.sequence.adapter].logits[c.end] for chunks in steps for c in chunks]
    return distance(torch.cat(found), torch.stack(expected))
