"""The GPU's sampling kernel against the reference."""

import pytest
import torch

from busload.workers.engines.ops import sampling as reference
from tests.support.interpreter import DEVICE, ON_TRITON, triton_ops
from tests.support.sampling import PENALTIES, answer, noise, sampler_on, tokens_of, varied_step

pytestmark = ON_TRITON


@pytest.fixture(scope="module")
def sampler():
    return sampler_on(triton_ops().choose, DEVICE)


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    def new_empty(tensor, *shape, **options):
        return tensor.new_full(shape, torch.nan if tensor.is_floating_point() else 99, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


def chosen(sampler, logits, *step):
    """The logits lie among NaNs, at an address that is not aligned."""
    memory = torch.full([logits.numel() + 10_000], torch.nan, device=DEVICE)
    placed = memory[1 : 1 + logits.numel()].view_as(logits).copy_(logits)
    return [choice and choice.token for choice in sampler.sample(placed, *step).read()]


def expected(logits, *step):
    tokens = tokens_of(sampler_on(reference.choose), logits, *step)
    return [None if token == reference.NO_TOKEN else token for token in tokens]


@pytest.mark.parametrize(("count", "width"), [(3, 1), (12, 50), (8, 8192), (12, 17_001), (3, 151_936)])
def test_any_mix_of_options_draws_the_references_tokens(sampler, count, width):
    step = varied_step(count, width)
    assert chosen(sampler, *step) == expected(*step)


def test_groups_past_the_first_thousand_can_win(sampler):
    logits = noise(1, 262_400)
    logits[0, 262_300] = 30
    assert chosen(sampler, logits, [answer()]) == [262_300]


def test_a_greedy_row_takes_the_first_of_the_best(sampler):
    logits = noise(1, 20_000).index_fill(1, torch.tensor([8000, 8200, 16_192]), 9)
    assert chosen(sampler, logits, [answer(temperature=0)]) == [8000]


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 2, "top_p": 0.9, **PENALTIES}], ids=str)
def test_a_row_that_is_not_a_distribution_fails_alone(sampler, fields):
    logits = noise(6, 9000)
    logits[0, 8999], logits[1, 5], logits[2], logits[3, 8999] = torch.nan, torch.inf, -torch.inf, torch.nan
    masks = [None, None, None, [True] * 100, [False] * 100, None]
    rows = [answer(tokens=[5], allowed=allowed, **fields) for allowed in masks]
    assert chosen(sampler, logits, rows) == [None] * 5 + expected(logits[5:], rows[5:])


def test_a_drafts_rows_count_the_guesses_before_them(sampler):
    logits = torch.tensor([[9.0, 8.5, 6.2, -1.0]]).repeat(6, 1)
    row = answer(temperature=0, presence_penalty=0.25, frequency_penalty=2)
    assert chosen(sampler, logits, [row], [(0, 1, 0, 7, 1)]) == [0, 1, 0, 1, 1, 2]


@pytest.mark.parametrize(
    "logits",
    [
        pytest.param(noise(17_000).bfloat16().float(), id="many ties"),
        pytest.param(torch.zeros(17_000), id="all equal"),
        pytest.param(noise(17_000).index_fill(0, torch.arange(3, 17_000), -torch.inf), id="fewer than top_k"),
        pytest.param(noise(17_000) * 1e37, id="far apart"),
        pytest.param(noise(17_000) * 1e-3, id="close together"),
    ],
)
def test_the_cutoffs_are_the_references_on_awkward_logits(sampler, logits):
    rows = [answer(1, top_k=10), answer(2, top_p=0.01), answer(3, top_k=12_000, top_p=0.999)]
    assert chosen(sampler, logits.repeat(3, 1), rows) == expected(logits.repeat(3, 1), rows)


@pytest.mark.parametrize("fields", [{"top_k": 2}, {"top_p": 0.5}], ids=str)
def test_a_cutoff_is_exact_when_the_best_tokens_share_a_lane(sampler, fields):
    logits = torch.full([12, 17_000], -30.0)
    logits[:, [7, 7 + 8192, 300, 900]] = torch.tensor([0, -0.1, -0.1001, -0.2])
    assert set(chosen(sampler, logits, [answer(seed, **fields) for seed in range(12)])) == {7, 7 + 8192}
