"""What a GPU would compile and launch for each of `SHAPES`, asked in a process without the interpreter.

Triton is imported only there, since `make test` collects the callers without it.
"""

import contextlib
import importlib
import pkgutil
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from busload.workers.engines.generation.checkpoint import open_checkpoint
from busload.workers.engines.ops import cuda
from busload.workers.engines.protocol import EngineOptions
from tests.support.free_kernels import free_graphs
from tests.support.gpu_shapes import META, SHAPES

_WARM_UP = [5, 2]


def variants_that_do_not_fit(name, capability, dtype):
    return [
        f"{variant} spills {variant.binary.spilled_bytes} bytes, and shares {variant.binary.shared_bytes}"
        for variant in _variants(name, capability, dtype)
        if variant.binary.spilled_bytes or variant.binary.shared_bytes > variant.gpu.shared_bytes
    ]


def variants_with_narrow_loads(name):
    """Those that load half precision a number at a time, as Triton does if it cannot prove alignment."""
    return [repr(variant) for variant in _variants(name) if "ld.global.b16" in variant.binary.asm["ptx"]]


def kernels_never_reached():
    """By any of the shapes, either directly or through another kernel."""
    from triton import JITFunction

    def kernels_in(values):
        return {value for value in values if isinstance(value, JITFunction)}

    unreached = set()
    for module in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}."):
        unreached |= kernels_in(vars(importlib.import_module(module.name)).values())
    reached = {variant.src.fn for name in SHAPES for variant in _variants(name)}
    while reached:
        unreached -= reached
        named = (
            kernel.fn.__globals__.get(name) for kernel in reached for name in kernel.fn.__code__.co_names
        )
        reached = kernels_in(named) & unreached
    return sorted(map(repr, unreached))


def variants_after_warm_up(name, steps):
    """Those that the steps add, and then graphs, whose inputs are parts of one buffer."""
    with _backend(graphs=True) as (gpu, ops), free_graphs(lambda work: Mock(return_value=work())):
        step = SHAPES[name](ops)
        step(_WARM_UP)
        warmed = len(gpu.variants)
        for sizes in steps:
            step(sizes)
        ops.warm_up(lambda size: step([1] * size), 3)
        assert "graphs" in ops.name, "a capture failed"
    return [repr(variant) for variant in gpu.variants[warmed:]]


def launches_per_layer(name):
    def launches(layers):
        with _backend() as (gpu, ops):
            step = SHAPES[name](ops, layers=layers)
            with _TorchLaunches() as operators:
                step(_WARM_UP)
        return operators.count + gpu.launches.total()

    return launches(3) - launches(2)


def work_in_steps(model, body):
    """Of an engine, in a step with a new prompt and in the next. `model` lends its tokenizer."""
    from tests.support.fake_gpu import fake_gpu
    from tests.support.free_engine import FreeEngine

    with fake_gpu() as gpu:
        engine = FreeEngine(open_checkpoint(EngineOptions(model, device="cpu"))[0], num_hidden_layers=1)
        engine.begin(3, 20, **body)
        engine.add(engine.item(300, **body))
        work = []
        for _ in range(2):
            gpu.launches.clear()
            engine.gpu.graphs = 0
            with engine:
                engine.step()
            work.append(
                {"graphs": engine.gpu.graphs, "kernels": gpu.launches.total(), **engine.kernels.counts}
            )
    return work


@contextlib.contextmanager
def _backend(capability=90, dtype=torch.bfloat16, *, graphs=False):
    from busload.workers.engines.ops.cuda.backend import TritonOps
    from tests.support.fake_gpu import fake_gpu

    with fake_gpu(capability) as gpu:
        yield gpu, TritonOps(META, dtype, graphs=graphs)


def _variants(name, *target):
    with _backend(*target) as (gpu, ops):
        SHAPES[name](ops)(_WARM_UP)
    assert gpu.variants, "no kernel was launched"
    return gpu.variants


class _TorchLaunches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.count += not (operator.is_view or "empty" in operator.name())
        return operator(*arguments, **(options or {}))
