"""Whether answers are greedy ones from the right model, at any precision.

Rounding turns a near tie, and two answers never meet again after that. So each token is judged alone: given
the answer's own earlier tokens, would transformers in float32 have chosen it?
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from benchmarks.checks import WrongAnswer
from benchmarks.texts import GENERATOR

ANSWERS, TOKENS = 4, 32  # how many answers are judged, and how far
# Even float32 can miss, since a stream's text may not split into the tokens that were generated.
LEAST_EXACT, LEAST_ROUNDED = 0.95, 0.8


class Answer(NamedTuple):
    prompt: tuple[int, ...]
    tokens: tuple[int, ...]


def check_greedy(side: str, answers: Sequence[Answer], *, exact: bool) -> tuple[int, int]:
    """How many tokens are float32's choice, and how many were judged, in answers spread over the list."""
    sample = answers[:: max(1, len(answers) // ANSWERS)][:ANSWERS]
    verdicts = [same for prompt, tokens in sample for same in _verdicts(prompt, tokens[:TOKENS])]
    if not verdicts or sum(verdicts) < (LEAST_EXACT if exact else LEAST_ROUNDED) * len(verdicts):
        raise WrongAnswer(f"only {sum(verdicts)} of {len(verdicts)} tokens from {side} are float32's choice")
    return sum(verdicts), len(verdicts)


@cache
def _verdicts(prompt: tuple[int, ...], tokens: tuple[int, ...]) -> list[bool]:
    """Up to where the model would stop: told not to, llama.cpp avoids the end token, and others hide it."""
    model = _reference()
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + tokens]), logits_to_keep=len(tokens) + 1).logits
    chosen = logits[0, :-1].argmax(-1).tolist()
    end = [*chosen, model.config.eos_token_id].index(model.config.eos_token_id)
    return [token == best for token, best in zip(tokens[:end], chosen, strict=False)]


@cache
def _reference() -> Any:
    return AutoModelForCausalLM.from_pretrained(GENERATOR, dtype="float32").eval()
