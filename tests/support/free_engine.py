"""The paged engine as it runs on a GPU, on a model of Qwen3-4B's shape whose kernels cost the host nothing.

Use it inside `fake_gpu()`.
"""

import itertools
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
import transformers

from busload.kinds.generate import GenerateBody
from busload.workers.engines.generation import prompts, sampling
from busload.workers.engines.generation.paged import engine, memory
from busload.workers.engines.generation.paged.runner import LlamaRunner
from busload.workers.engines.generation.reference import Audit
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.hardware.devices import download
from busload.workers.engines.models.layers import LayerMaker
from busload.workers.engines.ops.cuda.backend import TritonOps
from busload.workers.engines.ops.interface import LowRank
from busload.workers.engines.protocol import SavedProgress
from tests.support.free_kernels import META, FreeKernels, free_graphs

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
ADAPTER = "tuned"


class Timeline:
    """A GPU on the engine thread's CPU clock, to which each graph is `step_seconds` of work."""

    def __init__(self, step_seconds):
        self.graphs = 0
        self.idle = 0.0  # seconds for which it has waited for the host
        self._step_seconds = step_seconds
        self._slept = 0.0  # and for which the host has waited for it
        self._busy_until = 0.0

    def record(self, work):
        return self._replay

    def download(self, tensor):
        read, done = download(tensor), self._queue(0)

        def wait_and_read():
            self._slept += max(done - self._now(), 0)
            return read()

        return wait_and_read

    def _replay(self):
        self.graphs += 1
        self._queue(self._step_seconds)

    def _queue(self, seconds):
        began = max(self._now(), self._busy_until)
        self.idle += began - self._busy_until
        self._busy_until = began + seconds
        return self._busy_until

    def _now(self):
        return time.thread_time() + self._slept


class FreeEngine:
    """`small` is any checkpoint, and lends its tokenizer."""

    def __init__(self, small, *, graphs=True, step_seconds=0.0, **shape):
        config = transformers.Qwen3Config(**QWEN3_4B | shape)
        self._checkpoint = replace(
            small,
            options=replace(small.options, max_batch_size=256, max_batch_tokens=8192),
            config=config,
            device=META,
            dtype=torch.bfloat16,
            context=config.max_position_embeddings,
            vocabulary=config.vocab_size,
            adapters=[SimpleNamespace(name=ADAPTER)],
            adapter_fingerprints={ADAPTER: ""},
        )
        self._numbers = itertools.count()
        self._live = []
        self._words = small.vocabulary
        self.kernels = FreeKernels(small.vocabulary)
        self.gpu = Timeline(step_seconds)
        self.engine = self._load(TritonOps(META, torch.bfloat16, graphs=graphs))

    @torch.inference_mode()
    def _load(self, ops):
        with META:
            model = transformers.AutoModelForCausalLM.from_config(self._checkpoint.config, dtype=ops.dtype)
        linears = {name: layer.weight for name, layer in model.named_modules() if name.endswith("_proj")}
        adapter = {name: LowRank(weight[:16], weight.T[:16]) for name, weight in linears.items()}
        runner = LlamaRunner(self._checkpoint, LayerMaker(ops, model, [adapter]), model)
        with (
            patch.object(memory, "free_memory", return_value=2**42),
            free_graphs(self.gpu.record),
            # The checks at load would find no numbers to compare.
            patch.object(engine, "ResidentProbe", return_value=Mock(blocks=0, audit=Audit(0))),
            patch.object(sampling, "check_choose"),
            self.kernels,
        ):
            return engine.PagedEngine(self._checkpoint, runner, None, CoreShare(1), ops.dtype)

    def item(self, tokens, adapter="", prefix=(), **fields):
        """A prompt with so many random tokens after `prefix`."""
        (item,) = prompts.prepare(GenerateBody(prompt=["A bus"], ignore_eos=True, **fields), self._checkpoint)
        own = self.kernels.random.integers(self._words, size=tokens).tolist()
        prompt = replace(item.payload, tokens=[*prefix, *own])
        return replace(item, payload=prompt, adapter=adapter)

    def add(self, item):
        self._live.append(next(self._numbers))
        self.engine.add(self._live[-1], item, 0, SavedProgress())

    def begin(self, sequences, context, **fields):
        """Replace the batch with one whose prompts have `context` tokens, and run until it only decodes."""
        while self._live:
            self.engine.abort(self._live.pop())
        for _ in range(sequences):
            self.add(self.item(context, **fields))
        with self:
            while not (step := self.step()).tokens == len(step.sequences) == sequences:
                pass
            self.step()

    def step(self):
        """Call it inside `with`."""
        self.kernels.counts.clear()
        step = self.engine.step()
        assert not step.retries, "the model raised"
        return step

    def __enter__(self):
        self._patch = patch.object(sampling, "download", self.gpu.download)
        self._patch.start()
        self.kernels.__enter__()

    def __exit__(self, *error):
        self.kernels.__exit__(*error)
        self._patch.stop()
