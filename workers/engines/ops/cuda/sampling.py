from busload.workers.engines.ops.sampling import choose

__all__ = ["choose"]
