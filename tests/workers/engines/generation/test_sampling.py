"""The sampler's distribution, against transformers' own warpers."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from busload.kinds.generate import GenerateBody
from busload.workers.engines.generation import penalties as penalties_module
from busload.workers.engines.generation.penalties import Penalties
from busload.workers.engines.generation.prompts import Prompt
from busload.workers.engines.generation.sampling import sample

DRAWS = 4000


def answers(count, *, one_seed=False, **fields):
    body = GenerateBody(prompt=["x"], **fields)
    return [
        SimpleNamespace(
            prompt=Prompt([], body, 1, 5 if one_seed else at), tokens=range(at * one_seed), matcher=None
        )
        for at in range(count)
    ]


def drawn(logits, rows):
    return torch.tensor(
        [choice.token for choice in sample(logits.expand(len(rows), -1), rows, Penalties()).read()]
    )


@pytest.mark.parametrize("one_seed", [False, True], ids=["across seeds", "along one answer"])
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.7},
        {"top_k": 3},
        {"top_k": 100, "temperature": 2.0},
        {"top_k": 10**6, "top_p": 0.3},
        {"top_k": 20, "top_p": 0.5},
        {"top_p": 0.8, "temperature": 2.0},
        {"min_p": 0.2, "temperature": 1.5},
        {"min_p": 0.05, "top_p": 0.9, "logit_bias": {3: 6.0, 699: 5.5, 5: -100}},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution_that_was_asked_for(fields, one_seed):
    logits = 2 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0))
    scores = logits + torch.tensor([fields.get("logit_bias", {}).get(token, 0) for token in range(700)])
    scores = TemperatureLogitsWarper(fields.get("temperature", 1.0))(None, scores)
    scores = TopKLogitsWarper(fields.get("top_k", 700))(None, scores)
    scores = TopPLogitsWarper(fields.get("top_p", 1.0))(None, scores)
    expected, order = MinPLogitsWarper(fields.get("min_p", 0.0))(None, scores)[0].softmax(-1).sort()
    found = drawn(logits, answers(DRAWS, one_seed=one_seed, **fields)).bincount(minlength=700)[order] / DRAWS
    assert found[expected == 0].sum() == 0
    assert (found[expected > 10 / DRAWS] > 0).all()
    assert (found - expected).cumsum(0).abs().max() < 0.03


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-300}, {"top_p": 0.0}, {"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1}]
)
def test_the_narrowest_settings_are_greedy(fields):
    assert drawn(torch.tensor([[0.0, 1.0, 0.9]]), answers(20, **fields)).tolist() == [1] * 20


def test_noise_in_the_logits_changes_a_seeded_draw_only_in_a_near_tie():
    generator = torch.Generator().manual_seed(0)
    logits, rounding = torch.randn(2, 1, 20_000, generator=generator)
    rows = answers(1000)
    # With a hundred times float32's usual noise, a draw changes about once in a thousand.
    assert (drawn(logits, rows) != drawn(logits + 1e-3 * rounding, rows)).sum() <= 5


def test_a_row_that_is_not_a_distribution_fails_alone():
    logits = torch.tensor([[0, torch.nan], [0, torch.inf], [-torch.inf, -torch.inf], [-torch.inf, 0]])
    *bad, good = sample(logits, answers(4, top_p=0.9, logprobs=20), Penalties()).read()
    assert bad == [None] * 3
    assert good.logprobs == [(1, 0), (1, 0), (0, -9999)]


def penalised(number, prompt, **fields):
    return SimpleNamespace(
        number=number, prompt=Prompt(prompt, GenerateBody(prompt=["x"], **fields), 1, 0), tokens=[]
    )


def by_definition(logits, answer):
    body, counts, scores = answer.prompt.body, Counter(answer.tokens), logits.clone()
    for token in {*answer.tokens, *answer.prompt.tokens} & set(range(len(logits))):
        score = scores[token]
        repetition = body.repetition_penalty or 1
        scaled = score / repetition if score > 0 else score * repetition
        scores[token] = scaled - (
            (body.presence_penalty or 0) * (token in counts) + (body.frequency_penalty or 0) * counts[token]
        )
    return scores


def test_penalties_hold_as_answers_join_pause_grow_by_several_tokens_and_leave():
    chance, penalties, live = random.Random(0), Penalties(), []
    kinds = [{}, {"repetition_penalty": 1.7}, {"presence_penalty": -0.3, "frequency_penalty": 0.7}]
    for number in range(150):
        live.append(
            penalised(number, chance.choices(range(45), k=chance.randint(1, 30)), **chance.choice(kinds))
        )
        batch = chance.sample(live, chance.randint(1, len(live)))
        logits = torch.randn(len(batch), 40, generator=torch.Generator().manual_seed(number))
        expected = torch.stack([by_definition(*pair) for pair in zip(logits, batch, strict=True)])
        assert torch.equal(penalties.apply(logits, batch), expected)
        for answer in batch:
            answer.tokens += chance.choices(range(40), k=chance.randint(0, 3))
        if len(live) > 6:
            penalties.forget(live.pop(chance.randrange(len(live))).number)


def test_a_step_sends_the_device_only_its_new_token_and_a_failed_one_loses_no_count(monkeypatch):
    answer = penalised(0, list(range(2000)), repetition_penalty=2, frequency_penalty=1)
    penalties, logits, sizes = Penalties(), torch.ones(1, 3000), []
    penalties.apply(logits, [answer])

    def upload(array, device):
        sizes.append(array.size)
        if len(answer.tokens) == 2:
            raise torch.OutOfMemoryError
        return torch.from_numpy(array)

    monkeypatch.setattr(penalties_module, "upload", upload)
    answer.tokens.append(7)
    penalties.apply(logits, [answer])
    assert sum(sizes) < 10
    answer.tokens.append(8)
    with pytest.raises(torch.OutOfMemoryError):
        penalties.apply(logits, [answer])
    answer.tokens.append(7)
    assert torch.equal(penalties.apply(logits, [answer])[0], by_definition(logits[0], answer))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "fields", [{"top_p": 0.95}, {"top_k": 900, "top_p": 0.8}, {"temperature": 1.5}], ids=str
)
def test_a_gpus_way_of_sampling_draws_the_tokens_that_a_cpus_does(monkeypatch, fields, device):
    logits = torch.randn(64, 5000, generator=torch.Generator().manual_seed(0))
    rows = answers(32, **fields) + answers(16, top_k=5) + answers(16, temperature=0)
    expected = drawn(logits, rows)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    assert torch.equal(drawn(logits.to(device), rows), expected)
