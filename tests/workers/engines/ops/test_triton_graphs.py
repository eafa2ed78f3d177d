"""A captured step gives what an eager one does, or else gives way to it."""

import contextlib
import gc
import subprocess
import sys
import weakref
from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from busload.workers.engines.ops.cuda import graphs, recorder
from busload.workers.engines.ops.interface import AttentionSpec, Segment
from tests.support.interpreter import DEVICE, DTYPES, ON_TRITON, serve_on_triton, triton_ops
from tests.support.recording import note_replays

pytestmark = ON_TRITON

SPEC = AttentionSpec(heads=4, kv_heads=2, key_size=8, value_size=8, scale=0.4)
BLOCKS, SEQUENCES = 24, 4


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, DTYPES[0])


class Model:
    """One layer of attention, over a cache that is full of noise."""

    def __init__(self, *, graphs):
        self.ops = ops = triton_ops(graphs=graphs)
        embed, attention = ops.embedding(noise(50, 64)), ops.attention(SPEC)

        def forward(tokens, plan, wanted):
            return ops.gather(attention.attend(attention.store(embed(tokens), plan), plan), wanted)

        self.cache = ops.cache([SPEC], BLOCKS)
        self.states = self.cache.keys + self.cache.values
        for states in self.states:
            states.copy_(noise(*states.shape))
        self._step, self._random = ops.capture(ops.record(forward)), np.random.default_rng(0)

    def run(self, sizes):
        tables = self._random.permutation(BLOCKS).reshape(SEQUENCES, -1).tolist()
        ends = [int(self._random.integers(size, 97)) for size in sizes]
        segments = [
            Segment(range(e - n, e), range(e), tables.pop()) for n, e in zip(sizes, ends, strict=True)
        ]
        tokens = self._random.integers(50, size=sum(sizes))
        return self._step(tokens, self.ops.plan(segments, self.cache), np.cumsum(sizes) - 1)

    def run_step(self, size):
        self.run([len(part) for part in np.array_split(range(size), min(size, SEQUENCES))])

    def warmed_up(self, most_tokens=16):
        self.ops.warm_up(self.run_step, most_tokens)
        return self


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    serve_on_triton(monkeypatch)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5 if DTYPES[0] == torch.float32 else 0.01, rtol=0)


def test_past_128_tokens_at_most_a_ninth_of_a_step_is_padding():
    sizes = list(graphs.buckets(8196))
    assert (sizes[:6], sizes[-2:], len(sizes)) == ([1, 2, 4, 8, 16, 32], [8192, 8196], 61)
    assert all((large - small) / large <= 1 / 9 for small, large in pairwise(sizes) if small >= 128)


def test_a_replay_equals_the_eager_step_in_its_result_and_in_the_cache(monkeypatch):
    captured, eager = (Model(graphs=on).warmed_up(32) for on in (True, False))
    replayed = note_replays(monkeypatch)
    # A smaller step follows a larger one in the same graph, whose rows it must not inherit.
    steps = [[8, 8, 8, 8], [17], [1, 1, 1, 1], [1, 1, 1], [1, 20, 1], [3, 2], [1]]
    for sizes in steps:
        assert_close(captured.run(sizes), eager.run(sizes))
        assert_close(captured.states, eager.states)
    assert replayed == list(map(sum, steps))


def test_closing_frees_the_graphs_with_no_collection_which_might_come_during_a_capture():
    gc.disable()
    try:
        model = Model(graphs=True).warmed_up(2)
        held = [weakref.ref(graph) for each in model.ops._graphs._buckets.values() for graph in each._graphs]
        model.ops.close()
        assert [graph() for graph in held] == [None, None]
    finally:
        gc.enable()


def test_a_result_outlives_the_next_replay():
    model = Model(graphs=True).warmed_up(2)
    first = model.run([1, 1])
    kept = first.clone()
    model.run([1, 1])
    assert torch.equal(first, kept)


@pytest.mark.parametrize(("sizes", "room"), [([5], 2**20), ([1], 5)], ids=["tokens", "blocks"])
def test_a_step_that_no_graph_has_room_for_is_eager(monkeypatch, sizes, room):
    captured, eager = (Model(graphs=on).warmed_up(4) for on in (True, False))
    replayed = note_replays(monkeypatch)
    monkeypatch.setattr(graphs, "_TABLE_ROOM", room)
    assert_close(captured.run(sizes), eager.run(sizes))
    assert replayed == []


def test_a_graph_that_misses_its_block_table_gives_way_loudly(monkeypatch, caplog):
    copy_in = graphs.copy_in
    monkeypatch.setattr(
        graphs, "copy_in", lambda buffer, array: len(array) > BLOCKS and copy_in(buffer, array)
    )
    assert Model(graphs=True).warmed_up(4).ops.name == "Triton"
    assert "CUDA graphs cannot be used, so steps are much slower: a graph differs from" in caplog.text


def test_a_step_that_waits_for_the_device_gives_way_loudly(caplog):
    ops, table = triton_ops(graphs=True), noise(5, 3)
    step = ops.capture(lambda ids: table[ids] * ids.sum().item())
    ops.warm_up(lambda size: step(np.ones(size, np.int64)), 2)
    assert "CUDA graphs cannot be used" in caplog.text
    assert_close(step(np.array([2])), 2 * table[2:3].float())


def test_sizes_that_do_not_fit_in_memory_cost_only_their_own_graphs(monkeypatch, caplog):
    model = Model(graphs=True)

    def run_step(size):
        if size > 4:
            raise torch.OutOfMemoryError
        model.run_step(size)

    model.ops.warm_up(run_step, 8)
    replayed = note_replays(monkeypatch)
    model.run([3])
    assert replayed == [3]
    assert "a step of 8 tokens does not fit in memory" in caplog.text


@pytest.mark.parametrize("is_broken", [False, True], ids=["the capture", "the device"])
def test_a_cuda_error_in_a_capture_is_fatal_only_if_the_device_is_broken(monkeypatch, is_broken):
    error = torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")
    cuda = Mock(graph=Mock(side_effect=error), stream=contextlib.nullcontext)
    cuda.synchronize.side_effect = [None, error if is_broken else None]
    monkeypatch.setattr(recorder, "torch", Mock(cuda=cuda))
    with pytest.raises(torch.AcceleratorError if is_broken else NotImplementedError):
        recorder.CudaRecorder(torch.device("cuda")).record(lambda: None)


def break_off_a_capture():
    numbers = torch.ones(4, device="cuda")
    with pytest.raises(NotImplementedError):
        recorder.CudaRecorder(numbers.device).record(
            lambda: torch.cuda.is_current_stream_capturing() and numbers.sum().item()
        )
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert (numbers + 1).tolist() == [2] * 4


@pytest.mark.gpu
def test_a_gpu_goes_on_working_after_a_capture_that_breaks_off(pytestconfig):
    """In a process of its own, since torch may then draw no random number there, and free no memory."""
    code = "from tests.workers.engines.ops.test_triton_graphs import break_off_a_capture as run; run()"
    subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, check=True, timeout=120)
