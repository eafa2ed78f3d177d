"""The GPU's norms, embeddings, activations and adapters, against the reference in float64."""

from dataclasses import replace

import pytest
import torch

from busload.workers.engines.ops.interface import NO_ADAPTER, LinearSpec, LowRank, NormSpec
from busload.workers.engines.ops.reference import TorchOps
from tests.support.interpreter import DEVICE, DTYPES, ON_TRITON, triton_ops

# The interpreter computes with NumPy, which warns of the infinities that some tests are about.
pytestmark = [*ON_TRITON, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

REFERENCE = TorchOps(DEVICE, torch.float64)
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
in_each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    torch.manual_seed(0)
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        return fenced(tensor.fill_(torch.nan)) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def fenced(tensor):
    """A copy that has NaN before it and after it."""
    memory = tensor.new_full((tensor.numel() + 8192,), torch.nan)
    return memory[4096 : 4096 + tensor.numel()].view(tensor.shape).copy_(tensor)


def random(*shape, dtype=DTYPES[0], scale=1.0):
    return fenced((torch.randn(shape, device=DEVICE) * scale).to(dtype))


def widened(given):
    if isinstance(given, NormSpec | LinearSpec):
        return replace(given, **{name: widened(value) for name, value in vars(given).items()})
    if isinstance(given, list):
        return [each and LowRank(*map(widened, each)) for each in given]
    return given.double() if isinstance(given, torch.Tensor) and given.is_floating_point() else given


def assert_close(found, expected):
    tolerance = TOLERANCES[found.dtype]
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=2 * tolerance)


def norm_spec(width, *, centred=False, has_bias=False, dtype=DTYPES[0]):
    return NormSpec(
        random(width, dtype=dtype), 1e-3, random(width, dtype=dtype) if has_bias else None, centred
    )


def linear_spec(inputs, outputs, ranks=(), dtype=DTYPES[0], **options):
    def matrix(rows, columns, depth):
        return random(rows, columns, dtype=dtype, scale=(3 * depth) ** -0.5)

    adapters = [rank and LowRank(matrix(rank, inputs, inputs), matrix(rank, outputs, rank)) for rank in ranks]
    return LinearSpec(matrix(outputs, inputs, inputs), matrix(1, outputs, 1)[0], adapters=adapters, **options)


def run_linear(spec, rows, numbers=None, residual=None):
    ops = triton_ops(rows.dtype)
    return ops.record(ops.linear(spec))(rows, numbers, residual)


def assert_linear_is_right(spec, *inputs):
    assert_close(run_linear(spec, *inputs), REFERENCE.linear(widened(spec))(*map(widened, inputs)))


def indices(numbers):
    return torch.tensor(numbers, device=DEVICE)


def pending_sum(ops, rows, residual):
    return ops.embedding(rows)(indices(range(len(rows))), residual)


@in_each_dtype
@pytest.mark.parametrize(("count", "width"), [(1, 32), (67, 32), (7, 100), (5, 384), (3, 2560), (2, 16_384)])
@pytest.mark.parametrize(
    ("centred", "has_bias"), [(False, False), (False, True), (True, False), (True, True)]
)
def test_a_norm_of_a_sum_equals_the_reference(dtype, count, width, centred, has_bias):
    ops, spec = triton_ops(dtype), norm_spec(width, centred=centred, has_bias=has_bias, dtype=dtype)
    rows, residual = random(count, width, dtype=dtype).add_(1), random(count, width, dtype=dtype)
    found = ops.norm(spec)(pending_sum(ops, rows, residual))
    assert_close(found, REFERENCE.norm(widened(spec))(rows.double() + residual.double()))


@pytest.mark.parametrize("centred", [False, True])
def test_a_norm_of_strided_rows_equals_the_reference(centred):
    spec, rows = norm_spec(48, centred=centred), random(5, 100)[:, 3:99:2]
    assert_close(triton_ops().norm(spec)(rows), REFERENCE.norm(widened(spec))(rows.double()))


@pytest.mark.parametrize("centred", [False, True])
def test_a_norm_takes_rows_whose_squares_overflow_float16(centred):
    spec = norm_spec(96, centred=centred, dtype=torch.float16)
    rows = random(3, 96, dtype=torch.float16, scale=5000)
    assert_close(triton_ops(torch.float16).norm(spec)(rows), REFERENCE.norm(widened(spec))(rows.double()))


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("norms", [0, 1, 2])
def test_a_residual_is_added_once_however_often_the_sum_is_used(centred, norms):
    ops, rows, residual = triton_ops(), random(3, 40), random(3, 80)[:, ::2]
    hidden, norm = pending_sum(ops, rows, residual), ops.norm(norm_spec(40, centred=centred))
    for _ in range(norms):
        norm(hidden)
    for _ in range(2):
        assert_close(ops.gather(hidden, indices([0, 1, 2])), rows.double() + residual.double())


def test_a_sum_can_be_the_residual_of_another():
    ops, (first, second, third) = triton_ops(), random(3, 4, 40)
    found = ops.record(lambda: pending_sum(ops, third, pending_sum(ops, second, first)))()
    assert_close(found, first.double() + second.double() + third.double())


def test_the_callers_tensors_are_left_as_they_were():
    ops, given = triton_ops(), random(3, 4, 32)
    (rows, table, residual), before = given, given.clone()
    norm, linear = ops.norm(norm_spec(32)), ops.linear(linear_spec(32, 32, [4], activation="gelu"))
    norm(rows)
    norm(linear(rows, indices([0] * 4), pending_sum(ops, table, residual)))
    assert torch.equal(given, before)


