"""Whether answers are greedy ones from the right model, at any precision.

Rounding turns a near tie, and two answers never meet again after that. So each token is judged alone: given
the answer's own earlier tokens, would transformers in float32 have chosen it?
"""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from benchmarks.checks import WrongAnswer
from benchmarks.machine import DEVICE, ON_GPU
from benchmarks.sizes import step_bytes
from benchmarks.texts import GENERATOR

ANSWERS, TOKENS = 4, 32  # how many answers are judged, and how far
# Even float32 can miss, since a stream's text may not split into the tokens that were generated.
LEAST_EXACT, LEAST_ROUNDED = 0.95, 0.8


class Answer(NamedTuple):
    prompt: tuple[int, ...]
    tokens: tuple[int, ...]


def check_greedy(
    side: str, answers: Sequence[Answer], *, exact: bool, model: str = GENERATOR
) -> tuple[int, int]:
    """How many tokens are float32's choice, and how many were judged, in answers spread over the list."""
    sample = answers[:: max(1, len(answers) // ANSWERS)][:ANSWERS]
    verdicts = [same for prompt, tokens in sample for same in _verdicts(model, prompt, tokens[:TOKENS])]
    if not verdicts or sum(verdicts) < (LEAST_EXACT if exact else LEAST_ROUNDED) * len(verdicts):
        raise WrongAnswer(f"only {sum(verdicts)} of {len(verdicts)} tokens from {side} are float32's choice")
    return sum(verdicts), len(verdicts)


@cache
def _verdicts(name: str, prompt: tuple[int, ...], tokens: tuple[int, ...]) -> list[bool]:
    """Up to where the model would stop: told not to, llama.cpp avoids the end token, and others hide it."""
    model = load_generator(name, "float32")
    tensor = partial(torch.tensor, device=model.device)
    with torch.inference_mode():
        if model.config.is_encoder_decoder:
            answer = tensor([[model.config.decoder_start_token_id, *tokens]])
            logits = model(tensor([prompt]), decoder_input_ids=answer).logits
        else:
            logits = model(tensor([prompt + tokens]), logits_to_keep=len(tokens) + 1).logits
    chosen = logits[0, :-1].argmax(-1).tolist()
    end = [*chosen, model.config.eos_token_id].index(model.config.eos_token_id)
    return [token == best for token, best in zip(tokens[:end], chosen, strict=False)]


@lru_cache(maxsize=2)  # one model, in both dtypes
def load_generator(name: str, dtype: str) -> Any:
    two_part = AutoConfig.from_pretrained(name).is_encoder_decoder
    auto = AutoModelForSeq2SeqLM if two_part else AutoModelForCausalLM
    return auto.from_pretrained(name, dtype=dtype, device_map=_gpu_for(name, dtype)).eval()


def _gpu_for(name: str, dtype: str) -> str | None:
    """There float32 only judges, so it goes to the CPU if the GPU is short of room."""
    if not ON_GPU:
        return None
    is_judge = dtype == "float32"
    return None if is_judge and 1.25 * step_bytes(name, 4, 0) > torch.cuda.mem_get_info(DEVICE)[0] else DEVICE
