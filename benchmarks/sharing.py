"""What a worker costs its neighbours, and they it: starting, idling, a second worker and a busy process."""

import asyncio
import sys
import time
from contextlib import AsyncExitStack

import uvloop
from huggingface_hub.constants import HF_HUB_CACHE

from benchmarks.callers import Queue
from benchmarks.figures import Table, Target
from benchmarks.machine import cpu_seconds
from benchmarks.plan import Plan
from benchmarks.prompts import AT_A_TIME, Prompts, check_lengths
from benchmarks.texts import GENERATOR
from tests.support.processes import Process, Stack

PROMPT_TOKENS, ANSWER_TOKENS = 16, 128
MOST_COMPILING_SECONDS = 25

FIRST, LATER = "the first start", "a later start"
ONE, TWO = "one worker", "two workers"
ALL_THREADS, ONE_THREAD = "a worker", "a worker with --threads 1"


def run(plan: Plan) -> list[Table]:
    source, tokens = Prompts(), plan.size(ANSWER_TOKENS, 4)
    starts: list[float] = []
    with Stack(plan.folder) as stack:

        def start(name: str, **flags: int) -> Process:
            """They have one new HF_HOME, so the first compiles the kernels, and they find each other."""
            env = {"HF_HOME": str(plan.folder / "home"), "HF_HUB_CACHE": HF_HUB_CACHE}
            began = time.perf_counter()
            worker = stack.worker(generate=GENERATOR, name=name, device="cpu", env=env, **flags)
            starts.append(time.perf_counter() - began)
            return worker

        def rate(streams: int, *names: str) -> float:
            return uvloop.run(_rate([Queue(stack.url, name) for name in names], source, streams, tokens))

        worker = start("a")
        start("b")
        start("c", threads=1)
        idle = _idle(worker, plan.seconds(3))
        samples = plan.alternate({ONE: lambda: rate(AT_A_TIME, "a"), TWO: lambda: rate(AT_A_TIME, "a", "b")})
        pair = Table.of(f"{AT_A_TIME} streams for each worker", "output tokens/s", samples)
        pair.compare(TWO, ONE, 0.9, style="percent")
        stack.spawn([sys.executable, "-c", "while True: pass"])
        samples = plan.alternate({ALL_THREADS: lambda: rate(1, "a"), ONE_THREAD: lambda: rate(1, "c")})
        crowded = Table.of("One stream beside a busy process", "output tokens/s", samples)
        crowded.compare(ALL_THREADS, ONE_THREAD, 1)
    return [pair, crowded, idle, _starting(starts)]


async def _rate(queues: list[Queue], source: Prompts, streams: int, tokens: int) -> float:
    """Answers are sampled, which leaves nothing to draft."""
    prompts = [source.one(PROMPT_TOKENS, tokens) for _ in range(streams * len(queues))]
    async with AsyncExitStack() as clients:
        sends = [await clients.enter_async_context(queue.generate(temperature=1)) for queue in queues]
        start = time.perf_counter()
        asked = zip(sends * streams, prompts, strict=True)
        answers = await asyncio.gather(*(send(prompt) for send, prompt in asked))
        seconds = time.perf_counter() - start
    check_lengths("busload", prompts, [len(answer.tokens) for answer in answers])
    return len(prompts) * tokens / seconds


def _idle(worker: Process, seconds: float) -> Table:
    before = cpu_seconds(worker.pid)
    time.sleep(seconds)
    share = (cpu_seconds(worker.pid) - before) / seconds
    return Table.of("An idle worker", "% of a core", {"CPU time": [100 * share]})


def _starting(seconds: list[float]) -> Table:
    table = Table.of("From the command to ready", "s", {FIRST: seconds[:1], LATER: seconds[1:2]})
    extra = table[FIRST].median - table[LATER].median
    claim = "seconds that the first start adds"
    table.targets = [
        Target(claim=claim, value=extra, bound=MOST_COMPILING_SECONDS, at_most=True, style="plain")
    ]
    return table