def test_a_nan_stays_in_its_row_of_a_norm():
    rows = random(4, 32)
    rows[2, 5] = torch.nan
    found = triton_ops().norm(norm_spec(32, centred=True))(rows)
    assert found.isnan().any(dim=1).tolist() == [False, False, True, False]


@in_each_dtype
@pytest.mark.parametrize(("count", "outputs"), [(1, 64), (37, 200), (5, 1100)])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", [None, "gelu", "gelu_tanh", "relu", "silu"])
def test_a_linear_layer_equals_the_reference(dtype, count, outputs, gated, activation):
    spec = linear_spec(24, outputs, dtype=dtype, activation=activation, gated=gated)
    residual = random(count, outputs // (1 + gated), dtype=dtype)
    assert_linear_is_right(spec, random(count, 24, dtype=dtype, scale=2), None, residual)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu", "silu"])
def test_an_activation_is_right_at_the_extremes(activation):
    rows = torch.tensor([[-60_000, -100, 0, 100, 60_000, torch.nan]], dtype=DTYPES[0], device=DEVICE).T
    found = run_linear(LinearSpec(rows.new_ones(1, 1), activation=activation), rows)
    torch.testing.assert_close(found, rows.relu(), equal_nan=True)


RANKS = [8, None, 1, 33, 16, 300]
STEPS = {
    "one row": [3],
    "no row adapted": [NO_ADAPTER, 1, NO_ADAPTER],
    "runs across tiles": [0] * 30 + [5] * 7 + [NO_ADAPTER] * 3 + [2] * 27,
    "no neighbours": [0, 3, NO_ADAPTER, 2, 1, 4, 5] * 5,
}


@in_each_dtype
@pytest.mark.parametrize("numbers", STEPS.values(), ids=STEPS)
def test_each_row_gets_its_own_adapter_before_the_activation(dtype, numbers):
    spec = linear_spec(150, 280, RANKS, dtype, activation="silu", gated=True)
    assert_linear_is_right(spec, random(len(numbers), 150, dtype=dtype), indices(numbers))


@pytest.mark.parametrize("multiprocessors", [1, 3, 128])
def test_adapters_are_right_however_the_inputs_are_split(monkeypatch, multiprocessors):
    monkeypatch.setattr("busload.workers.engines.ops.cuda.lora._MULTIPROCESSORS", multiprocessors)
    assert_linear_is_right(linear_spec(1200, 48, [4, 20]), random(3, 1200), indices([1, 0, 1]))


@pytest.mark.parametrize("lanes", [1, 3])
def test_a_hundred_adapters_are_right_however_they_are_dealt_out(monkeypatch, lanes):
    monkeypatch.setattr("busload.workers.engines.ops.cuda.lora._MOST_PROGRAMS_IN_LANES", lanes)
    spec = linear_spec(32, 48, [1 + number % 9 for number in range(100)])
    assert_linear_is_right(spec, random(12, 32), indices([99, 0, 51, 3, 98, 0, 17, NO_ADAPTER, 6, 7, 99, 42]))


def test_an_adapter_of_joined_layers_equals_the_reference():
    spec = linear_spec(32, 1100, [45])
    parts = [random(*shape, scale=0.1) for shape in [(20, 250), (0, 300), (17, 300), (8, 250)]]
    joined = LowRank(spec.adapters[0].down, torch.block_diag(*parts))
    assert_linear_is_right(replace(spec, adapters=[joined]), random(3, 32), indices([0, NO_ADAPTER, 0]))


def test_adapters_take_strided_tensors():
    spec = linear_spec(40, 40, [5])
    transposed = replace(spec, weight=spec.weight.T, adapters=[LowRank(*random(2, 40, 5, scale=0.1).mT)])
    assert_linear_is_right(transposed, random(3, 80)[:, 1::2], indices([9, 0, 9, NO_ADAPTER, 9, 0])[1::2])


@pytest.mark.parametrize("spoiled", ["down", "up", "rows"])
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_an_overflow_reaches_no_other_adapters_rows(spoiled, poison):
    spec, rows, numbers = linear_spec(40, 48, [3, 5, 20]), random(6, 40), indices([0, 1, 2, NO_ADAPTER, 1, 0])
    healthy = run_linear(spec, rows, numbers)
    if spoiled == "rows":
        rows[numbers == 1] = poison
    else:
        getattr(spec.adapters[1], spoiled).fill_(poison)
    is_unchanged = (run_linear(spec, rows, numbers) == healthy).all(dim=1)
    assert torch.equal(is_unchanged, numbers != 1)


def test_a_step_of_no_rows_gives_none():
    spec = linear_spec(32, 48, [4], activation="relu", gated=True)
    assert run_linear(spec, random(0, 32), indices([0])[:0]).shape == (0, 24)


def test_an_adapter_of_another_shape_is_refused():
    spec = replace(linear_spec(32, 48), adapters=linear_spec(32, 40, [4]).adapters)
    with pytest.raises(ValueError, match="does not fit"):
        triton_ops().linear(spec)


@pytest.mark.parametrize(
    "misfit",
    [
        lambda ops: ops.norm(norm_spec(48))(random(3, 32)),
        lambda ops: pending_sum(ops, random(3, 32), random(2, 32)),
        lambda ops: ops.linear(linear_spec(32, 48, [4]))(random(3, 32), indices([0, 0])),
    ],
    ids=["norm", "residual", "adapters"],
)
def test_what_a_kernel_would_read_past_is_refused(misfit):
    with pytest.raises(ValueError, match="not fit its rows"):
        misfit(triton_ops())
