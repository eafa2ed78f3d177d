"""Answers and backends with no model behind them, for the sampler."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import torch

from busload.kinds.generate import GenerateBody
from busload.workers.engines.generation.prompts import Prompt
from busload.workers.engines.generation.sampling import Sampler

CPU = torch.device("cpu")
PENALTIES = {"repetition_penalty": 1.7, "presence_penalty": -0.3, "frequency_penalty": 0.7}
_numbers = itertools.count()


def sampler_on(choose, device=CPU, vocabulary=40):
    return Sampler(SimpleNamespace(choose=choose, device=device), vocabulary)


def answer(seed=0, prompt=(), tokens=(), allowed=None, **fields):
    """`allowed` says of each token whether a grammar allows it, at every position."""
    prompt = Prompt(prompt, GenerateBody(prompt=["x"], **fields), 1, seed)
    mask = None if allowed is None else np.packbits(allowed, bitorder="little").tobytes()
    matcher = mask and SimpleNamespace(allowed_along=lambda draft: [mask] * (1 + len(draft)))
    return SimpleNamespace(number=next(_numbers), prompt=prompt, tokens=list(tokens), matcher=matcher)


def tokens_of(sampler, logits, answers, drafts=()):
    return sampler.sample(logits.clone(), answers, drafts).tokens.tolist()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def varied_step(count, width):
    """Logits, answers and drafts, with the options in many combinations. Biases make the penalties count."""
    chance, answers, drafts = random.Random(width), [], []
    for _ in range(count):
        likely = chance.choices(range(width), k=6)
        options = [
            {"temperature": chance.choice([0, 0.5, 2])},
            {"top_k": chance.choice([2, 20, 900])},
            {"top_p": chance.choice([0.2, 0.95])},
            {"min_p": 0.1},
            {"allowed": [chance.random() < 0.7 for _ in range(width - width // 4)]},
            {"logit_bias": dict.fromkeys(likely, 6), **PENALTIES},
        ]
        fields = {name: value for each in options if chance.random() < 0.5 for name, value in each.items()}
        prompt = [*likely[:2], *chance.choices(range(width + 5), k=width // 4)]
        answers.append(answer(chance.getrandbits(64), prompt, chance.choices(likely, k=3), **fields))
        drafts.append(tuple(chance.choices(likely, k=chance.choice([0, 0, 0, 2]))))
    return 2 * noise(count + sum(map(len, drafts)), width), answers, drafts
