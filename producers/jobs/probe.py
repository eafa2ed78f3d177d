"""Tells a remote model's weights apart, which its fingerprint cannot, by what it makes of fixed texts."""

import asyncio
import base64

import numpy as np

from busload.errors import InvalidRequest, JobError, RequestFailed
from busload.producers.jobs.journal import Probe
from busload.producers.jobs.work.base import Work

# Stored probes are of these, so they can never change.
_TEXT = "Le bus 42 leaves Zürich at 07:15; dogs ride free, and 東京 is far."
_PROMPTS = [f"Hello! Invent a {thing}." for thing in ("proverb", "riddle", "soup", "bus driver's excuse")]
_ANSWER_TOKENS = 24
_TRIES = 3
# A backend's vectors wobble with its batches and its hardware. This distance is a cosine of 0.999.
_TOLERANCE = 0.045


async def first_probe(work: Work) -> Probe:
    """None for a model whose greedy answers vary by themselves."""
    probe = await _take(work)
    return probe if work.gives_vectors or await still_gives(work, probe) else None


async def still_gives(work: Work, probe: Probe) -> bool:
    """One odd reply is no proof of a change, so it asks again."""
    for _ in range(_TRIES):
        if probe is None or _are_alike(probe, await _take(work)):
            return True
    return False


async def _take(work: Work) -> Probe:
    if not work.gives_vectors:
        answers = await asyncio.gather(*(_greedy_answer(work, prompt) for prompt in _PROMPTS))
        return answers if any(answers) else None
    try:
        embedding = await work.ask_one({"input": [_TEXT], "encoding_format": "base64"})
    except RequestFailed as failure:
        raise JobError(f"the model cannot embed a short text: {failure.message}") from None
    return base64.b64encode(embedding.vector.tobytes()).decode()


async def _greedy_answer(work: Work, prompt: str) -> str:
    """Empty if it is refused, as a temperature of 0 is by some hosted models."""
    asked = (
        {"messages": [{"role": "user", "content": prompt}]} if work.options["chat"] else {"prompt": [prompt]}
    )
    try:
        answer = await work.ask_one({**asked, "temperature": 0, "max_tokens": _ANSWER_TOKENS})
    except (InvalidRequest, RequestFailed):
        return ""
    return f"{answer.reasoning}{answer.text}"


def _are_alike(probe: Probe, other: Probe) -> bool:
    if isinstance(probe, list) and isinstance(other, list):
        # Rounding may tip a near tie in an answer or two.
        return 2 * sum(ours == theirs for ours, theirs in zip(probe, other, strict=False)) >= len(probe)
    if isinstance(probe, str) and isinstance(other, str):
        ours, theirs = (np.frombuffer(base64.b64decode(each), "<f4") for each in (probe, other))
        limit = _TOLERANCE * np.linalg.norm(ours)
        return ours.shape == theirs.shape and bool(np.linalg.norm(ours - theirs) <= limit)
    return False
