"""Sixteen requests over four LoRA adapters: together, one adapter after another, and on the base alone."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import psutil

from benchmarks.checks import WrongAnswer
from benchmarks.figures import Table
from benchmarks.ours import dtype_flag, start_worker
from benchmarks.plan import Plan
from benchmarks.prompts import AT_A_TIME, Prompt, Prompts, check_lengths
from benchmarks.texts import GENERATOR
from busload import AsyncClient
from tests.support.adapters import save_adapter
from tests.support.processes import Process, Stack

NAMES = ("a", "b", "c", "d")
RANK = 16
PROMPT_TOKENS, ANSWER_TOKENS = 16, 64

TOGETHER, IN_TURN, BASE = "four adapters together", "the adapters in turn", "the base alone"
WITH, PLAIN = "a worker with the adapters", "one without, plus their weights"

Asked = Sequence[tuple[str, Prompt]]


def run(plan: Plan) -> list[Table]:
    folders = [
        save_adapter(plan.folder / name, GENERATOR, seed, strength=0.3, r=RANK, lora_alpha=RANK)
        for seed, name in enumerate(NAMES)
    ]
    return [table for dtype in plan.dtypes for table in _measure(plan, folders, dtype)]


def _measure(plan: Plan, folders: Sequence[str], dtype: str) -> list[Table]:
    source, logs = Prompts(), plan.folder / dtype
    logs.mkdir()
    with Stack(logs) as stack:
        start = partial(start_worker, stack, generate=GENERATOR, dtype=dtype_flag(dtype))
        plain = start()
        files = sum(Path(folder, "adapter_model.safetensors").stat().st_size for folder in folders)
        weights = files if dtype == "float32" else files / 2  # the files are in float32
        megabytes = {PLAIN: [(_own_bytes(stack.ready(plain)) + weights) / 1e6]}
        plain.stop()
        flags = [f"--adapter={name}={folder}" for name, folder in zip(NAMES, folders, strict=True)]
        megabytes[WITH] = [_own_bytes(stack.ready(start(*flags))) / 1e6]

        def rate(*waves: Sequence[str]) -> float:
            """Each wave names the models of its requests, and is sent when the one before has ended."""
            tokens = plan.size(ANSWER_TOKENS, 2)
            asked = [[(model, source.one(PROMPT_TOKENS, tokens)) for model in wave] for wave in waves]
            return AT_A_TIME * tokens / asyncio.run(_seconds(stack.url, asked))

        _check_that_answers_differ(stack.url, source.one(PROMPT_TOKENS, 8))
        each = AT_A_TIME // len(NAMES)
        samples = plan.alternate(
            {
                BASE: lambda: rate([GENERATOR] * AT_A_TIME),
                TOGETHER: lambda: rate(NAMES * each),
                IN_TURN: lambda: rate(*([name] * each for name in NAMES)),
            }
        )
    note = (
        f"Random adapters of rank {RANK} on every layer of each block, through the queue. Prompts have "
        f"{PROMPT_TOKENS} tokens and answers {ANSWER_TOKENS}. In turn, changing the adapter costs nothing."
    )
    speed = Table.of(f"Sixteen requests over four adapters, {dtype}", "output tokens/s", samples, note)
    speed.compare(TOGETHER, BASE, 0.85, style="percent")
    speed.compare(TOGETHER, IN_TURN, 2)
    note = "Resident and not a file's, once ready."
    memory = Table.of(f"Memory with four adapters, {dtype}", "MB", megabytes, note)
    memory.compare(WITH, PLAIN, 1.05, at_most=True, style="percent")
    return [speed, memory]


def _own_bytes(worker: Process) -> int:
    memory = psutil.Process(worker.pid).memory_info()
    return memory.rss - memory.shared


async def _ask(client: AsyncClient, model: str, prompt: Prompt) -> str:
    handle = await client.generate(
        prompt.text, model=model, max_tokens=prompt.answer_tokens, temperature=0, ignore_eos=True
    )
    result = await handle.result(300)
    check_lengths(model, [prompt], [result.usage.completion_tokens])
    return result.text


async def _seconds(url: str, waves: Sequence[Asked]) -> float:
    async with AsyncClient(url) as client:
        start = time.perf_counter()
        for wave in waves:
            await asyncio.gather(*(_ask(client, model, prompt) for model, prompt in wave))
        return time.perf_counter() - start


def _check_that_answers_differ(url: str, prompt: Prompt) -> None:
    async def answers() -> list[str]:
        async with AsyncClient(url) as client:
            return await asyncio.gather(*(_ask(client, model, prompt) for model in (GENERATOR, *NAMES)))

    if len(set(asyncio.run(answers()))) == 1:
        raise WrongAnswer("every adapter gave the base's answer")
