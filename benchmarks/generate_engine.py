"""The generation engine beside transformers' generate(), in one process and with no queue."""

import itertools
from collections.abc import Sequence
from functools import partial

from benchmarks.ceilings import MEMORY, arithmetic, lone_step
from benchmarks.figures import Table
from benchmarks.in_process import Answer, generate_all, load_without_drafts
from benchmarks.kinds import Generate
from benchmarks.machine import DEVICE, ON_GPU, SHARED_KV_CACHE_BYTES, cores
from benchmarks.plan import Plan
from benchmarks.prompts import AT_A_TIME, Prompt, Prompts
from benchmarks.side_by_side import compare, timed
from benchmarks.texts import GENERATOR, short_name
from busload.workers.engines.protocol import EngineOptions, StepEngine

OURS = "busload"
BATCH = 64 if ON_GPU else AT_A_TIME
PROMPT_TOKENS, ANSWER_TOKENS = 110, 48
LONG_PROMPTS, LONG_PROMPT_TOKENS = 8 if ON_GPU else 1, 1000
LEAST_BANDWIDTH = 0.7  # on a GPU, for a model as large as Qwen3-4B

NO_DRAFTS = "Drafts are off, since a model that repeats itself would flatter them."
METHOD = (
    f"Greedy, with new prompts of {PROMPT_TOKENS} tokens and answers of up to {ANSWER_TOKENS}. Reading the "
    f"prompts is part of the time. generate() is not compiled. {NO_DRAFTS}"
)
STEP = f"A step is the time between a stream's tokens, so it includes sampling and detokenising. {NO_DRAFTS}"


def run(plan: Plan) -> list[Table]:
    options = EngineOptions(GENERATOR, device=DEVICE, threads=cores(), kv_cache_bytes=SHARED_KV_CACHE_BYTES)
    engine, source = load_without_drafts(options), Prompts()
    # The ceilings come first, while the device has no other model on it.
    tables = [_lone_step(plan, engine), _long_prompts(plan, engine, source)]
    kind = Generate(GENERATOR, max_tokens=plan.size(ANSWER_TOKENS, 8))
    tables += [_beside_stock(plan, engine, kind, source, streams) for streams in (1, plan.size(BATCH, 2))]
    tables[0].notes.append(f"busload's engine: {engine.info.current_description()}.")
    return tables


def _lone_step(plan: Plan, engine: StepEngine) -> Table:
    def token_times(prompt: Prompt) -> list[float]:
        return _answer_whole(engine, [prompt])[0].times

    table = lone_step(plan, GENERATOR, {OURS: (token_times, 2)}, STEP)
    if ON_GPU:
        table.compare(OURS, MEMORY, LEAST_BANDWIDTH, style="percent")
    return table


def _long_prompts(plan: Plan, engine: StepEngine, source: Prompts) -> Table:
    length = plan.size(LONG_PROMPT_TOKENS, 32)

    def tokens_per_second() -> float:
        prompts = [source.one(length, answer_tokens=1) for _ in range(LONG_PROMPTS)]
        return LONG_PROMPTS * length / max(answer.seconds for answer in _answer_whole(engine, prompts))

    return arithmetic(
        plan, GENERATOR, f"prompts of {length:,} tokens", plan.alternate({OURS: tokens_per_second})
    )


def _beside_stock(plan: Plan, engine: StepEngine, kind: Generate, source: Prompts, streams: int) -> Table:
    def ours(texts: list[str]) -> list[str]:
        return [answer.text for answer in generate_all(engine, (kind.request([text]) for text in texts))]

    length = plan.size(PROMPT_TOKENS, 40)
    rounds = ([source.one(length, 0).text for _ in range(streams)] for _ in itertools.count())
    title = f"{short_name(GENERATOR)}, {streams} at a time"
    table = compare(plan, title, kind, {OURS: partial(timed, ours)}, rounds, alone=streams == 1)
    table.notes.insert(0, METHOD)
    return table


def _answer_whole(engine: StepEngine, prompts: Sequence[Prompt]) -> list[Answer]:
    bodies = ({"prompt": each.text, "max_tokens": each.answer_tokens, "ignore_eos": True} for each in prompts)
    return generate_all(engine, bodies)
