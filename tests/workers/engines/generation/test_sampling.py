"""The sampler, against transformers' own warpers and the definitions of the penalties."""

import logging
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from busload.workers.engines.generation import penalties
from busload.workers.engines.ladder import WrongAnswers
from busload.workers.engines.ops import sampling as reference
from busload.workers.engines.ops.cpu import sampling as kernel
from busload.workers.engines.ops.cpu.backend import CpuOps
from tests.support.generation import Driver, save_tiny_model
from tests.support.sampling import PENALTIES, answer, noise, sampler_on, tokens_of, varied_step

DRAWS = 4000
both_ways = pytest.mark.parametrize("choose", [kernel.choose, reference.choose], ids=["kernel", "reference"])


@pytest.fixture
def sampler():
    return sampler_on(kernel.choose)


def answers(count, *, one_seed=False, **fields):
    prompt = answer(**fields).prompt
    return [
        SimpleNamespace(
            number=at,
            prompt=SimpleNamespace(body=prompt.body, seed=5 if one_seed else at),
            tokens=range(at * one_seed),
            matcher=None,
        )
        for at in range(count)
    ]


def drawn(sampler, logits, rows):
    return sampler.sample(logits.repeat(len(rows), 1), rows).tokens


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
def test_tokens_follow_the_distribution_that_was_asked_for(sampler, fields, one_seed):
    logits = 2 * noise(1, 700)
    scores = logits + torch.tensor([fields.get("logit_bias", {}).get(token, 0) for token in range(700)])
    scores = TemperatureLogitsWarper(fields.get("temperature", 1.0))(None, scores)
    scores = TopKLogitsWarper(fields.get("top_k", 700))(None, scores)
    scores = TopPLogitsWarper(fields.get("top_p", 1.0))(None, scores)
    expected, order = MinPLogitsWarper(fields.get("min_p", 0.0))(None, scores)[0].softmax(-1).sort()
    tokens = drawn(sampler, logits, answers(DRAWS, one_seed=one_seed, **fields))
    found = tokens.bincount(minlength=700)[order] / DRAWS
    assert found[expected == 0].sum() == 0
    assert (found[expected > 10 / DRAWS] > 0).all()
    assert (found - expected).cumsum(0).abs().max() < 0.03


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-300}, {"top_p": 0.0}, {"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1}]
)
def test_the_narrowest_settings_are_greedy(sampler, fields):
    assert drawn(sampler, torch.tensor([[0.0, 1.0, 0.9]]), answers(20, **fields)).tolist() == [1] * 20


def test_noise_in_the_logits_changes_a_seeded_draw_only_in_a_near_tie(sampler):
    logits, rounding = noise(2, 1, 20_000)
    rows = answers(1000)
    # With a hundred times float32's usual noise, a draw changes about once in a thousand.
    assert (drawn(sampler, logits, rows) != drawn(sampler, logits + 1e-3 * rounding, rows)).sum() <= 5


@both_ways
def test_a_row_that_is_not_a_distribution_fails_alone(choose):
    logits = torch.tensor([[0, torch.nan], [0, torch.inf], [-torch.inf, -torch.inf], [-torch.inf, 0]])
    *bad, good = sampler_on(choose).sample(logits, answers(4, top_p=0.9, logprobs=20)).read()
    assert bad == [None] * 3
    assert good.logprobs == [(1, 0), (1, 0), (0, -9999)]


def test_logprobs_come_after_the_mask_but_before_biases_or_penalties(sampler):
    fields = {"temperature": 0, "logprobs": 1, "logit_bias": {0: 50}, **PENALTIES}
    rows = [answer(allowed=[False, True]), answer(tokens=[0, 2], allowed=[True, False, True], **fields)]
    plain, asking = sampler.sample(torch.tensor([[1.0, 9.0, 3.0]] * 2).log(), rows).read()
    assert plain.logprobs is None
    assert [(token, round(torch.e**value, 4)) for token, value in asking.logprobs] == [(0, 0.25), (2, 0.75)]


