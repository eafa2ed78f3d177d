"""The generation engine alone, against the time of its weight GEMMs with nothing between them."""

import time
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import AutoConfig

from benchmarks.checks import WrongAnswer
from benchmarks.drafts import load_without_drafts
from benchmarks.figures import Table
from benchmarks.machine import cores, default_dtype
from benchmarks.plan import Plan
from benchmarks.prompts import AT_A_TIME, Prompt, Prompts, check_lengths
from benchmarks.texts import GENERATOR
from busload.kinds.generate import GenerateBody
from busload.workers.engines.hardware.linear import HalfWeightLinear, OneDnnLinear
from busload.workers.engines.protocol import EngineOptions, Item, SavedProgress, StepEngine

ROWS = (1, 2, 4, 8, 12, 16, 32, 96, 256)

ENGINE, GEMMS = "busload's engine", "its weight GEMMs alone"


class Step(NamedTuple):
    tokens: int  # rows through the layers
    sampled: int  # rows through the output layer


def run(plan: Plan) -> list[Table]:
    engine = load_without_drafts(EngineOptions(GENERATOR, device="cpu"))
    source, gemms = Prompts(), Gemms(AutoConfig.from_pretrained(GENERATOR), plan.size(ROWS, (1, 64)))
    steps: list[Step] = []

    def ours() -> float:
        prompts = source.take(*plan.size((32, 1.0), (4, 0.1)))
        start = time.perf_counter()
        steps[:] = _generate(engine, prompts)
        return sum(step.sampled for step in steps) / (time.perf_counter() - start)

    def ceiling() -> float:
        return sum(step.sampled for step in steps) / gemms.seconds(steps)

    note = (
        "The GEMMs are timed over all the model's weights at each size of step, on the fastest of "
        f"{', '.join(gemms.kernels)}, and summed over the steps that the engine took."
    )
    samples = plan.for_long_rounds().alternate({ENGINE: ours, GEMMS: ceiling})
    table = Table.of(f"Generation engine, {default_dtype()}", "output tokens/s", samples, note)
    table.compare(ENGINE, GEMMS, 0.65, style="percent")
    return [table]


def _generate(engine: StepEngine, prompts: Sequence[Prompt]) -> list[Step]:
    waiting, running, steps = enumerate(prompts), 0, []
    lengths = [0] * len(prompts)
    while True:
        for number, prompt in islice(waiting, AT_A_TIME - running):
            body = GenerateBody(
                prompt=[prompt.text], max_tokens=prompt.answer_tokens, temperature=0, ignore_eos=True
            )
            (item,) = engine.prepare(body)
            if not isinstance(item, Item):
                raise WrongAnswer(f"the engine refused a prompt: {item.message}")
            engine.add(number, item, 0, SavedProgress())
            running += 1
        if not running:
            check_lengths("the engine", prompts, lengths)
            return steps
        step = engine.step()
        steps.append(Step(step.tokens, len(step.deltas)))
        for delta in step.deltas:
            lengths[delta.sequence] += len(delta.token_ids)
            running -= bool(delta.finish_reason or delta.error)


class Gemms:
    """A Llama's linear layers, joined as in the engine. All the weights are there, since caches matter."""

    def __init__(self, config: Any, rows: Sequence[int]) -> None:
        self._rows = rows
        self._dtype = getattr(torch, default_dtype())
        width, inner = config.hidden_size, config.intermediate_size
        heads = config.num_attention_heads + 2 * config.num_key_value_heads
        shapes = [(width, heads * config.head_dim), (width, width), (width, 2 * inner), (inner, width)]
        layers = [self._layer(*shape) for shape in shapes * config.num_hidden_layers]
        head = self._layer(width, config.vocab_size)
        self.kernels: dict[str, Callable[[nn.Linear], nn.Module]] = {
            "torch": lambda layer: layer,
            "oneDNN": lambda layer: OneDnnLinear(layer.weight, None),
        }
        if self._dtype == torch.float32 and torch.backends.quantized.engine in ("x86", "fbgemm"):
            self.kernels["FBGEMM with 16-bit weights"] = HalfWeightLinear
        self._layers, self._head = (
            [[(layer.in_features, kernel(layer)) for layer in part] for kernel in self.kernels.values()]
            for part in (layers, [head])
        )

    def seconds(self, steps: Sequence[Step]) -> float:
        torch.set_num_threads(cores())
        tokens, sampled = np.array(steps).T
        return self._cost(self._layers, tokens) + self._cost(self._head, sampled[sampled > 0])

    def _layer(self, inputs: int, outputs: int) -> nn.Linear:
        return nn.Linear(inputs, outputs, bias=False, dtype=self._dtype).requires_grad_(False)

    def _cost(self, versions: list[list[tuple[int, nn.Module]]], counts: np.ndarray) -> float:
        grid = sorted({min(rows, int(counts.max())) for rows in self._rows} | {int(counts.max())})
        fastest = [min(self._time(layers, rows) for layers in versions) for rows in grid]
        return float(np.interp(counts, grid, fastest).sum())

    @torch.inference_mode()
    def _time(self, layers: list[tuple[int, nn.Module]], rows: int) -> float:
        samples = {width: torch.randn(rows, width, dtype=self._dtype) for width in dict(layers)}
        for width, layer in layers[:4]:  # oneDNN prepares a kernel for each new shape
            layer(samples[width])
        start = time.perf_counter()
        for width, layer in layers:
            layer(samples[width])
        return time.perf_counter() - start
