"""The paged engine as it runs on a GPU, on a model of Qwen3-4B's shape whose kernels cost nothing."""

import itertools
import time
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock, patch

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from busload.kinds.generate import GenerateBody
from busload.workers.engines.generation import prompts
from busload.workers.engines.generation.paged import engine, memory
from busload.workers.engines.generation.paged.runner import LlamaRunner
from busload.workers.engines.generation.paged.stock import StockRunner
from busload.workers.engines.generation.reference import Audit
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.models.layers import LayerMaker
from busload.workers.engines.ops.cuda import backend, graphs
from busload.workers.engines.protocol import SavedProgress

QWEN3_4B = {
    "num_hidden_layers": 36,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
}
META = torch.device("meta")


class FreeKernels(TorchDispatchMode):
    """Answers each operator on the `meta` device with what it returned before for the same shapes.

    `counts` has the "operators" that would launch a kernel or a copy, the "views", and the "reads" by the
    host. A read gives random tokens.
    """

    def __init__(self, vocabulary):
        super().__init__()
        self.counts = Counter()
        self.random = np.random.default_rng(0)
        self._vocabulary = vocabulary
        self._known = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        key = (operator, _signature(arguments), *options.items())
        if key not in self._known:
            self._known[key] = _first_call(operator, arguments, options)
        kind, output = self._known[key]
        self.counts[kind] += 1
        if kind == "reads":
            return torch.from_numpy(self.random.integers(self._vocabulary, size=arguments[0].shape))
        return operator(*arguments, **options) if kind == "on the host" else output


def _signature(value):
    if type(value) in (tuple, list):
        return tuple(map(_signature, value))
    return (value.shape, value.stride(), value.dtype, value.is_meta) if isinstance(value, Tensor) else value


def _first_call(operator, arguments, options):
    if options.get("device") == torch.device("cpu") and getattr(arguments[0], "is_meta", False):
        return "reads", None
    output = operator(*arguments, **options)
    first = output[0] if isinstance(output, tuple | list) else output
    if not (isinstance(first, Tensor) and first.is_meta):
        return "on the host", None
    is_view = operator.is_view and first.untyped_storage() is arguments[0].untyped_storage()
    return "views" if is_view else "operators", output


class FreeEngine:
    """`small` is any checkpoint, and lends its tokenizer. With `graphs`, a replay is free too."""

    def __init__(self, small, *, fused=True, graphs=False):
        options = replace(small.options, max_batch_size=256, max_batch_tokens=8192)
        config = transformers.Qwen3Config(**QWEN3_4B)
        sizes = {"context": config.max_position_embeddings, "vocabulary": config.vocab_size}
        checkpoint = replace(
            small, options=options, config=config, device=META, dtype=torch.bfloat16, **sizes
        )
        self._checkpoint = checkpoint
        self._vocabulary = small.vocabulary
        self._numbers = itertools.count()
        self._live = []
        self.kernels = FreeKernels(small.vocabulary)
        with META:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ops = backend.CudaOps(META, torch.bfloat16, flash=True, graphs=False)
        make = LayerMaker(ops, model.eval().requires_grad_(False))
        with torch.inference_mode():
            runner = (LlamaRunner if fused else StockRunner)(checkpoint, make, model)
        self._run, runner.run = runner.run, self._timed_run
        self.model_seconds = 0.0  # of this thread, in the last step's model call
        probe = Mock(return_value=Mock(blocks=0, audit=Audit(0)))
        with (
            patch.object(memory, "free_memory", return_value=2**42),
            patch.object(engine, "ResidentProbe", probe),
        ):
            self.engine = engine.PagedEngine(checkpoint, runner, None, CoreShare(1), torch.bfloat16)
        ops.graphs = graphs  # only now, since the checks at load would find no numbers to compare

    def _timed_run(self, cache, chunks):
        began = time.thread_time()
        logits = self._run(cache, chunks)
        self.model_seconds = time.thread_time() - began
        return logits

    def begin(self, sequences, context, **fields):
        """Replace the batch with one whose prompts have `context` tokens, and run until it only decodes."""
        for number in self._live:
            self.engine.abort(number)
        random = self.kernels.random = np.random.default_rng(0)
        (item,) = prompts.prepare(GenerateBody(prompt=["A bus"], ignore_eos=True, **fields), self._checkpoint)
        prompt = replace(item.payload, tokens=random.integers(self._vocabulary, size=context).tolist())
        self._live = list(itertools.islice(self._numbers, sequences))
        for number in self._live:
            self.engine.add(number, replace(item, payload=prompt), 0, SavedProgress())
        self.engine._cache.graphs.clear()  # the first graph is the largest
        with (
            patch.object(backend, "check_attention"),
            patch.object(graphs, "CudaRecorder", _FreeRecorder),
            patch.object(graphs, "_require_same"),
        ):
            while not (step := self.step()).tokens == len(step.sequences) == sequences:
                pass
            self.step()

    def step(self):
        self.kernels.counts.clear()
        with self.kernels:
            step = self.engine.step()
        assert step.sequences and not step.retries, "the model raised"
        return step


class _FreeRecorder:
    def __init__(self, device):
        pass

    def record(self, work):
        return lambda: None