def test_logits_that_do_not_match_the_answers_are_refused(sampler):
    with pytest.raises(ValueError, match="a row of logits"):
        sampler.sample(noise(3, 40), [answer()], [(7,)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_reference_draws_the_tokens_that_a_cpus_kernel_does(sampler, device):
    logits, *step = varied_step(48, 5000)
    plain = sampler_on(reference.choose, torch.device(device))
    assert tokens_of(plain, logits.to(device), *step) == tokens_of(sampler, logits, *step)


def test_the_reference_reads_nothing_back_from_its_device():
    batches = []
    recording = sampler_on(lambda logits, batch: batches.append(batch) or kernel.choose(logits, batch))
    logits, *step = varied_step(20, 50)
    recording.sample(logits, *step)
    batch = batches[-1]._replace(table=batches[-1].table.to("meta"))  # where any read raises
    assert reference.choose(logits.to("meta"), batch).shape == (len(logits),)


@both_ways
def test_a_drafts_rows_are_sampled_as_in_steps_of_their_own(choose):
    sampler = sampler_on(choose)
    logits, rows, drafts = varied_step(60, 50)
    together, apart = tokens_of(sampler, logits, rows, drafts), []
    for row, draft in zip(rows, drafts, strict=True):
        for guess in (*draft, 0):
            apart += tokens_of(sampler, logits[len(apart)][None], [row])
            row.tokens.append(guess)
    assert together == apart


def scores(sampler, logits, rows, drafts=()):
    """Both ways leave them in place of the logits."""
    sampler.sample(logits := logits.clone(), rows, drafts)
    return logits


def by_definition(logits, row):
    body, counts, scores = row.prompt.body, Counter(row.tokens), logits.clone()
    for token in body.logit_bias.keys() & range(len(logits)):
        scores[token] += body.logit_bias[token]
    for token in {*row.tokens, *row.prompt.tokens} & set(range(len(logits))):
        score = scores[token]
        repetition = body.repetition_penalty or 1
        scaled = score / repetition if score > 0 else score * repetition
        scores[token] = scaled - (
            (body.presence_penalty or 0) * (token in counts) + (body.frequency_penalty or 0) * counts[token]
        )
    return scores


@both_ways
def test_penalties_hold_as_answers_join_pause_grow_by_several_tokens_and_leave(choose):
    sampler = sampler_on(choose)
    chance, live, biases = random.Random(0), [], {"logit_bias": {3: 0.3, 17: -2, 44: 1}}
    kinds = [{}, biases, {"repetition_penalty": 1.7}, {"presence_penalty": 0.4}, PENALTIES | biases]
    for number in range(150):
        live.append(answer(prompt=chance.choices(range(45), k=chance.randint(1, 30)), **chance.choice(kinds)))
        batch = chance.sample(live, chance.randint(1, len(live)))
        logits = noise(len(batch), 40, seed=number)
        expected = torch.stack([by_definition(*pair) for pair in zip(logits, batch, strict=True)])
        assert torch.equal(scores(sampler, logits, batch), expected)
        for row in batch:
            row.tokens += chance.choices(range(45), k=chance.randint(0, 3))
        if len(live) > 6:
            sampler.forget(live.pop(chance.randrange(len(live))).number)


def test_a_wrong_guess_is_not_held_against_its_token(sampler):
    row, logits = answer(prompt=[1], tokens=[2], **PENALTIES), noise(4, 40)
    scores(sampler, logits, [row], [(2, 5, 44)])
    assert torch.equal(scores(sampler, logits[:1], [row])[0], by_definition(logits[0], row))


def test_a_step_sends_the_device_only_its_new_token(sampler, monkeypatch):
    row, logits, sizes = answer(prompt=range(2000), **PENALTIES), noise(1, 3000), []
    scores(sampler, logits, [row])
    monkeypatch.setattr(penalties, "upload", lambda array, _: sizes.append(array.size) or torch.tensor(array))
    monkeypatch.delattr(penalties, "copy_in")
    row.tokens.append(2500)
    scores(sampler, logits, [row])
    assert 0 < sum(sizes) < 10


def test_a_failed_step_loses_no_count(sampler, monkeypatch):
    def fail(array, device):
        raise torch.OutOfMemoryError

    row, logits = answer(prompt=[1], tokens=[7], **PENALTIES), noise(1, 40)
    scores(sampler, logits, [row])
    row.tokens += [8, 7]
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(penalties, "upload", fail)
        scores(sampler, logits, [row])
    assert torch.equal(scores(sampler, logits, [row])[0], by_definition(logits[0], row))


def ignoring(field, value):
    def choose(logits, batch):
        rows = batch.rows.copy()
        rows[field] = value
        return kernel.choose(logits, batch._replace(rows=rows))

    return choose


@pytest.mark.parametrize(
    "fault",
    [
        *[(field, 0) for field in ("min_p", "frequency", "presence", "seed", "position", "entries")],
        *[(field, 1) for field in ("temperature", "top_p", "repetition")],
        ("top_k", 10**6),
        ("mask", reference.NO_MASK),
    ],
    ids=lambda fault: fault[0],
)
def test_the_check_at_load_refuses_a_kernel_that_ignores_a_setting(fault):
    with pytest.raises(WrongAnswers, match="sampler differs"):
        sampler_on(ignoring(*fault), vocabulary=5000)


def test_the_windowed_engine_falls_back_loudly_from_a_wrong_kernel(tmp_path, monkeypatch, caplog):
    model = save_tiny_model(tmp_path, "bloom")
    expected = Driver(model).answer("A bus", temperature=1, seed=3).tokens
    monkeypatch.setattr(CpuOps, "choose", staticmethod(ignoring("seed", 0)))
    with caplog.at_level(logging.WARNING):
        found = Driver(model).answer("A bus", temperature=1, seed=3).tokens
    assert (found, "sampling falls back" in caplog.text) == (expected, True)
