"""Tells a remote model's weights apart, which its fingerprint cannot, by what it makes of fixed texts."""

import asyncio
import base64

import numpy as np

from busload.errors import InvalidRequest, JobError, RequestFailed
from busload.kinds.embed import EmbedBody
from busload.kinds.generate import GenerateBody
from busload.producers.jobs.journal import Probe
from busload.producers.jobs.sender import BulkSender
from busload.producers.jobs.work.base import Work
from busload.wire.models import ModelInfo

# Stored probes are of these, so they can never change.
_TEXT = "Le bus 42 leaves Zürich at 07:15; dogs ride free, and 東京 is far."
_PROMPTS = [f"Hello! Invent a {thing}." for thing in ("proverb", "riddle", "soup", "bus driver's excuse")]
_ANSWER_TOKENS = 24
_TRIES = 3
# A backend's vectors wobble with its batches and its hardware. This distance is a cosine of 0.999.
_TOLERANCE = 0.045


class Prober:
    def __init__(self, sender: BulkSender, model: ModelInfo, work: Work) -> None:
        self._sender = sender
        self._model = model
        self._work = work

    async def first_probe(self) -> Probe:
        """None for a local model, which needs none, and for one whose greedy answers vary by themselves."""
        if not self._model.remote:
            return None
        probe = await self._take()
        return probe if self._work.gives_vectors or await self.still_gives(probe) else None

    async def still_gives(self, probe: Probe) -> bool:
        """One odd reply is no proof of a change, so it asks again."""
        for _ in range(_TRIES):
            if probe is None or _are_alike(probe, await self._take()):
                return True
        return False

    async def _take(self) -> Probe:
        if self._work.gives_vectors:
            return await self._vector()
        answers = await asyncio.gather(*map(self._answer, _PROMPTS))
        return answers if any(answers) else None

    async def _vector(self) -> str:
        body = EmbedBody(input=[_TEXT], encoding_format="base64", fingerprint=self._model.fingerprint)
        try:
            (item,) = (await self._sender.result_of(body, self._model.name))._values()
        except RequestFailed as failure:
            raise JobError(f"{self._model.name!r} cannot embed a short text: {failure.message}") from None
        return base64.b64encode(item.vector.tobytes()).decode()

    async def _answer(self, prompt: str) -> str:
        """Empty if it is refused, as a temperature of 0 is by some hosted models."""
        chat = {"messages": [{"role": "user", "content": prompt}]}
        fields = {"temperature": 0, "max_tokens": _ANSWER_TOKENS, "fingerprint": self._model.fingerprint}
        body = GenerateBody.parse(fields | (chat if self._work.options["chat"] else {"prompt": [prompt]}))
        try:
            (answer,) = (await self._sender.result_of(body, self._model.name))._values()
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
