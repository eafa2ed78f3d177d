"""`python -m tests.workers.engines.ops.forms TRIPLE CPU FEATURES` prints the kernels' assembly for that CPU.

The kernels take the form that NUMBA_CPU_FEATURES names, and none is run.
"""

import sys
from unittest import mock

import numpy as np
import torch
from llvmlite import binding

from busload.workers.engines.ops.cpu import backend, compiler, program, sampling, threads
from busload.workers.engines.ops.interface import AttentionSpec, LinearSpec, LowRank, NormSpec, Segment


def record_every_kernel(dtype):
    ops, square, spec = backend.CpuOps(dtype), torch.rand(3, 3), AttentionSpec(1, 1, 1, 1, scale=1)
    embed, norm, attention = ops.embedding(square), ops.norm(NormSpec(square[0], 0.1)), ops.attention(spec)
    linear = ops.linear(LinearSpec(square, adapters=[LowRank(square, square)]))
    ops.record(ops.embedding(square, linear))(np.array([0]))
    run = ops.record(
        lambda ids, plan: attention.attend(attention.store(linear(norm(embed(ids)), ids), plan), plan)
    )
    run(np.array([0]), ops.plan([Segment(range(1), range(1), [0])], ops.cache([spec], 1)))


def main(triple, cpu, features):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=3)
    kernels = set()
    with (
        mock.patch.object(program, "entry_point", lambda *kernel: kernels.add(kernel) or 1),
        mock.patch.object(threads, "entry_point", lambda *kernel: kernels.add(kernel) or 1),
        mock.patch.object(sampling, "entry_point", lambda *kernel: kernels.add(kernel) or 1),
        mock.patch.object(threads.ThreadPool, "run"),
        mock.patch.object(backend, "onednn_wins", return_value=False),
    ):
        for dtype in (torch.float32, torch.bfloat16, torch.int8):
            record_every_kernel(dtype)
        sampling.compiled_choice()
    for kernel in kernels:
        module = compiler.llvm_module(*kernel)
        module.triple, module.data_layout = triple, str(machine.target_data)
        print(machine.emit_assembly(module))


if __name__ == "__main__":
    main(*sys.argv[1:])
