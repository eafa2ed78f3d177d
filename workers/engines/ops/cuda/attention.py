from busload.workers.engines.ops.reference import PlainAttention


class TritonAttention(PlainAttention):
    def __init__(self, spec, planner):
        super().__init__(spec)
