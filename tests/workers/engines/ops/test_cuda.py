"""The GPU's backend against the reference. On a CPU, FlashAttention and graphs have stand-ins."""

import contextlib
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from busload.workers.engines.ops.cuda import graphs
from busload.workers.engines.ops.cuda.backend import CudaOps
from busload.workers.engines.ops.interface import AttentionSpec, LinearSpec, LowRank, NormSpec, Segment
from busload.workers.engines.ops.reference import TorchOps
from tests.support.varlen import use_stand_ins

CPU = torch.device("cpu")
SPEC = AttentionSpec(heads=4, kv_heads=2, key_size=8, value_size=8, scale=0.4)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


LAYERS = {
    "causal": SPEC,
    "both ways": replace(SPEC, causal=False),
    "a window": replace(SPEC, window=5),
    "a window both ways": replace(SPEC, causal=False, window=5),
    "a cap": replace(SPEC, cap=0.5),
    "a bias": replace(SPEC, bias=noise(4, 9)),
    "narrow values": replace(SPEC, value_size=4),
    "norms and a rope": replace(
        SPEC, rope=noise(300, 8), head_norms=(NormSpec(noise(8), 1e-5), NormSpec(-noise(8), 1e-5))
    ),
}


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch, request):
    if not request.node.get_closest_marker("gpu"):
        use_stand_ins(monkeypatch)


def attended(ops, spec, cached):
    """Whole sequences; and with a cache, the last tokens of each again."""
    attention, lengths = ops.attention(spec), [270, 9, 9, 1, 30]
    run = ops.record(lambda rows, plan: attention.attend(attention.store(rows, plan), plan))
    rows = noise(sum(lengths), sum(spec.widths))
    cache = ops.cache([spec], 17 * len(lengths)) if cached else None
    whole = [Segment(range(n), range(n), range(at, 17 * 5, 5)) for at, n in enumerate(lengths)]
    results = [run(rows.clone(), ops.plan(whole, cache))]
    for sizes in ([1, 1, 1, 1, 1], [1, 3, 3, 1, 20]) if cached else ():
        ends = [
            each._replace(positions=each.positions[-size:]) for each, size in zip(whole, sizes, strict=True)
        ]
        last = [own[-size:] for own, size in zip(rows.split(lengths), sizes, strict=True)]
        results.append(run(torch.cat(last), ops.plan(ends, cache)))
    return torch.cat(results)


@pytest.mark.parametrize("cached", [False, True], ids=["no cache", "a cache"])
@pytest.mark.parametrize("flash", [False, True], ids=["gather", "varlen"])
@pytest.mark.parametrize("layer", LAYERS)
def test_attention_equals_the_reference(layer, flash, cached, caplog):
    ops = CudaOps(CPU, torch.float32, flash=flash, graphs=False)
    expected = attended(TorchOps(CPU, torch.float32), LAYERS[layer], cached)
    torch.testing.assert_close(attended(ops, LAYERS[layer], cached), expected)
    assert not caplog.records


@pytest.mark.parametrize("extras", [{}, {"bias": noise(6)}, {"activation": "silu"}], ids=str)
def test_stacked_adapters_equal_the_reference_even_beside_one_that_overflows(extras):
    huge = LowRank(torch.full((1, 5), 3e38), noise(1, 6))
    adapters = [LowRank(noise(2, 5), noise(2, 6)), None, huge, LowRank(noise(3, 5), noise(3, 6))]
    spec = LinearSpec(noise(6, 5), adapters=adapters, **extras)
    backends = CudaOps(CPU, torch.float32, flash=False, graphs=False), TorchOps(CPU, torch.float32)
    given = 1 + noise(4, 5).abs(), np.array([3, -1, 1, 0]), noise(4, 6)
    torch.testing.assert_close(*(ops.record(ops.linear(spec))(*given) for ops in backends))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.inference_mode()
def test_a_replay_on_new_inputs_equals_the_eager_step_in_its_result_and_in_the_cache(device):
    device, dtype = torch.device(device), torch.float32 if device == "cpu" else torch.float16
    spec, python_calls = replace(SPEC, rope=noise(640, 8).to(device)), Mock()

    def opened(graphs):
        ops = CudaOps(device, dtype, flash=True, graphs=graphs)
        embed, attention = ops.embedding(noise(50, 64).to(device, dtype)), ops.attention(spec)

        def forward(tokens, plan, wanted):
            python_calls(graphs)
            return ops.gather(attention.attend(attention.store(embed(tokens), plan), plan), wanted)

        cache, recorded = ops.cache([spec], 30), ops.record(forward)
        for states in cache.keys + cache.values:
            states.copy_(noise(*states.shape))
        return cache, lambda tokens, segments, wanted: recorded(tokens, ops.plan(segments, cache), wanted)

    (replayed, replay), (eager, run_eagerly) = opened(True), opened(False)
    tolerance = {"atol": 1e-5 if dtype == torch.float32 else 0.03, "rtol": 0}
    random = np.random.default_rng(0)
    # A smaller batch follows a larger one in the same graph, whose rows it must not inherit.
    for count, is_new in [(8, True), (5, False), (7, False), (4, True), (3, False), (1, True), (1, False)]:
        ends = random.choice([1, 256, 257, *random.integers(2, 640, 3)], count).tolist()
        tables = random.permutation(30).reshape(-1, 3).tolist()
        segments = [Segment(range(end - 1, end), range(end), tables.pop()) for end in ends]
        step = random.integers(50, size=count), segments, np.arange(count)[::-2].copy()
        python_calls.reset_mock()
        found = replay(*step)
        assert python_calls.called == is_new
        torch.testing.assert_close(found, run_eagerly(*step), **tolerance)
        for ours, theirs in zip(replayed.keys + replayed.values, eager.keys + eager.values, strict=True):
            torch.testing.assert_close(ours[: 30 * 256], theirs[: 30 * 256], **tolerance)


@pytest.mark.parametrize("is_broken", [False, True], ids=["the capture", "the device"])
def test_a_cuda_error_in_a_capture_is_fatal_only_if_the_device_is_broken(monkeypatch, is_broken):
    monkeypatch.undo()
    error = torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")
    cuda = Mock(graph=Mock(side_effect=error), stream=contextlib.nullcontext)
    cuda.synchronize.side_effect = [None, error if is_broken else None]
    monkeypatch.setattr(graphs, "torch", Mock(cuda=cuda))
    with pytest.raises(torch.AcceleratorError if is_broken else NotImplementedError):
        graphs.CudaRecorder(torch.device("cuda")).record(lambda: None)


@pytest.mark.gpu
def test_a_gpu_goes_on_working_after_a_capture_that_breaks_off():
    recorder, numbers = graphs.CudaRecorder(torch.device("cuda")), torch.ones(4, device="cuda")
    with pytest.raises(NotImplementedError):
        recorder.record(lambda: torch.cuda.is_current_stream_capturing() and numbers.sum().item())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert (numbers + 1).tolist() == [2] * 4
