"""A lone decode step reads every weight once, so the memory's bandwidth is its ceiling."""

import itertools
import time
from collections.abc import Mapping
from functools import partial
from statistics import median

import torch
from transformers import AutoConfig, AutoTokenizer

from benchmarks.figures import Table
from benchmarks.load import closed_loop
from benchmarks.machine import cores
from benchmarks.ours import Queue
from benchmarks.plan import Plan
from benchmarks.prompts import Prompt, check_lengths
from benchmarks.texts import manual_words

MEMORY = "a streaming read"
PROMPT_WORDS, ANSWER_TOKENS = 16, 33
CACHE_BYTES = 2  # for an element. float32 takes 4, but so short a cache is under 1% of a step

METHOD = (
    "A step is the time between a stream's tokens, through the queue, so it includes sampling and the "
    "worker's own work. Answers are sampled, which leaves nothing to draft. The read is the fastest of "
    "torch's sum, maximum and matrix-vector product over 1 GiB, on as many threads."
)


def lone_step(plan: Plan, title: str, model: str, url: str, sides: Mapping[str, tuple[str, int]]) -> Table:
    """`sides` has the name that each is served under, and its bytes for a weight."""
    tokens = plan.size(ANSWER_TOKENS, 4)
    starts = itertools.count(step=PROMPT_WORDS)
    tokenizer, memory = AutoTokenizer.from_pretrained(model), torch.ones(plan.size(2**16, 2**8), 2**12)
    steps: dict[str, list[float]] = {side: [] for side in sides}

    def step(side: str, name: str, weight_bytes: int) -> float:
        start = next(starts)
        text = " ".join(manual_words()[start : start + PROMPT_WORDS])
        prompt = Prompt(text, tuple(tokenizer.encode(text)), tokens)
        connect = partial(Queue(url, name).generate, temperature=1)
        ((_, stream),) = closed_loop(connect, iter([prompt]), clients=1).answers
        check_lengths(side, [prompt], [len(stream.tokens)])
        steps[side].append((stream.times[-1] - stream.times[0]) / (tokens - 1))
        return step_bytes(model, weight_bytes, len(prompt.tokens) + tokens // 2) / steps[side][-1] / 1e9

    samples = plan.alternate(
        {side: partial(step, side, *served) for side, served in sides.items()}
        | {MEMORY: partial(_streaming_read, memory)}
    )
    table = Table.of(f"{title}, a lone decode step", "GB/s", samples, METHOD)
    for side in sides:
        share = table[side].median / table[MEMORY].median
        table[side].note = f"{1000 * median(steps[side]):.1f} ms a step; {share:.0%} of the bandwidth"
    return table


def step_bytes(model: str, weight_bytes: int, context: int) -> int:
    """Of the matrices and the KV cache that a Llama reads in a step."""
    config = AutoConfig.from_pretrained(model)
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    layer = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    weights = config.num_hidden_layers * layer + config.vocab_size * config.hidden_size
    return weights * weight_bytes + config.num_hidden_layers * context * 2 * keys * CACHE_BYTES


def _streaming_read(memory: torch.Tensor) -> float:
    """In GB a second."""
    torch.set_num_threads(cores())
    seconds = []
    for read in 3 * (torch.sum, torch.max, partial(torch.mv, vec=memory[0])):
        start = time.perf_counter()
        read(memory)
        seconds.append(time.perf_counter() - start)
    return memory.nbytes / min(seconds) / 1e9
