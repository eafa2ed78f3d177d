"""The host's time for a step of a GPU-sized model, with kernels that cost nothing."""

import gc
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean
from typing import NamedTuple

from benchmarks.figures import Table, Target
from benchmarks.plan import Plan
from benchmarks.texts import GENERATOR
from busload.workers.engines.generation.checkpoint import open_checkpoint
from busload.workers.engines.loading import loading
from busload.workers.engines.protocol import EngineOptions
from tests.support.fake_gpu import fake_gpu
from tests.support.free_engine import ADAPTER, FreeEngine

CONTEXT, PROMPT = 2000, 512  # tokens
SAMPLED = {"temperature": 0.7, "top_p": 0.9, "max_tokens": 1000}
PENALISED = {**SAMPLED, "repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
QUICKEST_STEP = 0.0027  # seconds in which an H100 reads the weights, and nothing else

METHOD = (
    "Qwen3-4B's shape (36 layers) on torch's meta device, by the code that a GPU runs. A Python hook answers "
    "each of torch's operators from a table, and its cost stands in for a launch; Triton's launches stop at "
    "the driver; a graph's launch is free. A round gives the mean of 32 steps in the thread's CPU time, "
    f"detokenising included. Contexts have {CONTEXT:,} tokens, and answers use top_p and all three penalties."
)
WAIT_METHOD = (
    f"The idle time of a simulated GPU whose steps all take {1000 * QUICKEST_STEP} ms, which is the least "
    "that an H100 needs to read the weights."
)


class StepTime(NamedTuple):
    host: float  # ms
    waited: float  # by the GPU


def run(plan: Plan) -> list[Table]:
    options = EngineOptions(GENERATOR, device="cpu")
    with loading(options):
        small, _ = open_checkpoint(options)
    with fake_gpu():
        shape = plan.size({}, {"num_hidden_layers": 2})
        engine, eager = (
            FreeEngine(small, graphs=on, step_seconds=QUICKEST_STEP, **shape) for on in (True, False)
        )
        gc.freeze()  # as a worker does once it has loaded
        return [_prompts(plan, engine, eager), *_decoding(plan, engine)]


def _prompts(plan: Plan, engine: FreeEngine, eager: FreeEngine) -> Table:
    side = partial(_side, plan, prompt=PROMPT)
    sides = {
        "alone": side(engine, 0),
        "beside 31 answers": side(engine, 31),
        "beside 31 answers, with an adapter": side(engine, 31, adapter=ADAPTER),
        "beside 31 answers, after a shared prefix": side(engine, 31, prefix=range(100)),
        "beside 255 answers": side(engine, 255),
    }
    times = plan.alternate(sides | {"beside 31 answers, with no graph": side(eager, 31)})
    samples = {name: [each.host for each in rounds] for name, rounds in times.items()}
    table = Table.of(f"Host time of a step with a new prompt of {PROMPT} tokens", "ms", samples, METHOD)
    table.targets += [_at_most(table, name, 2) for name in sides]
    table.chart = "none"
    return table


def _decoding(plan: Plan, engine: FreeEngine) -> list[Table]:
    times = plan.alternate({f"a batch of {count}": _side(plan, engine, count) for count in (1, 32, 256)})
    host = Table.of("Host time of a decode step", "ms", {n: [t.host for t in times[n]] for n in times})
    waits = {name: [each.waited for each in rounds] for name, rounds in times.items()}
    waited = Table.of("Host time that the GPU waits for, in a decode step", "ms", waits, WAIT_METHOD)
    waited.targets.append(_at_most(waited, "a batch of 256", 1))
    host.chart = waited.chart = "none"
    return [host, waited]


def _at_most(table: Table, side: str, ms: float) -> Target:
    return Target(claim=side, value=table[side].median, bound=ms, at_most=True, style="plain")


def _side(
    plan: Plan,
    engine: FreeEngine,
    answers: int,
    prompt: int = 0,
    adapter: str = "",
    prefix: Sequence[int] = (),
) -> Callable[[], StepTime]:
    """Steps of so many answers. With a `prompt`, each step also takes on a new one, and answers it."""

    def measure() -> StepTime:
        engine.begin(answers, plan.size(CONTEXT, 20), adapter=adapter, prefix=prefix, **PENALISED)
        steps = plan.size(32, 3)
        items = [engine.item(prompt, adapter, prefix, **PENALISED | {"max_tokens": 1}) for _ in range(steps)]
        hosts, waits, counts = [], [], []
        with engine:
            for item in items:
                began, idle = time.thread_time(), engine.gpu.idle
                if prompt:
                    engine.add(item)
                step = engine.step()
                hosts.append(time.thread_time() - began)
                waits.append(engine.gpu.idle - idle)
                counts.append(step.tokens - step.drafted)
        # Each step reports the one before it.
        assert set(counts[1:]) == {answers + prompt}, "the steps are not the ones to be timed"
        return StepTime(1000 * mean(hosts), 1000 * mean(waits))

    measure()  # fills the table of operators
    return measure
