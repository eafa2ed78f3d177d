"""The parts of a report. Each takes its deadline, and says how it went."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks import report
from benchmarks.figures import Results
from benchmarks.gpu.commands import run_module
from benchmarks.gpu.document import Section, section_of_tests, verbatim
from benchmarks.gpu.testing import run_tests
from benchmarks.machine import cores
from benchmarks.shapes import SHAPES
from benchmarks.texts import SMALL_MODELS

GIB = 2**30
_BYTES_FOR_A_PROCESS = 3 * GIB  # on the GPU, and on the host
_ROOMY_BYTES = 20 * GIB  # for Qwen3-4B twice, or for SmolLM2's largest cache beside three encoders
_TESTS_FOR_A_CPU = (
    "tests/workers/engines/hardware/test_devices.py"  # it takes minutes to interpret the kernels
)
_VERDICTS = {0: "healthy", 1: "broken", 3: "degraded", None: "cut short"}


@dataclass(frozen=True)
class Parts:
    device: str
    free_bytes: int  # on the device
    named: dict[str, str]  # the user's models for the benchmarks, by kind

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def is_roomy(self) -> bool:
        return self.free_bytes >= _ROOMY_BYTES

    @property
    def measured(self) -> dict[str, str]:
        decoder = "qwen3-4b-shape" if self.is_roomy else "qwen3-1.7b-shape"
        shapes = {"embed": "bge-large-shape", "generate": decoder}
        return (shapes if self.on_gpu else {kind: SMALL_MODELS[kind] for kind in shapes}) | self.named

    async def downloads(self, deadline: float) -> Section:
        models = (*SMALL_MODELS.values(), *(name for name in self.named.values() if name not in SHAPES))
        ended = await run_module("benchmarks.gpu.host", *models, deadline=deadline)
        if ended.status != 0:
            return Section(ended.fate, verbatim(ended.last_lines))
        return Section("the models are cached", is_good=True)

    async def tests(self, deadline: float) -> Section:
        """The shapes are written meanwhile. If that fails, their benchmarks try again, and report it."""
        shapes = [name for name in self.measured.values() if name in SHAPES and self.on_gpu]
        writing = [
            run_module("benchmarks.shapes", name, deadline=deadline, BENCHMARK_DEVICE=self.device)
            for name in shapes
        ]
        memory = min(self.free_bytes, psutil.virtual_memory().available)
        processes = max(1, min(cores(), memory // _BYTES_FOR_A_PROCESS))
        selection = ["-m", "gpu or triton"] if self.on_gpu else [_TESTS_FOR_A_CPU]
        outcomes, *_ = await asyncio.gather(run_tests(selection, processes, deadline), *writing)
        return section_of_tests(outcomes)

    async def doctor(self, deadline: float) -> Section:
        every_kind = {**SMALL_MODELS, "classify": SMALL_MODELS["rerank"]}
        models = every_kind if self.on_gpu else {"embed": SMALL_MODELS["embed"]}
        places = asyncio.Semaphore(cores() if self.is_roomy else 1)

        async def examine(kind: str, model: str) -> tuple[str, str]:
            async with places:
                command = ("busload", "doctor", f"--{kind}={model}", f"--device={self.device}")
                ended = await run_module(*command, deadline=deadline, COLUMNS="200")
            _, paths_on, rest = ended.output.partition("\n\n")  # the machine has been described
            if not paths_on:
                return ended.fate, ended.last_lines
            return _VERDICTS.get(ended.status, "failed"), rest

        found = dict(zip(models, await asyncio.gather(*map(examine, models, models.values())), strict=True))
        texts = [f"`--{kind} {models[kind]}`\n\n{verbatim(text)}" for kind, (_, text) in found.items()]
        return Section(
            ", ".join(f"{kind}: {verdict}" for kind, (verdict, _) in found.items()),
            "\n\n".join(["These may have run at the same time, so their speeds are rough.", *texts]),
            all(verdict == "healthy" for verdict, _ in found.values()),
        )

    async def benchmark(self, kind: str, deadline: float) -> Section:
        name = f"{kind}-engine"
        flags = [
            f"--device={self.device}",
            f"--{kind}={self.measured[kind]}",
            *([] if self.on_gpu else ["--quick"]),
        ]
        with TemporaryDirectory() as folder:
            file = Path(folder, "results.json")
            ended = await run_module("benchmarks", name, *flags, f"--results={file}", deadline=deadline)
            if not (result := Results.read(file).benchmarks.get(name)):
                return Section(ended.fate, verbatim(ended.last_lines))
        targets = [target.met for table in result.tables for target in table.targets]
        outcome = (
            f"right answers, and {sum(targets)} of {len(targets)} targets met" if targets else "right answers"
        )
        return Section(outcome, report.body(name, result), is_good=True)
