"""The host's time for one batch through a GPU-sized encoder, with kernels that cost nothing."""

import itertools
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from sentence_transformers.sentence_transformer.modules import Pooling

from benchmarks import texts
from benchmarks.figures import Row, Table, Target
from benchmarks.plan import Plan
from busload.kinds.embed import EmbedBody
from busload.workers.engines.encoder import embed, paths
from busload.workers.engines.encoder.heads import PoolingHead
from busload.workers.engines.encoder.rungs import Budget, EncoderRungs
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.ladder import Checked, Rung
from busload.workers.engines.models.layers import LayerMaker
from busload.workers.engines.ops.cuda.backend import TritonOps
from busload.workers.engines.protocol import EngineOptions, Item
from tests.support.fake_gpu import FakeGpu, fake_gpu
from tests.support.free_kernels import META, FreeKernels, free_graphs

LAYERS, WIDTH = 24, 1024
BGE_LARGE = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 16}
BUDGET = Budget(items=1024, tokens=32768)  # a large GPU's default

METHOD = (
    "bge-large's shape on torch's meta device, by the code that a GPU runs. A Python hook answers each of "
    "torch's operators from a table, and Triton launches through a driver with no GPU. A round gives the "
    "thread's CPU time for the fastest of 15 calls of the engine's `run`: from tokens to unit vectors."
)


class FreeEncoder:
    """The embedding engine, with all-MiniLM-L6-v2's tokenizer, which is also bge-large's."""

    def __init__(self, gpu: FakeGpu, *, graphs: bool, layers: int = LAYERS) -> None:
        self._gpu, self._kernels = gpu, FreeKernels(vocabulary=1)
        self._downloads: Iterator[Any] = itertools.repeat(None)
        path = self._path(graphs, layers)
        rung = Rung("free", lambda: Checked(path, "free", 0, 0), dtype="float16")
        with patch.object(EncoderRungs, "__iter__", lambda _: iter([rung])):
            self._engine: Any = embed.load(EngineOptions(texts.EMBEDDER, device="cpu", threads=1))
        self._engine._dimensions = WIDTH
        self._engine.info.ladder.audit_is_due = lambda *_: False  # its vectors are not the model's
        if graphs:
            with self._kernels, self._downloading(), free_graphs():
                self._engine._probes.warm_up(self._ops, path, *BUDGET)

    def prepare(self, batch: list[str]) -> list[Item]:
        return list(self._engine.prepare(EmbedBody(input=batch)))

    def milliseconds(self, items: Sequence[Item], runs: int) -> float:
        # As from a GPU, each batch's vectors are in memory that the thread has not just used.
        self._downloads = iter(np.random.default_rng(0).random((runs, len(items), WIDTH), np.float32))
        seconds = []
        with self._kernels, self._downloading():
            for _ in range(runs):
                start = time.thread_time()
                self._engine.run(items)
                seconds.append(time.thread_time() - start)
        return 1000 * min(seconds)  # other work on the host can only slow a batch

    def launches(self, items: Sequence[Item]) -> int:
        """Of kernels and copies, but for a graph's and the download."""
        self._kernels.counts.clear()
        self._gpu.launches.clear()
        self.milliseconds(items, 1)
        return int(self._kernels.counts["operators"] + self._gpu.launches.total())

    def _path(self, graphs: bool, layers: int) -> paths.PackedPath:
        with META:
            config = transformers.BertConfig(num_hidden_layers=layers, **BGE_LARGE)
            backbone = transformers.AutoModel.from_config(config, dtype=torch.float16)
        self._ops = TritonOps(META, torch.float16, graphs=graphs)
        our_layers = paths.OurLayers(LayerMaker(self._ops, backbone), backbone)
        modules: Any = [backbone, Pooling(WIDTH, "cls")]
        return paths.PackedPath(self._ops, our_layers, PoolingHead(modules), CoreShare(1))

    def _downloading(self) -> Any:
        return patch.object(paths, "download", lambda _: partial(next, self._downloads))


def run(plan: Plan) -> list[Table]:
    with fake_gpu() as gpu:
        eager, replayed = FreeEncoder(gpu, graphs=False), FreeEncoder(gpu, graphs=True)
        batches = {name: eager.prepare(batch) for name, batch in _batches().items()}
        shallow = FreeEncoder(gpu, graphs=False, layers=LAYERS // 2)
        launches = _launches(batches["32 passages"], eager, shallow, replayed)
        return [launches, *(_times(plan, name, items, eager, replayed) for name, items in batches.items())]


def _batches() -> dict[str, list[str]]:
    paragraphs = (text for text in texts.paragraphs() if 96 <= texts.count_tokens(text) <= 170)
    passages = texts.take(itertools.cycle(paragraphs), 256)
    queries = texts.take(texts.queries(), 1024)
    return {
        "a lone query": queries[:1],
        "32 passages": passages[::8],
        "256 passages": passages,
        "1,024 queries": queries,
    }


def _launches(items: list[Item], eager: FreeEncoder, shallow: FreeEncoder, replayed: FreeEncoder) -> Table:
    whole = eager.launches(items)
    per_layer = (whole - shallow.launches(items)) / (LAYERS // 2)
    counts = {"eager": whole, "eager, for each layer": per_layer, "beside a graph": replayed.launches(items)}
    rows = [Row(side=side, samples=[count]) for side, count in counts.items()]
    target = Target(claim="launches a layer", value=per_layer, bound=8, at_most=True, style="plain")
    return Table(title="Launches for a batch", unit="launches", rows=rows, targets=[target], chart="none")


def _times(plan: Plan, name: str, items: list[Item], eager: FreeEncoder, replayed: FreeEncoder) -> Table:
    engines = {"eager": eager, "graph": replayed}
    sides = {side: partial(engine.milliseconds, items, plan.size(15, 2)) for side, engine in engines.items()}
    title = f"Host time for {name}, {sum(item.tokens for item in items):,} tokens"
    table = Table.of(title, "ms", plan.alternate(sides), METHOD)
    graph = table["graph"].median
    table.targets.append(Target(claim="ms with a graph", value=graph, bound=1, at_most=True, style="plain"))
    table.chart = "none"
    return table
