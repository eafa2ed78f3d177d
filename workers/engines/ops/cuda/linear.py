from functools import partial

from busload.workers.engines.ops.reference import _linear


def TritonLinear(spec):
    return partial(_linear, spec)
