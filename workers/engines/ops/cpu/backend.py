"""`Ops` on a CPU. Its layers add kernels to a `Program`, and a recorded function runs that."""

import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.ops.cpu import rows, sampling, target
from busload.workers.engines.ops.cpu.attention import CpuAttention
from busload.workers.engines.ops.cpu.linear import CpuLinear
from busload.workers.engines.ops.cpu.memory import Weights, Workspace, supported
from busload.workers.engines.ops.cpu.native import FLOATS, POINTERS, WORDS
from busload.workers.engines.ops.cpu.onednn import LARGE
from busload.workers.engines.ops.cpu.pages import PAGE, Layout, PagedCache, PagedPlan, PlanVariables
from busload.workers.engines.ops.cpu.program import Indices, Program, Rows
from busload.workers.engines.ops.cpu.threads import ThreadPool
from busload.workers.engines.ops.interface import AttentionSpec, LinearSpec, NormSpec, Segment
from busload.workers.engines.ops.sampling import Choose

log = logging.getLogger(__name__)

_ONEDNN_WEIGHTS = 2**18  # in a smaller layer, leaving the table costs more than oneDNN saves
_ONEDNN_MARGIN = 1.25  # it must pay for its copy of the weights, and a near tie must not depend on luck


class CpuOps:
    """`dtype` is that of the weights, and of the cache, which int8 keeps in float16. Rows are float32."""

    name = target.FORM
    device = torch.device("cpu")
    block_size = PAGE
    is_asynchronous = False
    has_faster_linear = True
    choose: Choose = staticmethod(sampling.choose)
    gather = staticmethod(rows.gather)

    def __init__(self, dtype: torch.dtype, cores: CoreShare | None = None) -> None:
        self._dtype = dtype
        self._cache_dtype = supported(torch.float16 if dtype == torch.int8 else dtype)
        self._threads: Callable[[], int] = cores.claim if cores else lambda: 1
        self._most_threads = cores.most if cores else 1
        self._pool = ThreadPool(self._most_threads)
        self._programs: dict[Hashable, Program] = {}
        self._weights, self._workspace = Weights(), Workspace()
        self._running = threading.Lock()  # two calls at once would each follow the other's addresses

    def embedding(self, table: Tensor, tied: Any = None) -> rows.CpuEmbedding:
        return rows.CpuEmbedding(table, self._weights, tied.plain_panels if tied else None)

    def norm(self, spec: NormSpec) -> rows.CpuNorm:
        return rows.CpuNorm(spec, self._weights)

    def linear(self, spec: LinearSpec) -> CpuLinear:
        takes_onednn = spec.weight.numel() >= _ONEDNN_WEIGHTS and onednn_wins(self._dtype)
        return CpuLinear(spec, self._dtype, self._weights, takes_onednn)

    def attention(self, spec: AttentionSpec) -> CpuAttention:
        return CpuAttention(spec)

    def block_bytes(self, layers: Sequence[AttentionSpec]) -> int:
        return Layout.of(self._cache_dtype, layers).elements() * self._cache_dtype.itemsize

    def cache(self, layers: Sequence[AttentionSpec], blocks: int) -> PagedCache:
        return PagedCache(Layout.of(self._cache_dtype, layers), blocks)

    def plan(self, segments: Sequence[Segment], cache: Any = None) -> PagedPlan:
        return PagedPlan(segments, cache)

    def record(self, forward: Callable[..., Rows]) -> Callable[..., Tensor]:
        def run(*given: Any) -> Tensor:
            inputs = [_dense(each) for each in given]
            key = forward, *map(_form, inputs)
            if (program := self._programs.get(key)) is None:
                program = Program()
                program.finish(forward(*[_stand_in(weakref.proxy(program), each) for each in inputs]))
                self._programs[key] = program
            values = [value for each in inputs for value in _values(each)]
            with self._running:
                program.values[1 : 1 + len(values)] = values  # the inputs' variables were made first
                return program.run(self._pool, self._threads(), self._workspace)

        return run

    def capture(self, step: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return step

    def warm_up(self, run_step: Callable[[int], object], most_tokens: int) -> None:
        """A recording serves steps of every size."""
        self._workspace = Workspace()  # the checks' steps are longer than most

    def close(self) -> None:
        self._pool.close()
        self._programs.clear()
        self._weights, self._workspace = Weights(), Workspace()

    def reopen(self) -> None:
        self._pool = ThreadPool(self._most_threads)


def _dense(given: Any) -> Any:
    if isinstance(given, Tensor):
        is_dense = given.is_cpu and given.dtype == torch.float32 and given.is_contiguous()
        return given if is_dense else given.to("cpu", torch.float32).contiguous()
    return np.ascontiguousarray(given, np.int64).ravel() if isinstance(given, np.ndarray) else given


def _form(given: Any) -> Hashable:
    """What a recording depends on."""
    if isinstance(given, PagedPlan):
        return PagedPlan, given.cache and given.cache.layout
    return None if given is None else (isinstance(given, Tensor), given.shape[1:], given.shape[0] >= LARGE)


def _stand_in(program: Program, given: Any) -> Rows | Indices | PlanVariables | None:
    new = program.variable
    match given:
        case Tensor(shape=[count, width]):
            return Rows(program, new(), width, new(FLOATS), count >= LARGE)
        case np.ndarray():
            return Indices(program, new(), new(WORDS), new(), new(), len(given) >= LARGE)
        case PagedPlan(cache=cache):
            layout = cache.layout if cache else None
            memory = POINTERS[layout.dtype] if layout else FLOATS
            return PlanVariables(layout, new(), new(), new(WORDS), new(memory), new(), new(), new())
        case None:
            return None
    raise ValueError("a recorded function takes indices, rows of two dimensions, plans and None")


def _values(given: Any) -> Sequence[int]:
    """Of its stand-in's variables."""
    match given:
        case Tensor():
            return given.shape[0], given.data_ptr()
        case np.ndarray():
            numbers = given.tolist()
            return len(numbers), given.ctypes.data, min(numbers, default=0), max(numbers, default=-1)
        case PagedPlan():
            return given.values
    return ()


@functools.cache
def onednn_wins(dtype: torch.dtype) -> bool:
    """Whether it gives our answers to a large step, and sooner. Other programs add nothing to CPU time."""
    if dtype not in (torch.float32, torch.bfloat16):
        return False
    ops, random = CpuOps(dtype), torch.Generator().manual_seed(0)
    weight, sample = (torch.randn(count, 1024, generator=random).bfloat16() for count in (1024, 2 * LARGE))
    try:
        sides = [ops.record(CpuLinear(LinearSpec(weight), dtype, Weights(), flag)) for flag in (False, True)]
        ours, theirs = (side(sample) for side in sides)
    except (AttributeError, RuntimeError) as error:
        log.debug("oneDNN cannot multiply in %s: %s", dtype, error)
        return False
    times = np.min([[_seconds(side, sample) for side in sides] for _ in range(5)], axis=0)
    return bool((theirs - ours).norm() < 0.01 * ours.norm() and times[0] > _ONEDNN_MARGIN * times[1])


def _seconds(function: Callable[[Tensor], Tensor], sample: Tensor) -> float:
    started = time.thread_time()
    function(sample)
    return time.thread_time() - started
