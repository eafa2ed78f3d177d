"""What the device allows. A lone decode step reads every weight once, so the memory's bandwidth is its
ceiling. Passages and prompts are matrix products, so theirs is the rate of one large product.
"""

import itertools
import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median

import torch
from transformers import AutoTokenizer

from benchmarks.figures import Table
from benchmarks.machine import DEVICE, ON_GPU, cores, fast_float
from benchmarks.plan import Plan
from benchmarks.prompts import Prompt, check_lengths
from benchmarks.sizes import layer_weights, step_bytes
from benchmarks.texts import manual_words, short_name

MEMORY, PRODUCT = "a streaming read", "one large product"
PROMPT_WORDS, ANSWER_TOKENS = 16, 129 if ON_GPU else 33
# A GPU does several before it is waited for, or the wait would count against it.
REPEATS = 20 if ON_GPU else 1

THROUGH_THE_QUEUE = (
    "A step is the time between a stream's tokens, through the queue, so it includes sampling and the "
    "worker's own work. Answers are sampled, which leaves nothing to draft."
)
READ = "The read is the fastest of torch's sum, maximum and matrix-vector product over 1 GiB."

TokenTimes = Callable[[Prompt], list[float]]  # when each token of the answer came


def lone_step(plan: Plan, model: str, sides: Mapping[str, tuple[TokenTimes, int]], method: str) -> Table:
    """`sides` has each one's way to stream, and its bytes for a weight."""
    tokens = plan.size(ANSWER_TOKENS, 4)
    starts = itertools.count(step=PROMPT_WORDS)
    tokenizer = AutoTokenizer.from_pretrained(model)
    memory = torch.ones(plan.size(2**16, 2**8), 2**12, device=DEVICE)
    steps: dict[str, list[float]] = {side: [] for side in sides}

    def step(side: str, stream: TokenTimes, weight_bytes: int) -> float:
        start = next(starts)
        text = " ".join(manual_words()[start : start + PROMPT_WORDS])
        prompt = Prompt(text, tuple(tokenizer.encode(text)), tokens)
        times = stream(prompt)
        check_lengths(side, [prompt], [len(times)])
        steps[side].append((times[-1] - times[0]) / (tokens - 1))
        return step_bytes(model, weight_bytes, len(prompt.tokens) + tokens // 2) / steps[side][-1] / 1e9

    def read() -> float:
        reads = (torch.sum, torch.max, partial(torch.mv, vec=memory[0]))
        return memory.nbytes / min(_least_seconds(partial(each, memory)) for each in reads) / 1e9

    samples = plan.alternate(
        {side: partial(step, side, *how) for side, how in sides.items()} | {MEMORY: read}
    )
    table = Table.of(f"{short_name(model)}, a lone decode step", "GB/s", samples, method, READ)
    for side in sides:
        share = table[side].median / table[MEMORY].median
        table[side].note = f"{1000 * median(steps[side]):.2f} ms a step; {share:.0%} of the bandwidth"
    return table


def arithmetic(plan: Plan, model: str, inputs: str, tokens_per_second: Mapping[str, list[float]]) -> Table:
    """Each side's rate of arithmetic, from its rounds on `inputs`."""
    size = plan.size(8192 if ON_GPU else 2048, 256)
    # Random, since a GPU multiplies zeros faster.
    matrix = torch.randn(size, size, device=DEVICE, dtype=getattr(torch, fast_float()))
    teraflops = 2 * layer_weights(model) / 1e12  # for a token
    samples = {side: [teraflops * rate for rate in rates] for side, rates in tokens_per_second.items()}
    product = partial(torch.nn.functional.linear, matrix, matrix)
    samples |= plan.alternate({PRODUCT: lambda: 2 * size**3 / _least_seconds(product) / 1e12})
    note = (
        "Only the products of the inputs' own tokens with the layers' weights count: not attention, nor "
        f"padding. The large product is of {size:,} × {size:,} matrices in {fast_float()}."
    )
    table = Table.of(f"{short_name(model)}, arithmetic on {inputs}", "TFLOP/s", samples, note)
    for side in tokens_per_second:
        table[side].note = f"{table[side].median / table[PRODUCT].median:.0%} of the device's rate"
    return table


def _least_seconds(work: Callable[[], object]) -> float:
    torch.set_num_threads(cores())
    seconds = []
    for _ in range(3):
        _wait_for_device()
        start = time.perf_counter()
        for _ in range(REPEATS):
            work()
        _wait_for_device()
        seconds.append((time.perf_counter() - start) / REPEATS)
    return min(seconds)


def _wait_for_device() -> None:
    if ON_GPU:
        torch.cuda.synchronize(DEVICE)
