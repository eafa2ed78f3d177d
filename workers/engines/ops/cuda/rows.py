from functools import partial

from busload.workers.engines.ops.reference import _norm, _plus


def summed(rows):
    return rows


def TritonEmbedding(table):
    return lambda ids, residual=None: _plus(table[ids], residual)


def TritonNorm(spec):
    return partial(_norm, spec)
